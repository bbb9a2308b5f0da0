"""A batch as the scheduler sees it: spans, with the tokens and the request behind each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from strata.link.batch import Span
from strata.main.scheduling.answer import Answer, Window
from strata.main.scheduling.checkpoints import Checkpoint

Kind = Literal["chunk", "window", "bet", "commit"]


@dataclass(frozen=True)
class Piece:
    """A span's `tokens` follow those of `history`, in a bet with the unverified ones of `lead` in between."""

    span: Span
    answer: Answer | None = None
    history: Sequence[int] = ()
    tokens: tuple[int, ...] = ()
    window: Window | None = None
    lead: tuple[int, ...] = ()
    saved: Checkpoint | None = None


@dataclass(frozen=True)
class Step:
    """Spans with no rows ride on a step of any kind, and make a "commit" if they are alone."""

    kind: Kind
    pieces: tuple[Piece, ...]
    forget: tuple[int, ...]

"""The drafts of every slot, chosen between the suffix drafter and the draft layer by what each is worth."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from strata.main.drafting.costs import Costs
from strata.main.drafting.odds import Guess, Odds, lookup_kind
from strata.main.drafting.options import DraftOptions
from strata.main.drafting.suffix import SuffixIndex
from strata.main.head import Head
from strata.model.architectures import Model
from strata.worker.stage import StageOptions

# With --spec given, the clock has no say in this many windows, so that a run's counts repeat on any split.
_REPEATABLE_WINDOWS = 512


@dataclass(frozen=True)
class Ask:
    """For at most `limit` tokens to follow a slot's `tokens`, of which the last is yet to pass through the stages.

    A `bet` asks for the whole window after the one in flight, whose drafts are `assumed` to hold.
    """

    slot: int
    tokens: Sequence[int]
    limit: int
    assumed: Sequence[int] = ()
    bet: bool = False


@dataclass(frozen=True)
class Draft:
    """`chance` estimates that the first of the `tokens` is right, along with all that was assumed."""

    tokens: tuple[int, ...] = ()
    chance: float = 0.0


@dataclass
class _Slot:
    """`chances` has those of the latest drafts, by position and token."""

    index: SuffixIndex
    odds: Odds = field(default_factory=Odds)
    chances: dict[tuple[int, int], float] = field(default_factory=dict)


class Drafter:
    """One thread uses it, the same as the head's. Between resets and restores, a slot's tokens may only grow."""

    def __init__(self, model: Model, options: DraftOptions, head: Head, stage: StageOptions) -> None:
        self._options = options
        self.max_drafts = options.max_lookup_drafts
        self._slots = [_Slot(SuffixIndex(options.suffix_draft, stage.max_context)) for _ in range(stage.num_slots)]
        self._costs = Costs(0 if options.spec is None else _REPEATABLE_WINDOWS)

    def first_wanted(self, prompt_length: int) -> int:
        """The first position of a prompt whose row the last stage must return."""
        return prompt_length - 1

    def reset(self, slot: int) -> None:
        self.restore(slot, 0)

    def restore(self, slot: int, checkpoint: int) -> None:
        """Start the slot as that checkpoint, or empty if there is none."""
        self._slots[slot].index.clear()
        self._slots[slot] = _Slot(self._slots[slot].index)

    def feed(self, slot: int, tokens: Sequence[int], position: int, rows: np.ndarray) -> None:
        """The last stage's `rows` from `position` on, which are verified. Rows that were fed before are ignored."""

    def save(self, slot: int, checkpoint: int) -> None:
        """Keep the slot, as far as it has been fed."""

    def forget(self, checkpoints: Collection[int]) -> None: ...

    def timed(self, num_slots: int, num_rows: int, seconds: float) -> None:
        """Report how long a pass of windows took, from its first stage to its picks."""
        self._costs.time_pass(num_slots, num_rows, seconds)

    def draft(self, asks: Sequence[Ask]) -> list[Draft]:
        """For distinct slots that will share a pass."""
        return [self._draft(ask, len(asks)) for ask in asks]

    def _draft(self, ask: Ask, num_slots: int) -> Draft:
        slot, position = self._slots[ask.slot], len(ask.tokens)
        count = min(ask.limit, self.max_drafts + ask.bet) if self.max_drafts else 0
        if count <= 0:
            return Draft()
        slot.odds.settle(ask.tokens)
        tokens, length = slot.index.lookup(ask.tokens, ask.assumed, count)
        if not tokens:
            return Draft()
        guesses = [Guess(token, lookup_kind(length + index)) for index, token in enumerate(tokens)]
        slot.odds.expect(position, ask.assumed, guesses)
        chances = [slot.odds.chance(guess.kind) for guess in guesses]
        count = ask.bet + self._costs.prices(num_slots).best_count(chances[ask.bet :])[0]
        assumed = math.prod(slot.chances.get(place, 0.5) for place in enumerate(ask.assumed, position))
        slot.chances = dict(zip(enumerate(tokens, position + len(ask.assumed)), chances, strict=True))
        return Draft(tuple(tokens[:count]), assumed * chances[0])

"""How to draft."""

from dataclasses import dataclass
from pathlib import Path

from strata.errors import StrataError
from strata.kernels.sizes import MAX_UNCERTAIN_ROWS

MAX_ROWS = MAX_UNCERTAIN_ROWS // 2
# The longest match that the suffix drafter measures.
MAX_MATCH = 32


@dataclass(frozen=True)
class DraftOptions:
    """`spec` is the most rows in a window, the accepted token's included: 0 or 1 is plain decoding, and None leaves
    it to the policy. Lookups may go two rows further.

    `mtp` is the draft layer's file, or True to find it in or beside the model. False is none, and so is None,
    unless the model has one inside and `spec` is None too.

    The layer drafts while its own probability is at least `spec_min_p`, or without that while drafts pay, and sees the
    last `mtp_window` positions (0: all). `suffix_draft` is the shortest repeat to draft from (0: no lookups).
    """

    spec: int | None = None
    spec_min_p: float | None = None
    mtp: Path | bool | None = None
    mtp_window: int = 32768
    suffix_draft: int = 3

    def __post_init__(self) -> None:
        for name, greatest in (
            ("spec", MAX_ROWS),
            ("spec_min_p", 1),
            ("mtp_window", 2**24),
            ("suffix_draft", MAX_MATCH),
        ):
            value = getattr(self, name)
            if value is not None and not 0 <= value <= greatest:
                raise StrataError(f"--{name.replace('_', '-')} is {value}. Choose a value from 0 to {greatest}.")

    @property
    def max_layer_drafts(self) -> int:
        return max((MAX_ROWS if self.spec is None else self.spec) - 1, 0)

    @property
    def max_lookup_drafts(self) -> int:
        return min(self.max_layer_drafts + 2, MAX_ROWS - 1) if self.suffix_draft and self.max_layer_drafts else 0

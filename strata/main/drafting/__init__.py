"""Speculative decoding: guessing the next tokens, so that one window verifies several. No guess changes the output."""

from strata.main.drafting.drafter import Ask, Draft, Drafter
from strata.main.drafting.layout import head_kernels
from strata.main.drafting.options import DraftOptions

__all__ = ["Ask", "Draft", "DraftOptions", "Drafter", "head_kernels"]

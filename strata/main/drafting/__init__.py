"""Guessing the tokens that come next, so that one window can verify several. No guess can change the output."""

from strata.main.drafting.drafter import Ask, Draft, Drafter
from strata.main.drafting.layout import head_bytes, head_kernels
from strata.main.drafting.options import DraftOptions

__all__ = ["Ask", "Draft", "DraftOptions", "Drafter", "head_bytes", "head_kernels"]

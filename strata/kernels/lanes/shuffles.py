"""For NVIDIA alone: instructions that work on the bytes and bits of a lane's own words."""

from llvmlite import ir

from strata.kernels.backends import BACKEND
from strata.kernels.backends.base import I32, call
from strata.kernels.backends.gpu import NvidiaBackend
from strata.kernels.lanes.values import INTS, Operand, primitive, unified


@primitive
def permute(b: ir.IRBuilder, first: Operand, second: Operand, selector: Operand) -> Operand:
    """Four of the two words' eight bytes, by the selector's low nibbles. Adding 8 to one gives eight of its top bit."""
    assert isinstance(BACKEND, NvidiaBackend)
    return Operand(INTS, BACKEND.permute(b, *unified(b, first, second, selector, per_lane=True)[1]))


@primitive
def count_bits(b: ir.IRBuilder, word: Operand) -> Operand:
    return Operand(INTS, call(b, "llvm.ctpop.i32", I32, word.value))

"""For NVIDIA alone, from Ampere on: the two teams of a warp working as one, on its matrix unit."""

from llvmlite import ir

from strata.kernels.forms.form import I32, VOID, call
from strata.kernels.lanes.values import Operand, primitive

_TILE_DOT = "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {$0, $1, $2, $3}, {$4, $5}, {$6}, {$7, $8, $9, $10};"


@primitive
def warp_barrier(b: ir.IRBuilder) -> None:
    call(b, "llvm.nvvm.bar.warp.sync", VOID, I32(-1))


@primitive
def add_tile_dot(b: ir.IRBuilder, sums: Operand, upper: Operand, lower: Operand, x: Operand) -> None:
    """Adds the exact product of 16 rows and 8 columns, of 16 signed bytes each, to four uniform registers.

    Lane 4g + q of the warp gives word q of rows g and g + 8 and of column g. Its sums are row g's with columns 2q and
    2q + 1, then row g + 8's. The whole warp must call this together.
    """
    places = [b.gep(sums.value, [I32(index)]) for index in range(4)]
    signature = ir.FunctionType(ir.LiteralStructType([I32] * 4), [I32] * 7)
    instruction = ir.InlineAsm(signature, _TILE_DOT, "=r,=r,=r,=r,r,r,r,r,r,r,r")
    operands = [upper.value, lower.value, x.value, *map(b.load, places)]
    result = b.call(instruction, operands, attrs=("convergent", "nounwind", "readnone"))
    for index, place in enumerate(places):
        b.store(b.extract_value(result, index), place)

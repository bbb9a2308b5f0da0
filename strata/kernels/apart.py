"""What attention adds to the lane vocabulary: lanes that go their own ways through memory, and in good time."""

from llvmlite import ir

from strata.kernels.forms import FORM
from strata.kernels.forms.form import I32
from strata.kernels.lanes.values import FLOATS, INT, Operand, narrowed, primitive
from strata.kernels.sizes import LANES


@primitive
def own_lane(b: ir.IRBuilder) -> Operand:
    """For a GPU alone: the lane's number as an Int, so that each lane can work out a pointer of its own."""
    assert FORM.is_gpu
    return Operand(INT, FORM.lane(b))


@primitive
def load_codes(b: ir.IRBuilder, pointer: Operand, index: Operand) -> Operand:
    """Lane i gets signed byte `index + i`, as a float."""
    codes = b.load(FORM.lanes_at(b, b.gep(pointer.value, [narrowed(b, index).value], inbounds=True)), align=1)
    return Operand(FLOATS, b.sitofp(b.sext(codes, FORM.lanes(I32)), FLOATS.llvm))


@primitive
def tally(b: ir.IRBuilder, bins: Operand, indexes: Operand) -> None:
    """Each lane adds 1 to its word of `bins`, which are shared. Other lanes and teams may choose the same word."""
    if FORM.is_gpu:
        b.atomic_rmw("add", b.gep(bins.value, [indexes.value]), I32(1), "monotonic")
        return
    for lane in range(LANES):
        word = b.gep(bins.value, [b.extract_element(indexes.value, I32(lane))])
        b.store(b.add(b.load(word), I32(1)), word)


@primitive
def pin_loads(b: ir.IRBuilder) -> None:
    """Keeps the loads above in flight together. A GPU's compiler would move each down to its use, to save registers."""
    FORM.barrier(b, whole_group=False)

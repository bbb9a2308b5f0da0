"""Operators, conversions and cross-lane sums. Every float operation rounds once, as IEEE 754 says."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from strata.kernels.backends import BACKEND
from strata.kernels.backends.base import F16, F32, I16, I32, call, constant
from strata.kernels.backends.gpu import GpuBackend
from strata.kernels.lanes.values import (
    FLOATS,
    INTS,
    MASK,
    Number,
    Operand,
    define,
    narrowed,
    number,
    primitive,
    unified,
)

# A float whose last place is 1, and stays so when any integer of less than 22 bits is added.
DOT_BIAS, DOT_BIAS_BITS = 1.5 * 2**23, 0x4B400000

_MIXED = (Number, Number), (Number, types.Number), (types.Number, Number)


def _define_operator(name: str, on_ints: str | None, on_floats: str | None) -> None:
    def emit(b: ir.IRBuilder, *operands: Operand) -> Operand:
        kind, values = unified(b, *operands)
        return Operand(kind, getattr(b, str(on_floats if kind.scalar == F32 else on_ints))(*values))

    for spelling in (f"__{name}__", f"__i{name}__"):
        define(getattr(operator, spelling), emit, *_MIXED)


def _compare(b: ir.IRBuilder, symbol: str, left: ir.Value, right: ir.Value) -> ir.Value:
    is_float = getattr(left.type, "element", left.type) == F32
    return (b.fcmp_ordered if is_float else b.icmp_signed)(symbol, left, right)


def _define_comparison(name: str, symbol: str) -> None:
    def emit(b: ir.IRBuilder, *operands: Operand) -> Operand:
        kind, values = unified(b, *operands)
        return Operand(MASK if kind.per_lane else types.boolean, _compare(b, symbol, *values))

    define(getattr(operator, name), emit, *_MIXED)


# `//`, `%` and `>>` take their integers as unsigned.
for _operator in (
    ("add", "add", "fadd"),
    ("sub", "sub", "fsub"),
    ("mul", "mul", "fmul"),
    ("truediv", None, "fdiv"),
    ("floordiv", "udiv", None),
    ("mod", "urem", None),
    ("and", "and_", None),
    ("or", "or_", None),
    ("xor", "xor", None),
    ("lshift", "shl", None),
    ("rshift", "lshr", None),
):
    _define_operator(*_operator)
for _comparison in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_comparison(*_comparison)
define(operator.neg, lambda b, x: Operand(x.kind, b.fsub(constant(x.kind.llvm, -0.0), x.value)), (Number,))


def _extreme(b: ir.IRBuilder, symbol: str, left: ir.Value, right: ir.Value) -> ir.Value:
    return b.select(_compare(b, symbol, left, right), left, right)


def _intrinsic(b: ir.IRBuilder, name: str, *operands: Operand) -> Operand:
    kind, values = unified(b, *operands)
    suffix = "v16f32" if isinstance(kind.llvm, ir.VectorType) else "f32"
    return Operand(kind, call(b, f"llvm.{name}.{suffix}", kind.llvm, *values))


def _converted(b: ir.IRBuilder, x: Operand, instruction: str, scalar: ir.Type) -> Operand:
    x = narrowed(b, x)
    kind = number(scalar, x.kind.per_lane)
    return Operand(kind, getattr(b, instruction)(x.value, kind.llvm))


def _across(b: ir.IRBuilder, x: Operand, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> Operand:
    value = x.value
    for distance in (8, 4, 2, 1):
        value = combine(value, BACKEND.swap(b, value, distance))
    return Operand(number(x.kind.scalar, False), BACKEND.first(b, value))


@primitive
def uniform(b: ir.IRBuilder, x: Operand) -> Operand:
    """A Python constant as an Int or a Float."""
    return narrowed(b, x)


@primitive
def spread(b: ir.IRBuilder, x: Operand) -> Operand:
    """Broadcast `x` to every lane."""
    kind, (value,) = unified(b, x, per_lane=True)
    return Operand(kind, value)


@primitive
def own(b: ir.IRBuilder, x: Operand) -> Operand:
    """For a GPU alone: the lane's value as an Int or a Float, so that each lane can work out a pointer of its own."""
    assert BACKEND.is_gpu
    return Operand(number(x.kind.scalar, False), x.value)


@primitive
def where(b: ir.IRBuilder, condition: Operand, yes: Operand, no: Operand) -> Operand:
    if yes.kind == MASK:
        return Operand(MASK, b.select(condition.value, yes.value, no.value))
    kind, values = unified(b, yes, no, per_lane=condition.kind == MASK)
    return Operand(kind, b.select(condition.value, *values))


@primitive
def minimum(b: ir.IRBuilder, x: Operand, y: Operand) -> Operand:
    """The lesser, or `y` if either is NaN."""
    kind, values = unified(b, x, y)
    return Operand(kind, _extreme(b, "<", *values))


@primitive
def maximum(b: ir.IRBuilder, x: Operand, y: Operand) -> Operand:
    """The greater, or `y` if either is NaN."""
    kind, values = unified(b, x, y)
    return Operand(kind, _extreme(b, ">", *values))


@primitive
def fma(b: ir.IRBuilder, x: Operand, y: Operand, z: Operand) -> Operand:
    """x * y + z, rounded once. Nothing else is ever fused."""
    return _intrinsic(b, "fma", x, y, z)


@primitive
def sqrt(b: ir.IRBuilder, x: Operand) -> Operand:
    return _intrinsic(b, "sqrt", x)


@primitive
def to_float(b: ir.IRBuilder, x: Operand) -> Operand:
    return _converted(b, x, "sitofp", F32)


@primitive
def to_int(b: ir.IRBuilder, x: Operand) -> Operand:
    """Rounds toward zero; `x` must fit."""
    return _converted(b, x, "fptosi", I32)


@primitive
def float_of_bits(b: ir.IRBuilder, x: Operand) -> Operand:
    return _converted(b, x, "bitcast", F32)


@primitive
def bits_of(b: ir.IRBuilder, x: Operand) -> Operand:
    return _converted(b, x, "bitcast", I32)


@primitive
def float_of_half(b: ir.IRBuilder, x: Operand) -> Operand:
    """The fp16 value in each lane's low 16 bits."""
    return Operand(FLOATS, b.fpext(b.bitcast(b.trunc(x.value, BACKEND.lanes(I16)), BACKEND.lanes(F16)), FLOATS.llvm))


@primitive
def signed_byte(b: ir.IRBuilder, word: Operand, index: Operand) -> Operand:
    """Byte `index` of a word, counted from the lowest, with its sign."""
    kind, (value, j) = unified(b, word, index)
    shift = b.sub(constant(kind.llvm, 24), b.mul(j, constant(kind.llvm, 8)))
    return Operand(kind, b.ashr(b.shl(value, shift), constant(kind.llvm, 24)))


@primitive
def swap(b: ir.IRBuilder, x: Operand, distance: Operand) -> Operand:
    """The value of the lane whose number is this one's xor the constant `distance`."""
    return Operand(x.kind, BACKEND.swap(b, x.value, distance.literal))


@primitive
def swap_in_step(b: ir.IRBuilder, x: Operand, distance: Operand) -> Operand:
    """For a GPU alone: a quicker `swap`, which an even number of teams, the whole group, must reach together."""
    assert isinstance(BACKEND, GpuBackend)
    return Operand(x.kind, BACKEND.swap_in_step(b, x.value, distance.literal))


@primitive
def sum_across(b: ir.IRBuilder, x: Operand) -> Operand:
    """The sum over the lanes, as a tree: lanes 8 apart first, then 4, 2 and 1."""
    return _across(b, x, b.fadd if x.kind.scalar == F32 else b.add)


@primitive
def max_across(b: ir.IRBuilder, x: Operand) -> Operand:
    return _across(b, x, lambda left, right: _extreme(b, ">", left, right))


@primitive
def dot(
    b: ir.IRBuilder, codes: Operand, x: Operand, x_sum: Operand, num_words: Operand, bits: Operand, centre: Operand
) -> Operand:
    """DOT_BIAS + the exact product of each lane's byte codes, less `centre`, with uniform bytes in -127..127.

    `codes` are registers, and `x` is 16-byte aligned and adds up to `x_sum`. Codes of 8 `bits` are signed; narrower
    ones are not. The integers are added to the bias's own bits, so the float needs no conversion.
    """
    indexes, middle = [I32(index) for index in range(num_words.literal)], centre.literal
    words = [b.load(b.gep(codes.value, [index])) for index in indexes]
    if bits.literal == 8 and BACKEND.has_unsigned_codes:
        words, middle = [b.xor(word, constant(word.type, 0x80808080)) for word in words], middle + 128
    start = BACKEND.spread(b, b.sub(I32(DOT_BIAS_BITS), b.mul(x_sum.value, I32(middle))))
    total = BACKEND.dot(b, start, words, [BACKEND.load_packed(b, x.value, i) for i in indexes], bits.literal)
    return Operand(FLOATS, b.bitcast(total, FLOATS.llvm))


@primitive
def scaled_dot(b: ir.IRBuilder, biased: Operand, scale: Operand) -> Operand:
    """(`biased` - DOT_BIAS) * scale, rounded once. The bias's product with a scale of up to 22 bits is exact."""
    surplus = Operand(scale.kind, b.fmul(scale.value, constant(scale.kind.llvm, -DOT_BIAS)))
    return _intrinsic(b, "fma", biased, scale, surplus)


def nibble_table(table: Sequence[int]) -> Any:
    """A primitive that maps a word's low nibbles and its high nibbles to two words of the table's 16 signed bytes."""

    def look_up(b: ir.IRBuilder, word: Operand) -> Operand:
        pair = ir.Constant(ir.ArrayType(INTS.llvm, 2), ir.Undefined)
        for index, found in enumerate(BACKEND.look_up(b, word.value, table)):
            pair = b.insert_value(pair, found, index)
        return Operand(types.UniTuple(INTS, 2), pair)

    return primitive(look_up)

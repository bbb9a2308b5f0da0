"""The formats that store indexes into a grid of 4 or 8 magnitudes, with signs apart.

`strata.kernels.formats.signs` says what an entry of `grid` is on each target. IQ1's entries are nibbles on all.
"""

from numba_dpex import device_func

from strata.kernels.formats.fields import Affine, half_at, scaled, word, word_at
from strata.kernels.formats.signs import make_entries, wide_index
from strata.kernels.lanes import Bytes, Floats, Int, Ints, Registers, Words, float_of_half, to_float

_iq2_even, _iq2_s = make_entries((8, 25, 43), 8, even=True), make_entries((8, 25, 43), 8, even=False)
_iq3_xxs = make_entries((4, 12, 20, 28, 36, 44, 52, 62), 4, even=True)
_iq3_s = make_entries((1, 3, 5, 7, 9, 11, 13, 15), 4, even=False)


@device_func
def _iq1(ranks: Ints, is_lowered: Ints) -> tuple[Ints, Ints]:
    """The ranks stand for -1, 0 and 1, shifted by an eighth up or down. The codes count eighths."""
    lowest = 0x79797979 - is_lowered * 0x02020202
    return (ranks << 3 & 0x18181818) + lowest ^ 0x80808080, (ranks >> 1 & 0x18181818) + lowest ^ 0x80808080


@device_func
def _odd_multiple(d: Floats, level: Ints) -> Floats:
    return d * to_float(2 * level + 1)


@device_func
def _two_scales(d: Floats, first: Ints, second: Ints) -> Affine:
    return scaled(_odd_multiple(d, first), _odd_multiple(d, second))


@device_func
def decode_iq2_xxs(block: Bytes, part: Int, codes: Registers, grid: Words) -> Affine:
    indexes, rest = word(block, 2 * part), word(block, 2 * part + 1)
    for j in range(4):
        index = indexes >> 8 * j & 255
        codes[2 * j], codes[2 * j + 1] = _iq2_even(grid, index, index, rest >> 7 * j)
    return _two_scales(half_at(block, 64) * 0.125, rest >> 28, rest >> 28)


@device_func
def decode_iq2_xs(block: Bytes, part: Int, codes: Registers, grid: Words) -> Affine:
    for j in range(4):
        entry = word(block, 2 * part + j // 2) >> j % 2 * 16
        codes[2 * j], codes[2 * j + 1] = _iq2_even(grid, entry & 511, entry & 511, entry >> 9)
    levels = word_at(block, 64 + part // 4 * 4) >> part % 4 * 8
    return _two_scales(half_at(block, 72) * 0.125, levels & 15, levels >> 4 & 15)


@device_func
def decode_iq2_s(block: Bytes, part: Int, codes: Registers, grid: Words) -> Affine:
    low, signs, high = word(block, part), word(block, 8 + part), word(block, 16 + part // 4) >> part % 4 * 8
    for j in range(4):
        index = wide_index(low, high, j, 2)
        codes[2 * j], codes[2 * j + 1] = _iq2_s(grid, index, index, signs >> 8 * j)
    levels = word(block, 18 + part // 4) >> part % 4 * 8
    return _two_scales(half_at(block, 80) * 0.125, levels & 15, levels >> 4 & 15)


@device_func
def decode_iq3_xxs(block: Bytes, part: Int, codes: Registers, grid: Words) -> Affine:
    rest = word(block, 16 + part)
    for j in range(4):
        indexes = word(block, 2 * part + j // 2) >> j % 2 * 16
        codes[2 * j], codes[2 * j + 1] = _iq3_xxs(grid, indexes & 255, indexes >> 8 & 255, rest >> 7 * j)
    return _two_scales(half_at(block, 96) * 0.25, rest >> 28, rest >> 28)


@device_func
def decode_iq3_s(block: Bytes, part: Int, codes: Registers, grid: Words) -> Affine:
    signs, high = word(block, 16 + part), word_at(block, 96 + part // 4 * 4) >> part % 4 * 8
    for j in range(4):
        low, ninths = word(block, 2 * part + j // 2), high >> j // 2 * 4
        first, second = wide_index(low, ninths, j % 2 * 2, 1), wide_index(low, ninths, j % 2 * 2 + 1, 1)
        codes[2 * j], codes[2 * j + 1] = _iq3_s(grid, first, second, signs >> 8 * j)
    level = word_at(block, 104) >> part * 4 & 15
    return _two_scales(half_at(block, 108), level, level)


@device_func
def decode_iq1_s(block: Bytes, part: Int, codes: Registers, grid: Words) -> Affine:
    low, rest = word(block, part), word(block, 8 + part // 2) >> part % 2 * 16
    for j in range(4):
        codes[2 * j], codes[2 * j + 1] = _iq1(grid[low >> 8 * j & 255 | (rest >> 3 * j & 7) << 8], rest >> 15 & 1)
    return _two_scales(half_at(block, 48) * 0.125, rest >> 12 & 7, rest >> 12 & 7)


@device_func
def decode_iq1_m(block: Bytes, part: Int, codes: Registers, grid: Words) -> Affine:
    low, rest = word(block, part), word(block, 8 + part // 2) >> part % 2 * 16
    for j in range(4):
        is_lowered = rest >> 4 * j + 3 & 1
        codes[2 * j], codes[2 * j + 1] = _iq1(grid[low >> 8 * j & 255 | (rest >> 4 * j & 7) << 8], is_lowered)
    # The block's half-precision scale is spread over the top nibbles of four shorts of 3-bit scales.
    first, second = word_at(block, 48), word_at(block, 52)
    d = float_of_half(first >> 12 & 0xF | first >> 24 & 0xF0 | second >> 4 & 0xF00 | second >> 16 & 0xF000)
    levels = word_at(block, 48 + part // 4 * 4) >> part // 2 % 2 * 16 + part % 2 * 6
    return _two_scales(d * 0.125, levels & 7, levels >> 3 & 7)

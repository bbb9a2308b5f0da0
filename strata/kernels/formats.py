"""One decoder for each quantization format, shared by every matrix routine.

A tile is 16 rows, one to a lane. Each of its blocks is stored as the rows' whole 16-byte pieces, interleaved, then
their remaining words and halves, lane by lane. `strata.model.layout` has the order of each format's fields.

`decode(block, part, codes)` unpacks the `part`th 32 values of a block into eight words of byte codes. It returns a
scale and an offset for the first 16 values, then for the last 16: value = scale * code + offset.
"""

from typing import Any, NamedTuple

from numba_dpex import device_func

from strata.kernels.lanes import (
    Bytes,
    Float,
    Floats,
    Int,
    Ints,
    Registers,
    as_halves,
    as_words,
    float_of_half,
    load,
    load_interleaved,
    nibble_table,
    signed_byte,
    to_float,
    uniform,
)
from strata.kernels.sizes import LANES

Affine = tuple[Floats, Floats, Floats, Floats]

_NIBBLES = 0x0F0F0F0F
_iq4_levels = nibble_table((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))


@device_func
def _word(block: Bytes, index: Int) -> Ints:
    return load_interleaved(as_words(block), index)


@device_func
def _word_at(block: Bytes, byte: Int) -> Ints:
    return load(as_words(block + byte * LANES), 0)


@device_func
def _half_at(block: Bytes, byte: Int) -> Floats:
    return load(as_halves(block + byte * LANES), 0)


@device_func
def _moved(word: Ints, source: Int, target: Int) -> Ints:
    """`word` shifted so that bit `source` lands on bit `target`."""
    return word >> (source - target) if source >= target else word << (target - source)


@device_func
def _decode_q8_0(block: Bytes, part: Int, codes: Registers) -> Affine:
    for j in range(8):
        codes[j] = _word(block, j)
    return _centred(_half_at(block, 32), uniform(0.0))


@device_func
def _unpack_nibbles(block: Bytes, codes: Registers) -> None:
    for j in range(4):
        codes[j] = _word(block, j) & _NIBBLES
        codes[j + 4] = _word(block, j) >> 4 & _NIBBLES


@device_func
def _unpack_five_bits(block: Bytes, codes: Registers) -> None:
    _unpack_nibbles(block, codes)
    for j in range(8):
        codes[j] |= _bit_in_each_byte(_word_at(block, 16) >> 4 * j) << 4


@device_func
def _bit_in_each_byte(bits: Ints) -> Ints:
    """Bits 0 to 3 as the lowest bits of bytes 0 to 3."""
    return (bits & 15) * 0x00204081 & 0x01010101


@device_func
def _centred(scale: Floats, middle: Float) -> Affine:
    return scale, scale * -middle, scale, scale * -middle


@device_func
def _scale_and_offset(halves: Ints) -> Affine:
    scale, offset = float_of_half(halves), float_of_half(halves >> 16)
    return scale, offset, scale, offset


@device_func
def _decode_q4_0(block: Bytes, part: Int, codes: Registers) -> Affine:
    _unpack_nibbles(block, codes)
    return _centred(_half_at(block, 16), uniform(8.0))


@device_func
def _decode_q4_1(block: Bytes, part: Int, codes: Registers) -> Affine:
    _unpack_nibbles(block, codes)
    return _scale_and_offset(_word_at(block, 16))


@device_func
def _decode_q5_0(block: Bytes, part: Int, codes: Registers) -> Affine:
    _unpack_five_bits(block, codes)
    return _centred(_half_at(block, 20), uniform(16.0))


@device_func
def _decode_q5_1(block: Bytes, part: Int, codes: Registers) -> Affine:
    _unpack_five_bits(block, codes)
    return _scale_and_offset(_word_at(block, 20))


@device_func
def _decode_iq4_nl(block: Bytes, part: Int, codes: Registers) -> Affine:
    for j in range(4):
        codes[j], codes[j + 4] = _iq4_levels(_word(block, j))
    return _centred(_half_at(block, 16), uniform(0.0))


@device_func
def _decode_q2_k(block: Bytes, part: Int, codes: Registers) -> Affine:
    for j in range(8):
        codes[j] = _word(block, 4 + part // 4 * 8 + j) >> part % 4 * 2 & 0x03030303
    levels = _word(block, part // 2) >> part % 2 * 16
    d, d_min = float_of_half(_word_at(block, 80)), -float_of_half(_word_at(block, 80) >> 16)
    first, second = d * to_float(levels & 15), d * to_float(levels >> 8 & 15)
    return first, d_min * to_float(levels >> 4 & 15), second, d_min * to_float(levels >> 12 & 15)


@device_func
def _decode_q3_k(block: Bytes, part: Int, codes: Registers) -> Affine:
    for j in range(8):
        low = _word(block, 8 + part // 4 * 8 + j) >> part % 4 * 2 & 0x03030303
        codes[j] = low | _moved(_word(block, j), part, 2) & 0x04040404
    low_bits = _word_at(block, 96 + part // 2 % 2 * 4) >> part // 4 * 4 & _NIBBLES
    levels = (low_bits | (_word_at(block, 104) >> part // 2 * 2 & 0x03030303) << 4) >> part % 2 * 16
    first = _half_at(block, 108) * to_float((levels & 63) - 32)
    second = _half_at(block, 108) * to_float((levels >> 8 & 63) - 32)
    return first, first * -4.0, second, second * -4.0


@device_func
def _k_affine(block: Bytes, part: Int) -> Affine:
    """Q4_K and Q5_K begin with two halves, which multiply eight 6-bit scales and eight 6-bit minimums."""
    scales, minimums = _word(block, 1), _word(block, 2)
    if part >= 4:
        scales = _word(block, 3) & _NIBBLES | scales >> 2 & 0x30303030
        minimums = _word(block, 3) >> 4 & _NIBBLES | minimums >> 2 & 0x30303030
    shift = part % 4 * 8
    scale = float_of_half(_word(block, 0)) * to_float(scales >> shift & 63)
    offset = -float_of_half(_word(block, 0) >> 16) * to_float(minimums >> shift & 63)
    return scale, offset, scale, offset


@device_func
def _decode_q4_k(block: Bytes, part: Int, codes: Registers) -> Affine:
    for j in range(8):
        codes[j] = _word(block, 4 + part // 2 * 8 + j) >> part % 2 * 4 & _NIBBLES
    return _k_affine(block, part)


@device_func
def _decode_q5_k(block: Bytes, part: Int, codes: Registers) -> Affine:
    for j in range(8):
        low = _word(block, 12 + part // 2 * 8 + j) >> part % 2 * 4 & _NIBBLES
        codes[j] = low | _moved(_word(block, 4 + j), part, 4) & 0x10101010
    return _k_affine(block, part)


@device_func
def _decode_q6_k(block: Bytes, part: Int, codes: Registers) -> Affine:
    half, quarter = part // 4, part % 4
    for j in range(8):
        low = _word(block, half * 16 + quarter % 2 * 8 + j) >> quarter // 2 * 4 & _NIBBLES
        codes[j] = low | _moved(_word(block, 32 + half * 8 + j), quarter * 2, 4) & 0x30303030
    scales = _word(block, 48 + part // 2)
    first = _half_at(block, 208) * to_float(signed_byte(scales, part % 2 * 2))
    second = _half_at(block, 208) * to_float(signed_byte(scales, part % 2 * 2 + 1))
    return first, first * -32.0, second, second * -32.0


@device_func
def _decode_iq4_xs(block: Bytes, part: Int, codes: Registers) -> Affine:
    for j in range(4):
        codes[j], codes[j + 4] = _iq4_levels(_word(block, part * 4 + j))
    head, low = _word_at(block, 128), _word_at(block, 132)
    level = low >> part * 4 & 15 | head >> (12 + part * 2) & 0x30
    return _centred(float_of_half(head) * to_float(level - 32), uniform(0.0))


class Format(NamedTuple):
    """`bits` is the width of a code (8 means signed), and `group` values, 16 or 32, share a scale."""

    decode: Any
    block_values: int
    block_bytes: int
    bits: int
    group: int
    has_offset: bool


FORMATS = {
    "Q8_0": Format(_decode_q8_0, 32, 34, bits=8, group=32, has_offset=False),
    "Q4_0": Format(_decode_q4_0, 32, 18, bits=4, group=32, has_offset=True),
    "Q4_1": Format(_decode_q4_1, 32, 20, bits=4, group=32, has_offset=True),
    "Q5_0": Format(_decode_q5_0, 32, 22, bits=5, group=32, has_offset=True),
    "Q5_1": Format(_decode_q5_1, 32, 24, bits=5, group=32, has_offset=True),
    "IQ4_NL": Format(_decode_iq4_nl, 32, 18, bits=8, group=32, has_offset=False),
    "Q2_K": Format(_decode_q2_k, 256, 84, bits=2, group=16, has_offset=True),
    "Q3_K": Format(_decode_q3_k, 256, 110, bits=3, group=16, has_offset=True),
    "Q4_K": Format(_decode_q4_k, 256, 144, bits=4, group=32, has_offset=True),
    "Q5_K": Format(_decode_q5_k, 256, 176, bits=5, group=32, has_offset=True),
    "Q6_K": Format(_decode_q6_k, 256, 210, bits=6, group=16, has_offset=True),
    "IQ4_XS": Format(_decode_iq4_xs, 256, 136, bits=8, group=32, has_offset=False),
}

"""One decoder for each quantization format, shared by every matrix routine.

A tile is 16 rows, one to a lane. Each of its blocks is stored as the rows' whole 16-byte pieces, interleaved, then
their remaining words and halves, lane by lane; a scale that leads a block in the file trails it here.

`decode(block, part, codes)` unpacks the `part`th 32 values of a block into eight words of byte codes. It returns a
scale and an offset for the first 16 values, then for the last 16: value = scale * code + offset.
"""

from typing import Any, NamedTuple

from numba_dpex import device_func

from strata.kernels.lanes import (
    Bytes,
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
    spread,
    to_float,
)
from strata.kernels.sizes import LANES

Affine = tuple[Floats, Floats, Floats, Floats]

_NIBBLES = 0x0F0F0F0F
_iq4_levels = nibble_table((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))


@device_func
def _word(block: Bytes, index: Int) -> Ints:
    return load_interleaved(as_words(block), index)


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
    scale = _half_at(block, 32)
    return scale, spread(0.0), scale, spread(0.0)


@device_func
def _decode_q4_0(block: Bytes, part: Int, codes: Registers) -> Affine:
    for j in range(4):
        codes[j] = _word(block, j) & _NIBBLES
        codes[j + 4] = _word(block, j) >> 4 & _NIBBLES
    scale = _half_at(block, 16)
    return scale, scale * -8.0, scale, scale * -8.0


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
    head, low = load(as_words(block), 32 * LANES), load(as_words(block), 33 * LANES)
    level = low >> part * 4 & 15 | head >> (12 + part * 2) & 0x30
    scale = float_of_half(head) * to_float(level - 32)
    return scale, spread(0.0), scale, spread(0.0)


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
    "Q4_K": Format(_decode_q4_k, 256, 144, bits=4, group=32, has_offset=True),
    "Q5_K": Format(_decode_q5_k, 256, 176, bits=5, group=32, has_offset=True),
    "Q6_K": Format(_decode_q6_k, 256, 210, bits=6, group=16, has_offset=True),
    "IQ4_XS": Format(_decode_iq4_xs, 256, 136, bits=8, group=32, has_offset=False),
}

"""One decoder for each quantization format, shared by every matmul.

A tile is 16 rows, one to a lane. Each of its blocks is stored as the rows' whole 16-byte pieces, interleaved, then
their remaining words and halves, lane by lane. `strata.model.ops.repack` has the order of each format's fields.

`decode(block, part, codes, grid)` unpacks the `part`th 32 values of a block into eight words of byte codes. It
returns a scale and an offset for the first 16 values, then for the last 16: value = scale * (code - centre) + offset.
"""

from typing import Any, NamedTuple

from strata.kernels.formats import grids, k_quants, mxfp4, small_blocks
from strata.kernels.formats.fields import IQ4_GRID_WORDS
from strata.kernels.formats.signs import IQ2_ENTRY_WORDS


class Format(NamedTuple):
    """`bits` is the width of a code (8 means signed), and `group` values, 16 or 32, share a scale.

    A scale may have 22 significant bits at most. `grid_words` is the size of a GPU's grid.
    """

    decode: Any
    block_values: int
    block_bytes: int
    bits: int
    group: int
    has_offset: bool = False
    centre: int = 0
    grid_words: int = 0


FORMATS = {
    "Q8_0": Format(small_blocks.decode_q8_0, 32, 34, bits=8, group=32),
    "Q4_0": Format(small_blocks.decode_q4_0, 32, 18, bits=4, group=32, centre=8),
    "Q4_1": Format(small_blocks.decode_q4_1, 32, 20, bits=4, group=32, has_offset=True),
    "Q5_0": Format(small_blocks.decode_q5_0, 32, 22, bits=5, group=32, centre=16),
    "Q5_1": Format(small_blocks.decode_q5_1, 32, 24, bits=5, group=32, has_offset=True),
    "IQ4_NL": Format(small_blocks.decode_iq4_nl, 32, 18, bits=8, group=32, grid_words=IQ4_GRID_WORDS),
    "MXFP4": Format(mxfp4.decode_mxfp4, 32, 18, bits=8, group=32),
    "Q2_0": Format(small_blocks.decode_q2_0, 64, 18, bits=2, group=32, centre=1),
    "Q2_K": Format(k_quants.decode_q2_k, 256, 84, bits=2, group=16, has_offset=True),
    "Q3_K": Format(k_quants.decode_q3_k, 256, 110, bits=3, group=16, centre=4),
    "Q4_K": Format(k_quants.decode_q4_k, 256, 144, bits=4, group=32, has_offset=True),
    "Q5_K": Format(k_quants.decode_q5_k, 256, 176, bits=5, group=32, has_offset=True),
    "Q6_K": Format(k_quants.decode_q6_k, 256, 210, bits=6, group=16, centre=32),
    "IQ4_XS": Format(k_quants.decode_iq4_xs, 256, 136, bits=8, group=32, grid_words=IQ4_GRID_WORDS),
    "IQ1_S": Format(grids.decode_iq1_s, 256, 50, bits=8, group=32, grid_words=2048),
    "IQ1_M": Format(grids.decode_iq1_m, 256, 56, bits=8, group=16, grid_words=2048),
    "IQ2_XXS": Format(grids.decode_iq2_xxs, 256, 66, bits=8, group=32, grid_words=256 * IQ2_ENTRY_WORDS),
    "IQ2_XS": Format(grids.decode_iq2_xs, 256, 74, bits=8, group=16, grid_words=512 * IQ2_ENTRY_WORDS),
    "IQ2_S": Format(grids.decode_iq2_s, 256, 82, bits=8, group=16, grid_words=1024 * IQ2_ENTRY_WORDS),
    "IQ3_XXS": Format(grids.decode_iq3_xxs, 256, 98, bits=8, group=32, grid_words=256),
    "IQ3_S": Format(grids.decode_iq3_s, 256, 110, bits=8, group=32, grid_words=512),
}

"""RMS norm, SwiGLU and int8 quantization of a matmul's input, and the layout in which they leave it.

Rows are taken in panels. A panel holds block 0 of each of its rows, then block 1 of each, and so on, so that a matmul
kernel reads one stream. An int8 block is 32 bytes, their scale d, d times their sum, and as integers the sums of the
first 16 and of the last 16. Float rows are padded with zeros to whole blocks.
"""

from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.elementary import ROUNDER, ROUNDER_BITS, reciprocal, silu
from strata.kernels.lanes import (
    Float,
    Floats,
    Int,
    Maybe,
    Reals,
    Words,
    as_bytes,
    as_words,
    await_earlier,
    bits_of,
    float_of_bits,
    fma,
    group,
    group_barrier,
    load,
    max_across,
    maximum,
    minimum,
    num_teams,
    row_at,
    shared,
    span,
    spread,
    sqrt,
    store,
    sum_across,
    team,
    to_float,
    uniform,
    unit,
    where,
)
from strata.kernels.sizes import BLOCK, BLOCK_WORDS, LANES, MAX_TEAMS, ROW_COUNT, SEGMENT, TILE_COLUMNS, UNWANTED

SCALE, SUM, FIRST_SUM, SECOND_SUM = 8, 9, 10, 11

# Where the float and the int8 encoding go, each with the rows in its panel or UNWANTED.
Encodings = tuple[Reals, Int, Reals, Int]


@device_func
def _put_floats(out: Reals, first: Floats, second: Floats) -> None:
    store(out, 0, first)
    store(out, LANES, second)


@device_func
def _put_int8(out: Reals, first: Floats, second: Floats) -> None:
    # As integers, NaN is the greatest magnitude of all: it reaches the scale, and is not lost in rounding.
    peak = float_of_bits(max_across(maximum(bits_of(first) & 0x7FFFFFFF, bits_of(second) & 0x7FFFFFFF)))
    inverse = where(peak > 1e-30, 127.0 * reciprocal(peak), 0.0)
    first_codes = bits_of(fma(first, inverse, ROUNDER)) - ROUNDER_BITS
    second_codes = bits_of(fma(second, inverse, ROUNDER)) - ROUNDER_BITS
    store(as_bytes(out), 0, first_codes)
    store(as_bytes(out), LANES, second_codes)
    # Raised above zero, both sums fit in one word.
    sums = sum_across(first_codes + (second_codes << 16)) + 0x08000800
    scale, first_sum, second_sum = peak * (1 / 127), (sums & 0xFFFF) - 0x800, (sums >> 16) - 0x800
    out[SCALE] = scale
    out[SUM] = scale * to_float(first_sum + second_sum)
    as_words(out)[FIRST_SUM], as_words(out)[SECOND_SUM] = first_sum, second_sum


def make_block_store(encoding: str) -> Any:
    """A device function that writes 32 values as a block, at a pointer."""
    return _put_int8 if encoding == "int8" else _put_floats


def make_panel_store(encoding: str) -> Any:
    """A device function that writes 32 values as one block of one row."""
    put, words = make_block_store(encoding), BLOCK_WORDS[encoding]

    @device_func
    def write(out: Reals, row: Int, block: Int, num_blocks: Int, panel: Int, first: Floats, second: Floats) -> None:
        # Neither a window, which has one panel, nor a GEMM's input waits for a division.
        panels_before = row // TILE_COLUMNS if panel == TILE_COLUMNS else uniform(0) if row < panel else row // panel
        put(row_at(out, (panels_before * (num_blocks - 1) + block) * panel + row, words), first, second)

    return write


_put_float_block, _put_int8_block = make_panel_store("f32"), make_panel_store("int8")


@device_func
def put_block(out: Encodings, row: Int, block: Int, num_blocks: Int, first: Floats, second: Floats) -> None:
    """Write 32 values as one block of one row, in each encoding that is wanted."""
    floats, float_panel, int8s, int8_panel = out
    if float_panel != UNWANTED:
        _put_float_block(floats, row, block, num_blocks, float_panel, first, second)
    if int8_panel != UNWANTED:
        _put_int8_block(int8s, row, block, num_blocks, int8_panel, first, second)


def norm() -> Any:
    """Encode rms(x; gain) for rows of `hidden_size` values. One group takes a row, and a team one segment's squares."""
    room = MAX_TEAMS * LANES

    @kernel
    def norm(
        rows: Words,
        x: Reals,
        gain: Reals,
        hidden_size: Int,
        epsilon: Float,
        floats: Maybe[Reals],
        float_panel: Int,
        int8s: Maybe[Reals],
        int8_panel: Int,
    ) -> None:
        row, num_blocks = group(), (hidden_size + BLOCK - 1) // BLOCK
        if row >= rows[ROW_COUNT]:
            return
        values, parts, squares = row_at(x, row, num_blocks * BLOCK), shared(room), spread(0.0)
        for start in span(0, hidden_size, num_teams() * SEGMENT):
            mine, part = start + team() * SEGMENT, spread(0.0)
            for i in span(mine, minimum(mine + SEGMENT, num_blocks * BLOCK), BLOCK):
                first, second = load(values, i), load(values, i + LANES)
                part = fma(second, second, fma(first, first, part))
            store(parts, team() * LANES, part)
            group_barrier()
            for other in span(num_teams()):
                squares += load(parts, other * LANES)
            group_barrier()
        scale = 1.0 / sqrt(sum_across(squares) / to_float(hidden_size) + epsilon)
        for block in span(team(), num_blocks, num_teams()):
            i = block * BLOCK
            first = load(values, i) * scale * load(gain, i)
            second = load(values, i + LANES) * scale * load(gain, i + LANES)
            put_block((floats, float_panel, int8s, int8_panel), row, block, num_blocks, first, second)

    return norm


@device_func
def _unchanged(x: Reals, i: Int, count: Int) -> Floats:
    return load(x, i)


@device_func
def _swiglu(x: Reals, i: Int, count: Int) -> Floats:
    return silu(load(x, i)) * load(x, count + i)


def encode(function: str) -> Any:
    """Encode x ("none"), or silu(gate) * up where a row of x begins [gate ; up] ("swiglu").

    One team takes `step` blocks of a row.
    """
    value = {"none": _unchanged, "swiglu": _swiglu}[function]

    @kernel
    def encode(
        rows: Words,
        x: Reals,
        x_stride: Int,
        num_blocks: Int,
        step: Int,
        floats: Maybe[Reals],
        float_panel: Int,
        int8s: Maybe[Reals],
        int8_panel: Int,
    ) -> None:
        steps, count = (num_blocks + step - 1) // step, num_blocks * BLOCK
        row, start = unit() // steps, unit() % steps * step
        await_earlier()
        if row >= rows[ROW_COUNT]:
            return
        mine = row_at(x, row, x_stride)
        for block in span(start, minimum(start + step, num_blocks)):
            first, second = value(mine, block * BLOCK, count), value(mine, block * BLOCK + LANES, count)
            put_block((floats, float_panel, int8s, int8_panel), row, block, num_blocks, first, second)

    return encode

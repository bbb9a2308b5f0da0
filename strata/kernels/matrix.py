"""The matrix product, for any weight type and any number of columns.

A group takes a few tiles of 16 weight rows and one panel of columns. Its teams take a segment of the rows each, and
the segments' sums are added in order, so neither the tiling nor the number of teams can change a bit of the result.
"""

from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.activations import FIRST_SUM, SCALE, SECOND_SUM, SUM
from strata.kernels.formats import FORMATS
from strata.kernels.lanes import (
    IS_GPU,
    Bytes,
    Int,
    Reals,
    Registers,
    Words,
    as_bfloats,
    as_halves,
    as_reals,
    as_words,
    dot,
    float_registers,
    fma,
    group,
    group_barrier,
    int_registers,
    load,
    load_interleaved,
    load_packed,
    minimum,
    num_teams,
    prefetch,
    row_at,
    shared,
    span,
    store,
    team,
    to_float,
    uniform,
)
from strata.kernels.sizes import BLOCK, BLOCK_WORDS, LANES, PREFETCH_BYTES, ROW_COUNT, SEGMENT

_SEGMENT_BLOCKS = SEGMENT // BLOCK
_FLOAT_TYPES = {"F32": (as_reals, 4), "F16": (as_halves, 2), "BF16": (as_bfloats, 2)}
_CACHE_LINE = 64


def _quantized_segment(weight_type: str, tiles: int, columns: int, rolled: bool) -> tuple[Any, int]:
    decode, block_values, block_bytes, bits, scale_group, has_offset = FORMATS[weight_type]
    parts, x_words, words = block_values // BLOCK, BLOCK_WORDS["int8"], scale_group // 4
    tile_block_bytes = LANES * block_bytes
    part_bytes = tile_block_bytes // parts
    whole_segments = block_values == SEGMENT
    step_bytes = 0 if whole_segments else tile_block_bytes
    first_sum = SUM if scale_group == BLOCK else FIRST_SUM
    each_column = span if rolled else range

    @device_func
    def add_block(sums: Registers, stored: Bytes, part: Int, grid: Words, x: Reals, live: Int) -> None:
        for line in range(0, part_bytes, _CACHE_LINE):
            prefetch(stored, PREFETCH_BYTES + part * part_bytes + line)
        codes = int_registers(8)
        scale, offset, second_scale, second_offset = decode(stored, part, codes, grid)
        for column in each_column(live if rolled else columns):
            block = x + column * x_words
            d = load_packed(block, SCALE)
            total = fma(to_float(dot(codes, as_words(block), words, bits)), scale * d, sums[column])
            if has_offset:
                total = fma(offset, load_packed(block, first_sum), total)
            if scale_group < BLOCK:
                total = fma(to_float(dot(codes + 4, as_words(block + 4), words, bits)), second_scale * d, total)
                total = fma(second_offset, load_packed(block, SECOND_SUM), total)
            sums[column] = total

    @device_func
    def add_tiles(
        sums: Registers, weights: Bytes, stride: Int, i: Int, grid: Words, x: Reals, panel: Int, live: Int
    ) -> None:
        for tile in range(tiles):
            stored = weights + (stride * tile + i // parts * step_bytes)
            add_block(sums + tile * columns, stored, i % parts, grid, x + panel * (i * x_words), live)

    @device_func
    def add_segment(
        sums: Registers, weights: Bytes, stride: Int, grid: Words, x: Reals, panel: Int, count: Int, live: Int
    ) -> None:
        # Unrolling puts all of a GPU lane's loads in flight at once. On a CPU it would only spill registers.
        if IS_GPU and (whole_segments or count == _SEGMENT_BLOCKS):
            for i in range(_SEGMENT_BLOCKS):
                add_tiles(sums, weights, stride, i, grid, x, panel, live)
        else:
            for j in span(count):
                add_tiles(sums, weights, stride, j, grid, x, panel, live)

    return add_segment, part_bytes


def _float_segment(weight_type: str, tiles: int, columns: int) -> tuple[Any, int]:
    as_elements, element_bytes = _FLOAT_TYPES[weight_type]
    step = 8
    step_bytes = step * LANES * element_bytes

    @device_func
    def add_segment(
        sums: Registers, weights: Bytes, stride: Int, grid: Words, x: Reals, panel: Int, count: Int, live: Int
    ) -> None:
        for i in span(count * (BLOCK // step)):
            values = x + (i // (BLOCK // step) * panel * BLOCK + i % (BLOCK // step) * step)
            for tile in range(tiles):
                stored = weights + (stride * tile + i * step_bytes)
                for line in range(0, step_bytes, _CACHE_LINE):
                    prefetch(stored, PREFETCH_BYTES + line)
                for k in range(step):
                    weight = load_interleaved(as_elements(stored), k)
                    for column in range(columns):
                        n = tile * columns + column
                        sums[n] = fma(weight, load_packed(values, column * BLOCK + k), sums[n])

    return add_segment, BLOCK * LANES * element_bytes


def product(weight_type: str, tiles: int, columns: int, rolled: bool, max_teams: int) -> Any:
    """y[row, :] = weights @ x[row] + bias if `has_bias`, + y[row, :] if `accumulate`.

    `weights` has whole groups of `tiles` tiles, of which the first `num_tiles` are written, and `x` is in panels of
    `columns` rows. A `rolled` kernel loops over just the live columns, and takes panels of any size up to that.
    """
    is_float = weight_type in _FLOAT_TYPES
    add_segment, block_bytes = (
        _float_segment(weight_type, tiles, columns)
        if is_float
        else _quantized_segment(weight_type, tiles, columns, rolled)
    )
    x_words = BLOCK_WORDS["f32" if is_float else "int8"]
    num_sums = tiles * columns
    totals_room, parts_room = num_sums * LANES, max_teams * num_sums * LANES
    each_sum = span if rolled else range

    @kernel
    def product(
        rows: Words,
        weights: Bytes,
        grid: Words,
        x: Reals,
        bias: Reals,
        y: Reals,
        y_stride: Int,
        num_tiles: Int,
        num_blocks: Int,
        panel_rows: Int,
        num_panels: Int,
        has_bias: Int,
        accumulate: Int,
    ) -> None:
        panel = panel_rows if rolled else uniform(columns)
        first_tile, first_row = group() // num_panels * tiles, group() % num_panels * panel
        live = minimum(rows[ROW_COUNT] - first_row, panel)
        if live <= 0:
            return
        stride = num_blocks * block_bytes
        tile_weights, panel_x = row_at(weights, first_tile, stride), row_at(x, first_row, num_blocks * x_words)
        sums, parts, totals = float_registers(num_sums), shared(parts_room), shared(totals_room)
        live_sums = live if rolled else uniform(num_sums)

        for n in span(team(), live_sums, num_teams()):
            store(totals, n * LANES, 0.0)
        for start in span(0, num_blocks, num_teams() * _SEGMENT_BLOCKS):
            block = start + team() * _SEGMENT_BLOCKS
            if block < num_blocks:
                for i in each_sum(live if rolled else num_sums):
                    sums[i] = 0.0
                count = minimum(num_blocks - block, _SEGMENT_BLOCKS)
                segment_x = panel_x + block * panel * x_words
                add_segment(sums, tile_weights + block * block_bytes, stride, grid, segment_x, panel, count, live)
                for i in each_sum(live if rolled else num_sums):
                    store(parts, (team() * num_sums + i) * LANES, sums[i])
            group_barrier()
            num_parts = minimum((num_blocks - start + _SEGMENT_BLOCKS - 1) // _SEGMENT_BLOCKS, num_teams())
            for n in span(team(), live_sums, num_teams()):
                total = load(totals, n * LANES)
                for other in span(num_parts):
                    total += load(parts, (other * num_sums + n) * LANES)
                store(totals, n * LANES, total)
            group_barrier()

        for n in span(team(), live_sums, num_teams()):
            tile, column = first_tile + n // columns, n % columns
            if tile < num_tiles and column < live:
                out, total = row_at(y, first_row + column, y_stride), load(totals, n * LANES)
                if has_bias != 0:
                    total += load(bias, tile * LANES)
                if accumulate != 0:
                    total += load(out, tile * LANES)
                store(out, tile * LANES, total)

    return product

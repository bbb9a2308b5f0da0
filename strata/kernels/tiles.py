"""Quantized products of many columns on NVIDIA's matrix units. The sums are those of `matrix`, bit for bit.

A group of 16 teams takes 256 weight rows and up to 32 columns. Each lane decodes its own row into shared memory, in
the form of an int8 block of activations, and its warp then multiplies those 32 rows by all the columns.
"""

from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.activations import FIRST_SUM, SCALE, SECOND_SUM, SUM
from strata.kernels.elementary import ROUNDER, ROUNDER_BITS
from strata.kernels.formats import FORMATS
from strata.kernels.lanes import (
    Bytes,
    Int,
    Reals,
    Registers,
    Shared,
    Words,
    as_words,
    float_of_bits,
    float_registers,
    fma,
    group,
    group_barrier,
    int_registers,
    lane,
    load_packed,
    minimum,
    own,
    request_weights,
    row_at,
    shared,
    span,
    team,
    uniform_registers,
)
from strata.kernels.lanes.warps import add_tile_dot, warp_barrier
from strata.kernels.segments import SEGMENT_BLOCKS, grid_stager
from strata.kernels.sizes import (
    BLOCK,
    BLOCK_WORDS,
    JOB_COUNT,
    JOB_EXPERT,
    JOB_SIZE,
    JOB_START,
    JOB_WORDS,
    LANES,
    MAX_TEAMS,
    ROW_COUNT,
    SEGMENT,
    TILE_COLUMNS,
)

_WORDS, _WARP = BLOCK_WORDS["int8"], 2 * LANES
_ROOM = MAX_TEAMS * LANES * _WORDS
# A lane's sums are (8 columns, 4 rows). Those are the columns 8a + 2q + b and the rows 8r + g of lane 4g + q.
_COLUMNS, _ROWS = 8, 4
_NUM_SUMS = _COLUMNS * _ROWS


@device_func
def _item() -> Int:
    return team() * LANES + own(lane())


@device_func
def _column(index: Int) -> Int:
    return index // 2 * 8 + index % 2 + _item() % 4 * 2


@device_func
def _row(index: Int) -> Int:
    """Among the group's."""
    return (_item() & -_WARP) + index * 8 + _item() % _WARP // 4


def _summer(weight_type: str) -> tuple[Any, int]:
    decode, block_values, block_bytes, _, scale_group, has_offset, _ = FORMATS[weight_type]
    stage_grid = grid_stager(weight_type)
    parts, halves_at_once = block_values // BLOCK, scale_group // 16
    part_bytes = LANES * block_bytes // parts
    step_bytes, segment_bytes = 0 if block_values == SEGMENT else LANES * block_bytes, SEGMENT_BLOCKS * part_bytes
    x_sum = SUM if scale_group == BLOCK else FIRST_SUM
    each_block, is_whole = range if block_values == SEGMENT else span, block_values == SEGMENT

    @device_func
    def unpack(decoded: Shared, stored: Bytes, part: Int, grid: Words) -> None:
        codes, mine = int_registers(8), decoded + _item() * _WORDS
        scale, offset, second_scale, second_offset = decode(stored, part, codes, grid)
        warp_barrier()
        for j in range(8):
            as_words(mine)[j] = own(codes[j])
        mine[8], mine[9], mine[10], mine[11] = own(scale), own(offset), own(second_scale), own(second_offset)
        warp_barrier()

    @device_func
    def add_block(sums: Registers, decoded: Shared, x: Shared, live: Int) -> None:
        codes, factors, dots = uniform_registers(8), float_registers(16), uniform_registers(4)
        for r in range(_ROWS):
            row = decoded + _row(r) * _WORDS
            codes[r], codes[_ROWS + r] = as_words(row)[_item() % 4], as_words(row)[_item() % 4 + 4]
            for j in range(4):
                factors[4 * r + j] = load_packed(row, 8 + j)
        for first in range(0, _COLUMNS, 2):
            if first * 4 < live:
                x_codes = as_words(x) + ((first * 4 + _item() % _WARP // 4) * _WORDS + _item() % 4)
                for top in range(0, _ROWS, 2):
                    for half in range(0, 2, halves_at_once):
                        # Sums that start from these bits are floats already, but for a subtraction.
                        for j in range(4):
                            dots[j] = ROUNDER_BITS
                        for h in range(half, half + halves_at_once):
                            add_tile_dot(dots, codes[h * _ROWS + top], codes[h * _ROWS + top + 1], x_codes[4 * h])
                        for j in range(4):
                            r, c = top + j // 2, first + j % 2
                            block, scale = x + _column(c) * _WORDS, factors[4 * r + 2 * half]
                            total = fma(
                                float_of_bits(dots[j]) - ROUNDER, scale * load_packed(block, SCALE), sums[c * _ROWS + r]
                            )
                            if has_offset:
                                total = fma(
                                    factors[4 * r + 2 * half + 1],
                                    load_packed(block, SECOND_SUM if half else x_sum),
                                    total,
                                )
                            sums[c * _ROWS + r] = total

    @device_func
    def sum_rows(
        totals: Registers, tile: Bytes, grid: Words, x: Reals, block_words: Int, live: Int, count: Int
    ) -> None:
        """`tile` is the team's, and `x` the first of `count` blocks of the column that has the lane's number."""
        sums, decoded, staged = float_registers(_NUM_SUMS), shared(_ROOM), shared(_ROOM)
        staged_grid = stage_grid(grid)
        for n in range(_NUM_SUMS):
            totals[n] = 0.0
        for start in span(0, count, SEGMENT_BLOCKS):
            segment = tile + start * part_bytes
            request_weights(segment + segment_bytes if start + SEGMENT_BLOCKS < count else segment, segment_bytes)
            block = x + minimum(start + _item() // _WARP, count - 1) * block_words
            group_barrier()
            for j in range(_WORDS):
                staged[_item() * _WORDS + j] = load_packed(block, j)
            group_barrier()
            for n in range(_NUM_SUMS):
                sums[n] = 0.0
            for i in each_block(SEGMENT_BLOCKS if is_whole else minimum(count - start, SEGMENT_BLOCKS)):
                unpack(decoded, segment + i // parts * step_bytes, i % parts, staged_grid)
                add_block(sums, decoded, staged + i * TILE_COLUMNS * _WORDS, live)
            for n in range(_NUM_SUMS):
                totals[n] += sums[n]

    return sum_rows, part_bytes


def product(weight_type: str) -> Any:
    """As `matrix.product`, with panels of 32."""
    sum_rows, block_bytes = _summer(weight_type)

    @kernel
    def product(
        rows: Words,
        weights: Bytes,
        grid: Words,
        x: Reals,
        y: Reals,
        y_stride: Int,
        num_tiles: Int,
        num_blocks: Int,
        panel: Int,
        num_panels: Int,
        num_pieces: Int,
        bias: Reals,
        has_bias: Int,
        accumulate: Int,
    ) -> None:
        stretch, first_row = group() // num_panels, group() % num_panels * panel
        first_tile, piece = stretch // num_pieces * MAX_TEAMS, stretch % num_pieces
        live, totals = minimum(rows[ROW_COUNT] - first_row, panel), float_registers(_NUM_SUMS)
        if live <= 0:
            return
        tile = row_at(
            weights, minimum(first_tile + team(), num_tiles - 1) * num_pieces + piece, num_blocks * block_bytes
        )
        inputs = row_at(x, first_row * num_pieces + piece * panel, num_blocks * _WORDS)
        sum_rows(
            totals, tile, grid, inputs + minimum(_item() % _WARP, live - 1) * _WORDS, panel * _WORDS, live, num_blocks
        )
        for c in range(_COLUMNS):
            out = row_at(y, first_row + _column(c), y_stride) + y_stride // num_pieces * piece
            for r in range(_ROWS):
                row, total = first_tile * LANES + _row(r), own(totals[c * _ROWS + r])
                if _column(c) < live and row < num_tiles * LANES:
                    if has_bias != 0:
                        total += bias[row]
                    if accumulate != 0:
                        total += out[row]
                    out[row] = total

    return product


def routed_product(weight_type: str) -> Any:
    """As `matrix.routed_product`, with jobs of up to 32."""
    sum_rows, block_bytes = _summer(weight_type)

    @kernel
    def routed_product(
        jobs: Words,
        weights: Bytes,
        grid: Words,
        x: Reals,
        y: Reals,
        y_stride: Int,
        num_tiles: Int,
        num_blocks: Int,
        order: Words,
        panel: Int,
        assignments_per_row: Int,
    ) -> None:
        num_groups = (num_tiles + MAX_TEAMS - 1) // MAX_TEAMS
        index, first_tile = group() // num_groups, group() % num_groups * MAX_TEAMS
        job, totals = jobs + index * JOB_WORDS, float_registers(_NUM_SUMS)
        live, expert, assignments = job[JOB_SIZE], job[JOB_EXPERT], order + job[JOB_START]
        if index >= jobs[JOB_COUNT] or live == 0:
            return
        tile = row_at(
            weights, expert * num_tiles + minimum(first_tile + team(), num_tiles - 1), num_blocks * block_bytes
        )
        x_row = assignments[minimum(_item() % _WARP, live - 1)] // assignments_per_row
        inputs = row_at(x, x_row // panel * num_blocks * panel + x_row % panel, _WORDS)
        sum_rows(totals, tile, grid, inputs, panel * _WORDS, live, num_blocks)
        for c in range(_COLUMNS):
            if _column(c) < live:
                out = row_at(y, assignments[_column(c)], y_stride) + first_tile * LANES
                for r in range(_ROWS):
                    if first_tile * LANES + _row(r) < num_tiles * LANES:
                        out[_row(r)] = own(totals[c * _ROWS + r])

    return routed_product

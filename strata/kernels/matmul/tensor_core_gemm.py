"""Quantized GEMM for prefill, on NVIDIA's int8 tensor cores. The sums are those of `general`, bit for bit.

A group takes a weight row for each lane and up to 64 columns, a stage of four blocks at a time. Each lane decodes its
own row's stage into shared memory, and its warp then multiplies those 32 rows by all the columns. Meanwhile the next
stage's weights are on their way to registers, and its columns to shared memory.
"""

from functools import cache
from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.activations import FIRST_SUM, SCALE, SUM
from strata.kernels.formats import FORMATS
from strata.kernels.lanes import (
    Bytes,
    Int,
    Maybe,
    Reals,
    Registers,
    Shared,
    Words,
    as_words,
    finish_copies,
    float_registers,
    fma,
    group,
    held_bytes,
    hold,
    int_registers,
    item,
    load_packed,
    minimum,
    own,
    row_at,
    scaled_dot,
    shared,
    span,
    start_copy,
    store_four,
    team,
    to_float,
    uniform,
    uniform_registers,
)
from strata.kernels.lanes.warps import load_tile, start_word_copy, tile_dot, warp_barrier
from strata.kernels.matmul.segments import SEGMENT_BLOCKS, make_centred_decode, make_grid_copy
from strata.kernels.matmul.stacks import expert_tile
from strata.kernels.sizes import (
    BLOCK,
    BLOCK_WORDS,
    JOB_COUNT,
    JOB_EXPERT,
    JOB_SIZE,
    JOB_START,
    JOB_WORDS,
    LANES,
    ROW_COUNT,
    TILE_COLUMNS,
    TILE_TEAMS,
)

_WORDS, _WARP, _STAGE = BLOCK_WORDS["int8"], 2 * LANES, 4
_PANEL_WORDS = TILE_COLUMNS * _WORDS
# A warp's lane 4g + q sums the rows 4g to 4g + 3. A step is 16 columns, of which it has 2q, 2q + 1, 2q + 8 and 2q + 9.
_STEPS = TILE_COLUMNS // 16
_NUM_SUMS = _STEPS * 4 * 4


@device_func
def _column(index: Int) -> Int:
    return index // 2 * 8 + index % 2 + item() % 4 * 2


@device_func
def _first_row() -> Int:
    """Among the group's."""
    return item() & -4


@device_func
def _row_piece(row: Int, half: Int) -> Int:
    """Where 16 of a row's codes are in a warp's decoded block. Rows that are moved together lie in different banks."""
    return (half * _WARP + (row ^ row >> 3)) * 4


@device_func
def _column_piece(column: Int, half: Int) -> Int:
    """The same in a staged block of the columns."""
    return (half * TILE_COLUMNS + (column ^ half * 4)) * 4


@cache
def _make_blocks(weight_type: str) -> tuple[Any, Any, Any, int, int]:
    """`unpack`, `copy_stage`, `add_blocks`, and the words of a warp's decoded block and of a staged block of columns.

    Either has its codes and then a list of each factor: scales and offsets by halves, or the scale and the sums.
    """
    kind = FORMATS[weight_type]
    decode, has_offset, halves = make_centred_decode(weight_type), kind.has_offset, BLOCK // kind.group
    num_pieces, per_half, num_x_factors = 2 // halves, 1 + has_offset, 1 + has_offset * halves
    row_words, column_words = _WARP * (8 + halves * per_half), TILE_COLUMNS * (8 + num_x_factors)
    first_sum = SUM if halves == 1 else FIRST_SUM

    @device_func
    def unpack(decoded: Shared, stored: Bytes, part: Int, grid: Words) -> None:
        codes, row = int_registers(8), item() % _WARP
        affine = decode(stored, part, codes, grid)
        for half in range(2):
            store_four(decoded + _row_piece(row, uniform(half)), codes + 4 * half)
        for n in range(halves * per_half):
            (decoded + row)[(8 + n) * _WARP] = own(affine[n // per_half * 2 + n % per_half])

    @device_func
    def copy_stage(staged: Shared, x: Reals, num_left: Int) -> None:
        """Two lanes take a column, whose first block is at their `x`."""
        column, half = item() // 2, item() % 2
        place = column // 16 * 16 + column % 8 // 2 * 4 + column // 8 % 2 * 2 + column % 2
        for i in range(_STAGE):
            if i < num_left:
                start_copy(staged + _column_piece(column, half) + i * column_words, x + half * 4 + i * _PANEL_WORDS)
        factors, source = staged + (place + half * column_words), x + half * _PANEL_WORDS
        for i in range(0, _STAGE, 2):
            if i + half < num_left:
                for n in range(num_x_factors):
                    word = i * _PANEL_WORDS + (first_sum + n - 1 if n else SCALE)
                    start_word_copy(factors + (i * column_words + (8 + n) * TILE_COLUMNS), source + word)

    @device_func
    def add_step(
        sums: Registers, codes: Registers, factors: Registers, x_codes: Registers, x: Shared, half: Int
    ) -> None:
        dots, x_sums = float_registers(4), x + (1 + half) * TILE_COLUMNS
        for n in range(4):
            columns, rows = n // 2, n % 2
            tile_dot(dots, codes + 2 * num_pieces * rows, x_codes + num_pieces * columns, num_pieces)
            for i in range(4):
                c, r = 2 * columns + i % 2, 2 * rows + i // 2
                d = load_packed(x, c)
                total = fma(scaled_dot(dots[i], factors[r]), d, sums[4 * c + r])
                if has_offset:
                    x_sum = load_packed(x_sums, c) if halves == 1 else d * to_float(load_packed(as_words(x_sums), c))
                    total = fma(factors[4 + r], x_sum, total)
                sums[4 * c + r] = total

    @device_func
    def add_group(sums: Registers, decoded: Shared, x: Shared, half: Int, num_steps: Int) -> None:
        """The 16 or 32 values of a block that share a scale. `num_steps` is a constant."""
        codes, factors, x_codes, me = uniform_registers(8), float_registers(8), uniform_registers(4), item() % _WARP
        # Each eight lanes name the pieces of one register.
        index, register = me % 8, me // 8
        for n in range(num_pieces):
            row, piece = (register % 2 + 2 * n, register // 2) if halves == 1 else (register, half)
            load_tile(codes + 4 * n, decoded + _row_piece(4 * index + row, piece))
        for n in range(4 * per_half):
            factors[n] = load_packed(decoded + (me & -4) + (8 + half * per_half + n // 4) * _WARP, n % 4)
        mine = x + _column_piece(register // num_pieces * 8 + index, register % num_pieces + half)
        for step in range(_STEPS):
            if step < num_steps:
                if step % halves == 0:
                    load_tile(x_codes, mine + step * 16 * 4)
                x_factors = x + me % 4 * 4 + (8 * TILE_COLUMNS + 16 * step)
                add_step(sums + 16 * step, codes, factors, x_codes + step % halves * 2, x_factors, half)

    @device_func
    def add_blocks(sums: Registers, decoded: Shared, x: Shared, count: Int, num_steps: Int) -> None:
        for n in span(count * halves):
            add_group(sums, decoded + n // halves * row_words, x + n // halves * column_words, n % halves, num_steps)

    return unpack, copy_stage, add_blocks, row_words, column_words


def _make_dot(weight_type: str, min_steps: int) -> tuple[Any, int]:
    """Each number of steps from `min_steps` on has code of its own, so that few empty columns are worked on."""
    unpack, copy_stage, add_blocks, row_words, column_words = _make_blocks(weight_type)
    parts, stored_bytes = FORMATS[weight_type].block_values // BLOCK, FORMATS[weight_type].block_bytes
    stage_grid, tile_block_bytes, num_held = make_grid_copy(weight_type), LANES * stored_bytes, max(parts, _STAGE)
    rows_room, columns_room = TILE_TEAMS // 2 * _STAGE * row_words, 2 * _STAGE * column_words

    @device_func
    def fetch(held: Bytes, tile: Bytes, first: Int, count: Int) -> None:
        stored = tile + first // parts * tile_block_bytes
        for i in range(num_held // parts):
            if first + i * parts < count:
                hold(held + i * tile_block_bytes, stored + i * tile_block_bytes, stored_bytes)

    @device_func
    def sum_rows(totals: Registers, tile: Bytes, grid: Words, x: Reals, live: Int, count: Int) -> None:
        """`tile` is the team's, and `x` is column `item() // 2`."""
        sums, held = float_registers(_NUM_SUMS), held_bytes()
        decoded, staged = shared(rows_room) + item() // _WARP * _STAGE * row_words, shared(columns_room)
        num_copied = count if item() // 2 < live else uniform(0)
        fetch(held, tile, uniform(0), count)
        copy_stage(staged, x, num_copied)
        staged_grid, num_steps = stage_grid(grid), (live + 15) // 16
        for n in range(_NUM_SUMS):
            sums[n] = totals[n] = 0.0
        for first in span(0, count, _STAGE):
            after = first + _STAGE
            warp_barrier()
            # A decoder needs its part as a constant.
            for start in range(0, num_held, _STAGE):
                if num_held == _STAGE or (first % num_held == 0) == (start == 0):
                    for i in range(start, start + _STAGE):
                        stored = held + i // parts * tile_block_bytes
                        unpack(decoded + (i - start) * row_words, stored, i % parts, staged_grid)
                    finish_copies()
                    later = staged + after % (2 * _STAGE) * column_words
                    copy_stage(later, x + after * _PANEL_WORDS, num_copied - after)
                    # Only now, since a wait for the copies is also one for every load that is under way.
                    if start + _STAGE == num_held:
                        fetch(held, tile, after, count)
            now = staged + first % (2 * _STAGE) * column_words
            for steps in range(min_steps, _STEPS + 1):
                if min_steps == _STEPS or num_steps == steps:
                    add_blocks(sums, decoded, now, minimum(count - first, _STAGE), steps)
            if after % SEGMENT_BLOCKS == 0 or after >= count:
                for n in range(_NUM_SUMS):
                    totals[n] += sums[n]
                    sums[n] = 0.0

    return sum_rows, tile_block_bytes // parts


def gemm(weight_type: str) -> Any:
    """As `general.matmul`, with panels of 64."""
    sum_rows, block_bytes = _make_dot(weight_type, _STEPS)

    @kernel
    def gemm(
        rows: Words,
        weights: Bytes,
        grid: Maybe[Words],
        x: Reals,
        y: Reals,
        y_stride: Int,
        num_tiles: Int,
        num_blocks: Int,
        panel: Int,
        num_panels: Int,
        num_splits: Int,
        bias: Maybe[Reals],
        has_bias: Int,
        accumulate: Int,
    ) -> None:
        stretch, first_column = group() // num_panels, group() % num_panels * TILE_COLUMNS
        first_tile, split = stretch // num_splits * TILE_TEAMS, stretch % num_splits
        live = minimum(rows[ROW_COUNT] - first_column, TILE_COLUMNS)
        if live <= 0:
            return
        mine, row = minimum(first_tile + team(), num_tiles - 1), first_tile * LANES + _first_row()
        tile = row_at(weights, mine * num_splits + split, num_blocks * block_bytes)
        inputs = row_at(x, first_column * num_splits + split * TILE_COLUMNS, num_blocks * _WORDS)
        totals = float_registers(_NUM_SUMS)
        sum_rows(totals, tile, grid, inputs + item() // 2 * _WORDS, live, num_blocks)
        if row >= num_tiles * LANES:
            return
        first = row_at(y, first_column, y_stride) + (y_stride // num_splits * split + row)
        if has_bias != 0:
            for n in range(_NUM_SUMS):
                totals[n] += load_packed(bias + row, n % 4)
        if accumulate != 0:
            for n in range(_NUM_SUMS):
                totals[n] += load_packed(first + minimum(_column(n // 4), live - 1) * y_stride, n % 4)
        for c in range(4 * _STEPS):
            if _column(c) < live:
                store_four(first + _column(c) * y_stride, totals + 4 * c)

    return gemm


def routed_gemm(weight_type: str) -> Any:
    """As `general.routed_matmul`, with panels of 64 and jobs of up to 64."""
    sum_rows, block_bytes = _make_dot(weight_type, 1)

    @kernel
    def routed_gemm(
        jobs: Words,
        weights: Bytes,
        absent: Bytes,
        num_resident: Int,
        grid: Maybe[Words],
        x: Reals,
        y: Reals,
        y_stride: Int,
        num_tiles: Int,
        num_blocks: Int,
        order: Words,
        panel: Int,
        assignments_per_row: Int,
        max_jobs: Int,
    ) -> None:
        num_groups = (num_tiles + TILE_TEAMS - 1) // TILE_TEAMS
        index, first_tile = group() // num_groups, group() % num_groups * TILE_TEAMS
        job = jobs + index * JOB_WORDS
        live, expert, assignments = job[JOB_SIZE], job[JOB_EXPERT], order + job[JOB_START]
        if index >= jobs[JOB_COUNT] or live == 0:
            return
        mine, row = minimum(first_tile + team(), num_tiles - 1), first_tile * LANES + _first_row()
        tile = expert_tile((weights, absent, num_resident), expert, num_tiles, mine, num_blocks * block_bytes)
        x_row = assignments[minimum(item() // 2, live - 1)] // assignments_per_row
        inputs = row_at(x, x_row // TILE_COLUMNS * num_blocks, _PANEL_WORDS) + x_row % TILE_COLUMNS * _WORDS
        totals, places = float_registers(_NUM_SUMS), uniform_registers(16)
        sum_rows(totals, tile, grid, inputs, live, num_blocks)
        for c in range(4 * _STEPS):
            places[c] = assignments[minimum(_column(c), live - 1)]
        for c in range(4 * _STEPS):
            if (_column(c) < live) & (row < num_tiles * LANES):
                store_four(row_at(y, places[c], y_stride) + row, totals + 4 * c)

    return routed_gemm

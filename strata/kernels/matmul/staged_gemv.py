"""GEMV for decode, with up to 8 columns, on a GPU with `cp.async`. The sums are those of `general`, bit for bit.

Such a launch lasts a few microseconds, so what counts is how often it waits for memory. A team has one segment of one
tile, and takes its weights into registers before the launch ahead has ended. The group then copies the whole input to
shared memory at once. Sizes are constants, which leaves no division on the way.
"""

from functools import cache
from typing import Any, NamedTuple

from numba_dpex import device_func, kernel

from strata.kernels.formats import FORMATS
from strata.kernels.lanes import (
    Bytes,
    Floats,
    Int,
    Maybe,
    Reals,
    Shared,
    Words,
    as_words,
    await_earlier,
    finish_copies,
    float_registers,
    group,
    group_barrier,
    held_bytes,
    hold,
    item,
    load,
    minimum,
    request_weights,
    row_at,
    settled,
    shared,
    spread,
    start_copy,
    store,
    team,
    uniform,
    uniform_registers,
)
from strata.kernels.matmul.segments import SEGMENT_BLOCKS, make_block_dot, make_grid_copy
from strata.kernels.matmul.stacks import expert_tile
from strata.kernels.sizes import (
    BLOCK,
    BLOCK_WORDS,
    HELD_BYTES,
    JOB_COUNT,
    JOB_EXPERT,
    JOB_WORDS,
    LANES,
    ROW_COUNT,
    encoding_of,
)

# Words between the segments of a staged input, which put neighbouring teams in different banks.
_GAP = 4


class Dot(NamedTuple):
    """Device functions, the bytes of a tile, and the words of shared memory that the input takes.

    `fetch(tile)` begins to read a team's weights. `add(fetched, grid, x)` leaves the group's partial sums, of which
    `total(parts, set, column)` adds up those of whole rows. `place(block)` is where the input's block lies in `x`.
    """

    fetch: Any
    add: Any
    total: Any
    place: Any
    tile_bytes: int
    x_room: int


@cache
def make_dot(weight_type: str, columns: int, num_blocks: int, sets: int) -> Dot:
    """A group has `sets` tiles, and team t takes tile t % sets. Teams beyond those needed repeat the last segment."""
    add_block, block_bytes = make_block_dot(weight_type, 1, columns, False)
    is_float, last = weight_type not in FORMATS, (num_blocks - 1) // SEGMENT_BLOCKS
    x_words, num_in_all = BLOCK_WORDS[encoding_of(weight_type)], num_blocks - last * SEGMENT_BLOCKS
    # A stored block may be several blocks of 32 values.
    step = 1 if is_float else FORMATS[weight_type].block_values // BLOCK
    stored_bytes, segment_bytes = step * block_bytes // LANES, SEGMENT_BLOCKS * block_bytes
    num_held = min(HELD_BYTES // stored_bytes * step, SEGMENT_BLOCKS)
    unheld_bytes, room = (SEGMENT_BLOCKS - num_held) * block_bytes, (last + 1) * sets * columns * LANES

    @device_func
    def segment() -> Int:
        return minimum(team() // sets, last)

    @device_func
    def place(block: Int) -> Int:
        return block * columns * x_words + block // SEGMENT_BLOCKS * _GAP

    @device_func
    def fetch(held: Bytes, tile: Bytes) -> tuple[Bytes, Bytes]:
        mine = tile + segment() * segment_bytes
        for i in range(0, num_held, step):
            if i < num_in_all or segment() < last:
                hold(held + i * block_bytes, mine + i * block_bytes, stored_bytes)
        if unheld_bytes > 0 and (num_held < num_in_all or segment() < last):
            request_weights(mine + num_held * block_bytes, unheld_bytes)
        return held, mine

    @device_func
    def add_blocks(sums: Any, fetched: tuple[Bytes, Bytes], grid: Words, x: Any, start: Int, stop: Int) -> None:
        for i in range(SEGMENT_BLOCKS):
            if start <= i < min(stop, num_held):
                add_block(sums, (fetched[0], uniform(0), grid), x, i)
            elif start <= i < stop:
                add_block(sums, (fetched[1], uniform(0), grid), x, i)

    @device_func
    def add(fetched: tuple[Bytes, Bytes], grid: Words, x: Shared) -> Shared:
        sums, offsets, parts = float_registers(columns), uniform_registers(columns), shared(room)
        for c in range(columns):
            sums[c], offsets[c] = 0.0, c * x_words
        inputs = x + place(segment() * SEGMENT_BLOCKS), uniform(columns * x_words), offsets, uniform(columns)
        add_blocks(sums, fetched, grid, inputs, 0, num_in_all)
        if segment() < last:
            add_blocks(sums, fetched, grid, inputs, num_in_all, SEGMENT_BLOCKS)
        for c in range(columns):
            store(parts, ((segment() * sets + team() % sets) * columns + c) * LANES, sums[c])
        group_barrier()
        return parts

    @device_func
    def total(parts: Shared, tile: Int, column: Int) -> Floats:
        found = spread(0.0)
        for other in range(last + 1):
            found += load(parts + (tile * columns + column) * LANES, other * sets * columns * LANES)
        return found

    return Dot(fetch, add, total, place, num_blocks * block_bytes, num_blocks * columns * x_words + last * _GAP)


def _make_input_copy(weight_type: str, columns: int, num_blocks: int, sets: int, num_teams: int) -> Any:
    """A device function with which a group starts to copy its input, whose blocks lie `stride` words apart."""
    place = make_dot(weight_type, columns, num_blocks, sets).place
    block_pieces = columns * BLOCK_WORDS[encoding_of(weight_type)] // 4
    num_pieces = num_blocks * block_pieces

    @device_func
    def stage(staged: Shared, x: Reals, stride: Int) -> None:
        for first in range(0, num_pieces, num_teams * LANES):
            block, word = (first + item()) // block_pieces, (first + item()) % block_pieces * 4
            if first + item() < minimum(first + num_teams * LANES, num_pieces):
                start_copy(staged + (place(block) + word), x + (block * stride + word))

    return stage


@cache
def _make_grid_copy(weight_type: str, num_teams: int) -> Any:
    """The same for the format's grid. It gives the place where that will be."""
    num_words, sweep_words = FORMATS[weight_type].grid_words if weight_type in FORMATS else 0, 4 * num_teams * LANES

    @device_func
    def stage(grid: Words) -> Words:
        staged = as_words(shared(num_words))
        for first in range(0, num_words, sweep_words):
            if first + 4 * item() < minimum(first + sweep_words, num_words):
                start_copy(staged + (first + 4 * item()), grid + (first + 4 * item()))
        return staged

    return stage if num_words else make_grid_copy(weight_type)


def gemv(weight_type: str, columns: int, num_blocks: int, num_splits: int, sets: int, max_teams: int) -> Any:
    """As `general.matmul`, for one panel. That has `num_shares` times `columns`, and a group takes one share."""
    fetch, add, total, _, split_bytes, x_room = make_dot(weight_type, columns, num_blocks, sets)
    stage = _make_input_copy(weight_type, columns, num_blocks, sets, max_teams)
    stage_grid, share_words = _make_grid_copy(weight_type, max_teams), columns * BLOCK_WORDS[encoding_of(weight_type)]

    @kernel
    def gemv(
        rows: Words,
        weights: Bytes,
        grid: Maybe[Words],
        x: Reals,
        y: Reals,
        y_stride: Int,
        num_tiles: Int,
        num_shares: Int,
        bias: Maybe[Reals],
        has_bias: Int,
        accumulate: Int,
    ) -> None:
        stretch, share, staged = group() // num_shares, group() % num_shares, shared(x_room)
        first_tile, split = stretch // num_splits * sets, stretch % num_splits
        fetched = fetch(held_bytes(), row_at(weights, (first_tile + team() % sets) * num_splits + split, split_bytes))
        staged_grid = stage_grid(grid)
        await_earlier()
        live = rows[ROW_COUNT] - share * columns
        stage(staged, x + (split * num_blocks * num_shares + share) * share_words, num_shares * share_words)
        finish_copies()
        parts = add(fetched, staged_grid, staged)
        for first in range(0, sets * columns, max_teams):
            column, tile = (first + team()) // sets, first_tile + (first + team()) % sets
            if (team() < max_teams) & (column < minimum(live, columns)) & (tile < num_tiles):
                out = row_at(y, share * columns + column, y_stride) + y_stride // num_splits * split
                found = total(parts, tile - first_tile, column)
                if has_bias != 0:
                    found += load(bias, tile * LANES)
                if accumulate != 0:
                    found += load(out, tile * LANES)
                store(out, tile * LANES, found)

    return gemv


def routed_gemv(weight_type: str, num_blocks: int, num_tiles: int, per_row: int, sets: int, max_teams: int) -> Any:
    """As `general.routed_matmul`, where job a is assignment a alone, and its input is row a // `per_row`.

    The launch ahead may write the jobs if `per_row` is not 0. Otherwise it may write the input, a row for each job.
    """
    fetch, add, total, _, tile_bytes, x_room = make_dot(weight_type, 1, num_blocks, sets)
    stage, jobs_per_row = _make_input_copy(weight_type, 1, num_blocks, sets, max_teams), max(per_row, 1)
    stage_grid, x_words = _make_grid_copy(weight_type, max_teams), BLOCK_WORDS[encoding_of(weight_type)]

    @kernel
    def routed_gemv(
        jobs: Words,
        weights: Bytes,
        absent: Bytes,
        num_resident: Int,
        grid: Maybe[Words],
        x: Reals,
        y: Reals,
        y_stride: Int,
        panel: Int,
        max_jobs: Int,
    ) -> None:
        job, tile, staged = group() % max_jobs, group() // max_jobs * sets + team() % sets, shared(x_room)
        row = job // jobs_per_row
        mine = x + (row // panel * num_blocks * panel + row % panel) * x_words
        if per_row:
            await_earlier()
        num_jobs, expert = settled(jobs, JOB_COUNT), settled(jobs, job * JOB_WORDS + JOB_EXPERT)
        if job >= num_jobs:
            return
        fetched = fetch(held_bytes(), expert_tile((weights, absent, num_resident), expert, num_tiles, tile, tile_bytes))
        staged_grid = stage_grid(grid)
        if not per_row:
            await_earlier()
        stage(staged, mine, panel * x_words)
        finish_copies()
        parts = add(fetched, staged_grid, staged)
        if (team() < sets) & (tile < num_tiles):
            store(row_at(y, job, y_stride), tile * LANES, total(parts, team(), uniform(0)))

    return routed_gemv

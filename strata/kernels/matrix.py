"""Matrix products, for any weight type and any number of columns.

A group takes a few tiles of 16 weight rows and one panel of columns. Its teams take a segment of the rows each, and
the segments' sums are added in order, so neither the tiling nor the number of teams can change a bit of the result.
"""

from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.lanes import (
    Bytes,
    Int,
    Reals,
    Shared,
    Words,
    float_registers,
    group,
    group_barrier,
    load,
    minimum,
    num_teams,
    row_at,
    shared,
    span,
    store,
    team,
    uniform,
    uniform_registers,
)
from strata.kernels.segments import FLOAT_TYPES, SEGMENT_BLOCKS, Input, Weights, segment_adder
from strata.kernels.sizes import (
    BLOCK_WORDS,
    JOB_ASSIGNMENT,
    JOB_EXPERT,
    JOB_LIVE,
    JOB_WORDS,
    LANES,
    ROW_COUNT,
)


def _summer(weight_type: str, tiles: int, columns: int, rolled: bool, max_teams: int) -> tuple[Any, int, int]:
    """A device function for a whole group, the bytes of a tile for each block, and the words of an input's block."""
    add_segment, block_bytes = segment_adder(weight_type, tiles, columns, rolled)
    num_sums = tiles * columns
    totals_room, parts_room = num_sums * LANES, max_teams * num_sums * LANES
    each_sum = span if rolled else range

    @device_func
    def summed(weights: Weights, x: Input, num_blocks: Int) -> tuple[Shared, Int]:
        """The whole rows' sums and their count. Team t may read every sum whose index is t modulo the teams."""
        (first_tile, tile_bytes, grid), (inputs, block_words, offsets, live) = weights, x
        sums, parts, totals = float_registers(num_sums), shared(parts_room), shared(totals_room)
        live_sums = live if rolled else uniform(num_sums)
        for n in span(team(), live_sums, num_teams()):
            store(totals, n * LANES, 0.0)
        for start in span(0, num_blocks, num_teams() * SEGMENT_BLOCKS):
            block = start + team() * SEGMENT_BLOCKS
            if block < num_blocks:
                for i in each_sum(live if rolled else num_sums):
                    sums[i] = 0.0
                add_segment(
                    sums,
                    (first_tile + block * block_bytes, tile_bytes, grid),
                    (inputs + block * block_words, block_words, offsets, live),
                    minimum(num_blocks - block, SEGMENT_BLOCKS),
                )
                for i in each_sum(live if rolled else num_sums):
                    store(parts, (team() * num_sums + i) * LANES, sums[i])
            group_barrier()
            num_parts = minimum((num_blocks - start + SEGMENT_BLOCKS - 1) // SEGMENT_BLOCKS, num_teams())
            for n in span(team(), live_sums, num_teams()):
                total = load(totals, n * LANES)
                for other in span(num_parts):
                    total += load(parts, (other * num_sums + n) * LANES)
                store(totals, n * LANES, total)
            group_barrier()
        return totals, live_sums

    return summed, block_bytes, BLOCK_WORDS["f32" if weight_type in FLOAT_TYPES else "int8"]


def product(weight_type: str, tiles: int, columns: int, rolled: bool, max_teams: int) -> Any:
    """y[row, :] = weights @ x[row] + bias if `has_bias`, + y[row, :] if `accumulate`.

    `weights` has whole groups of `tiles` tiles, of which the first `num_tiles` are written, and `x` is in panels of
    `columns` rows. A `rolled` kernel loops over just the live columns, and takes panels of any size up to that.
    """
    summed, block_bytes, x_words = _summer(weight_type, tiles, columns, rolled, max_teams)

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
        panel_rows: Int,
        num_panels: Int,
        bias: Reals,
        has_bias: Int,
        accumulate: Int,
    ) -> None:
        panel = panel_rows if rolled else uniform(columns)
        first_tile, first_row = group() // num_panels * tiles, group() % num_panels * panel
        live = minimum(rows[ROW_COUNT] - first_row, panel)
        if live <= 0:
            return
        offsets, tile_bytes = uniform_registers(columns), num_blocks * block_bytes
        for c in range(columns):
            offsets[c] = c * x_words
        totals, count = summed(
            (row_at(weights, first_tile, tile_bytes), tile_bytes, grid),
            (row_at(x, first_row, num_blocks * x_words), panel * x_words, offsets, live),
            num_blocks,
        )
        for n in span(team(), count, num_teams()):
            tile, column = first_tile + n // columns, n % columns
            if tile < num_tiles and column < live:
                out, total = row_at(y, first_row + column, y_stride), load(totals, n * LANES)
                if has_bias != 0:
                    total += load(bias, tile * LANES)
                if accumulate != 0:
                    total += load(out, tile * LANES)
                store(out, tile * LANES, total)

    return product


def routed_product(weight_type: str, tiles: int, columns: int, rolled: bool, max_teams: int) -> Any:
    """y[a, :] = weights[expert of a] @ x[a // assignments_per_row] for each assignment a, in the order of `jobs`.

    Each expert has `num_tiles` tiles. `x` is in panels of `panel` rows, and a job has up to `columns` assignments.
    """
    summed, block_bytes, x_words = _summer(weight_type, tiles, columns, rolled, max_teams)
    each_column = span if rolled else range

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
        panel: Int,
        assignments_per_row: Int,
    ) -> None:
        num_groups = (num_tiles + tiles - 1) // tiles
        rank, first_tile = group() // num_groups, group() % num_groups * tiles
        job = jobs + rank * JOB_WORDS
        if rank >= jobs[ROW_COUNT] or job[JOB_LIVE] == 0:
            return
        offsets, tile_bytes, live = uniform_registers(columns), num_blocks * block_bytes, job[JOB_LIVE]
        for c in each_column(live if rolled else columns):
            row = job[minimum(live - 1, c) * JOB_WORDS + JOB_ASSIGNMENT] // assignments_per_row
            offsets[c] = (row // panel * num_blocks * panel + row % panel) * x_words
        tile_weights = row_at(weights, job[JOB_EXPERT] * num_tiles + first_tile, tile_bytes)
        totals, count = summed((tile_weights, tile_bytes, grid), (x, panel * x_words, offsets, live), num_blocks)
        for n in span(team(), count, num_teams()):
            tile, column = first_tile + n // columns, n % columns
            if tile < num_tiles and column < live:
                out = row_at(y, job[column * JOB_WORDS + JOB_ASSIGNMENT], y_stride)
                store(out, tile * LANES, load(totals, n * LANES))

    return routed_product

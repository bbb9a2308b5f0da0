"""Sparse attention's choice of blocks of positions, in three launches: `prepare`, `score` and `select`.

A block's key lies in the page of its last position, in tiles of 16 blocks, interleaved, so that a lane scores one
block. It is written by the row that completes the block, and again if that row is dropped and another takes its place.
"""

from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.activations import sum_of_squares
from strata.kernels.elementary import rotated
from strata.kernels.history import Past, earlier
from strata.kernels.lanes import (
    Bytes,
    Float,
    Floats,
    Int,
    Ints,
    Reals,
    Shared,
    Words,
    as_halves,
    as_reals,
    as_words,
    float_registers,
    fma,
    group,
    group_barrier,
    interleaved_index,
    lane,
    load,
    load_interleaved,
    load_packed,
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
    swap,
    team,
    to_float,
    uniform,
    unit,
    where,
)
from strata.kernels.sizes import LANES, MAX_TEAMS, PAGE, ROW_COUNT, ROW_POSITION, ROW_SLOT, ROW_WORDS

_KEY_VIEWS = {"f32": as_reals, "fp16": as_halves}


def prepare(key_type: str) -> Any:
    """Norm and rotate the queries in place; and if a row completes a block, the mean of the block's raw keys.

    `gains` is (2, head_size): the queries', then the keys'. One team takes one query head of a row, or its key.
    """
    as_cells = _KEY_VIEWS[key_type]

    @device_func
    def block_mean(past: Past, row: Int, block_size: Int, i: Int) -> Floats:
        total = spread(0.0)
        for offset in span(block_size):
            total += earlier(past, row, block_size - 1 - offset, i)
        return total / to_float(block_size)

    @kernel
    def prepare(
        rows: Words,
        raw_keys: Reals,
        stride: Int,
        rings: Reals,
        ring_rows: Int,
        head_size: Int,
        queries: Reals,
        gains: Reals,
        turns: Words,
        fractions: Reals,
        keys: Bytes,
        page_table: Words,
        pages_per_slot: Int,
        page_blocks: Int,
        num_heads: Int,
        true_size: Int,
        block_size: Int,
        epsilon: Float,
    ) -> None:
        row, head = unit() // (num_heads + 1), unit() % (num_heads + 1)
        if row >= rows[ROW_COUNT]:
            return
        slot, position = rows[row * ROW_WORDS + ROW_SLOT], rows[row * ROW_WORDS + ROW_POSITION]
        if head < num_heads:
            x = row_at(queries, row, stride) + head * head_size
            scale = 1.0 / sqrt(sum_of_squares(x, head_size) / to_float(true_size) + epsilon)
            for i in span(0, head_size, LANES):
                store(x, i, rotated(load(x, i) * scale * load(gains, i), turns + i, fractions + i, position))
        elif (position + 1) % block_size == 0:
            past, block, squares = (
                (rows, raw_keys, stride, rings, ring_rows, head_size),
                position // block_size,
                spread(0.0),
            )
            for i in span(0, head_size, LANES):
                mean = block_mean(past, row, block_size, i)
                squares = fma(mean, mean, squares)
            scale = 1.0 / sqrt(sum_across(squares) / to_float(true_size) + epsilon)
            page, index = page_table[slot * pages_per_slot + position // PAGE], block - (position & -PAGE) // block_size
            tile = row_at(as_cells(keys), page * page_blocks + (index & -LANES), head_size)
            for i in span(0, head_size, LANES):
                key = block_mean(past, row, block_size, i) * scale * load(gains, head_size + i)
                turned = rotated(key, turns + i, fractions + i, block * block_size)
                tile[interleaved_index(tile, index % LANES, i + lane())] = turned

    return prepare


def score(key_type: str, num_heads: int) -> Any:
    """scores[row, b] = the sum over heads of max(0, query . key of b), for rows with more than `budget` whole blocks.

    `num_parts` teams share a row's tiles, so the launch does not grow with `capacity`.
    """
    as_cells = _KEY_VIEWS[key_type]

    @kernel
    def score(
        rows: Words,
        queries: Reals,
        keys: Bytes,
        scores: Reals,
        stride: Int,
        head_size: Int,
        capacity: Int,
        block_size: Int,
        budget: Int,
        num_parts: Int,
        page_table: Words,
        pages_per_slot: Int,
        page_blocks: Int,
    ) -> None:
        row, part = unit() // num_parts, unit() % num_parts
        if row >= rows[ROW_COUNT]:
            return
        slot, num_blocks = rows[row * ROW_WORDS + ROW_SLOT], (rows[row * ROW_WORDS + ROW_POSITION] + 1) // block_size
        if num_blocks <= budget:
            return
        mine, sums = row_at(queries, row, stride), float_registers(num_heads)
        for n in span(part * LANES, (num_blocks * block_size + PAGE - 1) // PAGE * page_blocks, num_parts * LANES):
            index, first = n // page_blocks, n % page_blocks
            tile = row_at(as_cells(keys), page_table[slot * pages_per_slot + index] * page_blocks + first, head_size)
            for head in range(num_heads):
                sums[head] = 0.0
            for i in span(0, head_size, LANES):
                for k in range(LANES):
                    key = load_interleaved(tile + i * LANES, k)
                    for head in range(num_heads):
                        sums[head] = fma(key, load_packed(mine + (head_size * head + i), k), sums[head])
            total = spread(0.0)
            for head in range(num_heads):
                total += maximum(sums[head], 0.0)
            block, end = index * PAGE // block_size + first + lane(), (index + 1) * PAGE // block_size
            row_at(scores, row, capacity)[where(block < end, block, capacity - 1)] = total

    return score


@device_func
def _before_each_lane(flags: Ints) -> tuple[Ints, Ints]:
    """The sum of `flags` over the lower lanes, and over all."""
    before, total = spread(0), flags
    other = swap(total, 1)
    before, total = before + where(lane() & 1 != 0, other, 0), total + other
    other = swap(total, 2)
    before, total = before + where(lane() & 2 != 0, other, 0), total + other
    other = swap(total, 4)
    before, total = before + where(lane() & 4 != 0, other, 0), total + other
    other = swap(total, 8)
    return before + where(lane() & 8 != 0, other, 0), total + other


@device_func
def _count_from(scores: Words, start: Int, end: Int, floors: tuple[Int, Int, Int], tallies: Shared) -> None:
    """Leave in `tallies`, for each team, how many of its scores reach each of three floors."""
    first = second = third = spread(0)
    for i in span(start, end, LANES):
        value = where(i + lane() < end, load(scores, i), -1)
        first += where(value >= floors[0], 1, 0)
        second += where(value >= floors[1], 1, 0)
        third += where(value >= floors[2], 1, 0)
    counts = sum_across(first), sum_across(second), sum_across(third)
    group_barrier()
    tallies[team()], tallies[MAX_TEAMS + team()], tallies[2 * MAX_TEAMS + team()] = counts
    group_barrier()


@device_func
def _tally(tallies: Shared, floor: Int, teams: Int) -> Int:
    """The count for one floor, over the first `teams` teams."""
    return sum_across(where(lane() < teams, load(tallies, floor * MAX_TEAMS), 0))


def select() -> Any:
    """List a row's `budget` best blocks in rising order, the lower block first among equals, then its unfinished one.

    No score is negative, so their bits order them as integers. The cut is found two bits at a time, with every team of
    the row's group counting its own stretch. A row of `chosen` has budget + 2 words, of which the last is a waste bin.
    """
    room = 3 * MAX_TEAMS

    @kernel
    def select(rows: Words, scores: Words, chosen: Words, capacity: Int, block_size: Int, budget: Int) -> None:
        row = group()
        if row >= rows[ROW_COUNT]:
            return
        num_blocks = (rows[row * ROW_WORDS + ROW_POSITION] + 1) // block_size
        out, mine, tallies = chosen + row * (budget + 2), row_at(scores, row, capacity), as_words(shared(room))
        if num_blocks <= budget:
            for i in span(team() * LANES, num_blocks + 1, num_teams() * LANES):
                out[where(i + lane() <= num_blocks, i + lane(), budget + 1)] = i + lane()
            return
        stretch = (num_blocks + num_teams() - 1) // num_teams() + (LANES - 1) & -LANES
        start, end = team() * stretch, minimum((team() + 1) * stretch, num_blocks)
        cut = uniform(0)
        for digit in span(16):
            # Fifteen digits cover bits 30 to 1, and the last round tries bit 0 alone.
            one = maximum(uniform(1 << 29) >> 2 * digit, 1)
            floors = cut + one, cut + 2 * one, cut + 3 * one
            _count_from(mine, start, end, floors, tallies)
            for n in range(3):
                cut = where(_tally(tallies, n, num_teams()) >= budget, floors[n], cut)

        _count_from(mine, start, end, (cut + 1, cut, cut), tallies)
        ties_wanted = budget - _tally(tallies, 0, num_teams())
        above = spread(_tally(tallies, 0, team()))
        ties = _tally(tallies, 1, team()) - above
        for i in span(start, end, LANES):
            value = where(i + lane() < end, load(mine, i), -1)
            above_before, above_here = _before_each_lane(where(value > cut, 1, 0))
            ties_before, ties_here = _before_each_lane(where(value == cut, 1, 0))
            place = above + above_before + minimum(ties + ties_before, ties_wanted)
            is_chosen = where(value == cut, ties + ties_before < ties_wanted, value > cut)
            out[where(is_chosen, place, budget + 1)] = i + lane()
            above, ties = above + above_here, ties + ties_here
        out[budget] = num_blocks

    return select

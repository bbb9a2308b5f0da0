"""Mixture-of-experts routing: `route` takes each row's top-k, `sort` groups rows by expert, and `combine` adds up.

A row has `num_used` assignments, best expert first. Everything between the router and `combine` is indexed by
assignment, so a row's result does not depend on which other rows share its experts.
"""

from functools import cache
from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.elementary import exp, reciprocal, sigmoid
from strata.kernels.lanes import (
    IS_GPU,
    Floats,
    Int,
    Ints,
    Maybe,
    Reals,
    Registers,
    Shared,
    Words,
    as_words,
    await_earlier,
    bits_of,
    float_registers,
    fma,
    group,
    group_barrier,
    int_registers,
    lane,
    load,
    load_packed,
    max_across,
    maximum,
    minimum,
    num_teams,
    row_at,
    shared,
    span,
    spread,
    store,
    sum_across,
    tally,
    team,
    team_barrier,
    to_float,
    unit,
    where,
)
from strata.kernels.sizes import (
    BLOCK,
    JOB_COUNT,
    JOB_EXPERT,
    JOB_SIZE,
    JOB_START,
    JOB_WORDS,
    LANES,
    MAX_TEAMS,
    ROW_COUNT,
    ROW_END,
    ROW_POSITION,
    ROW_WORDS,
)

_LOWEST = -(2**31)
_SORTED_AT_ONCE = 16

# Each assignment's output and logit; each row's output of the shared expert, and its gate, in rows of the last.
Mixture = tuple[Reals, Reals, Reals, Reals, Int]


@device_func
def _keys(logits: Reals, first: Int, num_experts: Int) -> Ints:
    """Integers that order the logits from `first` on. NaN has its place among them, so every rank is taken."""
    bits = load(as_words(logits), first)
    return where(lane() < num_experts - first, maximum(where(bits < 0, bits ^ 0x7FFFFFFF, bits), _LOWEST + 1), _LOWEST)


def route(num_vectors: int, by_last_row: bool = False) -> Any:
    """Each row's best experts, the lower index first among equals, and their logits; and a job for each of them.

    One group takes a row. The lanes' greatest logits give a floor that few reach. Those are listed, and then ranked.
    With `by_last_row`, all of a slot's rows get the experts of its last.
    """
    # After the list come words for the writes of idle lanes.
    waste, best_room = num_vectors * LANES, MAX_TEAMS * LANES
    list_room, count_room = waste + LANES, 2 * LANES

    @device_func
    def floor_of(bests: Shared, num_used: Int) -> Int:
        """The `num_used`-th greatest of the lanes' keys, or the lowest key of an expert if there are not so many."""
        best, count = spread(_LOWEST), spread(0)
        for other in range(MAX_TEAMS if IS_GPU else 1):
            best = maximum(best, load(bests, minimum(other, num_teams() - 1) * LANES))
        mine = as_words(shared(best_room)) + team() * LANES
        store(mine, 0, best)
        team_barrier()
        for other in range(LANES):
            count += where(load_packed(mine, other) >= best, 1, 0)
        return maximum(max_across(where(count >= num_used, best, _LOWEST)), _LOWEST + 1)

    @kernel
    def route(
        rows: Words,
        logits: Reals,
        experts: Words,
        scores: Reals,
        jobs: Words,
        order: Words,
        stride: Int,
        num_experts: Int,
        num_used: Int,
    ) -> None:
        row, num_rows, best = group(), rows[ROW_COUNT], spread(_LOWEST)
        if row >= num_rows:
            return
        bests, counts = as_words(shared(best_room)), as_words(shared(count_room))
        listed_keys, listed = as_words(shared(list_room)), as_words(shared(list_room))
        # Intel's CPU compiler reads these words in every group of a bundle, and an earlier part's have negative rows.
        own = rows + maximum(row, 0) * ROW_WORDS
        mine = row_at(logits, row + own[ROW_END] - 1 - own[ROW_POSITION] if by_last_row else row, stride)
        counts[0] = 0
        await_earlier()
        for first in span(team() * LANES, num_experts, 2 * num_teams() * LANES):
            # Two at a time, so that a GPU waits for both together.
            second = minimum(first + num_teams() * LANES, waste - LANES)
            best = maximum(best, maximum(_keys(mine, first, num_experts), _keys(mine, second, num_experts)))
        store(bests, team() * LANES, best)
        group_barrier()
        floor = floor_of(bests, num_used)
        for first in span(team() * LANES, num_experts, num_teams() * LANES):
            keys = _keys(mine, first, num_experts)
            place = where(keys >= floor, tally(counts, where(keys >= floor, 0, LANES + lane())), waste + lane())
            listed_keys[place], listed[place] = keys, first + lane()
        group_barrier()
        for n in span(team(), counts[0], num_teams()):
            key, expert, ahead = listed_keys[n], listed[n], spread(0)
            score = mine[expert]
            for first in span(0, counts[0], LANES):
                others = where(first + lane() < counts[0], load(listed_keys, first), _LOWEST)
                ahead += where(others > where(load(listed, first) < expert, key - 1, key), 1, 0)
            rank = sum_across(ahead)
            if rank < num_used:
                a = row * num_used + rank
                experts[a], scores[a], order[a], job = expert, score, a, jobs + a * JOB_WORDS
                job[JOB_SIZE], job[JOB_EXPERT], job[JOB_START] = 1, expert, a
        if unit() == 0:
            jobs[ROW_COUNT] = jobs[JOB_COUNT] = num_rows * num_used

    return route


@device_func
def _part_of(rows: Words, num_used: Int, part: Int, num_parts: Int) -> tuple[Int, Int]:
    """The range of the assignments in one of their parts, which is empty if it begins past its end."""
    count, at_once = rows[ROW_COUNT] * num_used, _SORTED_AT_ONCE * LANES
    size = (count + num_parts * at_once - 1) // (num_parts * at_once) * at_once
    return part * size, minimum((part + 1) * size, count)


@device_func
def _read_choices(chosen: Registers, experts: Words, first: Int, stop: Int, num_experts: Int) -> None:
    """Several vectors, for which a GPU waits together. What lies past the end counts as no expert."""
    for n in range(_SORTED_AT_ONCE):
        i = first + n * LANES
        chosen[n] = where(i + lane() < stop, load(experts, minimum(i, stop)), num_experts)


def count() -> Any:
    """For `sort`. One team takes an expert and one of up to 16 parts of the assignments.

    An expert's `counts` are a vector with each part's assignments to lower experts, and one with those to itself.
    """

    @kernel
    def count(rows: Words, experts: Words, counts: Words, num_experts: Int, num_used: Int, num_parts: Int) -> None:
        expert, part = unit() // num_parts, unit() % num_parts
        if expert >= num_experts:
            return
        first, stop = _part_of(rows, num_used, part, num_parts)
        chosen, before, found = int_registers(_SORTED_AT_ONCE), spread(0), spread(0)
        for i in span(first, stop, _SORTED_AT_ONCE * LANES):
            _read_choices(chosen, experts, i, stop, num_experts)
            for n in range(_SORTED_AT_ONCE):
                before += where(chosen[n] < expert, 1, 0)
                found += where(chosen[n] == expert, 1, 0)
        mine = counts + (2 * LANES * expert + part)
        mine[0], mine[LANES] = sum_across(before), sum_across(found)

    return count


def sort() -> Any:
    """Replace the jobs with ones of up to `job_size`. The teams are `count`'s. `experts` has 16 words to spare."""

    @kernel
    def sort(
        rows: Words,
        experts: Words,
        counts: Words,
        jobs: Words,
        order: Words,
        num_experts: Int,
        num_used: Int,
        num_parts: Int,
        job_size: Int,
    ) -> None:
        expert, part = unit() // num_parts, unit() % num_parts
        if expert >= num_experts:
            return
        mine, chosen = counts + 2 * LANES * expert, int_registers(_SORTED_AT_ONCE)
        found = where(lane() < num_parts, load(mine, LANES), 0)
        start, size = sum_across(where(lane() < num_parts, load(mine, 0), 0)), sum_across(found)
        first, stop = _part_of(rows, num_used, part, num_parts)
        cursor = start + sum_across(where(lane() < part, found, 0))
        for i in span(first, stop if size > 0 else first, _SORTED_AT_ONCE * LANES):
            _read_choices(chosen, experts, i, stop, num_experts)
            matches = spread(0)
            for n in range(_SORTED_AT_ONCE):
                matches |= where(chosen[n] == expert, 1 << n, 0)
            turn = max_across(matches << 4 | lane())
            while turn >= LANES:
                # The exponent of a float tells the highest bit.
                highest, is_mine = (bits_of(to_float(turn >> 4)) >> 23) - 127, lane() == turn % LANES
                order[cursor] = i + highest * LANES + turn % LANES
                cursor += 1
                matches = where(is_mine, matches & (1 << highest) - 1, matches)
                turn = max_across(matches << 4 | lane())
        if part > 0:
            return
        # These bounds leave each expert enough places without counting the others' jobs.
        end = start + size
        first_job, end_job = start // job_size + minimum(expert, start), end // job_size + minimum(expert + 1, end)
        for index in span(first_job, end_job):
            job, begin = jobs + index * JOB_WORDS, minimum(start + (index - first_job) * job_size, end)
            job[JOB_SIZE], job[JOB_EXPERT], job[JOB_START] = minimum(end - begin, job_size), expert, begin
        if expert == num_experts - 1:
            jobs[JOB_COUNT] = end_job

    return sort


@cache
def make_mixture(num_used: int, has_shared: bool) -> tuple[Any, Any]:
    """Device functions for the experts' outputs, weighted by the softmax of their scores, + sigmoid(gate) * shared.

    The first fills `num_used` + 1 registers with a row's weights, and the second gives 16 values of the row.
    """
    team_room = -(-num_used // LANES) * LANES
    room = MAX_TEAMS * team_room

    @device_func
    def weigh(weights: Registers, mixture: Mixture, row: Int) -> None:
        scores, total, odds = mixture[1] + row * num_used, spread(0.0), shared(room) + team() * team_room
        for first in range(0, num_used, LANES):
            store(odds, first, exp(scores[minimum(first + lane(), num_used - 1)] - scores[0]))
        if has_shared:
            weights[num_used] = sigmoid(spread(row_at(mixture[3], row, mixture[4])[0]))
        team_barrier()
        for rank in range(num_used):
            weights[rank] = load_packed(odds, rank)
            total += weights[rank]
        inverse = reciprocal(total)
        for rank in range(num_used):
            weights[rank] *= inverse

    @device_func
    def mixed(weights: Registers, mixture: Mixture, row: Int, hidden_size: Int, i: Int) -> Floats:
        total = spread(0.0)
        for rank in range(num_used):
            total = fma(weights[rank], load(row_at(mixture[0], row * num_used + rank, hidden_size), i), total)
        return fma(weights[num_used], load(row_at(mixture[2], row, hidden_size), i), total) if has_shared else total

    return weigh, mixed


def combine(num_used: int, has_shared: bool) -> Any:
    """result = the mixture, + what `result` holds if `accumulate`. One team takes `step` blocks of a row."""
    (weigh, mixed), num_weights = make_mixture(num_used, has_shared), num_used + 1

    @kernel
    def combine(
        outputs: Reals,
        scores: Reals,
        shared_outputs: Maybe[Reals],
        shared_gates: Maybe[Reals],
        gate_stride: Int,
        rows: Words,
        result: Reals,
        hidden_size: Int,
        step: Int,
        accumulate: Int,
    ) -> None:
        steps = (hidden_size // BLOCK + step - 1) // step
        row, start = unit() // steps, unit() % steps * step * BLOCK
        if row >= rows[ROW_COUNT]:
            return
        mixture, weights = (outputs, scores, shared_outputs, shared_gates, gate_stride), float_registers(num_weights)
        weigh(weights, mixture, row)
        out = row_at(result, row, hidden_size)
        for i in span(start, minimum(start + step * BLOCK, hidden_size), LANES):
            value = mixed(weights, mixture, row, hidden_size, i)
            store(out, i, value + load(out, i) if accumulate != 0 else value)

    return combine

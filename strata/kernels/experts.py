"""Around the products of a mixture of experts: `route` chooses, `sort` groups rows by expert, and `combine` adds up.

A row has `num_used` assignments, best expert first. Everything between the router and `combine` is indexed by
assignment, so a row's result does not depend on which other rows share its experts.
"""

from functools import cache
from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.elementary import exp, reciprocal, sigmoid
from strata.kernels.lanes import (
    Floats,
    Int,
    Ints,
    Reals,
    Registers,
    Words,
    as_words,
    float_registers,
    fma,
    group,
    int_registers,
    lane,
    load,
    max_across,
    maximum,
    minimum,
    num_teams,
    row_at,
    span,
    spread,
    store,
    sum_across,
    swap,
    team,
    unit,
    where,
)
from strata.kernels.sizes import BLOCK, JOB_COUNT, JOB_EXPERT, JOB_SIZE, JOB_START, JOB_WORDS, LANES, ROW_COUNT

_LOWEST = -(2**31)

# Each assignment's output and logit; each row's output of the shared expert, and its gate, in rows of the last.
Mixture = tuple[Reals, Reals, Reals, Reals, Int]


@device_func
def _keys(logits: Reals, first: Int, num_experts: Int) -> Ints:
    """Integers that order the logits from `first` on. NaN has its place among them, so every rank is taken."""
    bits = load(as_words(logits), first)
    return where(lane() < num_experts - first, maximum(where(bits < 0, bits ^ 0x7FFFFFFF, bits), _LOWEST + 1), _LOWEST)


@device_func
def _nth_greatest(values: Ints, n: Int) -> Int:
    """Or the lowest key of an expert, if there are not so many."""
    count, turned = spread(0), values
    for step in range(LANES):
        # In the order of a Gray code, single swaps bring every lane's value past every other lane.
        count += where(turned >= values, 1, 0)
        if step % 2 == 0:
            turned = swap(turned, 1)
        elif step % 4 == 1:
            turned = swap(turned, 2)
        elif step % 8 == 3:
            turned = swap(turned, 4)
        else:
            turned = swap(turned, 8)
    return maximum(max_across(where(count >= n, values, _LOWEST)), _LOWEST + 1)


def route(num_vectors: int) -> Any:
    """Each row's best experts, the lower index first among equals, and their logits; and a job for each of them.

    One group takes a row. The lanes' greatest logits give a floor that few reach, and each of those finds its own rank.
    """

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
        row, keys, best = group(), int_registers(num_vectors), spread(_LOWEST)
        if row >= rows[ROW_COUNT]:
            return
        mine = row_at(logits, row, stride)
        for v in range(num_vectors):
            keys[v] = _keys(mine, v * LANES, num_experts)
            best = maximum(keys[v], best)
        floor = _nth_greatest(best, num_used)
        for first in span(team() * LANES, num_experts, num_teams() * LANES):
            left = _keys(mine, first, num_experts)
            key = max_across(left)
            while key >= floor:
                expert, ahead = first + LANES - max_across(where(left == key, LANES - lane(), 0)), spread(0)
                for v in range(num_vectors):
                    ahead += where(keys[v] > where(lane() < expert - v * LANES, key - 1, key), 1, 0)
                rank = sum_across(ahead)
                if rank < num_used:
                    a = row * num_used + rank
                    experts[a], scores[a], order[a], job = expert, mine[expert], a, jobs + a * JOB_WORDS
                    job[JOB_SIZE], job[JOB_EXPERT], job[JOB_START] = 1, expert, a
                left = where(first + lane() == expert, _LOWEST, left)
                key = max_across(left)
        if unit() == 0:
            jobs[ROW_COUNT] = jobs[JOB_COUNT] = rows[ROW_COUNT] * num_used

    return route


def sort() -> Any:
    """Replace the jobs with ones of up to `job_size`. One team takes an expert.

    `experts` and `order` have 16 words to spare, of which the latter's take the writes of idle lanes.
    """

    @kernel
    def sort(
        rows: Words, experts: Words, jobs: Words, order: Words, num_experts: Int, num_used: Int, job_size: Int
    ) -> None:
        expert, count = unit(), rows[ROW_COUNT] * num_used
        if expert >= num_experts:
            return
        before = found = spread(0)
        for i in span(0, count, LANES):
            chosen = where(i + lane() < count, load(experts, i), num_experts)
            before += where(chosen < expert, 1, 0)
            found += where(chosen == expert, 1, 0)
        start, size = sum_across(before), sum_across(found)
        if size > 0:
            cursor = spread(start)
            for other in range(LANES - 1):
                cursor += where(lane() > other, max_across(where(lane() == other, found, 0)), 0)
            for i in span(0, count, LANES):
                is_mine = where(i + lane() < count, load(experts, i), num_experts) == expert
                if max_across(where(is_mine, 1, 0)) != 0:
                    order[where(is_mine, cursor, count + lane())] = i + lane()
                    cursor += where(is_mine, 1, 0)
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
def mixer(num_used: int, has_shared: bool) -> tuple[Any, Any]:
    """Device functions for the experts' outputs, weighted by the softmax of their scores, + sigmoid(gate) * shared.

    The first fills `num_used` + 1 registers with a row's weights, and the second gives 16 values of the row.
    """

    @device_func
    def weigh(weights: Registers, mixture: Mixture, row: Int) -> None:
        scores, total = mixture[1] + row * num_used, spread(0.0)
        for rank in range(num_used):
            weights[rank] = exp(spread(scores[rank] - scores[0]))
            total += weights[rank]
        inverse = reciprocal(total)
        for rank in range(num_used):
            weights[rank] *= inverse
        if has_shared:
            weights[num_used] = sigmoid(spread(row_at(mixture[3], row, mixture[4])[0]))

    @device_func
    def mixed(weights: Registers, mixture: Mixture, row: Int, width: Int, i: Int) -> Floats:
        total = spread(0.0)
        for rank in range(num_used):
            total = fma(weights[rank], load(row_at(mixture[0], row * num_used + rank, width), i), total)
        return fma(weights[num_used], load(row_at(mixture[2], row, width), i), total) if has_shared else total

    return weigh, mixed


def combine(num_used: int, has_shared: bool) -> Any:
    """result = the mixture, + what `result` holds if `accumulate`. One team takes `step` blocks of a row."""
    (weigh, mixed), num_weights = mixer(num_used, has_shared), num_used + 1

    @kernel
    def combine(
        outputs: Reals,
        scores: Reals,
        shared_outputs: Reals,
        shared_gates: Reals,
        gate_stride: Int,
        rows: Words,
        result: Reals,
        width: Int,
        step: Int,
        accumulate: Int,
    ) -> None:
        steps = (width // BLOCK + step - 1) // step
        row, start = unit() // steps, unit() % steps * step * BLOCK
        if row >= rows[ROW_COUNT]:
            return
        mixture, weights = (outputs, scores, shared_outputs, shared_gates, gate_stride), float_registers(num_weights)
        weigh(weights, mixture, row)
        out = row_at(result, row, width)
        for i in span(start, minimum(start + step * BLOCK, width), LANES):
            value = mixed(weights, mixture, row, width, i)
            store(out, i, value + load(out, i) if accumulate != 0 else value)

    return combine

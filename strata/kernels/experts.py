"""Around the products of a mixture of experts: `route` chooses, `sort` groups rows by expert, and `combine` adds up.

A row has `num_used` assignments, best expert first. Everything between the router and `combine` is indexed by
assignment, so a row's result does not depend on which other rows share its experts.
"""

import math
from typing import Any

from numba_dpex import kernel

from strata.kernels.elementary import exp, sigmoid
from strata.kernels.lanes import (
    Int,
    Reals,
    Words,
    fma,
    lane,
    load,
    max_across,
    maximum,
    minimum,
    row_at,
    span,
    spread,
    store,
    sum_across,
    uniform,
    unit,
    where,
)
from strata.kernels.sizes import BLOCK, JOB_ASSIGNMENT, JOB_EXPERT, JOB_LIVE, JOB_WORDS, LANES, ROW_COUNT


def route() -> Any:
    """Each row's best experts, the lower index first among equals, and their logits. One team takes a row."""

    @kernel
    def route(
        rows: Words, logits: Reals, experts: Words, scores: Reals, stride: Int, num_experts: Int, num_used: Int
    ) -> None:
        row = unit()
        if row >= rows[ROW_COUNT]:
            return
        mine = row_at(logits, row, stride)
        last_score, last_expert = uniform(math.inf), uniform(-1)
        for rank in span(num_used):
            # The best of those that rank below the last one taken. If logits are NaN, expert 0 keeps indexes valid.
            best, best_expert = spread(-math.inf), spread(0)
            for first in span(0, num_experts, LANES):
                expert, logit = first + lane(), load(mine, first)
                logit = where(where(expert > last_expert, logit <= last_score, logit < last_score), logit, -math.inf)
                logit = where(expert < num_experts, logit, -math.inf)
                best, best_expert = maximum(logit, best), where(logit > best, expert, best_expert)
            last_score = max_across(best)
            last_expert = 0 - max_across(where(best == last_score, 0 - best_expert, 0 - num_experts))
            experts[row * num_used + rank], scores[row * num_used + rank] = last_expert, last_score

    return route


def sort() -> Any:
    """Write `jobs`: the assignments by expert, cut into jobs of up to `job_size`. A lane takes one expert."""

    @kernel
    def sort(rows: Words, experts: Words, jobs: Words, num_used: Int, job_size: Int) -> None:
        mine, count = unit() * LANES + lane(), rows[ROW_COUNT] * num_used
        start = end = spread(0)
        for assignment in span(count):
            start += where(experts[assignment] < mine, 1, 0)
            end += where(experts[assignment] <= mine, 1, 0)
        cursor = start
        for assignment in span(count):
            expert = experts[assignment]
            if expert // LANES == unit():
                is_mine = expert == mine
                rank = sum_across(where(is_mine, cursor, 0))
                before = sum_across(where(is_mine, cursor - start, 0))
                left = sum_across(where(is_mine, end - cursor, 0))
                job = jobs + rank * JOB_WORDS
                job[JOB_LIVE] = where(before % job_size == 0, minimum(left, job_size), 0)
                job[JOB_EXPERT], job[JOB_ASSIGNMENT] = expert, assignment
                cursor += where(is_mine, 1, 0)
        if unit() == 0:
            jobs[ROW_COUNT] = count

    return sort


def combine(has_shared: bool) -> Any:
    """result = the experts' outputs, weighted by the softmax of their scores, + sigmoid(gate) * the shared expert's.

    If `accumulate`, that is added to what `result` holds.

    `shared_gates` has rows of `gate_stride`. One team takes `step` blocks of a row.
    """

    @kernel
    def combine(
        rows: Words,
        outputs: Reals,
        scores: Reals,
        shared_outputs: Reals,
        shared_gates: Reals,
        result: Reals,
        gate_stride: Int,
        num_used: Int,
        num_blocks: Int,
        step: Int,
        accumulate: Int,
    ) -> None:
        steps, width = (num_blocks + step - 1) // step, num_blocks * BLOCK
        row, start = unit() // steps, unit() % steps * step * BLOCK
        if row >= rows[ROW_COUNT]:
            return
        end, out, mine = minimum(start + step * BLOCK, width), row_at(result, row, width), scores + row * num_used
        if accumulate == 0:
            for i in span(start, end, LANES):
                store(out, i, 0.0)
        total = spread(0.0)
        for rank in span(num_used):
            total += exp(spread(mine[rank] - mine[0]))
        for rank in span(num_used):
            weight, output = exp(spread(mine[rank] - mine[0])) / total, row_at(outputs, row * num_used + rank, width)
            for i in span(start, end, LANES):
                store(out, i, fma(weight, load(output, i), load(out, i)))
        if has_shared:
            weight, output = (
                sigmoid(spread(row_at(shared_gates, row, gate_stride)[0])),
                row_at(shared_outputs, row, width),
            )
            for i in span(start, end, LANES):
                store(out, i, fma(weight, load(output, i), load(out, i)))

    return combine

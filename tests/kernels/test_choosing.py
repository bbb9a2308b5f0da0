"""The kernels that choose: experts for a row, and blocks of positions."""

import numpy as np
import pytest

from strata.device.plan import Buffer, Kernel, Launch
from strata.kernels.sizes import JOB_WORDS, LANES, MAX_TEAMS
from tests.forms import FORMS, loaded, opened, places


def header(row_places):
    return Buffer.holding(np.r_[len(row_places), row_places.ravel()].astype(np.int32))


@pytest.mark.parametrize("form", FORMS)
def test_routing_takes_the_best_experts_and_sorting_makes_jobs_of_them(form):
    num_rows, num_experts, num_used, job_size = 9, 37, 5, 2
    # Many ties, and all below the zeros that pad a row.
    logits = np.random.default_rng(0).integers(-9, -1, (num_rows, num_experts)).astype(np.float32)
    logits[-1] = np.nan
    count, rows = num_rows * num_used, header(places(0, 0, num_rows))
    experts, scores, jobs = Buffer(4 * count), Buffer(4 * count), Buffer(4 + 4 * JOB_WORDS * count)
    route = rows, Buffer.holding(np.pad(logits, ((0, 0), (0, 27)))), experts, scores, 64, num_experts, num_used
    launches = [
        Launch(Kernel.of("experts.route"), num_rows, 1, route),
        Launch(Kernel.of("experts.sort"), -(-num_experts // LANES), 1, (rows, experts, jobs, num_used, job_size)),
    ]
    with opened(form) as device:
        loaded(device, {1: launches})[1]()
        chosen = device.read(experts, np.empty((num_rows, num_used), np.int32))
        best = device.read(scores, np.empty((num_rows, num_used), np.float32))
        table = device.read(jobs, np.empty(1 + JOB_WORDS * count, np.int32))
    np.testing.assert_array_equal(chosen[:-1], np.argsort(-logits[:-1], kind="stable")[:, :num_used])
    np.testing.assert_array_equal(best[:-1], -np.sort(-logits[:-1])[:, :num_used])
    assert set(chosen[-1]) <= set(range(num_experts))

    sizes, job_experts, assignments = table[1:].reshape(-1, JOB_WORDS).T
    assert table[0] == count and assignments.tolist() == np.argsort(chosen.ravel(), kind="stable").tolist()
    covered = [(rank + n, job_experts[rank]) for rank, size in enumerate(sizes) for n in range(size)]
    assert covered == list(enumerate(chosen.ravel()[assignments])) and sizes.max() == job_size


@pytest.mark.parametrize("form", FORMS)
def test_selection_lists_the_best_blocks_in_order_with_ties_to_the_lower(form):
    capacity, block_size, budget = 65552, 4, 512
    counts = [0, 37, budget, budget + 1, 700, 701, 702, 65536]
    rng = np.random.default_rng(0)
    scores = np.maximum(rng.standard_normal((len(counts), capacity), np.float32), 0)
    scores[5] = (np.float32(3).view(np.int32) + rng.integers(4, size=capacity, dtype=np.int32)).view(np.float32)
    scores[6] = 0
    rows = header(np.vstack([places(0, count * block_size + 1, 1) for count in counts]))
    chosen = Buffer(4 * len(counts) * (budget + 2))
    arguments = rows, Buffer.holding(scores), chosen, capacity, block_size, budget
    with opened(form) as device:
        num_teams = MAX_TEAMS if device.target.is_gpu else 1
        loaded(device, {1: [Launch(Kernel.of("indexer.select"), len(counts), num_teams, arguments)]})[1]()
        found = device.read(chosen, np.empty((len(counts), budget + 2), np.int32))
    for count, row_scores, listed in zip(counts, scores, found, strict=True):
        expected = [*np.sort(np.argsort(-row_scores[:count], kind="stable")[:budget]), count]
        assert listed[: len(expected)].tolist() == expected, count

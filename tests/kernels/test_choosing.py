"""The kernels that choose: experts for a row, and blocks of positions."""

import numpy as np
import pytest

from strata.device.plan import Buffer, Kernel, Launch
from strata.kernels.attention.sizes import NO_WINDOW
from strata.kernels.sizes import JOB_COUNT, JOB_SIZE, JOB_WORDS, LANES, MAX_TEAMS
from tests.support.forms import FORMS, loaded, opened, places


def header(row_places):
    return Buffer.holding(np.r_[len(row_places), row_places.ravel()].astype(np.int32))


@pytest.mark.parametrize(("num_rows", "num_parts"), [(9, 1), (9, 16), (330, 3)])
@pytest.mark.parametrize("form", FORMS)
def test_routing_takes_the_best_experts_and_sorting_makes_jobs_of_them(form, num_rows, num_parts):
    num_experts, num_used, job_size = 37, 5, 2
    # Many ties, and all below the zeros that pad a row.
    logits = np.random.default_rng(0).integers(-9, -1, (num_rows, num_experts)).astype(np.float32)
    logits[-1] = np.nan
    count, rows = num_rows * num_used, header(places(0, 0, num_rows))
    max_jobs = {1: count, job_size: count // job_size + num_experts}
    experts, order, scores = (Buffer(4 * (count + LANES)) for _ in range(3))
    jobs, padded = (
        Buffer(4 * (JOB_SIZE + JOB_WORDS * max(max_jobs.values()))),
        Buffer.holding(np.pad(logits, ((0, 0), (0, 27)))),
    )
    every = dict(rows=rows, experts=experts, num_experts=num_experts, num_used=num_used)
    route = dict(every, jobs=jobs, order=order, logits=padded, scores=scores, stride=64)
    counting = dict(every, counts=Buffer(8 * LANES * num_experts), num_parts=num_parts)
    sort = dict(counting, jobs=jobs, order=order, job_size=job_size)
    with opened(form) as device:
        plans = {
            1: [Launch(Kernel.of("experts.route", num_vectors=3), num_rows, 1 + device.target.is_gpu, route)],
            job_size: [
                Launch(Kernel.of(f"experts.{name}"), num_experts * num_parts, 1, arguments)
                for name, arguments in (("count", counting), ("sort", sort))
            ],
        }
        for size, replay in loaded(device, plans).items():
            replay()
            chosen = device.read(experts, np.empty((num_rows, num_used), np.int32))
            assignments = device.read(order, np.empty(count, np.int32))
            table = device.read(jobs, np.empty(jobs.num_bytes // 4, np.int32))
            assert table[0] == count and table[JOB_COUNT] <= max_jobs[size]
            listed = table[JOB_SIZE:].reshape(-1, JOB_WORDS)[: table[JOB_COUNT]]
            covered = [(a, expert) for n, expert, start in listed for a in assignments[start : start + n]]
            assert sorted(covered) == list(enumerate(chosen.ravel())) and listed[:, 0].max() == size
            assert np.count_nonzero(listed[:, 0]) == np.ceil(np.bincount(chosen.ravel()) / size).sum()
        best = device.read(scores, np.empty((num_rows, num_used), np.float32))
    np.testing.assert_array_equal(chosen[:-1], np.argsort(-logits[:-1], kind="stable")[:, :num_used])
    np.testing.assert_array_equal(best[:-1], -np.sort(-logits[:-1])[:, :num_used])
    assert len(set(chosen[-1]) & set(range(num_experts))) == num_used


@pytest.mark.parametrize("form", FORMS)
def test_a_draft_layers_rows_get_the_experts_of_their_slots_last(form):
    logits = np.random.default_rng(0).standard_normal((6, 64), np.float32)
    rows = header(np.vstack([places(2, 7, 3), places(0, 4, 1), places(1, 0, 2)]))
    outputs = {name: Buffer(1024) for name in ("experts", "scores", "jobs", "order")}
    arguments = dict(outputs, rows=rows, logits=Buffer.holding(logits), stride=64, num_experts=37, num_used=5)
    with opened(form) as device:
        kernel = Kernel.of("experts.route", num_vectors=3, by_last_row=True)
        loaded(device, {6: [Launch(kernel, 6, 1 + device.target.is_gpu, arguments)]})[6]()
        chosen = device.read(outputs["experts"], np.empty((6, 5), np.int32))
    np.testing.assert_array_equal(chosen, np.argsort(-logits[[2, 2, 2, 3, 5, 5], :37])[:, :5])


@pytest.mark.parametrize("form", FORMS)
def test_selection_lists_the_best_blocks_in_order_with_ties_to_the_lower(form):
    capacity, block_size, budget = 65536 + LANES, 4, 512
    counts = [budget + 1, 767, 768, 4097, 700, 701, 702, 65536]
    rng = np.random.default_rng(0)
    scores = np.maximum(rng.standard_normal((len(counts), capacity), np.float32), 0)
    scores[5] = (np.float32(3).view(np.int32) + rng.integers(4, size=capacity, dtype=np.int32)).view(np.float32)
    scores[6] = 0
    rows = header(np.vstack([places(0, count * block_size + 1, 1) for count in counts]))
    chosen = Buffer(4 * len(counts) * (budget + 2))
    turned = scores[:, :-LANES].reshape(len(counts), -1, LANES, LANES).swapaxes(2, 3).reshape(len(counts), -1)
    stored = Buffer.holding(np.pad(turned, ((0, 0), (0, LANES))))
    arguments = dict(rows=rows, scores=stored, capacity=capacity, budget=budget, chosen=chosen)
    arguments |= dict(sliding_window=NO_WINDOW, block_size=block_size)
    with opened(form) as device:
        num_teams = MAX_TEAMS if device.target.is_gpu else 1
        loaded(device, {1: [Launch(Kernel.of("attention.indexer.select"), len(counts), num_teams, arguments)]})[1]()
        found = device.read(chosen, np.empty((len(counts), budget + 2), np.int32))
    for count, row_scores, listed in zip(counts, scores, found, strict=True):
        expected = [*np.sort(np.argsort(-row_scores[:count], kind="stable")[:budget]), count]
        assert listed[: len(expected)].tolist() == expected, count

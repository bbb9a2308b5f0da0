"""A GPU stage that holds only some of its experts: its bits, its memory, and how well its cache follows the routing."""

from collections import OrderedDict
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from strata.device.choice import open_device, target_of
from strata.device.device import device_bytes, room
from strata.device.plan import Buffer
from strata.errors import StrataError
from strata.kernels.sizes import JOB_COUNT, JOB_EXPERT, JOB_WORDS
from strata.link.batch import Span
from strata.measure.reference.forward import Reference
from strata.measure.reference.weights import Weights
from strata.model.blocks.cached_experts import CachedExperts
from strata.model.files.tensor_types import decode_rows
from strata.model.model import open_model
from strata.model.ops.linear import Jobs, Projection
from strata.model.ops.repack import PaddedRows
from strata.model.ops.workspace import Workspace
from strata.model.synth.random_weights import random_tensor
from strata.worker.footprint import Footprint, Footprints
from strata.worker.options import StageConfig
from strata.worker.sizing import miss_rate
from strata.worker.stage import DeviceStage, StageLayout
from tests.support.forms import DEVICE, GPU_FORM, batch_of, keep_few_widths, loaded, opened, same_bits
from tests.support.gguf_bytes import fixture_path

MODEL, CONFIG = open_model("synth:flash-tiny"), StageConfig(max_context=1300, num_slots=2, prefill=520)
TOKENS = np.random.default_rng(0).integers(512, size=(2, 1300)).tolist()
# Windows before and after a loan, a short chunk, two streamed chunks in a row, and a checkpoint between them.
BATCHES = (
    *((Span(0, position, 2, 2, 2),) for position in range(0, 12, 2)),
    (Span(1, 0, 40, 40, 40),),
    (Span(0, 12, 515, 515, 3, save=1),),
    (Span(0, 527, 520, 520, 3), Span(1, 40, 2, 2, 2)),
    *((Span(0, 1047 + n, 1, 1, 1), Span(1, 527 + n, 1, 1, 1, restore=int(n == 0))) for n in range(4)),
)
EXPERT_BYTES = 3 * 64 * 256 // 32 * 34


@pytest.fixture(autouse=True)
def _few_kernels(monkeypatch):
    keep_few_widths(monkeypatch)


def outcome(stage):
    rows, traffic = [], []
    for spans in BATCHES:
        rows.append(stage.run(batch_of(MODEL, [TOKENS[0], TOKENS[spans[-1].position < 500]], *spans)))
        traffic.append(stage.traffic)
    return np.concatenate(rows), [stage.digests(slot) for slot in range(2)], traffic


@cache
def resident_outcome():
    with closing(DeviceStage(MODEL, open_device(DEVICE), CONFIG, 0, 4)) as stage:
        return outcome(stage)


@pytest.mark.parametrize(("mib", "num_cached"), [(0, 0), (3, 15)])
def test_no_bit_changes_and_a_streamed_chunk_brings_each_expert_over_once(mib, num_cached):
    config = replace(CONFIG, expert_cache_mib=mib)
    with closing(DeviceStage(MODEL, open_device(GPU_FORM), config, 0, 4)) as stage:
        rows, digests, traffic = outcome(stage)
    assert np.isfinite(rows).all() and same_bits(rows, resident_outcome()[0]) and digests == resident_outcome()[1]
    assert not any(map(any, resident_outcome()[2]))
    for hits, misses, fetched_bytes, wait_s in traffic[:6]:
        assert 4 * 10 <= hits + misses <= 4 * 20 and bool(hits) == bool(num_cached)
        assert fetched_bytes == misses * EXPERT_BYTES
        assert wait_s / misses == pytest.approx(traffic[0].wait_s / traffic[0].misses) and wait_s > 0
    # The scratch of so small a model takes every place, and the experts that were there come back once.
    assert traffic[7] == (0, 0, 4 * (24 + num_cached) * EXPERT_BYTES, 0)


def test_layers_that_lend_no_places_stream_only_their_absent_experts(monkeypatch):
    # So the loan is in several regions, as it is at full size on an Arc.
    monkeypatch.setattr("strata.worker.expert_cache._ARC_ALLOCATION_BYTES", 40 << 20)
    model, results = open_model("synth:flash-tiny,layers=6,experts=512"), []
    batches = [batch_of(model, TOKENS, span) for span in (Span(0, 0, 513, 513, 2), Span(0, 513, 2, 2, 2))]
    for form, mib in ((DEVICE, None), (GPU_FORM, 120)):
        with closing(DeviceStage(model, open_device(form), replace(CONFIG, expert_cache_mib=mib), 0, 6)) as stage:
            results.append([(stage.run(batch).tobytes(), stage.traffic.fetched_bytes) for batch in batches])
    assert (sum(not buffer.in_host for buffer in stage._layout.cache.buffers) > 1) == (GPU_FORM != "cuda:0")
    assert [rows for rows, _ in results[0]] == [rows for rows, _ in results[1]]
    num_cached = (120 << 20) // (6 * EXPERT_BYTES)
    num_lenders, remainder = divmod(results[1][0][1] // EXPERT_BYTES - 6 * (512 - num_cached), 2 * num_cached)
    assert 0 < num_lenders < 6 and not remainder


@pytest.mark.parametrize("prefill", [512, 4096])
@pytest.mark.parametrize("room_mib", [4200, 6000])
def test_a_cache_fills_the_room_that_it_is_given_and_the_host_holds_only_the_rest(room_mib, prefill):
    model, target = open_model("synth:flash-next,layers=8"), target_of("level_zero:0")
    config = StageConfig(16384, prefill=prefill)
    footprints = Footprints(model, target, config)
    planned = footprints.within(room_mib << 20).at(1, 8)
    buffers = StageLayout(model, target, config, 1, 8, planned.cached_experts).buffers
    on_device = sum(buffer.num_bytes for buffer in buffers if not (buffer.in_host or buffer.within))
    in_host, expert_bytes = sum(b.num_bytes for b in buffers if b.in_host), footprints.expert_bytes[1, 8]
    assert (room_mib << 20) - expert_bytes / 512 - 2**20 < on_device <= planned.device_bytes <= room_mib << 20
    absent_bytes = expert_bytes * (1 - planned.cached_experts / 512)
    assert (in_host == absent_bytes) == (prefill == 512)
    assert absent_bytes <= in_host <= planned.host_bytes <= in_host + expert_bytes / 6


@pytest.mark.parametrize(
    ("mix", "room_gib", "cap_mib"), [("IQ3_XXS-MIX", 10, None), ("Q8_0", 24, None), ("Q8_0", 24, 5000)]
)
def test_the_widest_chunks_take_no_allocation_that_an_arc_refuses_and_no_more_than_was_planned(mix, room_gib, cap_mib):
    model, target = open_model(f"synth:flash-next,layers=12,type={mix}"), target_of("level_zero:0")
    config = StageConfig(16384, prefill=8192, expert_cache_mib=cap_mib)
    planned = Footprints(model, target, config).within(room_gib << 30).at(0, 12)
    layout = StageLayout(model, target, config, 0, 12, planned.cached_experts)
    assert sum(layout.streaming_work.sizes.values()) > 4 << 30 and max(map(room, layout.buffers)) < 3800 << 20
    assert planned.device_bytes - (1 << 30) < device_bytes(layout.buffers) <= planned.device_bytes <= room_gib << 30
    assert sum(room(buffer) for buffer in layout.buffers if buffer.in_host) <= planned.host_bytes


@pytest.mark.parametrize(("device", "prefill"), [("cuda:9", 8192), ("level_zero:0", 512)])
def test_the_plan_holds_where_layers_of_one_kind_have_experts_of_unlike_sizes(device, prefill):
    model, target, config = open_model("synth:flash-next"), target_of(device), StageConfig(32768, prefill=prefill)
    planned = Footprints(model, target, config).within(11 << 30).at(0, 48)
    layout = StageLayout(model, target, config, 0, 48, planned.cached_experts)
    assert planned.device_bytes - 2**20 < device_bytes(layout.buffers) <= planned.device_bytes <= 11 << 30


def test_too_little_host_memory_is_refused_with_the_shortfall_before_anything_loads():
    device = open_device(GPU_FORM)
    device.free_host_bytes, device.load = lambda: 1 << 20, None
    with pytest.raises(StrataError, match=r"room for 5 of each layer's 24 experts.* 4 MiB of host.* 3 MiB too much"):
        DeviceStage(MODEL, device, StageConfig(64, expert_cache_mib=1), 0, 4)


def test_a_range_that_was_given_by_hand_gets_a_cache_only_with_the_flag():
    config, device = StageConfig(64, prefill=2), open_device(GPU_FORM)
    free_bytes = Footprints(MODEL, device.target, config).of(0, 4).device_bytes - 30 * EXPERT_BYTES
    with pytest.raises(StrataError, match=r"30 of 96 experts.*--mmap-experts"):
        DeviceStage(MODEL, device, replace(config, budget_bytes=free_bytes), 0, 4)
    config = replace(config, budget_bytes=free_bytes, mmap_experts=True)
    with closing(DeviceStage(MODEL, open_device(GPU_FORM), config, 0, 4)) as stage:
        assert free_bytes - 5 * EXPERT_BYTES < stage.info.memory_bytes <= free_bytes and stage.host_bytes


def best(logits, num_used):
    return np.argsort(-logits, axis=1)[:, :num_used].astype(np.int32)


def rates(logits, num_used, num_resident):
    """The hits and the trades for each use, of one layer's real kernels. They must name the chosen experts."""
    routing, num_experts = best(logits, num_used), logits.shape[1]
    num_trades, seen = 0, np.arange(num_experts)
    with opened(GPU_FORM) as device:
        tensors = [random_tensor(name, "F32", (num_experts, 32, 32), 0, 1) for name in "ab"]
        pair = [Projection(device.target, [PaddedRows.whole(tensor)]) for tensor in tensors]
        counts, work = Buffer.holding(np.zeros((2, 16), np.int32)), Workspace(device.target, 32, 1)
        cached = CachedExperts(pair, num_experts, num_resident, counts.at(0))
        table, experts = np.zeros(JOB_EXPERT + JOB_WORDS * num_used, np.int32), Buffer(4 * num_used)
        jobs = Jobs(Buffer(table.nbytes), experts, 1, num_used, 1, num_used, cached.stacks(work, 1, num_used))
        routed = dict(logits=Buffer(4 * num_experts), experts=experts, scores=Buffer(4 * num_used))
        replay = loaded(device, {1: [*cached.launches(work, jobs, routed, num_used)]})[1]
        (matrix,) = pair[1].matrices
        stacks, expected = jobs.stacks[matrix], np.concatenate([*matrix.weights.contents()]).reshape(num_experts, -1)
        work.upload(device, np.zeros((1, 32), np.float32))
        for index, chosen in enumerate(routing):
            table[JOB_COUNT], table[JOB_EXPERT::JOB_WORDS] = num_used, chosen
            device.write(experts, chosen)
            device.write(routed["logits"], logits[index].astype(np.float32))
            device.write(routed["scores"], logits[index, chosen].astype(np.float32))
            device.write(jobs.table, table)
            replay()
            places = device.read(jobs.table, table)[JOB_EXPERT::JOB_WORDS]
            # A miss that was not admitted is read from the landing area, whose places are past the residents'.
            num_trades += np.count_nonzero((places < num_resident) & (places != seen[chosen]))
            seen[np.isin(seen, places)], seen[chosen] = num_resident, places
            place, stack = places[index % num_used], stacks.weights
            if place >= num_resident:
                place, stack = place - num_resident, stacks.absent
            found = device.read(stack.at(int(place) * matrix.matrix_bytes), np.empty_like(expected[0]))
            assert np.array_equal(found, expected[chosen[index % num_used]])
        num_used, num_absent = device.read(counts, np.empty((2, 16), np.int32)).sum(axis=1)
        assert num_used == routing.size
        return 1 - num_absent / num_used, num_trades / num_used


def lru_hit_rate(logits, num_used, size):
    routing, held, hits = best(logits, num_used), OrderedDict.fromkeys(range(size)), 0
    for chosen in routing.tolist():
        hits += sum(expert in held for expert in chosen)
        for expert in chosen[::-1]:
            held[expert] = held.pop(expert, None)
        while len(held) > size:
            held.popitem(last=False)
    return hits / routing.size


def test_on_a_trained_models_routing_the_cache_hits_about_as_often_as_lru_or_more(monkeypatch):
    folder, layers, linear = fixture_path("qwen4exp-trained"), [], Weights.linear

    def noting_routers(self, name, *arguments):
        product = linear(self, name, *arguments)
        if name.endswith("ffn_gate_inp"):
            layers.append(product)
        return product

    monkeypatch.setattr(Weights, "linear", noting_routers)
    reference = Reference(Weights(open_model(str(folder / "qwen4exp-trained-Q4_K_M.gguf")).file))
    reference.hidden(np.load(folder / "eval.npz")["tokens"][0, :256].tolist())
    assert len(layers) == 8
    for size in (8, 16):
        ours, lru = np.mean([(rates(logits, 4, size)[0], lru_hit_rate(logits, 4, size)) for logits in layers], axis=0)
        print(f"{size} of 32 experts: {ours:.3f}, and LRU {lru:.3f}")
        assert ours >= lru - 0.02


@cache
def synthetic_routing(kind):
    tensors = open_model(f"synth:flash-next,layers=1,vocab=2048,routing={kind}").file.tensors
    rows = decode_rows(tensors["token_embd.weight"], 3, 3 + 4 * 383)
    assert np.array_equal((rows[:9] @ decode_rows(tensors["output.weight"], 0, 2048).T).argmax(1), range(4, 13))
    return (rows / rows.std()) @ decode_rows(tensors["blk.0.ffn_gate_inp.weight"], 0, 512).T


def test_the_synthetic_routing_has_the_published_locality_and_the_hit_rate_that_the_planner_predicts():
    topics = synthetic_routing("topics")
    assert lru_hit_rate(topics, 10, 128) == pytest.approx(0.86, abs=0.03)
    assert lru_hit_rate(synthetic_routing("uniform"), 10, 128) == pytest.approx(0.25, abs=0.03)
    predicted = 1 - miss_rate(Footprint(0, 0, 0, cached_experts=80), 512)
    assert rates(topics, 10, 80)[0] == pytest.approx(predicted, abs=0.04)


def test_routing_without_locality_trades_few_experts_and_a_topic_after_it_is_still_followed():
    uniform, topic = synthetic_routing("uniform")[:600], synthetic_routing("topics")[:383]
    (hits, trades), both = rates(uniform, 10, 228), np.concatenate([uniform, topic])
    assert hits == pytest.approx(228 / 512, abs=0.03) and 0 < trades < 0.06
    later_hits = (rates(both, 10, 228)[0] * len(both) - hits * len(uniform)) / len(topic)
    assert later_hits > lru_hit_rate(topic, 10, 228) - 0.02


def test_a_large_cache_misses_less_than_lru_even_after_logits_that_are_not_finite():
    topics = synthetic_routing("topics").copy()
    topics[5], topics[6, ::2], topics[7] = np.nan, np.inf, -np.inf
    assert 1 - rates(topics, 10, 228)[0] < 0.9 * (1 - lru_hit_rate(topics, 10, 228))

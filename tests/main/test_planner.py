"""The planner's search against trying every split, its memory against real allocations, and its commands."""

import json
import re
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import combinations, pairwise

import numpy as np
import pytest

from strata.cli import main
from strata.device import choice
from strata.errors import StrataError
from strata.main.drafting import Drafter, DraftOptions
from strata.main.engine import Engine
from strata.main.head import Head
from strata.main.placement import Placement, plan_placement
from strata.main.planner import inventory
from strata.main.planner import plan as planning
from strata.main.planner.cards import paper_cluster, parse_cards
from strata.main.planner.plan import make_plan
from strata.model.model import Model
from strata.model.synth.presets import synthetic_model
from strata.worker.footprint import Footprints
from strata.worker.options import StageConfig, StageOptions
from strata.worker.sizing import HOST_RESERVE_BYTES, Ladder, fit_stage, useful, weighed
from strata.worker.speed import Speed
from strata.worker.stage import DeviceStage
from tests.support.command_line import TINY, worker_daemon
from tests.support.drafts import head_bytes

CUT = Model(synthetic_model("flash-next,layers=10,vocab=8192"))


def on_paper(*cards):
    return paper_cluster(parse_cards(cards), Placement(stage=StageOptions(reserve_mib=0)), 10)


def best(cluster, model=CUT, **sizes):
    """With every size given."""
    return make_plan(model, cluster, StageOptions.of(StageConfig(**sizes)), DraftOptions())


def pinned(cluster, *layers):
    return replace(cluster, sites=tuple(replace(s, layers=own) for s, own in zip(cluster.sites, layers, strict=True)))


def ranges(plan):
    return [(stage.begin, stage.end) for stage in plan.stages]


def planned(capsys, *arguments):
    assert main(["plan", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("seed", range(6))
def test_no_split_that_fits_is_predicted_to_be_faster(seed, monkeypatch):
    random = np.random.default_rng(seed)
    cluster = on_paper(*["b70"] * (2 + seed % 3))
    num_slots = (1, 4, 16)[seed // 2]
    sites = [
        replace(site, free_bytes=int(random.uniform(6, 10) * 2**30), speed=Speed(*random.uniform(5e10, 1e12, 3), 5e-6))
        for site in cluster.sites
    ]
    cluster, rates = replace(cluster, sites=tuple(sites)), []
    monkeypatch.setattr(planning, "Needs", cache(planning.Needs))
    for cuts in combinations(range(1, 10), len(sites) - 1):
        try:
            rates.append(best(pinned(cluster, *pairwise([0, *cuts, 10])), num_slots=num_slots).speed.batch_tok_s)
        except StrataError as error:
            assert "need" in str(error)
    plan = best(cluster, num_slots=num_slots)
    assert plan.speed.batch_tok_s >= 0.98 * max(rates)
    assert all(stage.memory.device_bytes <= stage.room_bytes for stage in plan.stages)


def test_one_stream_fills_the_faster_card_and_a_batch_keeps_both_busy():
    alone, batched = (best(on_paper("9:100", "9:200"), num_slots=count) for count in (1, 16))
    fast = alone.stages[1]
    one_more = Footprints(CUT, fast.site.target, alone.config).of(fast.begin - 1, 10)
    assert fast.memory.device_bytes <= fast.room_bytes < one_more.device_bytes
    assert alone.stages[0].end < batched.stages[0].end < 5


def test_the_cpu_takes_only_the_layers_that_the_cards_cannot_hold():
    assert [stage.site.device for stage in best(on_paper("b70", "cpu:64:50")).stages] == ["Arc Pro B70"]
    assert ranges(best(on_paper("8:450", "cpu:64:50"))) == [(0, 10)]
    dense = Model(synthetic_model("llama-8b,layers=10,vocab=8192,type=F32"))
    cpu, card = best(on_paper("8:450", "cpu:64:50"), dense).stages
    assert cpu.site.device.startswith("CPU") and (cpu.begin, cpu.end, card.end) == (0, card.begin, 10)
    with pytest.raises(StrataError, match=f"{cpu.end} of its 10 layers.*have no place, and need [0-9.]+ GiB more"):
        best(on_paper("8:450"), dense)


def test_a_worker_that_was_started_with_a_range_keeps_it():
    cluster = on_paper("b70", "b70", "b70")
    assert ranges(best(pinned(cluster, None, (1, 3), None))) == [(0, 1), (1, 3), (3, 10)]
    with pytest.raises(StrataError, match=r"No split suits.*card 1 has \[5, 10\)"):
        best(pinned(cluster, (5, 10), (0, 5), None))


def test_the_whole_of_flash_next_is_planned_on_paper(capsys):
    plan = planned(capsys, "synth:flash-next", "--cards", "2xb70", "--max-context", 65536)
    assert [(stage["begin"], stage["end"]) for stage in plan["stages"]] == list(
        pairwise([0, plan["stages"][0]["end"], 48])
    )
    assert 45e9 < sum(stage["weights_bytes"] for stage in plan["stages"]) < 48e9
    assert plan["stages"][0]["memory_bytes"] + plan["head"]["memory_bytes"] < 32 * 2**30


def test_the_draft_layer_takes_room_from_the_first_card(capsys):
    arguments = "--cards", "b580,b580", "--layer-split", 1, "--max-context", 4096, "--batch", 1, "--prompt-cache", 0
    without, with_mtp = (planned(capsys, f"synth:flash-next,layers=2,mtp={has}", *arguments) for has in (0, 1))
    added = with_mtp["head"]["memory_bytes"] - without["head"]["memory_bytes"]
    assert added > 5e8 and without["stages"][0]["free_bytes"] - with_mtp["stages"][0]["free_bytes"] == added


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cards", "b99"], "--cards has 'b99'. Give a name"),
        (["--cards", "24:0"], "--cards has '24:0'"),
        (["--cards", "rtx4070@0"], "the GB/s of its PCIe link"),
        (["--cards", "9999xb60"], "more than 32 cards"),
        (["--cards", "5xb60"], "5 workers cannot share 4 layers"),
        (["--cards", "b60,1:100"], "card 2 on GPU, 1 GiB, 100 GB/s has 0.0 MiB for layers"),
        (["--cards", "1:100"], "The head and any draft layer need"),
        (["--link-mbit", "100"], "--link-mbit goes with --cards"),
        (["--device", "cpu,cpu", "--local-workers", "3"], "2 devices for 3 local workers"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_the_reason(capsys, arguments, message):
    assert main(["plan", TINY, *arguments]) == 2
    assert message in capsys.readouterr().err


def allocated_by(load):
    """What the runtime is really asked for, which includes the tables of prepared plans."""
    with closing(choice.open_device("cpu")) as device:
        allocate, sizes = device._allocate, []
        device._allocate = lambda num_bytes, *rest: sizes.append(num_bytes) or allocate(num_bytes, *rest)
        load(device)
        return sum(sizes)


def test_the_memory_figures_are_within_a_twentieth_of_what_is_allocated():
    model, drafting = Model(synthetic_model("flash-tiny,mtp=1")), DraftOptions(mtp=True)
    plan = plan_placement(model, Placement("cpu", None, 2, stage=StageOptions(4096, 2)), drafting)
    options = plan.config
    assert len(plan.stages) == 2
    for stage in plan.stages:
        found = allocated_by(partial(DeviceStage, model, config=options, begin=stage.begin, end=stage.end))
        assert stage.memory.device_bytes == pytest.approx(found, rel=0.05)
    found = allocated_by(lambda device: Drafter(model, drafting, Head(model, device, 0, options.num_slots), options))
    assert plan.head_bytes == pytest.approx(found, rel=0.05)


@cache
def logits_and_stages(placement):
    with Engine(Model(synthetic_model(TINY)), placement) as engine:
        return np.array(list(engine.logits([5, 6, 7]))).tobytes(), engine.status().stages


def run_like_plain(placement):
    """The stages of an engine, whose logits must be those of a single process."""
    logits, stages = logits_and_stages(placement)
    assert logits == logits_and_stages(Placement("cpu", None, 0))[0]
    return stages


def test_a_small_card_gets_the_last_layers_and_the_cpu_the_rest(monkeypatch):
    """The card is the CPU under another name, with room for the head and two and a half layers."""
    model, options, cpu = Model(synthetic_model(TINY)), StageConfig(), choice.choose("cpu")
    needs = Footprints(model, cpu.target, options)
    layers_bytes = (needs.of(0, 2).device_bytes + needs.of(0, 3).device_bytes) // 2

    def open_card(name):
        device = cpu.open(name)
        device.free_bytes = lambda: head_bytes(model, cpu.target, options, DraftOptions()) + layers_bytes
        return device

    card = choice.Choice("cuda:0", "a small card", 1, cpu.target, open_card)
    monkeypatch.setattr(choice, "_FINDERS", {lambda: [card]: ["cuda"], lambda: [cpu]: ["cpu"]})
    # Measured, the two would differ by noise alone.
    speeds = {"cpu": on_paper("32:50").head.speed, "cuda:0": on_paper("32:500").head.speed}
    monkeypatch.setattr(inventory, "measure_speed", lambda model, name: vars(speeds[name]))
    stages = run_like_plain(Placement("auto", None, 0, stage=StageOptions.of(options)))
    assert [(stage.begin, stage.end, stage.device) for stage in stages] == [(0, 2, cpu.title), (2, 4, card.title)]


def test_open_workers_take_their_layers_from_the_plan(caplog):
    caplog.set_level("INFO", "strata")
    with worker_daemon(TINY) as first, worker_daemon(TINY) as second:
        addresses = first.address, second.address
        stages = run_like_plain(Placement(remote_stages=addresses))
    assert tuple(stage.address for stage in stages) == addresses and "Predicted tokens a second" in caplog.text


def test_a_list_of_devices_gives_each_a_loopback_worker():
    stages = run_like_plain(Placement("cpu,cpu:avx2"))
    assert [stage.device.split()[0] for stage in stages if stage.address] == ["cpu", "cpu:avx2"]


def test_a_slice_passes_the_handshake_of_its_own_model_only(tmp_path):
    assert main(["slice", TINY, "--stage-begin", "2", "-o", str(tmp_path / "slice.gguf")]) == 0
    with worker_daemon(tmp_path / "slice.gguf") as worker:
        where = Placement("cpu", remote_stages=(worker.address,), layer_split="auto")
        with pytest.raises(StrataError, match=f"{TINY}, is not .*{TINY},seed=1"):
            Engine(Model(synthetic_model(f"{TINY},seed=1")), where)
        assert [(stage.begin, stage.address) for stage in run_like_plain(where)] == [(0, None), (2, worker.address)]


def test_one_card_keeps_every_layer_of_flash_next_and_32_gb_of_ram_the_absent_experts(capsys):
    plan = planned(capsys, "synth:flash-next", "--cards", "rtx3090,cpu:30:60", "--max-context", 16384)
    (stage,) = plan["stages"]
    assert (stage["begin"], stage["end"], stage["device"]) == (0, 48, "RTX 3090")
    assert stage["free_bytes"] - 100e6 < stage["memory_bytes"] <= stage["free_bytes"]
    assert stage["host_bytes"] < 28.5 * 2**30 and 0.9 < stage["expert_hit_rate"] < 1 and plan["prefill"] >= 2048


def test_a_card_and_ram_that_are_too_small_together_are_refused_with_the_shortfall():
    with pytest.raises(
        StrataError, match=r"room for \d+ of each layer's 512 experts.*: [0-9.]+ GiB too little"
    ) as raised:
        best(on_paper("4:450", "cpu:6:50"), num_slots=2)
    assert re.findall(r"--[a-z-]+", str(raised.value)) == ["--batch"]


def test_a_small_expert_cache_gives_up_more_for_a_usable_context():
    def fitted(rate_for_16384):
        rungs = useful(Ladder(StageOptions(), CUT, is_gpu=True).needs)
        return weighed(rungs, StageOptions(), lambda config: 0.2 + config.max_context / 16384 * rate_for_16384)

    assert [fitted(rate).max_context for rate in (0.003, 0.02, 0.1)] == [65536, 32768, 16384]


def test_with_less_ram_chunks_shrink_before_the_context_and_their_rows_are_counted():
    plans = [make_plan(CUT, on_paper("5:450", f"cpu:{gib}:50"), StageOptions(), DraftOptions()) for gib in (64, 9.8)]
    roomy, tight = (plan.config for plan in plans)
    assert (roomy.prefill, tight.prefill) == (4096, 2048) and tight.max_context >= 32768
    rows_bytes = 4 * tight.prefill * 4 * (2560 + 2560)
    assert plans[1].stages[0].memory.host_bytes + rows_bytes + HOST_RESERVE_BYTES <= 9.8 * 2**30


def test_an_expert_cache_gets_long_chunks_and_gives_up_little_of_its_hit_rate_for_context():
    given = StageOptions(16384, num_slots=1, num_checkpoints=4), StageOptions()
    least, chosen = (make_plan(CUT, on_paper("7:450"), options, DraftOptions()) for options in given)
    assert chosen.config.prefill >= 4096 and chosen.config.max_context > 16384
    assert 0 < least.stages[0].miss_rate < chosen.stages[0].miss_rate <= least.stages[0].miss_rate + 0.011


def test_the_card_with_the_faster_link_takes_the_layers_that_need_a_cache():
    slow_first, fast_first = (best(on_paper(*cards)) for cards in (("4:450@3", "4:450@50"), ("4:450@50", "4:450@3")))
    assert slow_first.stages[0].end < 5 < fast_first.stages[0].end
    assert slow_first.stages[0].miss_rate < slow_first.stages[1].miss_rate


def test_a_cap_makes_a_cache_of_that_size_on_a_card_that_could_hold_everything():
    (whole,), (capped,) = (best(on_paper("b70"), expert_cache_mib=mib).stages for mib in (10**6, 2000))
    assert whole.memory.cached_experts < 0 and not whole.memory.host_bytes
    assert capped.memory.host_bytes * capped.memory.cached_experts / (512 - capped.memory.cached_experts) == (
        pytest.approx(2000 << 20, rel=0.01)
    )


def test_a_worker_that_was_started_with_a_cache_gets_the_long_chunks_that_it_chose():
    cluster = on_paper("b70", "5:450")
    options = StageOptions(mmap_experts=True, reserve_mib=0)
    own = fit_stage(CUT, cluster.sites[1].target, options, (2, 10), 5 << 30, is_alone=True)
    worker = replace(cluster.sites[1], kind="worker", own=StageOptions.of(own).given, layers=(2, 10), is_loaded=True)
    cluster = replace(cluster, sites=(cluster.sites[0], worker), limits={"max_context": own.max_context})
    plan = make_plan(CUT, cluster, StageOptions(), DraftOptions())
    assert own.max_context >= 16384 and plan.config.prefill >= own.prefill > 2048
    assert plan.stages[0].miss_rate == 0 < plan.stages[1].miss_rate

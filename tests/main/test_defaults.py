"""What is chosen when no flag says: the context, slots, prefix cache, draft layer, reserve and split."""

import json
import os
import re
import shlex
import shutil
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.request import urlopen

import pytest

from strata.cli import main
from strata.errors import StrataError
from strata.main.drafting import DraftOptions
from strata.main.engine import Engine
from strata.main.placement import Placement, plan_cluster, plan_placement
from strata.main.planner.cards import paper_cluster, parse_cards
from strata.model.files.gguf_writer import write_gguf
from strata.model.model import open_model
from strata.worker.options import StageOptions
from strata.worker.sizing import AGENT_CONTEXT
from tests.support.command_line import TINY, cache_with_kernels, read_log_until, refusal, started
from tests.support.network import Namespace, inside, main_namespace
from tests.support.stand_in_hub import stand_in_hub

ROOT = Path(__file__).resolve().parents[2]
CUT = open_model("synth:flash-next,layers=8,mtp=1")


def on_paper(*cards, drafting=None, **options):
    placement = Placement(stage=StageOptions(**options))
    return plan_cluster(CUT, paper_cluster(parse_cards(cards), placement, 8), placement, drafting or DraftOptions())


def test_with_room_the_context_is_the_trained_length_with_slots_a_prefix_cache_and_the_draft_layer():
    plan = on_paper("b70")
    assert (plan.config.max_context, plan.config.num_slots, plan.config.num_checkpoints) == (262144, 4, 32)
    assert plan.config.prefill == 4096 and plan.drafting.mtp is True
    assert on_paper("b70", drafting=DraftOptions(mtp=False)).head_bytes < plan.head_bytes


@pytest.mark.parametrize("gib", [11, 13, 14, 15])
def test_a_small_card_holds_an_agents_context_with_the_head_and_an_arcs_reserve(gib):
    plan = on_paper(f"{gib}:500")
    (stage,) = plan.stages
    assert plan.config.max_context >= AGENT_CONTEXT and plan.drafting.mtp
    assert plan.config.max_context < 262144 or 0 < plan.drafting.cached_share < 1
    assert stage.memory.device_bytes + plan.head_bytes + (1500 << 20) <= gib << 30


def test_a_small_machine_is_told_of_the_flags_with_which_the_model_fits(monkeypatch):
    monkeypatch.setattr("strata.device.ledger.free_host_bytes", lambda: 900 << 20)
    model = open_model("synth:llama-135m")
    with pytest.raises(StrataError, match="--local-workers 0 --vram-reserve-mib 0"):
        plan_placement(model, Placement("cpu"), DraftOptions())
    frugal = Placement("cpu", num_local_workers=0, stage=StageOptions(reserve_mib=0))
    assert plan_placement(model, frugal, DraftOptions()).config.max_context == 8192


def test_a_context_past_the_trained_length_is_capped_and_the_log_says_so(caplog):
    assert on_paper("h100", max_context=10**6).config.max_context == 262144
    assert "--max-context 1000000 is capped at 262144" in caplog.text


def test_an_engine_loads_what_plan_prints_and_its_log_says_what_that_is(capsys, caplog):
    assert main(["plan", TINY, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    with Engine(open_model(TINY), Placement()) as engine:
        status = engine.status()
    assert printed["max_context"] == engine.max_context == engine.model.geometry.context_length
    assert (printed["num_slots"], printed["num_checkpoints"]) == (status.num_slots, status.max_checkpoints) == (4, 32)
    assert [stage["memory_bytes"] for stage in printed["stages"]] == [stage.memory_bytes for stage in status.stages]
    for words in ("context: 8,192", "slots: 4", "prefix cache of 32", "drafts: lookups", "layers [0, 4): worker"):
        assert words in caplog.text


def test_a_draft_layer_in_a_folder_beside_the_quantizations_is_used(tmp_path):
    for name, spec in (("Q8_0/model.gguf", "flash-tiny"), ("MTP/mtp-model-Q8_0.gguf", "flash-tiny,mtp=1")):
        (tmp_path / name).parent.mkdir()
        write_gguf(open_model(f"synth:{spec}").file, tmp_path / name)
    model = open_model(str(tmp_path / "Q8_0/model.gguf"))
    found = [plan_placement(model, Placement(), DraftOptions(**given)).drafting.mtp for given in ({}, {"spec": 0})]
    assert found == [tmp_path / "MTP/mtp-model-Q8_0.gguf", False]


def two_pc_commands(page, index):
    """The worker's and the server's, from a page of the manual that may show several pairs."""
    pairs = re.findall(
        r"^strata (worker.*)\nSTRATA_STAGE_TOKEN=\.\.\. strata (serve .*)", (ROOT / page).read_text(), re.M
    )
    return [shlex.split(line, comments=True) for line in pairs[index]]


def pc(namespace, meminfo):
    """What to start a command with, so that it has a network and an amount of free memory of its own."""
    script = 'mount --bind "$0" /proc/meminfo && exec "$@"'
    return "ip", "netns", "exec", namespace, "sh", "-c", script, meminfo


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and iproute2")
@pytest.mark.parametrize("index", [0, 1], ids=["a hub name and a bare worker", "a file on both"])
def test_the_manuals_commands_split_a_model_that_fits_neither_pc(tmp_path, monkeypatch, index):
    work, serve = two_pc_commands("docs/cluster.md", index)
    assert two_pc_commands("README.md", 0) == two_pc_commands("docs/cluster.md", 0)
    write_gguf(open_model(f"{TINY},layers=48,context=2048").file, tmp_path / "model.gguf")
    # The reserve, and about two thirds of what the layers need with the least of everything.
    (tmp_path / "meminfo").write_text(f"MemAvailable: {(700 + 60) << 10} kB\n")
    monkeypatch.delenv("STRATA_STAGE_TOKEN", raising=False)
    with ExitStack() as stack:
        first = stack.enter_context(main_namespace())
        second = stack.enter_context(closing(Namespace(first, 0, "192.168.1", 20))).name
        hub = inside(first, lambda: stack.enter_context(stand_in_hub(tmp_path, monkeypatch)))
        hub.repos["OWNER/REPO"] = {"M-Q4_K_M.gguf": (tmp_path / "model.gguf").read_bytes()}
        main_pc, worker_pc = (
            {"prefix": pc(name, tmp_path / "meminfo"), "STRATA_CACHE": cache_with_kernels(tmp_path / name)}
            for name in (first, second)
        )
        assert "need" in refusal("run", "model.gguf", "-p", "Hi", "--local-workers", 0, **main_pc)
        worker = stack.enter_context(started(*work, XDG_CONFIG_HOME=tmp_path / "config", **worker_pc))
        setting, *printed = shlex.split(read_log_until(worker, "strata serve"))
        assert printed == ["strata", *("MODEL" if word == serve[1] else word for word in serve)]
        server = stack.enter_context(started(*serve, **main_pc, **dict([setting.split("=")])))
        assert "main process" in read_log_until(server, "layers [0, ")
        assert "worker 192.168.1.20:7841" in read_log_until(server, ", 48)")
        read_log_until(server, "serving ")
        body = json.dumps({"prompt": "Hi", "max_tokens": 3, "ignore_eos": True}).encode()
        answer = inside(first, lambda: json.load(urlopen("http://127.0.0.1:8080/v1/completions", body)))
    assert answer["usage"]["completion_tokens"] == 3
    assert bool(hub.sent) == any(tmp_path.glob(f"{second}/received/*.layer")) == (work == ["worker"])

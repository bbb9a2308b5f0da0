"""Commands given a hub name fetch what they need, and nothing of a model that they would refuse."""

import json
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import pytest

from strata.main.drafting import DraftOptions
from strata.main.placement import Placement, check_fit, plan_placement
from strata.main.planner import inventory
from strata.model.files import gguf_writer
from strata.model.files.gguf_header import read_header
from strata.model.files.open_file import OpenFile
from strata.model.files.tensor_types import TENSOR_TYPES
from strata.model.model import preview_model
from strata.model.synth.presets import synthetic_model
from strata.worker.speed import Speed
from tests.support.command_line import (
    PATIENCE_S,
    TINY,
    cache_with_kernels,
    read_log_until,
    refusal,
    run_json,
    started,
    strata,
    worker_daemon,
)
from tests.support.drafts import changed
from tests.support.gguf_bytes import fixture_path
from tests.support.stand_in_hub import Sparse, stand_in_hub
from tests.support.tiny_hf_folder import write_hf_folder

pytestmark = pytest.mark.usefixtures("hub")

NAME, FILE, SIDECAR = "owner/repo:Q8_0", "Q8_0/M-Q8_0.gguf", "MTP/mtp-M-Q8_0.gguf"
ANSWER = "--raw", "-p", "one two", "-n", 8, "--temp", 0, "--device", "cpu"
# A look at a small header reads this much.
FIRST_READ_BYTES = 1 << 16


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """With no models in Strata's cache, but the usual kernels."""
    monkeypatch.setenv("STRATA_CACHE", str(cache_with_kernels(tmp_path / "cache")))
    with stand_in_hub(tmp_path, monkeypatch) as server:
        yield server


def content(file):
    gguf_writer.write_gguf(file, Path("written.gguf"))
    return Path("written.gguf").read_bytes()


def header_alone(file):
    gguf_writer._write(file, path := Path("holes.gguf"), "holes", as_hole=True)
    opened = OpenFile(path)
    path.unlink()
    return Sparse(opened.read(0, read_header(opened).data_start).tobytes(), opened.size)


def sidecar(spec):
    file = synthetic_model(f"{spec},mtp=1")
    kept = f"blk.{file.metadata['qwen4exp.block_count'] - 1}."
    return changed(file, tensors={name: None for name in file.tensors if not name.startswith(kept)})


def with_disk(free_bytes):
    """What to start a command with, so that it finds so much free on every disk."""
    patch = f"shutil.disk_usage = lambda path: types.SimpleNamespace(free={free_bytes})"
    run = "del sys.argv[:3]; runpy.run_module('strata', run_name='__main__')"
    return sys.executable, "-c", f"import runpy, shutil, sys, types; {patch}; {run}"


def plan(name, *arguments):
    return json.loads(strata("plan", name, "--json", "--cards", "2xh100", *arguments).stdout)


def test_a_plan_at_full_size_takes_under_50_mb(hub):
    files = {FILE: header_alone(synthetic_model("flash-next")), SIDECAR: header_alone(sidecar("flash-next"))}
    hub.repos["owner/repo"] = files | {"MTP/mtp-M-BF16.gguf": files[SIDECAR]}
    found = plan(NAME)
    assert len(files[FILE]) > 50e9 and hub.sent.keys() == files.keys() and hub.sent.total() < 50e6
    assert found["draft_layer"] == f"owner/repo/{SIDECAR}" and not Path("hf/hub").exists()
    assert sum(stage["memory_bytes"] for stage in found["stages"]) > 40e9


def test_a_plan_has_the_vision_tower_and_needs_no_safetensors(hub):
    files = {FILE: "model-F32.gguf", "mmproj-BF16.gguf": "mmproj-BF16.gguf"}
    hub.repos["owner/repo"] = {name: fixture_path(f"qwen4exp-vision/{at}").read_bytes() for name, at in files.items()}
    assert plan(NAME)["vision_tower"] == "owner/repo/mmproj-BF16.gguf"
    assert max(hub.sent.values()) <= FIRST_READ_BYTES
    assert plan(NAME, "--no-mmproj") == plan(fixture_path("qwen4exp-vision/model-F32.gguf"), "--no-mmproj")

    write_hf_folder(folder := Path("tiny"))
    hub.repos["owner/tiny"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert plan("owner/tiny") == plan(folder)
    assert "model.safetensors" not in hub.sent


def test_what_would_be_refused_is_not_downloaded(hub):
    tiny, name = synthetic_model("llama-tiny"), "blk.2.ffn_up.weight"
    causes = {
        "TQ1_0": changed(tiny, tensors={name: replace(tiny.tensors[name], type=TENSOR_TYPES["TQ1_0"])}),
        "'other'": changed(tiny, {"tokenizer.ggml.pre": "other"}),
        "the smallest needs": synthetic_model(
            "llama-8b,vocab=512,layers=1,ffn=262144,width=65536,head_size=128,type=F32"
        ),
    }
    for cause, file in causes.items():
        hub.repos["owner/repo"] = {FILE: header_alone(file)}
        hub.sent.clear()
        assert cause in refusal("run", NAME, *ANSWER)
        assert hub.sent[FILE] <= FIRST_READ_BYTES


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "its disk has 0.0 MiB for layers once the model's 2.7 MiB are downloaded"),
        (("--layer-cache-gib", 1e-5), "of layers. Raise the worker's --layer-cache-gib"),
        ((NAME, "--layer-cache-gib", 1e-5), "of layers. Raise the worker's --layer-cache-gib"),
        (("--kv", "int8"), "the worker has --kv int8"),
        (("--max-context", 64), "the worker has --max-context 64 and the main process --max-context 128"),
    ],
    ids=["disk", "limit", "limit of one that fetches", "kv", "context"],
)
def test_what_a_worker_would_refuse_is_not_downloaded(hub, monkeypatch, flags, cause):
    hub.repos["owner/repo"] = {FILE: content(synthetic_model("llama-tiny"))}
    monkeypatch.setenv("STRATA_STAGE_TOKEN", "0123456789abcdef" * 3)
    disk = with_disk(1 << 40 if flags else (1 << 30) + 100_000)
    with started("worker", *flags, "--host", "127.0.0.1", "--port", 0, "--device", "cpu", prefix=disk) as worker:
        address = read_log_until(worker, "listening on").split()[-1]
        line = refusal("run", NAME, *ANSWER, "--max-context", 128, "--remote-stage", address)
    assert f"worker {address}: " in line and cause in line
    assert hub.sent[FILE] <= 2 * FIRST_READ_BYTES and not Path("hf/hub").exists()


def test_a_worker_on_the_disk_of_the_download_has_only_what_that_leaves(hub, monkeypatch):
    hub.repos["owner/repo"] = {FILE: (whole := content(synthetic_model("llama-tiny")))}
    monkeypatch.setenv("STRATA_STAGE_TOKEN", "0123456789abcdef" * 3)

    def run(command, model, room_bytes):
        disk = with_disk((1 << 30) + room_bytes)
        with started("worker", "--host", "127.0.0.1", "--port", 0, "--device", "cpu", prefix=disk) as worker:
            address = read_log_until(worker, "listening on").split()[-1]
            return command(model, *ANSWER, "--remote-stage", address, "--layer-split", 0)

    refused = partial(refusal, "run")
    assert "has 0.1 MiB for layers, after 1.00 GiB to spare. Free some space" in run(refused, "written.gguf", 100_000)
    assert "are downloaded to it. Free some space" in run(refused, NAME, len(whole) + 1000)
    assert hub.sent[FILE] <= FIRST_READ_BYTES
    assert len(run(run_json, NAME, 2 * len(whole))["tokens"]) == 8


@pytest.mark.parametrize("flags", [("--mtp",), ("--mtp", NAME), ("--mmproj", "owner/repo")], ids=" ".join)
def test_the_disk_must_hold_the_companions_that_were_asked_for(hub, flags):
    if flags[0] == "--mtp":
        files = {FILE: content(synthetic_model("flash-tiny")), SIDECAR: content(sidecar("flash-tiny"))}
    else:
        names = {FILE: "model-F32.gguf", "mmproj-BF16.gguf": "mmproj-BF16.gguf"}
        files = {name: fixture_path(f"qwen4exp-vision/{at}").read_bytes() for name, at in names.items()}
    hub.repos["owner/repo"], total = files, sum(map(len, files.values()))
    command = "run", NAME, *ANSWER, "--local-workers", 0, *flags
    line = refusal(*command, prefix=with_disk(total - 1))
    assert all(name in line for name in files) and "set HF_HOME to another folder" in line
    assert max(hub.sent.values()) <= FIRST_READ_BYTES
    strata(*command, prefix=with_disk(total))
    assert hub.sent == {name: len(data) for name, data in files.items()}


def test_convert_and_slice_fetch_no_weights_for_a_file_that_they_could_not_write(hub):
    write_hf_folder(folder := Path("source"))
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.repos = {"owner/tiny": files, "owner/unread": files | {"tokenizer.json": b"{}"}}
    Path("tiny-Q8_0.gguf").write_bytes(b"mine")
    assert "tiny-Q8_0.gguf exists" in refusal("convert", "owner/tiny")
    assert "as a tokenizer" in refusal("convert", "owner/unread")
    small = with_disk(int(1.5 * len(files["model.safetensors"])))
    assert "give --out another path" in refusal("convert", "owner/tiny", "--type", "F32", prefix=small)
    assert "model.safetensors" not in hub.sent

    hub.repos["owner/repo"] = {FILE: (whole := content(synthetic_model("llama-tiny")))}
    # There is room for the layers or for the slice, and not for both.
    assert "give --out another path" in refusal("slice", NAME, "-o", "slice.gguf", prefix=with_disk(len(whole)))
    assert "4 layers; Q8_0" in strata("doctor", NAME, "--device", "none").stdout
    assert hub.sent[FILE] <= FIRST_READ_BYTES


def test_a_name_brings_its_draft_layer_unless_that_is_unwanted_and_mtp_takes_a_name(hub):
    files = {FILE: content(synthetic_model("flash-tiny")), SIDECAR: content(sidecar("flash-tiny"))}
    hub.repos = {"owner/repo": files, "owner/other": {"mtp-X-Q8_0.gguf": content(sidecar("flash-tiny,heads=8"))}}
    arguments = *ANSWER, "--local-workers", 0
    plain = run_json(NAME, *arguments, "--no-mtp")
    assert hub.sent == {FILE: len(files[FILE])}
    assert "another model" in refusal("run", NAME, *arguments, "--mtp", "owner/other")
    assert hub.sent["mtp-X-Q8_0.gguf"] <= FIRST_READ_BYTES

    done = strata("run", NAME, "--json", *arguments)
    assert SIDECAR in done.stderr and json.loads(done.stdout)["tokens"] == plain["tokens"]
    assert hub.sent[SIDECAR] == len(files[SIDECAR])
    hub.requests.clear()
    assert plan(NAME)["draft_layer"].endswith(SIDECAR) and not hub.requests
    assert plan("synth:flash-tiny", "--mtp", NAME)["draft_layer"].endswith(SIDECAR)


def test_the_plan_before_the_download_times_nothing_and_no_line_is_repeated(hub, monkeypatch):
    files = {FILE: content(synthetic_model("flash-tiny")), SIDECAR: content(sidecar("flash-tiny,heads=8"))}
    hub.repos["owner/repo"] = files
    log = strata("run", NAME, *ANSWER, "--local-workers", 0, "--max-context", 300_000, "--batch", 1).stderr
    assert (log.count("is capped"), log.count("not drafting")) == (1, 1)

    timed, model = [], preview_model(TINY)
    monkeypatch.setattr(inventory, "measure_speed", lambda *_: timed.append(1) or asdict(Speed(1, 1, 1, 1)))
    placement = Placement("cpu", num_local_workers=2, layer_split="auto")
    check_fit(model, placement, DraftOptions())
    assert not timed
    plan_placement(model, placement, DraftOptions())
    assert len(timed) == 1


@pytest.mark.parametrize("layers", [("--stage-begin", 3), ()], ids=["fixed", "open"])
def test_a_worker_fetches_its_layers_alone_and_once(hub, layers):
    file = synthetic_model("llama-tiny")
    hub.repos["owner/repo"] = {FILE: content(file)}
    needed = sum(tensor.num_bytes for name, tensor in file.tensors.items() if name.startswith("blk.3."))
    expected = run_json(TINY, *ANSWER, "--local-workers", 0)["tokens"]
    if layers:
        inside = hub.repos["owner/repo"][FILE].index(file.tensors["blk.3.ffn_up.weight"].read_rows(9, 10).tobytes())
        with hub.stalling_at(inside) as stalled, started("worker", NAME, "--port", 0, *layers):
            assert stalled.wait(PATIENCE_S)
    for is_restart in (False, True):
        hub.requests.clear()
        with worker_daemon(NAME, "--device", "cpu", *layers) as worker:
            assert run_json(TINY, *ANSWER, "--remote-stage", worker.address, "--layer-split", 3)["tokens"] == expected
        assert hub.sent[FILE] == FIRST_READ_BYTES + needed and bool(hub.requests) != is_restart


def test_a_slice_of_a_hub_name_is_that_of_the_file(hub):
    hub.repos["owner/repo"] = {FILE: content(synthetic_model("flash-tiny"))}
    for out, model in enumerate((NAME, "written.gguf")):
        strata("slice", model, "--stage-begin", 1, "--stage-end", 3, "-o", out)
    assert Path("0").read_bytes() == Path("1").read_bytes()
    assert hub.sent[FILE] <= FIRST_READ_BYTES + Path("0").stat().st_size
    assert not list(Path("cache").rglob("*.layer"))

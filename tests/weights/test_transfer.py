"""A worker with no model is sent its layers once, and keeps them."""

import math
import os
import re
import stat
import time
from contextlib import closing, contextmanager
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest

from strata.errors import StageLost, StrataError
from strata.link import stage_pb2 as pb
from strata.link.address import Address
from strata.link.batch import Batch, Span
from strata.link.connection import Connection
from strata.link.offer import Disk
from strata.link.options import LinkOptions
from strata.main.drafting import DraftOptions
from strata.main.placement import Placement, plan_cluster
from strata.main.planner.cards import paper_cluster, parse_cards
from strata.main.planner.inventory import Inventory
from strata.main.planner.last_split import last_split, remember_split
from strata.main.planner.plan import make_plan
from strata.main.stages.remote import connect_stages
from strata.main.stages.weights import Weights, header_of
from strata.model.files.sent_header import decode_header
from strata.model.layer_cache import LayerCache
from strata.model.layer_files import layer_bytes, layer_pieces
from strata.model.model import Model, open_model
from strata.worker.daemon.pairing import instructions, own_secret, secret_path
from strata.worker.options import StageConfig, StageOptions
from strata.worker.speed import Speed
from strata.worker.stage import describe
from tests.support.command_line import (
    PATIENCE_S,
    TINY,
    cache_with_kernels,
    free_port,
    read_log_until,
    refusal,
    run_json,
    started,
    strata,
)
from tests.support.gguf_bytes import flip

MODEL = open_model(TINY)
LAYER_BYTES = layer_bytes(MODEL, 0)
BATCH = Batch((Span(0, 0, 3, 3, 1),), np.random.default_rng(0).standard_normal((3, 256), np.float32))


@contextmanager
def bare_worker(*arguments, port=0, **settings):
    with started("worker", "--host", "127.0.0.1", "--port", port, *arguments, **settings) as process:
        line = read_log_until(process, "strata serve")
        process.shown, process.address = re.fullmatch(r" +\w+=(\w+) strata serve MODEL \S+ (\S+)\n", line).groups()
        process.secret = process.shown
        if process.shown == "SECRET":
            kept = read_log_until(process, "In place of SECRET").partition(" line of ")[2].removesuffix(".\n")
            process.secret = Path(kept).read_text().strip()
        yield process


def connect(worker, begin, model=MODEL, standbys=()):
    wanted, link = describe(model, StageConfig(), begin, 4, "main"), LinkOptions(worker.secret, standbys=standbys)
    return closing(connect_stages([worker.address], wanted, [begin], link, weights=Weights(model))[0])


@pytest.fixture
def sent(monkeypatch):
    """The sizes of the pieces of layers that this process sends. `hooks` are called once so many bytes have gone."""

    class Sizes(list):
        def take(self):
            total, self[:] = sum(self), []
            return total

    sizes, send = Sizes(), Connection.send
    sizes.hooks = {}

    def counting(connection, messages):
        send(connection, messages)
        request = pb.Request.FromString(messages[0]) if isinstance(messages, list) else pb.Request()
        if request.rows and not request.WhichOneof("kind"):
            sizes.append(len(request.rows))
            for point in [point for point in sizes.hooks if point <= sum(sizes)]:
                sizes.hooks.pop(point)()

    monkeypatch.setattr(Connection, "send", counting)
    return sizes


def test_layers_are_sent_once_and_a_new_split_or_a_damaged_layer_costs_only_that(cache, tmp_path, sent):
    with bare_worker() as worker:
        with pytest.raises(StrataError, match="needs the shared secret"):
            connect_stages([worker.address], describe(MODEL, StageConfig(), 2, 4, "main"), [2], weights=Weights(MODEL))
        with connect(worker, 2) as stage:
            expected = stage.run(BATCH)
        assert sent.take() == 2 * LAYER_BYTES
        with connect(worker, 1):
            assert sent.take() == LAYER_BYTES
    secret_file = tmp_path / "config/strata/worker-secret"
    assert (secret_file.read_text().strip(), stat.S_IMODE(secret_file.stat().st_mode)) == (worker.shown, 0o600)
    damaged = LayerCache(cache / "received", 0).path(Weights(MODEL).digests(2, 3))
    flip(damaged, LAYER_BYTES // 3)
    with bare_worker("--layer-cache-gib", 3.5 * LAYER_BYTES / 2**30) as again:
        assert (again.secret, again.shown) == (worker.secret, "SECRET")
        with connect(again, 3):
            assert sent.take() == 0
        with connect(again, 2) as stage:
            np.testing.assert_array_equal(stage.run(BATCH), expected)
        assert sent.take() == LAYER_BYTES and str(damaged) in read_log_until(again, "layer 2 in")
        with pytest.raises(StrataError, match="Raise the worker's --layer-cache-gib"):
            connect(again, 0)
        with connect(again, 2, open_model(f"{TINY},seed=1")) as stage:
            assert not np.array_equal(stage.run(BATCH), expected)
        assert sent.take() == 2 * LAYER_BYTES and len(list(cache.glob("received/*.layer"))) == 3
        # An evicted layer that was still open would keep its room on the disk.
        assert not [path for path in Path(f"/proc/{again.pid}/fd").iterdir() if ".layer" in os.path.realpath(path)]
        assert not (cache / "received").stat().st_mode & 0o077


def test_kills_of_either_side_cost_little_and_leave_the_result_alone(cache, sent):
    total, random = 3 * LAYER_BYTES, np.random.default_rng(18)
    points = np.sort(random.integers(total // 10, total * 9 // 10, 3))

    def vanish():
        raise KeyboardInterrupt

    with bare_worker() as worker:
        for point, end, error in zip(
            points, (vanish, vanish, worker.kill), (KeyboardInterrupt,) * 2 + (StageLost,), strict=True
        ):
            sent.hooks[point] = end
            with pytest.raises(error):
                connect(worker, 1)
            held = sum(path.stat().st_size for path in cache.glob("received/*.layer"))
            assert sum(sent) - held < 0.05 * total
            sent[:] = [held]
    with bare_worker() as worker, connect(worker, 1) as stage:
        assert sum(sent) == total
        assert stage.info.layer_digests == Weights(MODEL).digests(1, 4)


def test_a_standby_with_no_model_takes_over_and_so_does_the_worker_when_it_is_back(cache, sent, monkeypatch):
    port, elsewhere = free_port(), cache_with_kernels(cache.with_name("standby"))
    with (
        bare_worker(port=port) as worker,
        bare_worker(STRATA_CACHE=elsewhere) as standby,
        connect(worker, 2, standbys=(standby.address,)) as stage,
    ):
        expected = stage.run(BATCH)
        worker.kill()
        sent.take()
        # The standby's first turn ends half way.
        clock = time.monotonic
        with monkeypatch.context() as patch:
            late = type("Late", (), {"monotonic": lambda: clock() + (math.inf if sum(sent) > LAYER_BYTES else 0)})
            patch.setattr("strata.main.stages.weights.time", late)
            while sum(sent) <= LAYER_BYTES:
                with pytest.raises(StageLost):
                    stage.relink(0.3)
        assert LAYER_BYTES < sum(sent) < 2 * LAYER_BYTES
        stage.relink(PATIENCE_S)
        assert (str(stage.address), sent.take()) == (standby.address, 2 * LAYER_BYTES)
        np.testing.assert_array_equal(stage.run(BATCH), expected)
        standby.kill()
        with bare_worker(port=port):
            stage.relink(PATIENCE_S)
            np.testing.assert_array_equal(stage.run(BATCH), expected)
        assert sent.take() == 0


def test_the_planner_times_it_and_its_answer_is_that_of_one_process(path):
    job = "-p", "hello", "-n", 8, "--seed", 1, "--ignore-eos"
    with bare_worker() as worker:
        flags, secret = ("--remote-stage", worker.address), {"STRATA_STAGE_TOKEN": worker.secret}
        assert worker.address in strata("plan", path, *flags, **secret).stdout
        split = run_json(path, *job, *flags, "--layer-split", 1, **secret)
        placement = Placement(remote_stages=(worker.address,), link=LinkOptions(worker.secret))
        assert Inventory(open_model(str(path)), placement).cluster().last_split[-1] == (1, 4)
    whole = run_json(path, *job, "--local-workers", 0)
    assert (split["tokens"], split["state_hash"]) == (whole["tokens"], whole["state_hash"])


def test_a_restart_keeps_the_split_unless_it_no_longer_fits_or_another_is_much_faster(cache):
    model, options = open_model("synth:llama-1b"), StageOptions.of(StageConfig())
    paper = paper_cluster(parse_cards(["2xb70"]), Placement(), 14)

    def planned(ratio, first_bytes=1 << 30):
        first, second = (
            replace(site, kind="worker", name=f"pc{n}", free_bytes=1 << 30) for n, site in enumerate(paper.sites)
        )
        speed = Speed(*(ratio * figure for figure in astuple(first.speed)[:3]), first.speed.launch_s / ratio)
        sites = replace(first, free_bytes=first_bytes), replace(second, speed=speed)
        plan = make_plan(
            model, replace(paper, sites=sites, last_split=last_split(model, sites)), options, DraftOptions()
        )
        return [(stage.site, stage.end) for stage in plan.stages]

    stages, other = planned(1), planned(1.15)
    assert stages[0][1] > other[0][1]
    remember_split(model, stages)
    assert planned(1.15)[0][1] == stages[0][1] > max(planned(2)[0][1], planned(1, 300 << 20)[0][1])


def test_the_split_suits_a_workers_disk_and_says_so_or_the_disk_is_named(caplog):
    paper = paper_cluster(parse_cards(["2xb70"]), Placement(), 4)

    def ends(*num_layers, free_bytes=1 << 30):
        sites = tuple(
            replace(site, kind="worker", name=f"pc{n}", free_bytes=free_bytes, disk=Disk(int(kept * LAYER_BYTES), "?"))
            for n, (site, kept) in enumerate(zip(paper.sites, num_layers, strict=True))
        )
        placement = Placement(stage=StageOptions.of(StageConfig()))
        plan = plan_cluster(MODEL, replace(paper, sites=sites), placement, DraftOptions())
        return [stage.end for stage in plan.stages]

    assert ends(4, 4)[-1] == 4 and not caplog.messages
    assert [ends(1.9, 4), ends(4, 1), ends(2, 2)] == [[1, 4], [3, 4], [2, 4]]
    assert caplog.messages[:2] == [f"worker pc{n} can take no more layers, since ?" for n in (0, 1)]
    with pytest.raises(StrataError, match=r"worker pc1: layers \[2, 4\) take .* MiB, and \?"):
        ends(2, 1.9)
    with pytest.raises(StrataError, match="the smallest needs"):
        ends(2, 1.9, free_bytes=1 << 20)


@pytest.mark.quick
@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_kept_secret_is_shown_only_on_a_terminal(tmp_path, monkeypatch, is_terminal):
    monkeypatch.setattr("platformdirs.user_config_path", lambda name: tmp_path / name)  # Windows has no XDG variables.
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    made, kept = own_secret(), own_secret()
    first, later = (instructions(Address("192.0.2.1", 7841), secret) for secret in (made, kept))
    assert (made.text in first, made.text in later, str(secret_path()) in later) == (True, is_terminal, True)


@pytest.mark.parametrize(("flag", "words"), [("--insecure", "must know its callers"), ("--stage-end=2", "need MODEL")])
def test_what_a_worker_with_no_model_cannot_do_is_refused(cache, flag, words):
    assert words in refusal("worker", "--host", "127.0.0.1", flag)


@pytest.mark.quick
def test_a_layer_resumes_at_any_byte():
    whole = b"".join(layer_pieces(MODEL, 1, 0, 1 << 20))
    assert len(whole) == layer_bytes(MODEL, 1)
    for start in (1, len(whole) - 1, len(whole), *np.random.default_rng(0).integers(len(whole), size=2).tolist()):
        assert b"".join(layer_pieces(MODEL, 1, start, 50_000)) == whole[start:]


def test_a_header_keeps_every_setting_and_a_malformed_one_is_refused():
    model = open_model("synth:flash-tiny")
    header = header_of(model, 1, 4)
    preview = decode_header(header)
    tensors = {name: model.file.tensors[name] for name in preview.tensors}
    assert Model(replace(preview, tensors=tensors, is_preview=False)).fingerprint(1, 4) == model.fingerprint(1, 4)
    for bad in (b"", b"[{}, []]", header.replace(b'"F32"', b'"F33"'), header.replace(b'"F32", [', b'"F32", [-')):
        with pytest.raises(StrataError, match="header cannot be read"):
            decode_header(bad)


@pytest.mark.quick
def test_the_least_recently_used_layers_make_room_unless_that_is_not_enough(tmp_path, monkeypatch):
    cache = LayerCache(tmp_path, 300)

    def use(*names):
        sizes = {cache.path(name): 100 for name in names}
        with cache.filling(sizes, pytest.fail) as held:
            for path in sizes:
                path.write_bytes(bytes(100))
        return held

    assert [use(b"../a"), use(b"b", b"c")] == [[0], [0, 0]]
    cache.path(b"b").with_suffix(".used").unlink()
    assert [use(b"d"), use(b"../a", b"c", b"d")] == [[0], [100] * 3]
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 0}))
    cache = LayerCache(tmp_path, 1000)
    with pytest.raises(StrataError, match="Free some space"):
        use(b"e", b"f", b"g", b"h")
    assert use(b"../a", b"c", b"d") == [100] * 3
    # On a full disk it does not grow, and it can hold just what it has offered.
    assert cache.capacity()[0] == 300 and use(b"e", b"f", b"d") == [0, 0, 100]
    assert len(list(tmp_path.glob("*.layer"))) == 3

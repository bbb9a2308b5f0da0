import hashlib
import json
import signal
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from strata.device import ledger
from strata.device.choice import target_of
from strata.errors import StrataError
from strata.link import messages
from strata.link import stage_pb2 as pb
from strata.link.address import parse_address
from strata.link.batch import Batch, Span
from strata.link.connection import Connection
from strata.link.options import LinkOptions
from strata.main.stages.remote import connect_stages
from strata.main.stages.survey import survey_worker
from strata.model.layer_cache import LayerCache
from strata.model.model import open_model
from strata.worker.daemon.resident import Resident
from strata.worker.daemon.source import ModelSource
from strata.worker.daemon.watchdog import Watchdog
from strata.worker.options import StageConfig, StageOptions
from strata.worker.stage import describe
from tests.support.command_line import (
    PATIENCE_S,
    TINY,
    finish,
    read_log_until,
    refusal,
    run_json,
    started,
    strata,
    worker_daemon,
)

JOB = "-p", "hello", "-n", 8, "--seed", 1, "--ignore-eos"
MODEL = open_model(TINY)
WANTED = describe(MODEL, StageConfig(), 2, 4, "main")
HELLO = messages.encode_hello(pb.Request, messages.Hello(WANTED))


@pytest.fixture(scope="module")
def front():
    with worker_daemon(TINY, "--stage-end", 2) as process:
        yield process.address


@pytest.fixture(scope="module")
def back():
    with worker_daemon(TINY, "--stage-begin", 2, "--batch", 2, "--max-context", 4096) as process:
        yield process.address


def connect(address):
    return closing(connect_stages([address], WANTED)[0])


def prompt_batch(slot=0):
    return Batch((Span(slot, 0, 3, 3, 1),), np.random.default_rng(0).standard_normal((3, 256), np.float32))


def test_daemons_serve_one_run_after_another(front, back):
    placements = ("--local-workers", 0), ("--remote-stage", f"{front},{back}"), ("--remote-stage", back)
    unsplit, *others = (run_json(TINY, *JOB, *placement) for placement in placements)
    for other in others:
        assert (other["tokens"], other["state_hash"]) == (unsplit["tokens"], unsplit["state_hash"])


def test_an_open_worker_takes_its_layers_and_the_options_that_it_was_not_given():
    with worker_daemon(TINY, "--max-context", 100) as worker:
        offer = survey_worker(worker.address, LinkOptions(), is_timed=True)
        assert offer.layers is None and offer.free_bytes > 0 and min(offer.speed.values()) > 0
        assert offer.options["max_context"] == 100 and "num_slots" not in offer.options
        assert offer.target == target_of("auto").name
        with pytest.raises(StrataError, match="--max-context 100 and the main process --max-context 4096"):
            connect_stages([worker.address], WANTED, [2])
        wanted = describe(MODEL, StageConfig(max_context=50, num_slots=3, num_checkpoints=2), 2, 4, "main")
        with closing(connect_stages([worker.address], wanted, [2])[0]) as stage:
            info = stage.info
            assert (info.begin, info.max_context, info.num_slots, info.num_checkpoints) == (2, 100, 3, 2)


def test_a_worker_with_a_range_takes_larger_sizes_than_it_fitted_but_keeps_those_that_it_was_given(back):
    fitted = survey_worker(back, LinkOptions()).options
    wanted = replace(WANTED, num_checkpoints=fitted["num_checkpoints"] + 1)
    with closing(connect_stages([back], wanted)[0]) as stage:
        assert (stage.info.num_checkpoints, stage.info.num_slots) == (wanted.num_checkpoints, 2)
    with pytest.raises(StrataError, match="--batch 2 and the main process --batch 3"):
        connect_stages([back], replace(WANTED, num_slots=3))


def test_a_loaded_cpu_worker_offers_no_more_than_it_had_and_loads_anew_for_longer_chunks(tmp_path, monkeypatch):
    source = ModelSource(
        lambda: MODEL, "cpu", None, StageOptions(reserve_mib=0), LayerCache(tmp_path, 0), is_alone=True
    )
    resident, free_bytes = Resident(source, Watchdog(LinkOptions())), 1 << 30
    monkeypatch.setattr(ledger, "free_host_bytes", lambda: free_bytes)
    resident.open()
    prepared = resident.prepare(WANTED, 0, lambda: None)
    resident.work(0)
    held_bytes = prepared.result()[0].memory_bytes
    free_bytes -= held_bytes // 4  # The system gives a stage its pages only as they are used.
    assert source.offer(held_bytes, is_timed=False).free_bytes == 1 << 30
    assert resident.suits(replace(WANTED, prefill=256)) and not resident.suits(replace(WANTED, prefill=1024))
    resident.close(0)


@pytest.mark.parametrize("mmap_experts", [False, True])
def test_an_open_worker_loads_what_it_offered_until_half_of_its_reserve_has_gone(tmp_path, monkeypatch, mmap_experts):
    options, free_bytes = StageOptions(reserve_mib=100, mmap_experts=mmap_experts), 1 << 30
    source = ModelSource(lambda: MODEL, "cpu", None, options, LayerCache(tmp_path, 0), is_alone=True)
    monkeypatch.setattr(ledger, "free_host_bytes", lambda: free_bytes)
    source.open()
    with closing(source.load(WANTED)) as stage:
        needed_bytes = stage.info.memory_bytes
    free_bytes = needed_bytes + (100 << 20)
    assert source.offer(0, is_timed=False).free_bytes == needed_bytes
    free_bytes -= 50 << 20
    source.load(WANTED).close()
    free_bytes -= 1
    with pytest.raises(StrataError, match="less 50 MiB in reserve"):
        source.load(WANTED)


def test_bf16_rows_reach_the_stage_and_come_back_rounded(back):
    sent = prompt_batch()
    sent.rows.view(np.uint32)[:] &= 0xFFFF0000
    with connect(back) as stage:
        exact = stage.run(sent)
    with closing(connect_stages([back], WANTED, link=LinkOptions(row_type="bf16"))[0]) as stage:
        rounded = stage.run(sent)
    assert not (rounded.view(np.uint32) & 0xFFFF).any()
    np.testing.assert_allclose(rounded, exact, rtol=2**-8)


def test_the_link_benchmark_reports_each_hop(front, back):
    job = "-p", 16, "-n", 4, "-r", 1, "--remote-stage", f"{front},{back}"
    report = json.loads(strata("bench", TINY, "--link", "--json", *job).stdout)
    assert [(hop["address"], hop["bytes_out"]) for hop in report["hops"]] == [(front, 1024), (back, 1024)]
    assert 0 < report["prompt_tok_s"] < report["stage_limit_tok_s"]


@pytest.mark.parametrize(("begin", "words"), [(3, "a gap at [2, 3)"), (1, "overlap at [1, 2)")])
def test_a_gap_or_an_overlap_is_named(front, begin, words):
    with worker_daemon(TINY, "--stage-begin", begin) as second:
        assert words in refusal("run", TINY, *JOB, "--remote-stage", f"{front},{second.address}")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([f"{TINY},seed=1"], "is not the main process's, synth:llama-tiny,seed=1: fingerprint"),
        ([TINY, "--max-context", 5000], "--max-context 4096 and the main process --max-context 5000"),
        ([TINY, "--kv", "f32"], "--kv fp16 and the main process --kv f32"),
        ([TINY, "--layer-split", 1], "--layer-split gives it [1, 4)"),
    ],
)
def test_a_mismatch_is_named(back, arguments, words):
    message = refusal("run", *arguments, *JOB, "--remote-stage", back)
    assert back in message and words in message


def test_a_chain_that_stops_short_is_named(front):
    assert "stops short of the model's 4" in refusal("run", TINY, *JOB, "--remote-stage", front)


MALFORMED = {
    "not a Request": [b"\xff\xff\xff"],
    "1024 bytes, but 5": [HELLO, pb.Request(batch=pb.Batch(spans=[pb.Span(num_rows=1)]), rows=b"12345")],
    "4294967295 tokens": [HELLO, pb.Request(batch=pb.Batch(spans=[pb.Span(num_rows=2**32 - 1)]))],
    "slot 2 does not exist": [HELLO, messages.encode_inspect(2)],
}


@pytest.mark.parametrize("reason", MALFORMED)
def test_a_malformed_message_is_refused_and_the_worker_lives_on(back, reason):
    with connect(back) as stage:
        expected = stage.run(prompt_batch())
    with closing(Connection(parse_address(back), LinkOptions())) as connection:
        connection.send([each if isinstance(each, bytes) else each.SerializeToString() for each in MALFORMED[reason]])
        with pytest.raises(StrataError, match=reason):
            list(iter(lambda: connection.receive(PATIENCE_S), None))
    with connect(back) as stage:
        np.testing.assert_array_equal(stage.run(prompt_batch()), expected)


def test_digests_follow_each_slot_and_layer(back):
    # A layer digests the digests of its blocks, and this one has a single block with state.
    empty = [hashlib.sha256(hashlib.sha256().digest()).digest()] * 2
    with connect(back) as stage:
        assert stage.digests(0) == empty
        stage.run(prompt_batch(slot=1))
        assert stage.digests(0) == empty and len({*stage.digests(1), *empty}) == 3
        stage.run(prompt_batch(slot=0))
        assert stage.digests(0) == stage.digests(1)
        with pytest.raises(StrataError, match="slot 7 does not exist"):
            stage.digests(7)


def test_a_stopped_daemon_leaves_quietly_and_its_main_process_says_so():
    with worker_daemon(TINY) as worker, started("run", TINY, "--remote-stage", worker.address) as main:
        read_log_until(main, "Type a message")
        worker.send_signal(signal.SIGTERM)
        assert "stopped" in finish(worker).stderr
        read_log_until(main, f"worker {worker.address}: the link was lost (the worker is shutting down)")

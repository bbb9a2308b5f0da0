import gc
import os
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from strata import host
from strata.errors import StrataError
from strata.link import shared_memory
from strata.link.batch import Batch, Span
from strata.link.grpc_stream import StreamEnded
from strata.link.options import LinkOptions
from strata.link.shared_memory import SHARED_BYTES, SharedStream
from strata.main.stages.local import LocalStage
from strata.main.stages.pipeline import Pipeline
from strata.main.stages.remote import connect_stages
from tests.support.command_line import PATIENCE_S, wait_for
from tests.support.stand_in_stage import MODEL, StandInStage, batch_of, chunk, running_worker


@pytest.fixture(scope="module")
def worker():
    with running_worker() as process:
        yield process


@pytest.fixture
def ends():
    with closing(host.Invitation()) as invitation:
        far = SharedStream(host.accept_invitation(invitation.name, "key", SHARED_BYTES), is_worker=True)
        near = SharedStream(invitation.pair("key"), is_worker=False)
    yield near, far
    near.cancel()


def connect(address, wanted=MODEL, **options):
    return closing(connect_stages([address], wanted, link=LinkOptions(**options))[0])


def shared_files(process_id):
    files = []
    for path in Path(f"/proc/{process_id}/fd").iterdir():
        with suppress(OSError):
            files += [path] * ("strata-link" in os.readlink(path))
    return files


def test_an_alert_is_heard_once_while_polling_and_only_before_its_message(ends, monkeypatch):
    (near, far), alerts, turns = ends, [], iter(range(99))
    far._on_alert = partial(alerts.append, "heard")
    near.set_polling(True)
    monkeypatch.setattr(shared_memory, "_POLL_S", PATIENCE_S)
    monkeypatch.setattr(host, "yield_core", lambda: next(turns) % 3 == 2 and near.send([b"rows"]))
    near.alert()
    assert [(bytes(far.receive()), len(alerts)) for _ in range(2)] == [(b"rows", 1)] * 2


@pytest.mark.parametrize("polls", [False, True])
def test_messages_arrive_whole_and_in_order_however_many_wait(ends, polls):
    near, far = ends
    near.set_polling(polls)
    rng = np.random.default_rng(0)
    bursts = [[rng.bytes(rng.choice([0, 1, 4097, 70000])) for _ in range(rng.integers(1, 30))] for _ in range(40)]

    def echo():
        for _ in range(sum(map(len, bursts))):
            far.send([bytes(far.receive())])
            far.flush()

    with ThreadPoolExecutor() as pool:
        echoed = pool.submit(echo)
        for pair in zip(bursts[::2], bursts[1::2], strict=True):
            for burst in pair:
                near.send(burst)
            assert [bytes(near.receive()) for burst in pair for _ in burst] == [*pair[0], *pair[1]]
        echoed.result(PATIENCE_S)


def test_cancelling_wakes_a_reader_and_a_writer_at_either_end_and_loses_nothing_that_was_written(ends):
    near, far = ends
    near.send([b"row"] * 100)
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(near.receive), pool.submit(near.flush)]
        far.cancel()
        assert all(isinstance(wait.exception(PATIENCE_S), StreamEnded) for wait in waits)
    assert far.receive() == b"row"
    with pytest.raises(StreamEnded):
        list(iter(far.receive, None))


def test_an_oversized_message_is_refused(ends):
    with pytest.raises(StrataError, match="5242880 bytes"):
        ends[0].send([bytes(5 << 20)])


def test_polling_stops_when_nothing_comes(ends, monkeypatch):
    near, far = ends
    turns = []
    monkeypatch.setattr(host, "yield_core", lambda: turns.append(None))
    clock = SimpleNamespace(perf_counter=lambda: len(turns) * shared_memory._POLL_S / 4.5)
    monkeypatch.setattr(shared_memory, "time", clock)
    for polls in (False, True):
        near.set_polling(polls)
        with ThreadPoolExecutor(1) as pool:
            received = pool.submit(far.receive)
            wait_for(lambda: far._in.words[shared_memory._READER_SLEEPS] or len(turns) > 5)
            near.send([b"late"])
        assert (received.result(), len(turns)) == (b"late", 5 * polls)


def test_only_the_guest_with_the_key_is_heard_and_only_if_it_is_the_same_user(monkeypatch):
    with closing(host.Invitation()) as invitation, socket.socket(socket.AF_UNIX) as silent:
        silent.connect(f"\0strata-link-{invitation.name}")
        for key, num_bytes in (("wrong", 4096), ("right", 8192), ("right", 4096)):
            host.accept_invitation(invitation.name, key, num_bytes)
        assert len(invitation.pair("right").memory) == 8192
        user = os.geteuid()
        monkeypatch.setattr(os, "geteuid", lambda: user + 1)
        with pytest.raises(BlockingIOError):
            invitation.pair("right")
        with pytest.raises(PermissionError):
            host.accept_invitation(invitation.name, "right", 4096)


def test_the_memory_has_no_name_and_goes_with_the_link(worker):
    gc.collect()
    before = set(shared_files(os.getpid()))
    with connect(worker.address) as stage:
        (file,) = shared_files(worker.pid)
        assert stage.shares_memory and (file.stat().st_nlink, file.stat().st_mode & 0o777) == (0, 0)
        assert "@strata-link-" not in "".join(own_sockets())
    with connect(worker.address):
        pass  # A link that ends at once ends with an error in gRPC.
    wait_for(lambda: not shared_files(worker.pid) and set(shared_files(os.getpid())) <= before)


def own_sockets():
    inodes = set()
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            inodes.add(str(path.stat().st_ino))
    return [line for line in Path("/proc/net/unix").read_text().splitlines() if line.split()[6] in inodes]


def test_grpc_carries_the_rows_if_the_worker_cannot_take_up_the_invitation(worker, monkeypatch):
    def out_of_reach():
        invitation = real()
        invitation.close()
        return invitation

    real = host.Invitation
    monkeypatch.setattr(host, "Invitation", out_of_reach)
    with connect(worker.address) as stage:
        assert not stage.shares_memory
        np.testing.assert_array_equal(stage.run(chunk(0, 3)), StandInStage().run(chunk(0, 3)))


def test_bf16_rows_are_the_same_on_both_transports(worker):
    results = []
    for shares_memory in (True, False):
        with connect(worker.address, row_type="bf16", shares_memory=shares_memory) as stage:
            results.append(stage.run(chunk(0, 3)))
    assert (results[0] == results[1]).all() and (results[0] != StandInStage().run(chunk(0, 3))).any()


def test_chunks_wait_in_line_without_being_copied_or_mixed_up():
    rows = np.random.default_rng(0).random((520, 10240), np.float32)
    batches = [Batch((Span(slot, 0, 512 + slot, 512 + slot, 1),), rows[slot : 512 + 2 * slot]) for slot in range(4)]
    with (
        running_worker("--width", 10240, "--stage-begin", 5) as worker,
        connect(worker.address, replace(MODEL, row_width=10240)) as stage,
    ):
        tracemalloc.start()
        for batch in batches:
            stage.send(batch)
        results = [stage.receive() for _ in batches]
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 1 << 20 and np.array_equal(
        results, [StandInStage(begin=5, row_width=10240).run(b) for b in batches]
    )


@pytest.mark.parametrize(
    ("head", "device", "num_cores", "is_window", "polls"),
    [
        ("cuda:0", "cuda:0", 2, True, True),
        ("cuda:0", "cuda:0", 2, False, False),
        ("cuda:0", "cuda:0", 1, True, False),
        ("cuda:0", "cpu (AMD EPYC)", 64, True, False),
        ("cpu:avx2", "cuda:0", 64, True, False),
    ],
)
def test_only_windows_poll_and_only_with_cores_to_spare(worker, monkeypatch, head, device, num_cores, is_window, polls):
    monkeypatch.setattr(host, "num_cores", lambda: num_cores)
    with connect(worker.address) as stage:
        stage.info = replace(stage.info, device=device)
        with closing(Pipeline([stage], SimpleNamespace(name=head, wake=lambda: None))) as pipeline:
            pipeline.submit(batch_of(Span(0, 0, 1, 1, 1)), is_alone=True, is_window=is_window)
            assert len(pipeline.collect()) == 1
            assert stage._connection.shared._settings[shared_memory._POLLS] == polls


@pytest.mark.parametrize(
    ("devices", "is_alone", "woken"),
    [
        (["cuda:0", "cuda:0", "cuda:0"], True, [0, 1, "head"]),
        (["cuda:0", "cuda:1", "cuda:0"], True, [0, "head"]),
        (["cuda:0", "cuda:1", "cuda:2"], True, []),
        (["cuda:0", "cuda:0", "cuda:0"], False, []),
    ],
)
def test_processes_that_share_a_card_are_woken_in_turn_for_a_window(monkeypatch, devices, is_alone, woken):
    monkeypatch.setattr(host, "num_cores", lambda: 8)
    stages, calls = [LocalStage(StandInStage(device=device)) for device in devices[:2]], []
    for index, stage in enumerate(stages):
        stage.address, stage.alert = f"worker {index}", partial(calls.append, index)
    with closing(Pipeline(stages, SimpleNamespace(name=devices[2], wake=partial(calls.append, "head")))) as pipeline:
        if is_alone:
            pipeline.alert()
        pipeline.submit(batch_of(Span(0, 0, 1, 1, 1)), is_alone, is_window=True)
        pipeline.collect()
    assert calls == woken

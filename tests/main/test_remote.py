import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from subprocess import Popen

import grpc
import numpy as np
import pytest

from strata.errors import StageLost, StrataError
from strata.link.batch import Batch, Span
from strata.link.options import LinkOptions
from strata.main.stages.remote import connect_stages
from tests.support.command_line import free_port
from tests.support.stand_in_stage import (
    MODEL,
    StandInStage,
    batch_of,
    chunk,
    hanging,
    python_process,
    running_worker,
    suspend,
)


@pytest.fixture(scope="module")
def worker():
    with running_worker("--stage-begin", 2) as process:
        yield process


@pytest.fixture(params=[True, False], ids=["shared memory", "gRPC"])
def shares_memory(request):
    return request.param


def connect(address, wanted=MODEL, **options):
    return closing(connect_stages([address], wanted, link=LinkOptions(**options))[0])


def test_a_worker_equals_the_same_stage_in_this_process(worker, shares_memory):
    local = StandInStage(begin=2)
    batches = [
        batch_of(Span(1, 0, 9, 9, 1), Span(3, 0, 4, 1, 4)),
        batch_of(Span(3, 2, 3, 1, 2, num_accepted=1, num_dropped=2), Span(1, 9, 5, 5, 0)),
        batch_of(Span(3, 3, 0, 0, 0, num_dropped=2)),
        batch_of(),
        batch_of(Span(1, 0, 2, 2, 2, reset=True), Span(3, 3, 1, 1, 1)),
    ]
    with connect(worker.address, shares_memory=shares_memory) as stage:
        assert stage.info == local.info and stage.shares_memory == shares_memory
        for batch in batches:
            np.testing.assert_array_equal(stage.run(batch), local.run(batch), strict=True)
        assert stage.timing.compute_s > 0 and stage.timing.link_s > 0
        assert not stage.timing.kernels
        stage.send(chunk(0, 1), timed=True)
        np.testing.assert_array_equal(stage.receive(), local.run(chunk(0, 1)))
        assert stage.timing.kernels == {"stand_in.mix": 0.25} and stage.timing.traffic == (3, 1, 1 << 40, 0.5)


def test_a_chunk_far_past_the_message_limit_crosses_both_ways(shares_memory):
    batch = Batch((Span(0, 0, 4096, 4096, 4096),), np.arange(4096 * 10240, dtype=np.float32).reshape(4096, -1))
    with (
        running_worker("--width", 10240, "--stage-begin", 5) as worker,
        connect(worker.address, replace(MODEL, row_width=10240), shares_memory=shares_memory) as stage,
    ):
        assert np.array_equal(stage.run(batch), StandInStage(begin=5).run(batch))


@pytest.mark.parametrize(("batch", "reason"), [(chunk(5, 1), "position 0, not 5"), (chunk(0, 4097), "--max-context")])
def test_a_refused_batch_leaves_the_link_usable(worker, batch, reason, shares_memory):
    with connect(worker.address, shares_memory=shares_memory) as stage:
        with pytest.raises(StrataError, match=f"{worker.address}: .*{reason}"):
            stage.run(batch)
        assert len(stage.run(chunk(0, 1))) == 1


def test_a_failed_handshake_names_the_worker_and_lets_it_go(worker):
    with pytest.raises(StrataError, match=f"{worker.address}: .*fingerprint f00d against beef"):
        connect(worker.address, replace(MODEL, model_fingerprint="beef"))
    with pytest.raises(StrataError, match="--stage-begin 3"):
        connect_stages([worker.address], MODEL, [3])
    with pytest.raises(StrataError, match="twice"):
        connect_stages([worker.address] * 2, MODEL)
    absent = f"127.0.0.1:{free_port()}"
    with pytest.raises(StrataError, match=f"{absent}: cannot be reached .*refused"):
        connect_stages([worker.address, absent], MODEL)
    with connect(worker.address) as stage:
        assert stage.info.begin == 2


def test_a_proxy_variable_does_not_divert_the_link(worker, monkeypatch):
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    with connect(worker.address) as stage:
        assert stage.info.begin == 2


def test_a_silent_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(StrataError, match=f"{address}: cannot be reached .no answer"):
            connect(address, connect_s=0.1)


def test_a_port_that_speaks_another_protocol(capfd):
    def answer(listener):
        with listener.accept()[0] as peer:
            peer.recv(4096)
            peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(answer, listener)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(StrataError, match=f"{address}: cannot be reached"):
            connect(address)
    assert capfd.readouterr().err == ""


def test_another_grpc_service():
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with pytest.raises(StrataError, match="another gRPC service"):
            connect(f"127.0.0.1:{port}")
    finally:
        server.stop(None)


@pytest.mark.parametrize("fault", [Popen.kill, Popen.terminate, suspend])
def test_a_worker_that_is_lost_in_a_batch(fault, capfd, shares_memory):
    with running_worker() as worker, connect(worker.address, silence_s=2, shares_memory=shares_memory) as stage:
        stage.send(hanging(600))
        assert worker.stdout.readline() == "hanging\n"
        fault(worker)
        for call in (stage.receive, lambda: stage.run(chunk(0, 1))):
            with pytest.raises(StageLost, match=f"{worker.address}: the link was lost") as error:
                call()
            assert "no answer in" not in str(error.value)
    assert capfd.readouterr().err == ""


def test_a_worker_whose_device_hangs(shares_memory):
    with (
        running_worker() as worker,
        connect(worker.address, batch_s=0.1, batch_s_per_row=0, shares_memory=shares_memory) as stage,
        pytest.raises(StageLost, match=f"{worker.address}: the link was lost .no answer"),
    ):
        stage.run(hanging(600))


def test_a_slow_batch_is_not_taken_for_silence(worker):
    with connect(worker.address, silence_s=5) as stage:
        assert len(stage.run(hanging(7))) == 1


def test_ctrl_c_interrupts_a_wait_and_closes_the_link():
    program = """
import signal, sys
from strata.main.stages.remote import connect_stages
from tests.support.stand_in_stage import MODEL, hanging
signal.signal(signal.SIGINT, signal.default_int_handler)
(stage,) = connect_stages(sys.argv[1:], MODEL)
try:
    stage.run(hanging(600))
except KeyboardInterrupt:
    stage.run(hanging(0))
"""
    with running_worker() as worker, python_process("-c", program, worker.address) as main:
        assert worker.stdout.readline() == "hanging\n"
        main.send_signal(signal.SIGINT)
        assert "closed by an interruption" in main.communicate(timeout=30)[1]

import os
import signal
import socket
from contextlib import closing
from dataclasses import replace

import pytest

from strata.errors import StrataError
from strata.link.address import parse_address
from strata.main.loopback import LoopbackWorkers
from strata.main.remote import connect_stages
from tests.stand_in_stage import MODEL, python_process

MAIN = """
import signal, sys, time
from strata.main.loopback import LoopbackWorkers
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with LoopbackWorkers(sys.argv[1], [(0, 3), (3, 6)], module="tests.stand_in_stage") as workers:
        if sys.argv[1] == "plain":
            workers.addresses()
        print("started", flush=True)
        workers.addresses()
        time.sleep(600)
except KeyboardInterrupt:
    pass
"""


def start(model, ranges=((0, 3), (3, 6)), arguments=()):
    return LoopbackWorkers(model, ranges, arguments, module="tests.stand_in_stage")


def test_workers_get_their_ranges_and_arguments_and_stop_quietly(tmp_path, monkeypatch, capfd):
    (tmp_path / "strata").mkdir()
    (tmp_path / "strata" / "__init__.py").write_text("raise ImportError('the wrong strata')")
    monkeypatch.chdir(tmp_path)
    with start("-model.gguf", arguments=["--width", "5"]) as workers:
        addresses = workers.addresses()
        first, second = connect_stages(addresses, replace(MODEL, row_width=5))
        with closing(first), closing(second):
            assert (first.info.end, second.info.begin) == (3, 3)
    for address in map(parse_address, addresses):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((address.host, address.port))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("model", "reason"), [("broken", "^broken is not a model.$"), ("fatal", "status 7")])
def test_failing_workers_yield_one_error_and_print_nothing(model, reason, capfd):
    with start(model) as workers, pytest.raises(StrataError, match=reason):
        workers.addresses()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("model", ["plain", "endless"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_workers_end_silently_with_the_main_process(model, number):
    with python_process("-c", MAIN, model) as main:
        assert main.stdout.readline() == "started\n"
        os.killpg(main.pid, number)
        # The workers share this stderr, so it ends only when they all have.
        assert main.communicate(timeout=60) == ("", "")


def test_the_module_imports_nothing_slow():
    check = "import sys, strata.main.loopback, strata.worker.owner; print({'grpc', 'numpy'} & set(sys.modules))"
    with python_process("-c", check) as process:
        assert process.communicate() == ("set()\n", "")

"""What every system's functions must do."""

import asyncio
import os
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress

import psutil
import pytest

from strata import host
from strata.atomic_file import remove_abandoned, replacing, write_atomically
from strata.model.files.open_file import OpenFile
from strata.model.layer_cache import LayerCache
from tests.support.systems import IS_LINUX

PARENT = """
import subprocess, sys
from strata import host
child = host.start_group([sys.executable, "-c", sys.argv[1]], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
print(child.stdout.readline().decode(), end="", flush=True)
input()
"""
OWNED = "import os, strata.worker.daemon.owner as o; print(os.getpid(), flush=True); o.watch_owner(); o.time.sleep(300)"
INTERRUPTED = """
import signal, threading
from strata.main.generation import Generation
signal.signal(signal.SIGINT, lambda *_: exit(7))
threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
list(Generation(None))
"""
UNREAD = """
import os
from strata import host
host.prepare_command()
input()
try:
    print("more", flush=True)
except BrokenPipeError:
    os._exit(7)
"""


@pytest.mark.quick
def test_a_partial_file_is_safe_while_its_writer_lives(tmp_path):
    with replacing(tmp_path / "key", 0o600) as partial:
        partial.write_bytes(b"line\n\x1a")
        remove_abandoned(tmp_path)
    host.make_private(tmp_path)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("key", b"line\n\x1a")]


@pytest.mark.quick
def test_a_file_is_replaced_although_it_is_being_read(tmp_path, monkeypatch):
    write_atomically(path := tmp_path / "kernel", b"old")
    with path.open("rb") as reader:
        monkeypatch.setattr(time, "sleep", lambda _: reader.close())
        write_atomically(path, b"new")
    assert path.read_bytes() == b"new"


@pytest.mark.quick
def test_a_layer_that_is_mapped_makes_way_for_another(tmp_path):
    cache = LayerCache(tmp_path, 100)
    (path := cache.path(b"digest")).write_bytes(b"damaged")
    held = OpenFile(path)
    for _ in range(2):
        cache.discard(path)
    path.write_bytes(b"sound")
    assert (held.read(0, 7).tobytes(), path.read_bytes()) == (b"damaged", b"sound")


@contextmanager
def serving(listener, answer, unread_s):
    loop = host.server_loop(listener, unread_s)
    server = loop.run_until_complete(asyncio.start_server(answer, sock=listener))
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(lambda: (server.close(), loop.call_soon(loop.stop)))
        thread.join()
        loop.close()


def test_a_client_that_stops_reading_is_dropped():
    dropped = threading.Event()

    async def flood(reader, writer):
        with suppress(OSError), closing(writer):
            while True:
                writer.write(bytes(1 << 16))
                await writer.drain()
        dropped.set()

    listener = socket.create_server(("127.0.0.1", 0))
    with serving(listener, flood, 0.5), socket.create_connection(listener.getsockname()):
        assert dropped.wait(60)


def test_a_long_reply_arrives_whole_after_clients_that_left_before_they_were_accepted():
    reply = bytes(range(251)) * 4000

    async def answer(reader, writer):
        writer.write(reply)
        writer.close()

    listener = socket.create_server(("127.0.0.1", 0))
    for _ in range(3):
        with socket.create_connection(listener.getsockname()) as gone:
            gone.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii" if IS_LINUX else "HH", 1, 0))
    with socket.create_connection(listener.getsockname(), 60) as client, serving(listener, answer, 60):
        assert client.makefile("rb").read() == reply


def test_an_invitation_shares_memory_and_two_sockets():
    with closing(host.Invitation()) as invitation:
        far = host.accept_invitation(invitation.name, "key", 8192)
        near = invitation.pair("key")
    far.memory[8191] = 7
    assert (len(near.memory), near.memory[8191]) == (8192, 7)
    for number, (ours, theirs) in enumerate(zip(near.sockets, far.sockets, strict=True)):
        with ours, theirs:
            theirs.send(bytes([number]))
            assert ours.recv(8) == bytes([number])
    with pytest.raises(OSError):
        host.accept_invitation(invitation.name, "key", 8192)


def test_a_worker_does_not_outlive_an_owner_that_is_killed():
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, OWNED], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        worker = psutil.Process(int(owner.stdout.readline()))
        assert host.cpu_time_ns(worker.pid) > 0
        owner.kill()
        deadline = time.monotonic() + 60
        with pytest.raises(psutil.NoSuchProcess):
            while time.monotonic() < deadline:
                if worker.status() == psutil.STATUS_ZOMBIE or not worker.is_running():
                    raise psutil.NoSuchProcess(worker.pid)
                time.sleep(0.05)


def test_a_commands_piped_text_is_utf_8():
    script = "from strata import host; host.prepare_command(); print(ascii(text := input()), text, end='')"
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONUTF8", "PYTHONIOENCODING")}
    done = subprocess.run(
        [sys.executable, "-c", script], input="模é\n".encode(), stdout=subprocess.PIPE, env=environment
    )
    assert done.stdout.decode() == r"'\u6a21\xe9' 模é"


def test_ctrl_c_reaches_a_reader_that_waits_for_a_token():
    assert subprocess.run([sys.executable, "-c", INTERRUPTED], timeout=120).returncode == 7


def test_writing_to_a_reader_that_has_left_is_a_broken_pipe():
    with subprocess.Popen([sys.executable, "-c", UNREAD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as command:
        command.stdout.close()
        command.stdin.write(b"\n")
    assert command.returncode == 7

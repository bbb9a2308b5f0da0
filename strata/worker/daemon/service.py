"""The worker's end of a Link call: from the first question to the last batch."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

import grpc

from strata import host
from strata.errors import DeviceLost, StrataError, printable
from strata.link import messages
from strata.link import stage_pb2 as pb
from strata.link.batch import Batch, StageInfo
from strata.link.grpc_stream import ServerStream, StreamEnded
from strata.link.handshake import DamagedLayers, check_worker
from strata.link.messages import Hello
from strata.link.rows import PIECE_BYTES, Buffers, Message
from strata.link.shared_memory import SHARED_BYTES, SharedStream
from strata.worker.daemon.lease import Lease, peer_name
from strata.worker.daemon.resident import Resident
from strata.worker.daemon.watchdog import Watchdog

log = logging.getLogger(__name__)

# A stream that holds nothing and says nothing must not keep a thread.
_HELLO_TIMEOUT_S = 30.0
_WAIT_S = 0.5
# Of layers that were sent, and may turn out damaged.
_MAX_LOADS = 3
_LOADING = "it is loading its layers"

_Result = TypeVar("_Result")
# A request, with its batch unless it is an Inspect.
_Command = tuple[pb.Request, Batch | None]
# What carries a link's messages after the handshake.
_Transport = ServerStream | SharedStream


class Receiver(Protocol):
    """The part of a worker with no model that gets one from the main process. Links call it in their own threads."""

    def note_header(self, header: bytes) -> None:
        """The model for which the next offer is timed."""

    def receive(self, stream: ServerStream, wanted: StageInfo) -> StageInfo:
        """Get all that a load of `wanted` needs. Returns `wanted` with its digests."""


class Service:
    """The handler of Link calls. Each has its own thread, and is answered even before the stage has loaded."""

    def __init__(self, resident: Resident, lease: Lease, watchdog: Watchdog, receiver: Receiver | None) -> None:
        self._resident, self._lease, self._watchdog, self._receiver = resident, lease, watchdog, receiver

    def link(self, stream: ServerStream) -> None:
        """Serve one Link call. Whatever goes wrong ends that call alone."""
        shared = None
        try:
            try:
                link = self._handshake(stream, self._answer_questions(stream))
                link, shared = _share_memory(stream, link, self._resident.wake)
                way = "shared memory" if shared else "gRPC"
                log.info("serving the main process at %s, through %s", peer_name(stream), way)
                stream.send([messages.encode_hello(pb.Reply, link)])
                self._serve(shared or stream, link, partial(self._lease.check, stream))
            finally:
                if shared:
                    shared.cancel()
                self._lease.release(stream)
        except StreamEnded:
            raise
        except DeviceLost as error:
            self._watchdog.note_loss(error)
        except StrataError as error:
            log.warning("refused %s: %s", peer_name(stream), error)
            stream.finish(grpc.StatusCode.FAILED_PRECONDITION, printable(str(error)))
        except Exception as error:
            log.exception("the stage failed while serving %s", peer_name(stream))
            reason = f"the stage failed ({type(error).__name__}: {error}). See the worker's log."
            stream.finish(grpc.StatusCode.ABORTED, printable(reason))
            self._watchdog.note_failure()

    def _answer_questions(self, stream: ServerStream) -> Hello:
        """Everything that may come before a Hello, and then that."""
        while True:
            request = messages.parse(pb.Request, stream.receive_within(_HELLO_TIMEOUT_S))
            if request.HasField("introduce"):
                stream.send([messages.encode_introduction(self._resident.source.layers)])
            elif request.HasField("survey"):
                _await(stream, self._resident.opened, _LOADING)
                if self._receiver and request.survey.header:
                    stream.send([messages.encode_wait("")])
                    self._receiver.note_header(request.survey.header)
                stream.send([messages.encode_offer(_await(stream, self._resident.survey(request.survey.is_timed), ""))])
            elif request.HasField("echo"):
                stream.send([messages.encode_echo(pb.Reply, request.echo.num_bytes)])
            else:
                return messages.decode_hello(request)
            stream.flush()

    def _handshake(self, stream: ServerStream, hello: Hello) -> Hello:
        resident, wanted = self._resident, hello.stage
        _await(stream, resident.opened, _LOADING)
        if not resident.suits(wanted):
            check_worker(resident.source.describe(wanted), wanted)
        # Asking the holder whether it lives may take longer than the main process waits for a first word.
        stream.send([messages.encode_wait("")])
        self._lease.claim(stream, hello)
        for _ in range(_MAX_LOADS - 1):
            with suppress(DamagedLayers):
                return self._prepare(stream, hello)
        return self._prepare(stream, hello)

    def _prepare(self, stream: ServerStream, hello: Hello) -> Hello:
        wanted = self._receiver.receive(stream, hello.stage) if self._receiver else hello.stage
        reason = "it is finishing an abandoned batch" if self._resident.suits(wanted) else _LOADING
        prepared = self._resident.prepare(wanted, hello.state_id, partial(self._lease.check, stream))
        info, state_id = _await(stream, prepared, reason)
        return replace(hello, stage=info, state_id=state_id)

    def _serve(self, stream: _Transport, link: Hello, check: Callable[[], None]) -> None:
        read = partial(_read_command, stream, link, Buffers())
        ahead: Future[_Command] | None = None
        while True:
            request, batch = ahead.result() if ahead else read()
            if batch is None:
                ahead = None
                digests = self._resident.digests(messages.decode_inspect(request, link.stage), check)
                stream.send([messages.encode_digests(digests)])
                continue
            # Putting a chunk's rows together would keep a fast device idle. For a window a thread costs more.
            ahead = _read_ahead(read) if batch.rows.nbytes > PIECE_BYTES else None
            start = time.perf_counter()
            try:
                rows, kernel_s, traffic, missed = self._resident.run(batch, request.batch.is_timed, check)
            except StrataError as error:
                # No slot has changed, so the stream can go on.
                log.warning("refused a batch: %s", error)
                replies: Iterable[Message] = [messages.encode_refusal(str(error))]
            else:
                replies = messages.encode_result(rows, link, time.perf_counter() - start, kernel_s, traffic, missed)
            # One result leaves while the next is computed. More would pile up behind a slow link.
            stream.flush()
            stream.send(replies)


def _share_memory(stream: ServerStream, link: Hello, wake: Callable[[], None]) -> tuple[Hello, SharedStream | None]:
    """Take up the main process's invitation if that can be done. Gives the Hello that says whether it was."""
    key, shared = secrets.token_hex(16), None
    if link.shared_memory:
        with suppress(OSError):
            pair = host.accept_invitation(link.shared_memory, key, SHARED_BYTES)
            shared = SharedStream(pair, is_worker=True, on_alert=wake)
    if shared:
        threading.Thread(target=_end_together, args=(stream, shared), name="link watcher", daemon=True).start()
    return replace(link, shared_memory=key if shared else ""), shared


def _end_together(stream: ServerStream, shared: SharedStream) -> None:
    """The call is silent from now on. It ends if the main process leaves, stops answering pings, or is evicted."""
    with suppress(StreamEnded):
        stream.receive()
    shared.cancel()
    # gRPC keeps its error, and with it this frame, until a collection that an idle worker may never make.
    del shared


def _read_command(stream: _Transport, link: Hello, buffers: Buffers) -> _Command:
    request = messages.parse(pb.Request, stream.receive())
    if request.HasField("inspect"):
        return request, None
    return request, messages.decode_batch(request, stream.receive, link, buffers)


def _read_ahead(read_command: Callable[[], _Command]) -> Future[_Command]:
    future: Future[_Command] = Future()

    def read() -> None:
        try:
            future.set_result(read_command())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=read, name="link reader", daemon=True).start()
    return future


def _await(stream: ServerStream, future: Future[_Result], reason: str) -> _Result:
    """Wait for `future`, with heartbeats. They show when the main process has gone, and let it count the time."""
    try:
        while not wait([future], _WAIT_S).done:
            stream.send([messages.encode_wait(reason, is_loading=reason == _LOADING)])
            stream.flush()
    except StreamEnded:
        future.cancel()
        raise
    return future.result()

"""The worker's end of the stage link: one stage, lent to one main process at a time."""

import logging
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from urllib.parse import unquote

import grpc
import numpy as np

from strata.errors import StrataError, printable
from strata.link import messages
from strata.link import stage_pb2 as pb
from strata.link.batch import Batch, Span, Stage, StageInfo
from strata.link.handshake import check_worker

log = logging.getLogger(__name__)

# A stream that says nothing must not keep one of the server's few threads.
_HELLO_TIMEOUT_S = 10.0
# A main process's hello can overtake the news that its predecessor has left.
_HANDOVER_S = 1.0
_HANDOVER_POLL_S = 0.01


class Service:
    """Answers streams, each in a thread of gRPC's, from the moment the port is open. The stage may come later."""

    def __init__(self) -> None:
        self.stage: Future[Stage] = Future()
        self._holder: grpc.ServicerContext | None = None
        self._holder_name = ""
        self._holder_lock = threading.Lock()
        # Neither lock is held across a yield, since gRPC drops the generator of a broken stream without closing it.
        self._stage_lock = threading.Lock()

    def link(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """The replies of one stream. Whatever goes wrong ends that stream alone."""
        peer = printable(unquote(context.peer()).partition(":")[2])
        try:
            info = yield from self._greet(requests, context, peer)
            log.info("serving the main process at %s", peer)
            for data in requests:
                request = messages.parse(pb.Request, data)
                if request.HasField("inspect"):
                    yield self._inspect(messages.decode_inspect(request, info))
                else:
                    yield from self._answer(messages.decode_batch(request, requests, info), context)
        except grpc.RpcError:
            log.debug("the stream from %s broke", peer)
        except StrataError as error:
            if context.is_active():
                log.warning("refused %s: %s", peer, error)
                yield messages.encode_refusal(str(error))
        except Exception as error:
            log.exception("the stage failed while serving %s", peer)
            yield messages.encode_refusal(f"the stage failed ({type(error).__name__}: {error}). See the worker's log.")

    def close(self) -> None:
        """Close the stage once it is idle. Every stream must have been cancelled."""
        with self._stage_lock:
            self.stage.result().close()

    def _greet(
        self, requests: Iterator[bytes], context: grpc.ServicerContext, peer: str
    ) -> Generator[bytes, None, StageInfo]:
        wanted = messages.decode_hello(messages.parse(pb.Request, _first_request(requests, context)))
        if not self.stage.done():
            yield messages.encode_wait("it is loading its layers")
        info = self._await_stage(context).info
        check_worker(info, wanted)
        self._take_over(context, peer)
        # Emptying the slots has no deadline either, but is worth a line of the log only behind a batch.
        yield messages.encode_wait("it is finishing an abandoned batch" if self._stage_lock.locked() else "")
        spans = tuple(Span(slot, 0, 0, 0, 0, reset=True) for slot in range(info.num_slots))
        self._run(Batch(spans, np.empty((0, info.input_width), np.float32)), context)
        yield messages.encode_hello(pb.Reply, info)
        return info

    def _await_stage(self, context: grpc.ServicerContext) -> Stage:
        while context.is_active():
            try:
                return self.stage.result(timeout=1)
            except TimeoutError:
                continue
        raise grpc.RpcError

    def _take_over(self, context: grpc.ServicerContext, peer: str) -> None:
        deadline = time.monotonic() + _HANDOVER_S
        while True:
            with self._holder_lock:
                if self._holder is None or not self._holder.is_active():
                    self._holder, self._holder_name = context, peer
                    context.add_callback(lambda: log.info("the main process at %s has left", peer))
                    return
                if time.monotonic() > deadline:
                    raise StrataError(
                        f"the worker already serves the main process at {self._holder_name}. "
                        "Stop that one, or start another worker."
                    )
            time.sleep(_HANDOVER_POLL_S)

    def _answer(self, batch: Batch, context: grpc.ServicerContext) -> Iterator[bytes]:
        start = time.perf_counter()
        try:
            rows = self._run(batch, context)
        except StrataError as error:
            # No slot has changed, so the stream can go on.
            log.warning("refused a batch: %s", error)
            return iter([messages.encode_refusal(str(error))])
        return messages.encode_result(rows, time.perf_counter() - start)

    def _inspect(self, slot: int) -> bytes:
        with self._stage_lock:
            return messages.encode_digests(self.stage.result().digests(slot))

    def _run(self, batch: Batch, context: grpc.ServicerContext) -> np.ndarray:
        with self._stage_lock:
            # The slots may belong to the next main process by now.
            if not context.is_active():
                raise grpc.RpcError
            return self.stage.result().run(batch)


def _first_request(requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
    timer = threading.Timer(_HELLO_TIMEOUT_S, context.cancel)
    timer.start()
    try:
        return next(requests, b"")
    finally:
        timer.cancel()

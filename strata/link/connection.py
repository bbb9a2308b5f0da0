"""The main process's end of one stream: bytes out, bytes in, and every way of failing as one StrataError."""

import itertools
import math
import queue
import threading
from collections.abc import Iterable

import grpc

from strata.errors import StrataError, printable
from strata.link.address import Address
from strata.link.transport import METHOD_NAME, SERVICE_NAME, channel_options

_TICK_S = 0.5


class Connection:
    """A stream to a worker. One thread may send while another receives, and any may close it.

    Its errors leave the address for the caller to add.
    """

    def __init__(self, address: Address, silence_s: float) -> None:
        self.address = address
        self._outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        # The scheme keeps a host called "unix" from being read as one.
        self._channel = grpc.insecure_channel(f"dns:///{address}", channel_options(silence_s))
        requests = itertools.chain.from_iterable(iter(self._outbox.get, None))
        self._call = self._channel.stream_stream(f"/{SERVICE_NAME}/{METHOD_NAME}")(requests)
        self._has_answered = False
        self._clock_s = 0.0
        self._deadline_s = math.inf
        self._timed_out = False
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name=f"watch {address}", daemon=True).start()

    def send(self, messages: Iterable[bytes]) -> None:
        """Queue the messages and return. gRPC's thread takes them one by one as the link has room."""
        self._outbox.put(messages)

    def receive(self, timeout_s: float) -> bytes:
        self._deadline_s = self._clock_s + timeout_s
        try:
            message = next(self._call)
        except StopIteration:
            raise StrataError("it ended the link. See its log.") from None
        except grpc.RpcError as error:
            raise StrataError(self._explain(error, timeout_s)) from None
        finally:
            self._deadline_s = math.inf
        self._has_answered = True
        return message

    def close(self) -> None:
        self._closed.set()
        self._call.cancel()
        self._outbox.put(None)
        self._channel.close()

    def _watch(self) -> None:
        # gRPC cannot time a single read, and reading in another thread would slow every round trip. The clock counts
        # ticks, so that time which this process spends suspended is not held against the worker.
        while not self._closed.wait(_TICK_S):
            if self._clock_s >= self._deadline_s:
                self._timed_out = True
                self._call.cancel()
            self._clock_s += _TICK_S

    def _explain(self, error: grpc.RpcError, timeout_s: float) -> str:
        if self._closed.is_set():
            return "the link is closed."
        if self._timed_out:
            cause = f"no answer in {timeout_s:g} s"
        elif error.code() == grpc.StatusCode.UNIMPLEMENTED:
            cause = "another gRPC service listens there"
        else:
            # gRPC puts the root cause last, after the layers that it passed through.
            cause = printable((error.details() or error.code().name).rpartition(": ")[2])
        if self._has_answered:
            return f"the link was lost ({cause}). See the worker's log, and restart it if it has died or hung."
        return (
            f"cannot be reached ({cause}). Check that `strata worker` runs there with this --port, "
            "and with a --host that this machine can reach."
        )

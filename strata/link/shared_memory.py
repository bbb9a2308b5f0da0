"""The link's transport between two processes of one machine: a ring of messages each way, in memory that they share.

It has the methods of a gRPC stream, and takes over from one after the handshake. An end that must wait may poll for
a moment. Then it raises a flag and sleeps on a socket, where the other end wakes it, and where that end's death shows.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from socket import SHUT_RDWR, socket

from strata import host
from strata.errors import StrataError
from strata.link.grpc_stream import StreamEnded
from strata.link.rows import Message
from strata.link.transport import MAX_MESSAGE_BYTES

# Waking a thread takes about 0.1 ms, which is of no account after a wait longer than this.
_POLL_S = 0.01
# Room for as many windows as a stage has in flight. Only the pages that messages reach take memory.
_NUM_CELLS = 8
# A ring's header, in words of 8 bytes. Those that the two ends write are kept in different cache lines.
_NUM_WRITTEN, _ALERT, _LENGTHS, _NUM_READ, _READER_SLEEPS, _WRITER_SLEEPS, _POLLS = 0, 1, 2, 16, 32, 48, 64
_HEADER_BYTES = 4096
_RING_BYTES = _HEADER_BYTES + _NUM_CELLS * MAX_MESSAGE_BYTES
SHARED_BYTES = 2 * _RING_BYTES


class _Ring:
    """One end's view of a queue with a single writer and a single reader. Each word of its header has one writer.

    x86 keeps the order of a thread's stores, so a message is whole by the time that its count shows.
    """

    def __init__(self, memory: memoryview, bell: socket) -> None:
        self.words = memory[:_HEADER_BYTES].cast("Q")
        starts = range(_HEADER_BYTES, _RING_BYTES, MAX_MESSAGE_BYTES)
        self.cells = [memory[start : start + MAX_MESSAGE_BYTES] for start in starts]
        self.bell = bell
        bell.setblocking(True)
        # A load may overtake an earlier store, unless a lock is taken between them. Then both ends could miss the
        # other's news, and sleep for ever.
        self._fence = threading.Lock()
        weakref.finalize(self, bell.close)

    def wake(self, sleeper: int) -> None:
        """Ring for the other end if the word `sleeper` says that it sleeps."""
        with self._fence:
            sleeps = self.words[sleeper]
        if sleeps:
            with suppress(OSError):
                self.bell.send(b"\0")

    def sleep_until(self, counter: int, count: int, sleeper: int) -> None:
        """Wait until the word `counter` has reached `count`. Raises StreamEnded if it never will."""
        words = self.words
        words[sleeper], is_open = 1, True
        while True:
            with self._fence:
                if words[counter] >= count:
                    break
            if not is_open:
                raise StreamEnded
            try:
                is_open = bool(self.bell.recv(256))
            except OSError:
                is_open = False
        words[sleeper] = 0


class SharedStream:
    """One end of a link in shared memory. One thread may receive while another sends, and any may cancel.

    A receiver that is polling calls `on_alert` once it is told that the next message is near.
    """

    def __init__(self, pair: host.Pair, *, is_worker: bool, on_alert: Callable[[], None] = lambda: None) -> None:
        self._on_alert = on_alert
        memory = memoryview(pair.memory)
        requests, replies = (_Ring(memory[n * _RING_BYTES :], bell) for n, bell in enumerate(pair.sockets))
        self._in, self._out = (requests, replies) if is_worker else (replies, requests)
        self._settings = requests.words
        self._num_read = self._num_written = 0
        self._outbox: deque[Iterator[Message]] = deque()
        self._lock = threading.Lock()
        self._pump: threading.Thread | None = None

    def set_polling(self, polls: bool) -> None:
        """Whether both ends poll before they sleep. That costs each a core, so the main process decides."""
        self._settings[_POLLS] = polls

    def alert(self) -> None:
        self._out.words[_ALERT] = self._num_written + 1

    def send(self, messages: Iterable[Message]) -> None:
        """Queue the messages and return. They are taken one by one as the ring has room, or never if it has ended."""
        rest = iter(messages)
        with self._lock:
            if self._pump or not self._write(rest):
                self._outbox.append(rest)
                if not self._pump:
                    pump = threading.Thread(target=self._write_outbox, name="link sender", daemon=True)
                    pump.start()
                    self._pump = pump

    def flush(self) -> None:
        """Wait until all that was queued is in the ring."""
        if pump := self._pump:
            pump.join()
            if self._pump:
                raise StreamEnded

    def receive(self) -> memoryview:
        """The next message, where it lies. The next call gives that place back to the sender."""
        ring, number = self._in, self._num_read
        words = ring.words
        words[_NUM_READ] = number
        ring.wake(_WRITER_SLEEPS)
        if words[_NUM_WRITTEN] == number and not (self._settings[_POLLS] and _poll(words, number, self._on_alert)):
            ring.sleep_until(_NUM_WRITTEN, number + 1, _READER_SLEEPS)
        self._num_read = number + 1
        cell = number % _NUM_CELLS
        return ring.cells[cell][: words[_LENGTHS + cell]]

    def cancel(self) -> None:
        """End the stream, and wake whoever waits on it at either end. What is in the ring can still be received."""
        for ring in (self._in, self._out):
            with suppress(OSError):
                ring.bell.shutdown(SHUT_RDWR)

    def _write(self, messages: Iterator[Message]) -> bool:
        """False if the ring has filled up before the messages have run out."""
        ring = self._out
        words = ring.words
        while has_room := self._num_written - words[_NUM_READ] < _NUM_CELLS:
            if (message := next(messages, None)) is None:
                break
            cell, num_bytes = self._num_written % _NUM_CELLS, len(message)
            if num_bytes > MAX_MESSAGE_BYTES:
                self.cancel()
                raise StrataError(f"a message of {num_bytes} bytes is more than the link's {MAX_MESSAGE_BYTES}.")
            ring.cells[cell][:num_bytes] = message
            words[_LENGTHS + cell] = num_bytes
            self._num_written = words[_NUM_WRITTEN] = self._num_written + 1
        ring.wake(_READER_SLEEPS)
        return has_room

    def _write_outbox(self) -> None:
        """The pump. If it fails, it stays in `_pump`, so that nothing more is written."""
        try:
            while True:
                with self._lock:
                    if not self._outbox:
                        self._pump = None
                        return
                while not self._write(self._outbox[0]):
                    self._out.sleep_until(_NUM_READ, self._num_written - _NUM_CELLS + 1, _WRITER_SLEEPS)
                self._outbox.popleft()
        except Exception:
            self._outbox.clear()
            self.cancel()


def _poll(words: memoryview, num_written: int, on_alert: Callable[[], None]) -> bool:
    """Whether another message is written soon. Other threads get the core and the GIL whenever they want them."""
    deadline, is_alerted = time.perf_counter() + _POLL_S, False
    while words[_NUM_WRITTEN] == num_written:
        if time.perf_counter() > deadline:
            return False
        if not is_alerted and words[_ALERT] > num_written:
            is_alerted = True
            on_alert()
        host.yield_core()
    return True

"""A stage that runs in a worker, and the handshake with a chain of them."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from strata.errors import StrataError, printable
from strata.link import messages
from strata.link import stage_pb2 as pb
from strata.link.address import Address, parse_address
from strata.link.batch import Batch, StageInfo
from strata.link.connection import Connection
from strata.link.handshake import check_chain, check_worker, split_ranges
from strata.link.transport import SILENCE_S

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timeouts:
    """How long a worker may keep the main process waiting. Loading its model may take any time."""

    connect_s: float = 5.0
    silence_s: float = SILENCE_S
    # For a worker that answers pings but whose device hangs. A slow chunk must never reach it.
    batch_s: float = 60.0
    batch_s_per_row: float = 1.0


class RemoteStage:
    """A worker behind the Stage interface. `connect_stages` makes these.

    A refused batch leaves the link usable. Any other failure, or an interrupted wait, closes it for good.
    """

    def __init__(self, connection: Connection, info: StageInfo, timeouts: Timeouts) -> None:
        self.address = connection.address
        self.info = info
        self.compute_s = 0.0  # The worker's own time, summed over every batch so far.
        self._connection = connection
        self._timeouts = timeouts
        self._unanswered: deque[Batch] = deque()
        self._failure: str | None = None

    def run(self, batch: Batch) -> np.ndarray:
        self.send(batch)
        return self.receive()

    def send(self, batch: Batch) -> None:
        """Start a batch without waiting for earlier ones. Its rows must not change until it has been received."""
        with _naming(self.address):
            self._check_open()
            pieces = messages.encode_batch(batch, self.info)
        self._unanswered.append(batch)
        self._connection.send(pieces)

    def receive(self) -> np.ndarray:
        """The returned rows of the oldest unanswered batch. One thread may wait here while another sends."""
        with _naming(self.address):
            self._check_open()
            batch = self._unanswered.popleft()
            timeout_s = self._timeouts.batch_s + self._timeouts.batch_s_per_row * len(batch.rows)
            replies = iter(lambda: self._connection.receive(timeout_s), None)
            with self._ending_on_error():
                reply = messages.parse(pb.Reply, next(replies))
                if not reply.HasField("refusal"):
                    self.compute_s += reply.result.compute_s
                    return messages.decode_result(reply, replies, batch.num_returned, self.info.row_width)
            raise StrataError(printable(reply.refusal.reason))

    def digests(self, slot: int) -> list[bytes]:
        assert not self._unanswered
        with _naming(self.address), self._ending_on_error():
            self._check_open()
            self._connection.send([messages.encode_inspect(slot)])
            return messages.decode_digests(_reply(self._connection, self._timeouts.batch_s))

    def close(self) -> None:
        """Free the worker for another main process. Also ends a wait in another thread."""
        self._end("the link is closed.")

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """For reading a reply: what an error left of it would be taken for the next one."""
        try:
            yield
        except BaseException as error:
            self._end(str(error) if isinstance(error, StrataError) else "the link was closed by an interruption.")
            raise

    def _end(self, reason: str) -> None:
        self._failure = self._failure or reason
        self._connection.close()

    def _check_open(self) -> None:
        if self._failure:
            raise StrataError(self._failure)


def connect_stages(
    addresses: Sequence[str],
    wanted: StageInfo,
    layer_split: Sequence[int] | None = None,
    timeouts: Timeouts = Timeouts(),
) -> list[RemoteStage]:
    """Link to each worker, and check that together they run `wanted`'s model within its limits.

    The layers before the first stage's `info.begin` are left to the caller. On an error no worker stays held.
    """
    workers = [parse_address(address) for address in addresses]
    if not workers:
        return []
    for address in workers:
        if workers.count(address) > 1:
            raise StrataError(f"--remote-stage lists {address} twice. List each worker once.")
    ranges = split_ranges(layer_split, len(workers), wanted.num_layers) if layer_split else None
    with ExitStack() as on_error:
        # Hear from all before waiting for any, so that one which is loading does not hide one which is absent.
        first_replies = []
        for address in workers:
            connection = Connection(address, timeouts.silence_s)
            on_error.callback(connection.close)
            connection.send([messages.encode_hello(pb.Request, wanted)])
            with _naming(address):
                first_replies.append((connection, _reply(connection, timeouts.connect_s)))
        stages = [
            RemoteStage(connection, _await_hello(connection, reply, wanted), timeouts)
            for connection, reply in first_replies
        ]
        check_chain([(stage.address, stage.info) for stage in stages], ranges)
        on_error.pop_all()
    return stages


def _await_hello(connection: Connection, reply: pb.Reply, wanted: StageInfo) -> StageInfo:
    with _naming(connection.address):
        while reply.HasField("wait"):
            if reply.wait.reason:
                log.info("waiting for worker %s: %s", connection.address, printable(reply.wait.reason))
            reply = _reply(connection, math.inf)
        info = messages.decode_hello(reply)
        check_worker(info, wanted)
    return info


def _reply(connection: Connection, timeout_s: float) -> pb.Reply:
    reply = messages.parse(pb.Reply, connection.receive(timeout_s))
    if reply.HasField("refusal"):
        raise StrataError(printable(reply.refusal.reason))
    return reply


@contextmanager
def _naming(address: Address) -> Iterator[None]:
    try:
        yield
    except StrataError as error:
        raise StrataError(f"worker {address}: {error}") from None

"""A stage that runs in a worker, and in another if that one is lost."""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from strata.errors import StageLost, StrataError, printable
from strata.link import messages
from strata.link import stage_pb2 as pb
from strata.link.address import Address
from strata.link.batch import Batch, ExpertTraffic, StageInfo, Timing
from strata.link.connection import Connection
from strata.link.handshake import chain_ranges
from strata.link.messages import Hello
from strata.link.options import LinkOptions
from strata.main.stages.handshake import (
    Handshake,
    StillBusy,
    naming,
    parse_addresses,
    retry_until_reachable,
    started_range,
)

if TYPE_CHECKING:
    from strata.main.stages.weights import Weights

log = logging.getLogger(__name__)

_RETRY_S = 0.25
_CLOSED = "the link is closed."

Fingerprint = Callable[[int, int], str]


class Endpoint(Protocol):
    """Where a stage's worker listens. That may change when the worker is replaced."""

    @property
    def name(self) -> str: ...

    def address(self) -> Address:
        """The one to try now. Raises StageLost while there is none."""

    def failed(self) -> None:
        """The last address was of no use: turn to a standby, or restart the worker."""


class _FailoverList:
    """A worker and the standbys, tried in turn. A standby refuses if it has other layers or serves another stage."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        self._addresses = deque(addresses)

    @property
    def name(self) -> str:
        return f"worker {self._addresses[0]}"

    def address(self) -> Address:
        return self._addresses[0]

    def failed(self) -> None:
        self._addresses.rotate(-1)


class RemoteStage:
    """Implements `Stage` over the link to a worker. `link_stages` makes these.

    A refused batch raises StrataError and leaves the link usable. Any other failure raises StageLost, as does every
    later call until `relink` succeeds.
    """

    info: StageInfo

    def __init__(self, endpoint: Endpoint, wanted: StageInfo, link: LinkOptions, weights: "Weights | None") -> None:
        self.name, self.address = endpoint.name, endpoint.address()
        self.timing = Timing()
        self._endpoint, self.options, self._weights = endpoint, link, weights
        self._hello = Hello(wanted, secrets.randbits(64), 0, link.row_type)
        self._unanswered: deque[tuple[Batch, float, bool]] = deque()
        self._answered_at = 0.0
        self._failure: str | None = None
        self._standby_faults: dict[str, str] = {}
        self._closed = threading.Event()
        self._dial(self.address)

    @property
    def lost(self) -> str | None:
        """Why the link is down, with the worker's name. An idle link's loss shows here too."""
        reason = self._failure or self._connection.lost
        return reason and f"{self.name}: {reason}"

    @property
    def shares_memory(self) -> bool:
        """Whether batches pass through shared memory, and not over gRPC."""
        return bool(self._answer.shared_memory)

    @property
    def depth(self) -> int:
        """While the worker computes, one batch crosses the link to it, and over a network another comes back."""
        return 2 if self.shares_memory else 3

    def run(self, batch: Batch) -> np.ndarray:
        self.send(batch)
        return self.receive()

    def alert(self) -> None:
        if shared := self._connection.shared:
            shared.alert()

    def send(self, batch: Batch, timed: bool = False) -> None:
        sent_at = time.perf_counter()
        self._check_linked()
        try:
            pieces = messages.encode_batch(batch, self._answer, timed)
        except StrataError as error:
            raise StrataError(f"{self.name}: {error}") from None
        try:
            self._unanswered.append((batch, sent_at, timed))
            if shared := self._connection.shared:
                shared.set_polling(batch.polls)
            self._connection.send(pieces)
        except BaseException as error:
            raise self._lose(error) from None

    def receive(self) -> np.ndarray:
        self._check_linked()
        batch, sent_at, timed = self._unanswered.popleft()
        connection, timeout_s = self._connection, self.options.batch_limit_s(len(batch.rows))
        try:
            reply = messages.parse(pb.Reply, connection.receive(timeout_s))
            is_refused = reply.HasField("refusal")
            if not is_refused:
                rows = messages.decode_result(
                    reply, lambda: connection.receive(timeout_s), batch.num_returned, self._answer
                )
        except BaseException as error:
            raise self._lose(error) from None
        if is_refused:
            raise StrataError(f"{self.name}: {printable(reply.refusal.reason)}")
        start, self._answered_at = max(sent_at, self._answered_at), time.perf_counter()
        result, compute_s = reply.result, reply.result.compute_s
        kernels = {printable(name): seconds for name, seconds in result.kernel_s.items()} if timed else {}
        traffic = ExpertTraffic(result.expert_hits, result.expert_misses, result.expert_bytes, result.expert_wait_s)
        link_s = max(self._answered_at - start - compute_s, 0.0)
        self.timing = Timing(compute_s, link_s, kernels, traffic, tuple(result.missed))
        return rows

    def digests(self, slot: int) -> list[bytes]:
        self._check_linked()
        assert not self._unanswered
        self._connection.send([messages.encode_inspect(slot)])
        try:
            return messages.decode_digests(messages.parse(pb.Reply, self._connection.receive(self.options.batch_s)))
        except BaseException as error:
            raise self._lose(error) from None

    def relink(self, timeout_s: float) -> bool:
        """Link anew, with every slot empty and no batch unanswered. True if the worker has kept its checkpoints.

        Raises StageLost if no worker is ready in time, which the last attempt may overrun. No other thread may be
        sending or receiving.
        """
        deadline = time.monotonic() + timeout_s
        self.drop("the link is being made anew.")
        while not self._closed.is_set():
            name = self._endpoint.name
            try:
                return self._attempt(deadline)
            except StrataError as error:
                # /health should name the worker that was lost, and not a standby that could not help.
                if name == self.name:
                    self._failure = str(error)
                elif self._standby_faults.get(name) != str(error):
                    self._standby_faults[name] = str(error)
                    log.warning("no help from standby %s: %s", name, error)
            if time.monotonic() >= deadline:
                break
            self._closed.wait(_RETRY_S)
        raise StageLost(self.lost)

    def drop(self, reason: str) -> None:
        self._failure = self._failure or self._connection.lost or reason
        self._connection.close()

    def close(self) -> None:
        """Free the worker for another main process, for good. Also ends a wait in another thread."""
        self._closed.set()
        self.drop(_CLOSED)

    def await_link(self, deadline: float = float("inf")) -> bool:
        """Finish the handshake that was begun. True if the worker has kept its checkpoints."""
        self._answer = self.handshake.finish(deadline)
        self._connection.settle_transport(self._answer.shared_memory)
        has_kept = self._answer.state_id == self._hello.state_id
        self.info, self._hello = self._answer.stage, replace(self._hello, state_id=self._answer.state_id)
        self.name, self.address = self._endpoint.name, self._connection.address
        self._unanswered.clear()
        self._standby_faults.clear()
        self._failure = None
        return has_kept

    def _dial(self, address: Address) -> None:
        self._connection = Connection(address, self.options)
        hello = replace(self._hello, shared_memory=self._connection.invite())
        if self._closed.is_set():
            self._connection.close()
        self._connection.send([messages.encode_hello(pb.Request, hello)])
        self.handshake = Handshake(self._connection, hello, self.options, self._weights)

    def _attempt(self, deadline: float) -> bool:
        self._dial(self._endpoint.address())
        try:
            # A worker that is loading must not keep a standby from its turn.
            return self.await_link(min(deadline, time.monotonic() + self.options.connect_s))
        except BaseException as error:
            self._connection.close()
            if not (isinstance(error, StillBusy) or self._closed.is_set()):
                self._endpoint.failed()
            raise

    def _lose(self, error: BaseException) -> BaseException:
        """For an error in mid-exchange: what it left of a reply would be taken for the next one."""
        if isinstance(error, Exception):
            reason = str(error) if isinstance(error, StrataError) else f"the link failed ({error!r})."
        else:
            reason = "the link was closed by an interruption."
        self._failure = self._failure or reason
        self._connection.close()
        return StageLost(self.lost) if isinstance(error, Exception) else error

    def _check_linked(self) -> None:
        if self._failure:
            raise StageLost(self.lost)


def link_stages(
    places: Sequence[tuple[Endpoint, tuple[int, int]]],
    wanted: StageInfo,
    link: LinkOptions,
    fingerprint: Fingerprint | None,
    weights: "Weights | None" = None,
    budgets: Mapping[int, int] | None = None,
    meanwhile: Callable[[], object] = lambda: None,
) -> list[RemoteStage]:
    """A stage for each range. The workers load at the same time, and on an error none stays held.

    `budgets` has the most memory that some of them may take, by their first layer. `meanwhile` is called once each
    is loading or has loaded.
    """
    with ExitStack() as on_error:
        stages = []
        for endpoint, (begin, end) in places:
            digest = fingerprint(begin, end) if fingerprint else wanted.model_fingerprint
            own = replace(wanted, begin=begin, end=end, model_fingerprint=digest)
            stages.append(
                RemoteStage(endpoint, replace(own, memory_bytes=(budgets or {}).get(begin, 0)), link, weights)
            )
            on_error.callback(stages[-1].close)
        for stage in stages:
            with naming(stage.name):
                stage.handshake.await_loading()
        meanwhile()
        for stage in stages:
            with naming(stage.name):
                stage.await_link()
        on_error.pop_all()
    return stages


def connect_stages(
    addresses: Sequence[str],
    wanted: StageInfo,
    layer_split: Sequence[int] = (),
    link: LinkOptions | None = None,
    fingerprint: Fingerprint | None = None,
    weights: "Weights | None" = None,
    budgets: Mapping[int, int] | None = None,
    meanwhile: Callable[[], object] = lambda: None,
) -> list[RemoteStage]:
    """Link to each worker, and check that together they run `wanted`'s model within its limits.

    `fingerprint` gives that of a range of layers; without it, every range must have `wanted`'s. The layers before the
    first stage's `info.begin` are left to the caller. With `weights`, every byte of the workers' layers is checked.
    """
    link = link or LinkOptions()
    everyone = parse_addresses([*addresses, *link.standbys])
    workers, standbys = everyone[: len(addresses)], everyone[len(addresses) :]
    if not workers:
        return []

    def attempt() -> list[RemoteStage]:
        # Hear from all before waiting for any, so that one which is loading does not hide one which is absent.
        held = [(address, started_range(address, wanted.num_layers, link)) for address in workers]
        ranges = chain_ranges(held, layer_split, wanted.num_layers)
        places = [
            (_FailoverList([address, *standbys]), layers) for address, layers in zip(workers, ranges, strict=True)
        ]
        return link_stages(places, wanted, link, fingerprint, weights, budgets, meanwhile)

    return retry_until_reachable(attempt, link)

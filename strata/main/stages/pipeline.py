"""Pipeline parallelism: batches through a chain of stages, with successive ones in different stages at once."""

import queue
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from strata import host
from strata.device.device import Device
from strata.link.batch import Batch, ExpertTraffic, Stage, StageInfo

# The weight of the newest window in a stage's recent times.
_RECENCY = 0.1


@dataclass
class Times:
    """What some batches have taken in one stage."""

    batches: int = 0
    compute_s: float = 0.0
    link_s: float = 0.0
    traffic: ExpertTraffic = field(default_factory=ExpertTraffic)

    def add(self, compute_s: float, link_s: float) -> None:
        self.batches += 1
        self.compute_s += compute_s
        self.link_s += link_s


@dataclass
class _Flight:
    """A batch between `submit` and `collect`."""

    batch: Batch
    is_window: bool
    is_relayed: bool
    error: Exception | None = None
    missed: tuple[int, ...] = ()
    expert_wait_s: float = 0.0
    result: np.ndarray | None = None  # If a relay has taken it from the last stage.


class Pipeline:
    """Stages in layer order, which it owns. One thread submits batches and collects them, in the same order.

    That thread also feeds the first stage and waits on the last. Between two stages stands a relay thread, and another
    runs the last stage if that is in this process, so that the next batch can be prepared meanwhile. A batch that
    travels alone does without them. After an error the stages may disagree about every slot.

    The processes poll for a window's rows if each has a core to itself. They have none if anything computes on the
    CPU, since that takes every core. A process that shares a card with another is then woken as soon as its turn is
    near, so that the card switches to it while the host is still at work. `head_device` has the head.
    """

    def __init__(self, stages: Sequence[Stage], head_device: Device | None = None) -> None:
        assert stages
        self._head_device, head = head_device, head_device.name if head_device else "cpu"
        names = [*(stage.info.device for stage in stages), head]
        is_on_cpu = any(name.startswith("cpu") for name in names)
        users = {(head, 0), *((s.info.device, n if s.address else 0) for n, s in enumerate(stages, 1))}
        self._may_poll = not is_on_cpu and sum(bool(stage.address) for stage in stages) < host.num_cores()
        self._must_wake = [self._may_poll and sum(used == name for used, _ in users) > 1 for name in names]
        self.stages = tuple(stages)
        self.depth = sum(stage.depth for stage in stages)
        self.totals, self.window_totals = [Times() for _ in stages], [Times() for _ in stages]
        self.recent_compute_s, self.recent_link_s = [0.0] * len(stages), [0.0] * len(stages)
        self.missed: tuple[int, ...] = ()  # The slots whose loads missed on some stage, in the last batch collected.
        self.expert_wait_s = 0.0  # What that batch waited for absent experts, in all stages.
        self._flights: deque[_Flight] = deque()
        num_relays = len(stages) - bool(stages[-1].address)
        self._arrivals: list[queue.SimpleQueue[_Flight | None]] = [queue.SimpleQueue() for _ in range(num_relays + 1)]
        self._relays = [
            threading.Thread(target=self._relay, args=(index,), name=f"relay {index}", daemon=True)
            for index in range(num_relays)
        ]
        for relay in self._relays:
            relay.start()

    def alert(self, index: int = 0) -> None:
        """A window that travels alone is about to reach that stage, or after the last one the head."""
        if self._must_wake[index]:
            if index < len(self.stages):
                self.stages[index].alert()
            elif self._head_device:
                self._head_device.wake()

    def submit(self, batch: Batch, is_alone: bool = False, is_window: bool = False) -> None:
        """Start a batch without waiting. One that `is_alone` is the only one until it has been collected."""
        assert not self._flights or (self._flights[-1].is_relayed and not is_alone)
        flight = _Flight(batch, is_window, is_relayed=not is_alone)
        self._enter(0, flight, batch.rows)
        self._flights.append(flight)
        if flight.is_relayed:
            self._arrivals[0].put(flight)

    def collect(self) -> np.ndarray:
        """The returned rows of the oldest batch, after the last stage."""
        flight, last = self._flights[0], len(self.stages) - 1
        if flight.is_relayed:  # If this wait is interrupted, `abandon` must still find the flight.
            self._arrivals[-1].get()
        self._flights.popleft()
        if not flight.is_relayed:
            for index in range(last):
                self._enter(index + 1, flight, self._leave(index, flight))
        elif flight.error:
            raise flight.error
        rows = self._leave(last, flight) if flight.result is None else flight.result
        self.missed, self.expert_wait_s = flight.missed, flight.expert_wait_s
        return rows

    def stream(self, batches: Iterable[Batch]) -> Iterator[np.ndarray]:
        """Each batch's rows, reading `batches` up to `depth` ahead. Whoever abandons it collects what is left."""
        for batch in batches:
            self.submit(batch)
            if len(self._flights) == self.depth:
                yield self.collect()
        while self._flights:
            yield self.collect()

    def run_timed(self, batch: Batch) -> tuple[np.ndarray, list[Mapping[str, float]]]:
        """Run a batch alone, and give each stage's seconds by kernel too. That slows it, so it is not counted."""
        assert not self._flights
        rows, kernels = batch.rows, []
        for stage in self.stages:
            stage.send(_stage_batch(stage.info, stage is self.stages[-1], batch, rows), timed=True)
            rows = stage.receive()
            kernels.append(stage.timing.kernels)
        return rows, kernels

    def abandon(self, reason: str) -> None:
        """Forget the batches in flight, and end every wait on a link. Each stage must then be relinked."""
        for stage in self.stages:
            stage.drop(reason)
        while self._flights:
            if self._flights.popleft().is_relayed:
                self._arrivals[-1].get()

    def close_links(self) -> None:
        """Any thread may call this. It ends every wait on a worker."""
        for stage in self.stages:
            if stage.address:
                stage.close()

    def close(self) -> None:
        """Drop the work in flight and close every stage. A stage in this process first finishes its current batch."""
        self.close_links()
        for flight in self._flights:
            flight.error = InterruptedError()
        self._arrivals[0].put(None)
        for relay in self._relays:
            relay.join()
        for stage in self.stages:
            stage.close()

    def _relay(self, index: int) -> None:
        while flight := self._arrivals[index].get():
            if not flight.error:
                try:
                    if index + 1 < len(self.stages):
                        self._enter(index + 1, flight, self._leave(index, flight))
                    else:
                        flight.result = self._leave(index, flight)
                except Exception as error:
                    flight.error = error
            self._arrivals[index + 1].put(flight)
        self._arrivals[index + 1].put(None)

    def _enter(self, index: int, flight: _Flight, rows: np.ndarray) -> None:
        stage = self.stages[index]
        # Relays that polled would fight over the GIL. With several batches in flight, the stages do not wait anyway.
        polls = self._may_poll and flight.is_window and not (flight.is_relayed and self._relays)
        stage.send(_stage_batch(stage.info, stage is self.stages[-1], flight.batch, rows, polls))

    def _leave(self, index: int, flight: _Flight) -> np.ndarray:
        rows = self.stages[index].receive()
        if flight.is_window and not flight.is_relayed:
            self.alert(index + 1)
        compute_s, link_s, _, traffic, missed = self.stages[index].timing
        flight.missed += missed
        flight.expert_wait_s += traffic.wait_s
        self.totals[index].traffic = self.totals[index].traffic.plus(traffic)
        self.totals[index].add(compute_s, link_s)
        if flight.is_window:
            self.window_totals[index].add(compute_s, link_s)
            weight = max(_RECENCY, 1 / self.window_totals[index].batches)
            self.recent_compute_s[index] += weight * (compute_s - self.recent_compute_s[index])
            self.recent_link_s[index] += weight * (link_s - self.recent_link_s[index])
        return rows


def _stage_batch(info: StageInfo, is_last: bool, batch: Batch, rows: np.ndarray, polls: bool = False) -> Batch:
    """The next stage needs every row, so only the last may hold some back.

    The n-gram table's values end the rows of `batch`, and go to the stages that want them.
    """
    spans = batch.spans
    if not is_last and batch.num_returned < len(rows):
        spans = tuple(replace(span, num_returned=span.num_rows) for span in spans)
    if rows is batch.rows:
        rows = rows[:, : info.input_width]
    elif info.table_width:
        rows = np.concatenate([rows, batch.rows[:, -info.table_width :]], axis=1)
    return Batch(spans, rows, batch.forget, polls, grids=batch.grids, disk=batch.disk)

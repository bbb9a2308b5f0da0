"""Batches through a chain of stages: one at a time, or successive ones in different stages at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np

from strata.link.batch import Batch, Stage, StageInfo

# One thread's share of the work on a batch: from the caller's batch and the rows so far, to the next rows.
_Step = Callable[[Batch, np.ndarray], np.ndarray]


@runtime_checkable
class _LinkedStage(Protocol):
    """A stage that can be sent the next batch while it computes, and be closed while a thread waits on it."""

    @property
    def info(self) -> StageInfo: ...

    def send(self, batch: Batch) -> None: ...

    def receive(self) -> np.ndarray: ...

    def close(self) -> None: ...


class Pipeline:
    """Stages in layer order, which it owns. One thread uses it at a time.

    After an error the stages may disagree about the slots concerned, until each of those is reset.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        assert stages
        self.stages = tuple(stages)
        self._steps: list[_Step] = []
        for stage in stages:
            is_last = stage is stages[-1]
            if isinstance(stage, _LinkedStage):
                self._steps += [partial(_send, stage, is_last), partial(_receive, stage)]
            else:
                self._steps.append(partial(_run, stage, is_last))
        # A single thread for each step keeps its batches in order. None starts before it is needed.
        self._threads = [ThreadPoolExecutor(1, "pipeline") for _ in self._steps]
        self._newest: Future[np.ndarray] | None = None

    def run(self, batch: Batch) -> np.ndarray:
        """The batch's returned rows after the last stage. Runs in the calling thread."""
        self._settle()
        rows = batch.rows
        for step in self._steps:
            rows = step(batch, rows)
        return rows

    def stream(self, batches: Iterable[Batch]) -> Iterator[np.ndarray]:
        """What `run` would return for each batch, with the stages working on successive batches at once.

        `batches` is read in the calling thread, ahead of the results by at most one batch for each stage in this
        process and two for each worker; so each batch needs rows of its own. Abandoning the iterator never blocks.
        The batches already taken still pass through every stage, and the next `run` or `stream` comes after them.
        """
        in_flight: deque[Future[np.ndarray]] = deque()
        for batch in batches:
            in_flight.append(self._submit(batch))
            if len(in_flight) == len(self._steps):
                yield in_flight.popleft().result()
        while in_flight:
            yield in_flight.popleft().result()

    def close(self) -> None:
        """Drop the work in flight and close every stage. A stage in this process first finishes its current batch."""
        for thread in self._threads:
            thread.shutdown(wait=False, cancel_futures=True)
        for stage in self.stages:
            if isinstance(stage, _LinkedStage):
                stage.close()
        for thread in self._threads:
            thread.shutdown()
        for stage in self.stages:
            if not isinstance(stage, _LinkedStage):
                stage.close()
        self._newest = None

    def _submit(self, batch: Batch) -> Future[np.ndarray]:
        rows: Future[np.ndarray] = Future()
        rows.set_result(batch.rows)
        for step, thread in zip(self._steps, self._threads, strict=True):
            self._newest = rows = thread.submit(_follow, step, batch, rows)
        return rows

    def _settle(self) -> None:
        """Wait out an abandoned stream. Its newest batch is the last to leave every step."""
        if self._newest:
            wait([self._newest])
            self._newest = None


def _follow(step: _Step, batch: Batch, rows: Future[np.ndarray]) -> np.ndarray:
    return step(batch, rows.result())


def _run(stage: Stage, is_last: bool, batch: Batch, rows: np.ndarray) -> np.ndarray:
    return stage.run(_stage_batch(stage.info, is_last, batch, rows))


def _send(stage: _LinkedStage, is_last: bool, batch: Batch, rows: np.ndarray) -> np.ndarray:
    stage.send(_stage_batch(stage.info, is_last, batch, rows))
    return rows


def _receive(stage: _LinkedStage, batch: Batch, rows: np.ndarray) -> np.ndarray:
    return stage.receive()


def _stage_batch(info: StageInfo, is_last: bool, batch: Batch, rows: np.ndarray) -> Batch:
    """The next stage needs every row, so only the last may hold some back."""
    spans = batch.spans if is_last else tuple(replace(span, num_returned=span.num_rows) for span in batch.spans)
    if info.table_width and batch.table_rows is not None:
        rows = np.hstack([rows, batch.table_rows])
    return Batch(spans, rows, forget=batch.forget)

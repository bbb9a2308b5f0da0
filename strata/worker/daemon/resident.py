"""The stage that a worker holds, and the slow work on it: loading, emptying and measuring."""

import logging
import math
import queue
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import numpy as np

from strata.errors import DeviceLost, StrataError
from strata.link.batch import Batch, ExpertTraffic, Runner, Span, StageInfo
from strata.link.handshake import check_worker
from strata.link.offer import Offer
from strata.worker.daemon.watchdog import Watchdog

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class StageSource(Protocol):
    """A model and a device. `layers` is None for an open worker, which loads those that a main process asks for.

    Until `open` has returned, an end of 0 may stand for the model's, and no other method is called.
    """

    @property
    def layers(self) -> tuple[int, int] | None: ...

    def open(self) -> None:
        """Check what can be checked without loading a stage."""

    def describe(self, wanted: StageInfo) -> StageInfo:
        """What `load` would make. It may be called from any thread."""

    def load(self, wanted: StageInfo | None) -> Runner:
        """`wanted` is None for a worker that was started with its layers."""

    def offer(self, held_bytes: int, is_timed: bool) -> Offer: ...


class Resident:
    """The owner of a worker's loaded stage, and the lock around it.

    Slow work runs in the thread that calls `work`, where a signal can cut it short. Batches run in their link's.
    """

    def __init__(self, source: StageSource, watchdog: Watchdog) -> None:
        self.source, self._watchdog = source, watchdog
        self.opened: Future[None] = Future()
        self.opened.set_running_or_notify_cancel()
        # Both are None while the stage is being replaced.
        self._stage: Runner | None = None
        self.info: StageInfo | None = None
        self._state_id = 0
        self._asked_prefill = math.inf  # That of the main process for which the stage was loaded.
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()

    def open(self) -> None:
        try:
            self.source.open()
            if self.source.layers:
                self._load(None)
        except BaseException as error:
            self.opened.set_exception(StrataError(f"the worker stopped while loading. {error}".strip()))
            raise
        self.opened.set_result(None)

    def work(self, timeout_s: float) -> None:
        """Do one job, if one comes in time. A job waits for the batch in hand."""
        try:
            future, job = self._jobs.get(timeout=timeout_s)
        except queue.Empty:
            return
        if future.set_running_or_notify_cancel():
            try:
                with self._lock:
                    future.set_result(job())
            except Exception as error:
                future.set_exception(error)

    def suits(self, wanted: StageInfo) -> bool:
        """Whether the stage that is loaded will do. One that was loaded for shorter chunks would be slow."""
        if (info := self.info) and wanted.prefill <= self._asked_prefill:
            with suppress(StrataError):
                check_worker(info, wanted)
                return True
        return False

    def prepare(self, wanted: StageInfo, state_id: int, check: Callable[[], None]) -> Future[tuple[StageInfo, int]]:
        """A stage that suits `wanted` with every slot empty, and the name of its checkpoints.

        They stay if `state_id` is their name already. `check` raises if whoever asked has since lost the worker.
        """

        def job() -> tuple[StageInfo, int]:
            check()
            stage = self._stage if self._stage and self.suits(wanted) else self._load(wanted)
            is_kept = state_id != 0 and state_id == self._state_id
            self._state_id = 0
            spans = tuple(Span(slot, 0, 0, 0, 0, reset=True) for slot in range(stage.info.num_slots))
            forget = () if is_kept else tuple(stage.checkpoints)
            stage.run(Batch(spans, np.empty((0, stage.info.input_width), np.float32), forget=forget))
            self._state_id = state_id if is_kept else secrets.randbits(63) + 1
            return stage.info, self._state_id

        return self._submit(job)

    def survey(self, is_timed: bool) -> Future[Offer]:
        return self._submit(lambda: self.source.offer(self.info.memory_bytes if self.info else 0, is_timed))

    def wake(self) -> None:
        with self._lock:
            if self._stage:
                self._stage.wake()

    def run(
        self, batch: Batch, is_timed: bool, check: Callable[[], None]
    ) -> tuple[np.ndarray, dict[str, float], ExpertTraffic, tuple[int, ...]]:
        """The batch's rows, if it is timed the seconds in each kernel, its traffic of experts, and its missed loads."""
        with self._lock:
            check()
            assert self._stage
            self._watchdog.begin(len(batch.rows))
            try:
                result = self._stage.run_timed(batch) if is_timed else (self._stage.run(batch), {})
            except DeviceLost as error:
                self._watchdog.note_loss(error)
            except StrataError:
                raise
            except Exception:
                # A batch that was cut short may have left half of a checkpoint.
                self._state_id = 0
                raise
            finally:
                self._watchdog.end()
            self._watchdog.note_success(len(batch.rows))
            return *result, self._stage.traffic, self._stage.missed

    def digests(self, slot: int, check: Callable[[], None]) -> list[bytes]:
        with self._lock:
            check()
            assert self._stage
            return self._stage.digests(slot)

    def close(self, timeout_s: float) -> bool:
        """False if a batch is still running, under which the device cannot be closed."""
        if not self._lock.acquire(timeout=timeout_s):
            return False
        self._unload()
        self._lock.release()
        return True

    def _submit(self, job: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        self._jobs.put((future, job))
        return future

    def _load(self, wanted: StageInfo | None) -> Runner:
        self._unload()
        self._stage = stage = self.source.load(wanted)
        self._asked_prefill = wanted.prefill if wanted else math.inf
        self.info = info = stage.info
        log.info("layers [%d, %d) of %s, on %s", info.begin, info.end, info.model_name, info.device)
        return stage

    def _unload(self) -> None:
        stage, self._stage, self.info, self._state_id = self._stage, None, None, 0
        if stage:
            stage.close()

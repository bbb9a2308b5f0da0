"""A stage that runs in the main process."""

import time
from collections import deque

import numpy as np

from strata.link.batch import Batch, Runner, Timing


class LocalStage:
    """Implements `Stage` for a runner, which it owns. A batch runs in the thread that receives it."""

    address = lost = None
    # One batch waits while another runs.
    depth = 2

    def __init__(self, runner: Runner) -> None:
        self.info, self.timing = runner.info, Timing()
        self._runner = runner
        self._unanswered: deque[tuple[Batch, bool]] = deque()

    def alert(self) -> None:
        self._runner.wake()

    def send(self, batch: Batch, timed: bool = False) -> None:
        self._unanswered.append((batch, timed))

    def receive(self) -> np.ndarray:
        batch, timed = self._unanswered.popleft()
        start = time.perf_counter()
        rows, kernels = self._runner.run_timed(batch) if timed else (self._runner.run(batch), {})
        self.timing = Timing(time.perf_counter() - start, 0.0, kernels, self._runner.traffic, self._runner.missed)
        return rows

    def digests(self, slot: int) -> list[bytes]:
        return self._runner.digests(slot)

    def drop(self, reason: str) -> None:
        """There is no link to end, and a running batch ends by itself."""

    def relink(self, timeout_s: float) -> bool:
        self._unanswered.clear()
        return True

    def close(self) -> None:
        self._runner.close()

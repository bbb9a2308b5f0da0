"""Each slot's ring of its latest rows, for a block that reaches `reach` positions back."""

import numpy as np

from strata.device.device import Device
from strata.device.plan import Argument, Buffer, Kernel, Launch, Place
from strata.kernels.sizes import MAX_UNCERTAIN_ROWS
from strata.model.workspace import Workspace


class History:
    def __init__(self, num_slots: int, reach: int, row_length: int) -> None:
        self._reach, self._row_length, self._num_rows = reach, row_length, reach + MAX_UNCERTAIN_ROWS
        self._rings = Buffer(4 * num_slots * self._num_rows * row_length)

    def past(self, work: Workspace, values: Buffer | Place, stride: int) -> tuple[Argument, ...]:
        """The arguments that `strata.kernels.history` calls a Past, for a pass whose own rows are in `values`."""
        return work.rows, values, stride, self._rings, self._num_rows, self._row_length

    def remember(self, work: Workspace, width: int, past: tuple[Argument, ...]) -> Launch:
        return work.stepped(Kernel.of("history.remember"), width, self._row_length, *past, work.step)

    def recent(self, device: Device, slot: int, length: int) -> bytes:
        """The rows that the slot's next position would reach back to."""
        ring = np.empty((self._num_rows, self._row_length), np.float32)
        device.read(self._rings.at(slot * ring.nbytes), ring)
        return ring[np.arange(max(length - self._reach, 0), length) % self._num_rows].tobytes()

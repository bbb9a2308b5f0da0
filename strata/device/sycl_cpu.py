"""The SYCL CPU device, whose memory is the host's and which runs a whole plan as one launch."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strata import host
from strata.device.cache import RELAY
from strata.device.plan import Buffer, Kernel, Launch, argument_words
from strata.device.sycl import SyclDevice
from strata.device.target import Target
from strata.kernels.sizes import STEP_ARGUMENTS, STEP_FUNCTION, STEP_GROUPS, STEP_TAKEN, STEP_WORDS


class CpuDevice(SyclDevice):
    """The Intel GPU form, which is run here to check it, is launched kernel by kernel as a GPU would."""

    def __init__(self, name: str, device: Any, target: Target) -> None:
        super().__init__(name, device, target)
        self.max_buffer_bytes = device.max_mem_alloc_size
        self._addresses: dict[Kernel, int] = {}

    def free_bytes(self) -> int:
        return host.available_memory_bytes()

    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        if self.target.is_gpu:
            return super().prepare(launches)
        steps = np.zeros((len(launches), STEP_WORDS), np.int32)
        for step, launch in zip(steps, launches, strict=True):
            step[STEP_FUNCTION:].view(np.uint64)[0] = self._address_of(launch.kernel)
            step[STEP_GROUPS] = launch.num_groups
            step[STEP_ARGUMENTS:STEP_TAKEN].view(np.uint64)[: len(launch.arguments)] = argument_words(launch)
        table, give_way = Buffer(steps.nbytes), Buffer.holding(np.array([host.yield_address()], np.uint64))
        self.load([table, give_way])
        num_threads = self._device.max_compute_units
        relay = super().prepare([Launch(RELAY, num_threads, 1, (table, give_way, len(steps), num_threads))])

        def replay() -> None:
            self.write(table, steps)  # This clears the counters.
            relay()

        return replay

    def _address_of(self, kernel: Kernel) -> int:
        if kernel not in self._addresses:
            answer = Buffer(8)
            self.load([answer])
            super().prepare([Launch(kernel, 1, 1, (answer,))])()
            self._addresses[kernel] = int(self.read(answer, np.empty(1, np.uint64))[0])
        return self._addresses[kernel]

    def _allocate(self, num_bytes: int) -> int:
        address = super()._allocate(num_bytes)
        host.prefer_huge_pages(address, num_bytes)
        return address

    def _transfer(self, destination: int, source: int, num_bytes: int) -> None:
        # A queued copy would only wake the runtime's threads.
        self.wait()
        ctypes.memmove(destination, source, num_bytes)

"""What SYCL and CUDA devices have in common: memory, and plans that are prepared once and replayed."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from strata.device import ledger
from strata.device.plan import Buffer, Kernel, Launch, Place
from strata.device.target import Target
from strata.errors import StrataError
from strata.progress import progress_bar

# Buffers are carved from arenas, which keeps allocations few.
_ARENA_BYTES = 1 << 30
_ALIGNMENT_BYTES = 256
_MIB = 1 << 20


class Device(ABC):
    """One device with one in-order queue, used by one thread at a time."""

    name: str
    target: Target
    max_buffer_bytes: int
    # A GPU's driver can take half a minute over plans that it has not seen, which must not happen in mid-answer.
    prepares_ahead = True
    # Given for an Intel GPU.
    driver_version = ""

    @abstractmethod
    def free_bytes(self) -> int:
        """How much can still be allocated."""

    @abstractmethod
    def write(self, place: Buffer | Place, array: np.ndarray) -> None:
        """Copy a contiguous array to the device. The array may be changed as soon as this returns."""

    @abstractmethod
    def read(self, place: Buffer | Place, array: np.ndarray) -> np.ndarray:
        """Wait for all earlier work, then fill the contiguous `array` from the device and return it."""

    @abstractmethod
    def read_aside(self, place: Buffer | Place, array: np.ndarray) -> None:
        """Fill `array` from memory that no queued work writes. A second thread may call this while plans run."""

    @abstractmethod
    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that queues the launches, whose kernels must be compiled and whose buffers allocated."""

    @abstractmethod
    def wait(self) -> None:
        """Wait for all queued work."""

    @abstractmethod
    def _copy(self, destination: int, source: int, num_bytes: int) -> None:
        """Queue a copy between addresses of this device's memory."""

    @abstractmethod
    def close(self) -> None:
        """Free all memory. Buffers and prepared plans are then useless. Closing again does nothing."""

    @abstractmethod
    def _allocate(self, num_bytes: int) -> int:
        """The address of new memory, which lives until `close`."""

    @abstractmethod
    def _allocate_in_host(self, num_bytes: int) -> int:
        """The same, in host memory that kernels can reach."""

    def copy(self, destination: Buffer | Place, source: Buffer | Place, num_bytes: int | None = None) -> None:
        """Queue a copy of `num_bytes`, by default of a whole buffer."""
        if num_bytes is None:
            assert isinstance(source, Buffer)
            num_bytes = source.num_bytes
        self._copy(destination.address, source.address, num_bytes)

    def copy_aside(self, destination: Buffer | Place, source: Buffer | Place, num_bytes: int) -> Callable[[], None]:
        """Queue a copy that follows all earlier work, and that may run beside later work on the device's copy engine.

        Returns a function, to be called once, after which whatever is queued also follows the copy.
        """
        self._copy(destination.address, source.address, num_bytes)
        return lambda: None

    def wake(self) -> None:  # noqa: B027
        """Work is about to come. A card that another process has used turns to this one meanwhile."""

    def note_untouched(self, num_bytes: int) -> None:  # noqa: B027
        """So much more of what is allocated has yet to be written to. A CPU's would look free to other processes."""

    def reported_free_bytes(self) -> int | None:
        """An Intel driver's own figure, if it has one. It should count every program, but may count none."""
        return None

    def build(self, kernels: Sequence[Kernel]) -> None:  # noqa: B027
        """Have the driver build compiled kernels ahead of `prepare`, where it is quicker with many at once."""

    def prepare_timed(self, launches: Sequence[Launch]) -> Callable[[], list[float]]:
        """A function that runs the launches, waits for them, and returns the seconds that each took."""
        plans = [self.prepare([launch]) for launch in launches]

        def timed(plan: Callable[[], None]) -> float:
            self.wait()
            start = time.perf_counter()
            plan()
            self.wait()
            return time.perf_counter() - start

        return lambda: [timed(plan) for plan in plans]

    def check_room(self, buffers: Sequence[Buffer], reserve_mib: int) -> None:
        """Refuse what would not fit. Some drivers spill to host memory instead, and may hang the machine."""
        needed, free = device_bytes(buffers), self.free_bytes()
        if needed > free - reserve_mib * _MIB:
            raise StrataError(
                f"{self.name} has {free // _MIB:,} MiB free, less {reserve_mib:,} MiB in reserve, but "
                f"{-(-needed // _MIB):,} MiB are needed. Give it fewer layers, or lower --max-context or --prefill."
            )
        in_host, free = sum(room(buffer) for buffer in buffers if buffer.in_host), self.free_host_bytes()
        if in_host > free:
            raise StrataError(
                f"Experts and --kv-resident leave {-(-in_host // _MIB):,} MiB to the host, which has "
                f"{free // _MIB:,} MiB for that. Give {self.name} fewer layers, or lower --max-context."
            )
        largest = max(map(room, buffers))
        if largest > self.max_buffer_bytes:
            raise StrataError(
                f"One buffer needs {largest // _MIB:,} MiB, and {self.name} takes at most "
                f"{self.max_buffer_bytes // _MIB:,} MiB at once. Lower --max-context, --batch or --prefill."
            )

    def load(self, buffers: Iterable[Buffer]) -> None:
        """Allocate the buffers that are not yet, and stream their contents in."""
        new = [buffer for buffer in buffers if not buffer.address]
        owners = dict.fromkeys(buffer.within.buffer if buffer.within else buffer for buffer in new)
        for in_host, allocate in ((False, self._allocate), (True, self._allocate_in_host)):
            alike = [buffer for buffer in owners if buffer.in_host == in_host and not buffer.address]
            for arena in arenas(alike, min(_ARENA_BYTES, self.max_buffer_bytes)):
                if in_host:
                    self._check_host_still_has(sum(room(buffer) for buffer in alike if not buffer.address))
                address = allocate(sum(map(room, arena)) or _ALIGNMENT_BYTES)
                # An empty buffer at the end would have an address that the driver does not know.
                for buffer in sorted(arena, key=lambda buffer: buffer.num_bytes > 0):
                    buffer.address = address
                    address += room(buffer)
        for buffer in new:
            buffer.address = buffer.within.address if buffer.within else buffer.address
        with progress_bar("load", sum(buffer.num_bytes for buffer in new if buffer.contents), "B") as bar:
            for buffer in new:
                offset = 0
                for piece in buffer.contents() if buffer.contents else ():
                    assert offset + piece.nbytes <= buffer.num_bytes
                    self.write(buffer.at(offset), piece)
                    offset += piece.nbytes
                    bar.update(piece.nbytes)

    def free_host_bytes(self) -> int:
        """How much can still be allocated `in_host`."""
        return ledger.pinnable_bytes()

    def _check_host_still_has(self, num_bytes: int) -> None:
        """Pinning takes many seconds. If others take the memory meanwhile, going on would get a process killed."""
        if (short_bytes := num_bytes - self.free_host_bytes()) > 0:
            raise StrataError(
                f"Another program took host memory while {self.name} was loading, and "
                f"{-(-short_bytes // _MIB):,} MiB are now missing. Close it, or use fewer layers."
            )


def device_bytes(buffers: Iterable[Buffer]) -> int:
    """What the buffers take of a device's own memory."""
    return sum(room(buffer) for buffer in buffers if not (buffer.in_host or buffer.within))


def room(buffer: Buffer) -> int:
    """What a buffer takes on a device."""
    return -(-buffer.num_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def arenas(buffers: list[Buffer], limit_bytes: int) -> list[list[Buffer]]:
    """The buffers in runs that take at most so much. A larger one is a run by itself."""
    runs: list[list[Buffer]] = []
    used = 0
    for buffer in buffers:
        if not runs or used + room(buffer) > limit_bytes:
            runs.append([])
            used = 0
        runs[-1].append(buffer)
        used += room(buffer)
    return runs

"""An NVIDIA card, through the driver alone: it compiles our PTX and replays a plan as a graph."""

import ctypes
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np
from cuda.bindings import driver

from strata import host
from strata.device.cache import kernel_path
from strata.device.device import Device
from strata.device.plan import Buffer, Kernel, Launch, Place, argument_words
from strata.device.ptx import capped, max_registers, overlapping
from strata.device.target import TARGETS, Target
from strata.errors import DeviceLost, StrataError
from strata.kernels.sizes import LANES

# Compute capabilities. The first has `dp4a`.
_OLDEST, _AMPERE, _HOPPER = (6, 1), (8, 0), (9, 0)
# The first in whose graphs a kernel may start early: CUDA 12.3.
_OVERLAPPING_DRIVER = 12030
_LONG_COPY_BYTES, _PIECE_BYTES, _MOST_COPIERS = 8 << 20, 2 << 20, 8
# After one of these, every call on the context fails until the process ends.
_STICKY_ERRORS = {
    f"CUDA_ERROR_{name}"
    for name in (
        *("ECC_UNCORRECTABLE", "NVLINK_UNCORRECTABLE", "LAUNCH_TIMEOUT", "LAUNCH_FAILED", "HARDWARE_STACK_ERROR"),
        *("ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "INVALID_PC"),
    )
}


def _checked(result: tuple[Any, ...]) -> Any:
    """What a driver call returned beside its status: nothing, one value, or a list of them."""
    status, *values = result
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise StrataError("The NVIDIA card ran out of memory. Raise --vram-reserve-mib, or give it fewer layers.")
    if status != driver.CUresult.CUDA_SUCCESS:
        if status.name in _STICKY_ERRORS:
            raise DeviceLost(
                f"The NVIDIA card has been reset, or has had a fault ({status.name}). Only a new process can use it "
                "again. If that recurs, see `sudo dmesg`, and run `strata doctor`."
            )
        raise RuntimeError(f"the NVIDIA driver reported {status.name}")
    return values[0] if len(values) == 1 else values


def _capability(card: Any) -> tuple[int, ...]:
    major = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    minor = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
    return tuple(_checked(driver.cuDeviceGetAttribute(part, card)) for part in (major, minor))


def _target(card: Any) -> Target:
    return TARGETS["nvidia" if _capability(card) >= _AMPERE else "nvidia-pascal"]


def find_cards() -> list[tuple[str, int, Target]]:
    """The name, usable bytes and target of each card; none if the driver cannot start. One too old has no bytes."""
    if driver.cuInit(0)[0] != driver.CUresult.CUDA_SUCCESS:
        return []
    cards = [_checked(driver.cuDeviceGet(index)) for index in range(_checked(driver.cuDeviceGetCount()))]
    names = [_checked(driver.cuDeviceGetName(256, card)).partition(b"\0")[0].decode() for card in cards]
    sizes = [_checked(driver.cuDeviceTotalMem(card)) if _capability(card) >= _OLDEST else 0 for card in cards]
    return [*zip(names, sizes, map(_target, cards), strict=True)]


class CudaDevice(Device):
    """One card. Every method first makes the context current, because any thread may be the one that calls."""

    def __init__(self, name: str, index: int) -> None:
        card = _checked(driver.cuDeviceGet(index))
        if _capability(card) < _OLDEST:
            raise StrataError(f"{name} is too old: compute capability 6.1 or more is needed. Choose another --device.")
        self.name, self.target = name, _target(card)
        self._overlaps = _capability(card) >= _HOPPER and _checked(driver.cuDriverGetVersion()) >= _OVERLAPPING_DRIVER
        self._owned = ExitStack()
        self.max_buffer_bytes = _checked(driver.cuDeviceTotalMem(card))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(card))
        # The context itself takes hundreds of MiB, until the last of this process's devices on the card lets it go.
        self._owned.callback(driver.cuDevicePrimaryCtxRelease, card)
        self._enter()
        self._stream = self._own(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING), "cuStreamDestroy")
        self._aside = self._own(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING), "cuStreamDestroy")
        self._reads = self._own(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING), "cuStreamDestroy")
        self._idle_word = self._allocate(4)
        self._functions: dict[tuple[Kernel, int, bool], Any] = {}

    def free_bytes(self) -> int:
        self._enter()
        return _checked(driver.cuMemGetInfo())[0]

    def write(self, place: Buffer | Place, array: np.ndarray) -> None:
        assert array.flags.c_contiguous
        if array.nbytes > _LONG_COPY_BYTES:
            self._copy_in_parallel(place.address, array, is_write=True)
            return
        self._enter()
        _checked(driver.cuMemcpyAsync(place.address, array.ctypes.data, array.nbytes, self._stream))
        # The driver stages pageable memory before it returns, but promises that only on the way to the card.
        if (place.buffer if isinstance(place, Place) else place).in_host:
            self.wait()

    def read(self, place: Buffer | Place, array: np.ndarray) -> np.ndarray:
        assert array.flags.c_contiguous
        self._enter()
        if array.nbytes > _LONG_COPY_BYTES:
            self._copy_in_parallel(place.address, array, is_write=False)
        elif array.nbytes:
            _checked(driver.cuMemcpyAsync(array.ctypes.data, place.address, array.nbytes, self._stream))
        self.wait()
        return array

    def read_aside(self, place: Buffer | Place, array: np.ndarray) -> None:
        assert array.flags.c_contiguous
        self._enter()
        _checked(driver.cuMemcpyAsync(array.ctypes.data, place.address, array.nbytes, self._reads))
        _checked(driver.cuStreamSynchronize(self._reads))

    def wait(self) -> None:
        self._enter()
        _checked(driver.cuStreamSynchronize(self._stream))

    def wake(self) -> None:
        # Any work starts the switch of contexts, which takes 0.14 ms on an H200.
        self._enter()
        _checked(driver.cuMemsetD32Async(self._idle_word, 0, 1, self._stream))

    def copy_aside(self, destination: Buffer | Place, source: Buffer | Place, num_bytes: int) -> Callable[[], None]:
        self._enter()
        self._follow(self._aside, self._mark(self._stream))
        _checked(driver.cuMemcpyAsync(destination.address, source.address, num_bytes, self._aside))
        return partial(self._follow, self._stream, self._mark(self._aside))

    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        self._enter()
        overlaps = self._overlaps and all(launch.kernel.may_overlap for launch in launches)
        keys = [(launch.kernel, max_registers(launch), overlaps) for launch in launches]
        if new := [key for key in dict.fromkeys(keys) if key not in self._functions]:
            with ThreadPoolExecutor(host.num_cores(), initializer=self._enter) as pool:
                self._functions |= zip(new, pool.map(lambda key: self._load(*key), new), strict=True)
        functions = [self._functions[key] for key in keys]
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _checked(driver.cuStreamBeginCapture(self._stream, mode))
        for function, launch in zip(functions, launches, strict=True):
            words = argument_words(launch)
            addresses = words.ctypes.data + 8 * np.arange(len(words), dtype=np.uint64)
            _checked(driver.cuLaunchKernelEx(self._configuration(launch, overlaps), function, addresses.ctypes.data, 0))
        graph = self._own(driver.cuStreamEndCapture(self._stream), "cuGraphDestroy")
        executable = self._own(driver.cuGraphInstantiate(graph, 0), "cuGraphExecDestroy")

        def replay() -> None:
            self._enter()
            _checked(driver.cuGraphLaunch(executable, self._stream))

        return replay

    def close(self) -> None:
        if self._context is not None:
            self._enter()
            self._owned.close()
            self._context = None

    def _allocate(self, num_bytes: int) -> int:
        self._enter()
        return int(self._own(driver.cuMemAlloc(num_bytes), "cuMemFree"))

    def _allocate_in_host(self, num_bytes: int) -> int:
        self._enter()
        # Host and card share one address space, so kernels take the host's own pointer.
        result = driver.cuMemHostAlloc(num_bytes, driver.CU_MEMHOSTALLOC_DEVICEMAP)
        if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise StrataError(f"Could not pin {num_bytes:,} bytes of host memory. Free memory, or use fewer layers.")
        return int(self._own(result, "cuMemFreeHost"))

    def _copy(self, destination: int, source: int, num_bytes: int) -> None:
        self._enter()
        _checked(driver.cuMemcpyAsync(destination, source, num_bytes, self._stream))

    def _copy_in_parallel(self, address: int, array: np.ndarray, *, is_write: bool) -> None:
        """The driver stages pageable memory in one thread, at a tenth of the link's speed. This takes several."""
        flat, staging = array.reshape(-1).view(np.uint8), self._staging
        stream = driver.CUstream(driver.CU_STREAM_PER_THREAD)

        def copy_share(index: int) -> None:
            for start in range(index * _PIECE_BYTES, len(flat), staging.size):
                piece = flat[start : start + _PIECE_BYTES]
                staged = staging[index, : len(piece)]
                if is_write:
                    staged[:] = piece
                ends = (address + start, staged.ctypes.data) if is_write else (staged.ctypes.data, address + start)
                _checked(driver.cuMemcpyAsync(*ends, len(piece), stream))
                _checked(driver.cuStreamSynchronize(stream))
                if not is_write:
                    piece[:] = staged

        self.wait()
        with ThreadPoolExecutor(len(staging), initializer=self._enter) as pool:
            list(pool.map(copy_share, range(len(staging))))

    @cached_property
    def _staging(self) -> np.ndarray:
        """A piece of pinned memory for each thread of a long copy."""
        shape = min(host.num_cores(), _MOST_COPIERS), _PIECE_BYTES
        address = self._allocate_in_host(math.prod(shape))
        return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), shape)

    def _mark(self, stream: Any) -> Any:
        """An event that follows the stream's work so far."""
        event = _checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        _checked(driver.cuEventRecord(event, stream))
        return event

    def _follow(self, stream: Any, event: Any) -> None:
        """Make the stream's later work wait for the event, which the driver then keeps for as long as it needs."""
        self._enter()
        _checked(driver.cuStreamWaitEvent(stream, event, 0))
        _checked(driver.cuEventDestroy(event))

    def _enter(self) -> None:
        _checked(driver.cuCtxSetCurrent(self._context))

    def _own(self, result: tuple[Any, ...], release: str) -> Any:
        """The handle that a driver call made, to be given to the driver's `release` on closing."""
        handle = _checked(result)
        self._owned.callback(getattr(driver, release), handle)
        return handle

    def _configuration(self, launch: Launch, overlaps: bool) -> Any:
        shape = driver.CUlaunchConfig()
        shape.gridDimX, shape.blockDimX, shape.hStream = launch.num_groups, launch.num_teams * LANES, self._stream
        shape.gridDimY = shape.gridDimZ = shape.blockDimY = shape.blockDimZ = 1
        if overlaps:
            early = driver.CUlaunchAttribute()
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            shape.attrs, shape.numAttrs = [early], 1
        return shape

    def _load(self, kernel: Kernel, num_registers: int, overlaps: bool) -> Any:
        ptx = capped(kernel_path(self.target, kernel).read_text(), num_registers)
        image = np.frombuffer((overlapping(ptx) if overlaps else ptx).encode() + b"\0", np.uint8)
        # The driver builds libraries side by side, and modules one at a time.
        loaded = driver.cuLibraryLoadData(image.ctypes.data, [], [], 0, [], [], 0)
        module = _checked(driver.cuLibraryGetModule(self._own(loaded, "cuLibraryUnload")))
        return _checked(driver.cuModuleGetFunction(module, kernel.entry.encode()))

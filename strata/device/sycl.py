"""A SYCL device: the base of the CPU device, and of an Intel GPU under Level Zero or OpenCL."""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from strata import host
from strata.device.cache import kernel_path
from strata.device.device import Device
from strata.device.plan import Buffer, Kernel, Launch, Place, argument_words
from strata.device.signature import Kind
from strata.device.target import Target
from strata.errors import StrataError
from strata.kernels.sizes import LANES

host.load_sycl_runtime()

import dpctl  # noqa: E402

# Values of DPCTLKernelArgType.
_ARGUMENT_TYPES = {Kind.INT: 4, Kind.FLOAT: 8, Kind.BUFFER: 10, Kind.MAYBE_BUFFER: 10}
BUILD_OPTIONS = "-cl-fp32-correctly-rounded-divide-sqrt"

# Submits each row of a table: kernel, arguments, their types, their count, work-items, work-items in a group.
# It returns how many rows went in.
_SUBMIT_LOOP = """
define i64 @submit_all([6 x i64]* %table, i64 %count, i64 %queue, void (i64)* %forget,
                       i64 (i64, i64, i64, i64, i64, i64*, i64*, i64, i64, i64)* %submit) {
start:
  br label %test
test:
  %i = phi i64 [0, %start], [%next, %submitted]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %launch, label %end
launch:
  %at = getelementptr [6 x i64], [6 x i64]* %table, i64 %i
  %row = load [6 x i64], [6 x i64]* %at
  %kernel = extractvalue [6 x i64] %row, 0
  %arguments = extractvalue [6 x i64] %row, 1
  %types = extractvalue [6 x i64] %row, 2
  %arity = extractvalue [6 x i64] %row, 3
  %items = getelementptr [6 x i64], [6 x i64]* %at, i64 0, i64 4
  %group = getelementptr [6 x i64], [6 x i64]* %at, i64 0, i64 5
  %event = call i64 %submit(i64 %kernel, i64 %queue, i64 %arguments, i64 %types, i64 %arity,
                            i64* %items, i64* %group, i64 1, i64 0, i64 0)
  %failed = icmp eq i64 %event, 0
  br i1 %failed, label %end, label %submitted
submitted:
  call void %forget(i64 %event)
  %next = add i64 %i, 1
  br label %test
end:
  ret i64 %i
}
"""


@cache
def _runtime(name: str, num_arguments: int) -> Any:
    """A function of dpctl's C interface. All that we call take and return words; ctypes releases the GIL."""
    function = getattr(host.sycl_interface(Path(dpctl.__file__).parent), name)
    function.argtypes, function.restype = [ctypes.c_size_t] * num_arguments, ctypes.c_size_t
    return function


def _call(name: str, *arguments: int) -> int:
    return _runtime(name, len(arguments))(*arguments)


@cache
def _submit_loop() -> Any:
    llvm.initialize()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_SUBMIT_LOOP), machine)
    function: Any = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_void_p] * 5)(engine.get_function_address("submit_all"))
    function.engine = engine  # It owns the code.
    return function


@cache
def _context(device: Any) -> Any:
    return dpctl.SyclContext(device)


@cache
def _kernel(device: Any, spirv: Path, entry: str) -> int:
    """Built once in a process, however often the device is opened. dpctl's own wrapper would hold the GIL."""
    texts = spirv.read_bytes(), f"{BUILD_OPTIONS}\0".encode(), f"{entry}\0".encode()
    code, options, name = (np.frombuffer(text, np.uint8) for text in texts)
    owners = _context(device).addressof_ref(), device.addressof_ref()
    bundle = _call("DPCTLKernelBundle_CreateFromSpirv", *owners, code.ctypes.data, code.size, options.ctypes.data)
    if not (kernel := bundle and _call("DPCTLKernelBundle_GetKernel", bundle, name.ctypes.data)):
        raise RuntimeError(f"{device.name} cannot build {spirv}")
    return kernel


def find_devices(backend: str, kind: str) -> list[Any]:
    """The SYCL devices of a back end ("level_zero" or "opencl") and a kind ("cpu" or "gpu")."""
    # That warning is of no concern, since the runtime has been told what to compile for.
    with host.withholding(b"SYCL CPU RT Warning: Unknown host CPU.\n"):
        return dpctl.get_devices(backend=backend, device_type=kind)


class SyclDevice(Device):
    """A plan is replayed by a compiled loop of submissions, which needs no command graphs from the back end."""

    def __init__(self, name: str, device: Any, target: Target) -> None:
        self.name, self.target = name, target
        self._device = device
        # Past 4 GiB in one allocation, an Arc A-series card silently reads the wrong bytes.
        self.max_buffer_bytes = min(device.max_mem_alloc_size, 2**32 - 1)
        self._queue = dpctl.SyclQueue(_context(device), device, property="in_order")
        self._handle = self._queue.addressof_ref()
        self._aside = dpctl.SyclQueue(_context(device), device, property="in_order")
        self._reads = dpctl.SyclQueue(_context(device), device, property="in_order")
        self._marker = 0
        self._allocations: list[int] = []

    def free_bytes(self) -> int:
        return self._device.global_mem_size

    def write(self, place: Buffer | Place, array: np.ndarray) -> None:
        assert array.flags.c_contiguous
        self._transfer(place.address, array.ctypes.data, array.nbytes)

    def read(self, place: Buffer | Place, array: np.ndarray) -> np.ndarray:
        assert array.flags.c_contiguous
        self._transfer(array.ctypes.data, place.address, array.nbytes)
        return array

    def read_aside(self, place: Buffer | Place, array: np.ndarray) -> None:
        assert array.flags.c_contiguous
        self._read_aside(array.ctypes.data, place.address, array.nbytes)

    def wait(self) -> None:
        _call("DPCTLQueue_Wait", self._handle)

    def copy_aside(self, destination: Buffer | Place, source: Buffer | Place, num_bytes: int) -> Callable[[], None]:
        # This runtime's barriers do not always wait for another queue's event, so copies of one byte stand in for them.
        if not self._marker:
            self._marker = self._allocate(2)
        mark = self._handle, self._marker, self._marker + 1, 1
        copy = self._aside.addressof_ref(), destination.address, source.address, num_bytes
        copied = self._copy_after(self._event("DPCTLQueue_Memcpy", *mark), *copy)

        def follow() -> None:
            _call("DPCTLEvent_Delete", self._copy_after(copied, *mark))

        return follow

    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        table = np.zeros((len(launches), 6), np.uint64)
        arrays = []
        for row, launch in zip(table, launches, strict=True):
            words = argument_words(launch)
            kinds = np.array([_ARGUMENT_TYPES[kind] for kind in launch.kernel.parameters.values()], np.int32)
            # A pointer is passed as itself, and a number by its address.
            addresses = words.ctypes.data + 8 * np.arange(len(words), dtype=np.uint64)
            arguments = np.where(kinds == _ARGUMENT_TYPES[Kind.BUFFER], words, addresses)
            group_items = launch.num_teams * (LANES if self.target.is_gpu else 1)
            row[:4] = self._built(launch.kernel), arguments.ctypes.data, kinds.ctypes.data, len(words)
            row[4:] = launch.num_groups * group_items, group_items
            arrays.append((words, kinds, arguments))
        loop = _submit_loop()
        forget = _runtime("DPCTLEvent_Delete", 1)
        submit = _runtime("DPCTLQueue_SubmitNDRange", 10)

        def replay() -> None:
            # Naming `arrays` here keeps alive what the table points to.
            done = loop(table.ctypes.data, len(arrays), self._handle, forget, submit)
            if done < len(launches):
                raise self._refused(f"to launch {launches[done].kernel}")

        return replay

    def close(self) -> None:
        self.wait()
        self._aside.wait()
        while self._allocations:
            _call("DPCTLfree_with_queue", self._allocations.pop(), self._handle)

    def _read_aside(self, destination: int, source: int, num_bytes: int) -> None:
        copy = self._reads.addressof_ref(), destination, source, num_bytes
        _call("DPCTLEvent_Delete", self._event("DPCTLQueue_Memcpy", *copy))
        self._finish_reads()

    def _finish_reads(self) -> None:
        _call("DPCTLQueue_Wait", self._reads.addressof_ref())

    def _built(self, kernel: Kernel) -> int:
        """The handle of what the driver has made of a compiled kernel."""
        return _kernel(self._device, kernel_path(self.target, kernel), kernel.entry)

    def _refused(self, work: str) -> Exception:
        return RuntimeError(f"{self.name} refused {work}")

    def _allocate(self, num_bytes: int) -> int:
        return self._allocated("DPCTLmalloc_device", num_bytes)

    def _allocate_in_host(self, num_bytes: int) -> int:
        address = self._allocated("DPCTLmalloc_host", num_bytes)
        # A driver may take each page only when it is first used, and until then the memory would look free.
        np.ctypeslib.as_array((ctypes.c_uint8 * num_bytes).from_address(address))[:: mmap.PAGESIZE] = 0
        return address

    def _allocated(self, allocator: str, num_bytes: int) -> int:
        address = _call(allocator, num_bytes, self._handle)
        if not address:
            raise StrataError(f"{self.name} could not allocate {num_bytes:,} bytes. Free memory, or use fewer layers.")
        self._allocations.append(address)
        return address

    def _transfer(self, destination: int, source: int, num_bytes: int) -> None:
        if num_bytes:
            self._copy(destination, source, num_bytes)
        self.wait()

    def _copy(self, destination: int, source: int, num_bytes: int) -> None:
        _call("DPCTLEvent_Delete", self._event("DPCTLQueue_Memcpy", self._handle, destination, source, num_bytes))

    def _copy_after(self, event: int, *queue_and_copy: int) -> int:
        """Queue a copy that waits for the event, and give the copy's event in exchange."""
        events = ctypes.c_size_t(event)
        copied = self._event("DPCTLQueue_MemcpyWithEvents", *queue_and_copy, ctypes.addressof(events), 1)
        _call("DPCTLEvent_Delete", event)
        return copied

    def _event(self, function: str, *arguments: int) -> int:
        event = _call(function, *arguments)
        if not event:
            raise self._refused(function)
        return event

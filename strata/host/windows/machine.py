"""The processor, its cores and the memory."""

import ctypes
import socket
import threading
import uuid
import winreg
from collections.abc import Iterable
from ctypes.wintypes import BOOL, DWORD, HANDLE

import psutil

from strata.host.windows.api import checked, close_handle, kernel32

# Where Linux's names differ from NumPy's.
_FEATURE_NAMES = {"fma3": "fma", "avx512vnni": "avx512_vnni"}
_SET_AND_QUERY_THREAD = 0x20 | 0x40

yield_core = kernel32.SwitchToThread
_read_memory_status = checked(kernel32.GlobalMemoryStatusEx, BOOL, ctypes.c_void_p)
_open_thread = checked(kernel32.OpenThread, HANDLE, DWORD, BOOL, DWORD)
_set_thread_cores = checked(kernel32.SetThreadAffinityMask, ctypes.c_size_t, HANDLE, ctypes.c_size_t)


class _MemoryStatus(ctypes.Structure):
    _fields_ = (
        ("length", DWORD),
        ("load", DWORD),
        ("total_bytes", ctypes.c_uint64),
        ("available_bytes", ctypes.c_uint64),
        ("commit_limit_bytes", ctypes.c_uint64),
        ("uncommitted_bytes", ctypes.c_uint64),
        ("address_space", ctypes.c_uint64 * 3),
    )


def cpu_name() -> str:
    return _registered(r"HARDWARE\DESCRIPTION\System\CentralProcessor\0", "ProcessorNameString").strip()


def cpu_features() -> frozenset[str]:
    from numpy.core._multiarray_umath import __cpu_features__ as features

    return frozenset(_FEATURE_NAMES.get(name.lower(), name.lower()) for name, has in features.items() if has)


def num_cores() -> int:
    """Those of one processor group, which has up to 64."""
    return len(own_cores())


def available_memory_bytes() -> int:
    """Windows never promises more than its memory and page file can hold, so that is a limit too."""
    status = _memory_status()
    return min(status.available_bytes, status.uncommitted_bytes)


def pinnable_bytes(free_bytes: int) -> int:
    """Windows shares at most half of the machine's memory with its GPUs."""
    return min(free_bytes, _memory_status().total_bytes // 2)


def data_bytes() -> int:
    return psutil.Process().memory_info().vms


def machine_id() -> str:
    """Copies of one installation share its GUID, but not their names."""
    installation = uuid.UUID(_registered(r"SOFTWARE\Microsoft\Cryptography", "MachineGuid"))
    return str(uuid.uuid5(installation, socket.gethostname()))


def prefer_huge_pages(address: int, num_bytes: int) -> None:
    """Windows gives large pages only at allocation, and only to accounts with a special right."""


def thread_functions() -> tuple[int, ...]:
    functions = kernel32.SwitchToThread, kernel32.GetCurrentThreadId
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


def own_cores() -> set[int]:
    # A process with threads in several groups has an empty mask.
    return set(psutil.Process().cpu_affinity() or range(min(psutil.cpu_count(), 64)))


def pin_thread(thread_id: int, cores: Iterable[int]) -> None:
    thread = _open_thread(_SET_AND_QUERY_THREAD, False, thread_id or threading.get_native_id())
    try:
        _set_thread_cores(thread, sum(1 << core for core in cores))
    finally:
        close_handle(thread)


def _memory_status() -> _MemoryStatus:
    status = _MemoryStatus(ctypes.sizeof(_MemoryStatus))
    _read_memory_status(ctypes.byref(status))
    return status


def _registered(key: str, name: str) -> str:
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as opened:
        return winreg.QueryValueEx(opened, name)[0]

"""The processor, its cores and the memory."""

import ctypes
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

_HUGE_PAGE_BYTES = 2 << 20
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# In versions 2 and 1 of control groups: the limit, the use, and the prefix of counts that cover the groups below.
_MEMORY_FILES = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
# Gives the core to any thread that wants it. Unlike `os.sched_yield`, it also lets go of the GIL.
yield_core = ctypes.CDLL(None).sched_yield


def cpu_name() -> str:
    return _field("/proc/cpuinfo", "model name")


def cpu_features() -> frozenset[str]:
    return frozenset(_field("/proc/cpuinfo", "flags").split())


def num_cores() -> int:
    """The processors that this process may use, within any quota of its control groups."""
    limits = [len(os.sched_getaffinity(0))]
    for folder in _control_groups("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if words and words[0].isdigit():
            limits.append(-(-int(words[0]) // int(words[1])))
    return min(limits)


def available_memory_bytes() -> int:
    """Within any limit of this process's control groups. Cached files count as available."""
    limits = [int(_field("/proc/meminfo", "MemAvailable").split()[0]) * 1024]
    for folder in _control_groups("memory"):
        for limit_name, used_name, prefix in _MEMORY_FILES:
            limit, used, stat = (_words(folder / name) for name in (limit_name, used_name, "memory.stat"))
            if limit and limit[0].isdigit() and used:
                counts = dict(zip(stat[::2], stat[1::2], strict=True))
                cached = sum(int(counts.get(f"{prefix}{name}_file", 0)) for name in ("active", "inactive"))
                limits.append(max(int(limit[0]) - int(used[0]) + cached, 0))
    return min(limits)


def pinnable_bytes(free_bytes: int) -> int:
    """How much of that free memory a GPU's driver can pin."""
    return free_bytes


def data_bytes() -> int:
    """This process's private writable memory."""
    return int(_field("/proc/self/status", "VmData").split()[0]) * 1024


def machine_id() -> str:
    """The same for every process on this machine, in a container or not, until it is restarted."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def prefer_huge_pages(address: int, num_bytes: int) -> None:
    """Ask for huge pages under untouched memory: weights then stream with few TLB misses. A refusal is harmless."""
    start = -(-address // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
    length = max(address + num_bytes - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def thread_functions() -> tuple[int, ...]:
    """The addresses of two C functions of no arguments: one yields the core, and one gives the thread's id."""
    library = ctypes.CDLL(None)
    return tuple(
        ctypes.cast(function, ctypes.c_void_p).value or 0 for function in (library.sched_yield, library.gettid)
    )


def own_cores() -> set[int]:
    """Those that the calling thread may run on."""
    return os.sched_getaffinity(0)


def pin_thread(thread_id: int, cores: Iterable[int]) -> None:
    """Keep a thread, or with 0 the caller, to those cores. Raises OSError if the system refuses."""
    os.sched_setaffinity(thread_id, cores)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of all above it. A container sees only some of them."""
    for line in _words(_OWN_GROUPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controller in controllers.split(",") or (path and not controllers):
            own = Path(path.lstrip("/"))
            yield from (_GROUPS / controllers / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _field(path: str, name: str) -> str:
    with open(path) as lines:
        return next(line.partition(":")[2].strip() for line in lines if line.startswith(name))

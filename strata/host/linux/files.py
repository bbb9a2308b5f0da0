"""Opening, reading, mapping and locking files."""

import ctypes
import fcntl
import mmap
import os
import resource
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

from strata.host.linux.machine import num_cores

# Calls through the first keep the GIL. Winning it back from a busy thread after a short one would take milliseconds.
_BRIEF, _LIBC = ctypes.PyDLL(None), ctypes.CDLL(None)
for _function in (_BRIEF.pwritev, _BRIEF.pread, _LIBC.pwritev):
    _function.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64
_IOVEC_BYTES, _MAX_IOVECS = 16, 1024
# More ranges than a few windows have take long enough to give the GIL up for.
_MANY_RANGES = 512
# Mapping a page that was asked for takes half as long as asking did. For a chunk's pages, threads share that.
_MOST_COPIERS = 8
# For each mapping: how many ranges are next copied without asking for their pages, or minus how many are asked for.
_trust: WeakKeyDictionary[mmap.mmap, int] = WeakKeyDictionary()
_LEAST_TRUST, _MOST_TRUST, _DISTRUST = 8, 256, -16384
_scratch_lock = threading.Lock()


def scratch_mapping(folder: Path, num_bytes: int) -> mmap.mmap:
    """Memory backed by a nameless file in `folder`. Its room is claimed now, since a full disk later means a signal."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, num_bytes)
        return mmap.mmap(file.fileno(), num_bytes)


def gather_mapped(mapping: mmap.mmap, address: int, ranges: memoryview, destination: int) -> bool:
    """Copy ranges of one length from a file that is mapped at `address`. False if any cannot be read.

    `ranges` has two 64-bit words for each: its address and its length. The kernel does the copying, by way of a file in
    memory, and so fails where this process would get a SIGBUS.
    """
    count, num_bytes, done = len(ranges) // 2, ranges[1], 0
    iovecs = ctypes.addressof(ctypes.c_char.from_buffer(ranges))
    write = (_LIBC if count > _MANY_RANGES else _BRIEF).pwritev

    def copy_through(scratch: int, start: int, some: int) -> bool:
        total = some * num_bytes
        is_written = write(scratch, iovecs + start * _IOVEC_BYTES, some, 0) == total
        return bool(is_written and _BRIEF.pread(scratch, destination + start * num_bytes, total, 0) == total)

    def copy(some: int) -> bool:
        with _scratch_lock:
            return copy_through(_scratch_file(os.getpid()), done, some)

    def copy_aside(start: int) -> bool:
        with open(os.memfd_create("rows"), "rb", buffering=0) as scratch:
            return copy_through(scratch.fileno(), start, min(_MAX_IOVECS, count - start))

    if mapping not in _trust:
        # Otherwise a fault reads its whole neighbourhood, and where memory is short that evicts pages that are wanted.
        mapping.madvise(mmap.MADV_RANDOM)
    # Asking for a page takes longer than copying from it, so nothing is asked for until a copy has waited for the disk.
    trust, num_waits = _trust.get(mapping) or _LEAST_TRUST, _num_disk_waits()
    while done < count and trust > 0:
        if not copy(some := min(trust, count - done)):
            return False
        done += some
        trust = min(trust + some, _MOST_TRUST) if _num_disk_waits() == num_waits else _DISTRUST
    _trust[mapping] = trust if trust > 0 else min(trust + count - done, 0)
    # Left to page faults, a table on disk would be read one row at a time.
    for source in ranges[2 * done :: 2].tolist():
        lead = source % mmap.PAGESIZE
        mapping.madvise(mmap.MADV_WILLNEED, source - address - lead, lead + num_bytes)
    if count - done <= _MAX_IOVECS:
        return done == count or copy(count - done)
    with ThreadPoolExecutor(min(num_cores(), _MOST_COPIERS)) as pool:
        return all(pool.map(copy_aside, range(done, count, _MAX_IOVECS)))


def _num_disk_waits() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt


@cache
def _scratch_file(process_id: int) -> int:
    """A descriptor of a file in memory. A forked process gets its own."""
    return os.memfd_create("rows")


def try_lock(descriptor: int) -> bool:
    """Lock a file until it is closed or the process ends. False if it is locked, or its file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def open_file(path: str | os.PathLike[str], flags: int, mode: int = 0o666) -> int:
    """As `os.open`. The file can be renamed or deleted while it is open, and a new one gets `mode` from the start."""
    return os.open(path, flags, mode)


def replace_file(source: Path, target: Path) -> None:
    """As `os.replace`, also while another process has `target` open for a moment."""
    source.replace(target)


def delete_file(path: Path) -> None:
    """Free the name of a file, if it is there, even while it is open and mapped."""
    path.unlink(missing_ok=True)


def make_private(path: Path) -> None:
    """Keep other users out of a file or folder. Raises OSError if it belongs to one of them."""
    path.chmod(0o700 if path.is_dir() else 0o600)


def read_at(descriptor: int, destination: memoryview, start: int) -> int:
    """Read some of the bytes from `start` on, from any thread. Returns how many, which is 0 at the end of the file."""
    return os.preadv(descriptor, [destination], start)

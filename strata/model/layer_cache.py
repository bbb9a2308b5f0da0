"""The folder in which a worker keeps the layers that it was sent or has fetched from a hub, one to a file."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from strata import host
from strata.atomic_file import explaining_write_errors
from strata.errors import StrataError, size
from strata.folders import CACHE_REMEDY

_SUFFIX = ".layer"
# A layer's last use is the time of a file beside it. Changing its own would disturb a worker that is loading it.
_USE_SUFFIX = ".used"
_SPARE_DISK_BYTES = 1 << 30
_WAIT_S = 0.5


class Capacity(NamedTuple):
    """The most bytes of layers that a cache can hold now, and what sets that `limit`, with the remedy.

    `disk_bytes` is what its disk alone would allow.
    """

    num_bytes: int
    limit: str
    disk_bytes: int


class LayerCache:
    """A file grows until it is the whole layer, so its size says where to resume. Workers may share the folder.

    The files take at most `limit_bytes` together. Those that were used longest ago make room.
    """

    def __init__(self, folder: Path, limit_bytes: float) -> None:
        self.folder, self._limit_bytes = folder.absolute(), limit_bytes

    def path(self, digest: bytes) -> Path:
        """Hashing again leaves the peer no say in the name."""
        return self.folder / (hashlib.sha256(digest).hexdigest()[:32] + _SUFFIX)

    def held_bytes(self) -> int:
        return sum(map(_file_bytes, self._files()))

    def capacity(self) -> Capacity:
        with explaining_write_errors(self.folder, CACHE_REMEDY):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
            free_bytes = shutil.disk_usage(self.folder).free
        disk_bytes = self.held_bytes() + max(free_bytes - _SPARE_DISK_BYTES, 0)
        if disk_bytes < self._limit_bytes:
            room = f"{size(disk_bytes)} for layers, after {size(_SPARE_DISK_BYTES)} to spare"
            limit = f"the disk of {self.folder} has {room}. Free some space there, or {CACHE_REMEDY}."
            return Capacity(disk_bytes, limit, disk_bytes)
        num_bytes = int(self._limit_bytes)
        limit = f"it may keep {size(num_bytes)} of layers. Raise the worker's --layer-cache-gib."
        return Capacity(num_bytes, limit, disk_bytes)

    @contextmanager
    def filling(self, sizes: Mapping[Path, int], on_wait: Callable[[], None]) -> Iterator[list[int]]:
        """Gives the bytes that are here of each layer. There is room for the rest, and no other worker is filling."""
        with explaining_write_errors(self.folder, CACHE_REMEDY):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            lock = FileLock(self.folder / "lock")
            while not _acquired(lock):
                on_wait()
            try:
                for path, num_bytes in sizes.items():
                    if _file_bytes(path) > num_bytes:
                        self.discard(path)
                held = [*map(_file_bytes, sizes)]
                self._make_room(sizes)
                for path in sizes:
                    path.with_suffix(_USE_SUFFIX).touch()
                yield held
            finally:
                lock.release()

    def discard(self, path: Path) -> None:
        with explaining_write_errors(path, CACHE_REMEDY):
            host.delete_file(path)
            path.with_suffix(_USE_SUFFIX).unlink(missing_ok=True)

    def _files(self) -> set[Path]:
        return set(self.folder.glob(f"*{_SUFFIX}"))

    def _make_room(self, sizes: Mapping[Path, int]) -> None:
        """Nothing is deleted unless that is enough."""
        total, (capacity, limit, _) = sum(sizes.values()), self.capacity()
        if total > capacity:
            raise StrataError(f"the layers take {size(total)}, and {limit}")
        others = sorted(self._files() - set(sizes), key=_last_use)
        excess_bytes = total + sum(map(_file_bytes, others)) - capacity
        for path in others:
            if excess_bytes > 0:
                excess_bytes -= _file_bytes(path)
                self.discard(path)


def _acquired(lock: FileLock) -> bool:
    with suppress(Timeout):
        return bool(lock.acquire(timeout=_WAIT_S))
    return False


def _file_bytes(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def _last_use(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.with_suffix(_USE_SUFFIX).stat().st_mtime_ns
    return 0

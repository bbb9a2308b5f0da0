"""A tensor's stored rows, from sources that can also gather scattered ones at once."""

import mmap
from abc import ABC, abstractmethod

import numpy as np

# The most that one page fault maps.
_MAPPED_TOGETHER = 2 << 20


class RowSource(ABC):
    """Serves as a tensor's `read_rows`."""

    @abstractmethod
    def __call__(self, start: int, stop: int) -> np.ndarray: ...

    @abstractmethod
    def pick(self, rows: np.ndarray) -> np.ndarray:
        """uint8, (len(rows), row bytes)."""


class MappedRows(RowSource):
    """Rows that lie in a mapped file from `offset` on."""

    def __init__(self, data: mmap.mmap, offset: int, num_rows: int, row_bytes: int) -> None:
        self._data, self._offset, self._row_bytes = data, offset, row_bytes
        self._rows = np.frombuffer(data, np.uint8, num_rows * row_bytes, offset).reshape(num_rows, row_bytes)

    def __call__(self, start: int, stop: int) -> np.ndarray:
        assert 0 <= start <= stop <= len(self._rows), f"rows [{start}, {stop}) of {len(self._rows)}"
        rows = self._rows[start:stop].copy()
        # Pages that stayed mapped would count as this process's memory, which would then grow with the weights.
        first = (self._offset + start * self._row_bytes) // _MAPPED_TOGETHER * _MAPPED_TOGETHER
        if rows.size:
            self._data.madvise(mmap.MADV_DONTNEED, first, rows.size + 2 * _MAPPED_TOGETHER)
        return rows

    def pick(self, rows: np.ndarray) -> np.ndarray:
        # Left to page faults, a table on disk would be read one row at a time, each with its whole neighbourhood.
        for start in (rows * self._row_bytes + self._offset).tolist():
            lead = start % mmap.PAGESIZE
            self._data.madvise(mmap.MADV_WILLNEED, start - lead, lead + self._row_bytes)
        return self._rows[rows]

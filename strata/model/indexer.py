"""The indexer, which chooses the blocks of positions that each row of a sparse attention layer attends to."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from strata.device.device import Device
from strata.device.plan import Buffer, Kernel, Launch, Place
from strata.kernels.sizes import LANES, PAGE
from strata.model.history import History
from strata.model.layout import deinterleaved, rounded_up
from strata.model.pages import KV_BYTES, Pages
from strata.model.rotation import Rotation
from strata.model.tiling import MAX_WINDOW
from strata.model.workspace import Workspace

# Teams that share the scoring of one row, in a window and in a chunk.
_GPU_PARTS, _CPU_PARTS = (1024, 16), (8, 1)


@dataclass(frozen=True)
class IndexerSizes:
    """A row attends to its `budget` best blocks of `block_size` positions."""

    num_heads: int
    head_size: int
    block_size: int
    budget: int

    @property
    def padded_size(self) -> int:
        return rounded_up(self.head_size, LANES)


class Indexer:
    """`gains` is (2, padded size): the queries', then the keys'."""

    def __init__(
        self, sizes: IndexerSizes, gains: np.ndarray, rotation: Rotation, epsilon: float, pages: Pages
    ) -> None:
        self.sizes, self._gains, self._rotation, self._epsilon = sizes, Buffer.holding(gains), rotation, epsilon
        self._key_type = pages.kv_type
        self._capacity = rounded_up(pages.pages_per_slot * PAGE // sizes.block_size + 1, LANES)
        self._page_blocks = rounded_up(-(-PAGE // sizes.block_size), LANES)
        self._keys = pages.pool(self._page_blocks * sizes.padded_size * KV_BYTES[self._key_type])
        self._paging = pages.table, pages.pages_per_slot, self._page_blocks
        self.history = History(pages.num_slots, sizes.block_size - 1, sizes.padded_size)

    def chosen(self, work: Workspace, width: int) -> Buffer:
        """Where `launches` lists each row's blocks."""
        return work.scratch("chosen blocks", 4 * width * (self.sizes.budget + 2))

    def launches(self, work: Workspace, width: int, queries: Place, stride: int) -> Iterator[Launch]:
        """From `queries` on, rows of `stride` hold the query heads and then the raw key."""
        s, capacity = self.sizes, self._capacity
        past = self.history.past(work, queries.at(4 * s.num_heads * s.padded_size), stride)
        yield work.independent(
            Kernel.of("indexer.prepare", key_type=self._key_type),
            width * (s.num_heads + 1),
            *(*past, queries, self._gains, self._rotation.turns, self._rotation.fractions, self._keys, *self._paging),
            *(s.num_heads, s.head_size, s.block_size, self._epsilon),
        )
        yield self.history.remember(work, width, past)
        scores, limits = work.scratch("block scores", 4 * width * capacity), (capacity, s.block_size, s.budget)
        num_parts = (_GPU_PARTS if work.target.is_gpu else _CPU_PARTS)[width > MAX_WINDOW]
        yield work.independent(
            Kernel.of("indexer.score", key_type=self._key_type, num_heads=s.num_heads),
            width * num_parts,
            *(work.rows, queries, self._keys, scores, stride, s.padded_size, *limits, num_parts, *self._paging),
        )
        yield work.grouped(Kernel.of("indexer.select"), width, work.rows, scores, self.chosen(work, width), *limits)

    def block_keys(self, device: Device, page: int, start: int, stop: int) -> bytes:
        """The keys of the blocks that end in positions [start, stop), which are the first of `page`."""
        keys = np.empty((self._page_blocks, self.sizes.padded_size), f"<u{KV_BYTES[self._key_type]}")
        device.read(self._keys.at(page * keys.nbytes), keys)
        num_blocks = stop // self.sizes.block_size - start // self.sizes.block_size
        return deinterleaved(keys, device.target)[:num_blocks].tobytes()

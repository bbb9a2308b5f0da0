"""The attention block: its K/V pages, its rotation table and its launches."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from strata.device.device import Device
from strata.device.plan import Buffer, Kernel, Launch
from strata.device.target import Target
from strata.errors import StrataError
from strata.kernels.sizes import LANES, PAGE, RECORD_HEAD, STRANDS
from strata.model.blocks import Front
from strata.model.geometry import Geometry
from strata.model.indexer import Indexer
from strata.model.layer import Piece
from strata.model.layout import deinterleaved, rounded_up
from strata.model.pages import KV_BYTES, Pages
from strata.model.projection import Projection
from strata.model.rotation import Rotation
from strata.model.tiling import MAX_WINDOW
from strata.model.workspace import Workspace

# Sparse attention finds a key by a 32-bit index.
_MAX_SPARSE_VALUES = 2**31
# Blocks of one position, and no limit on their number.
_DENSE = 1, 2**30


def padded_head_size(geometry: Geometry) -> int:
    return rounded_up(geometry.head_size, LANES)


class Attention:
    """result = output @ attention(q, k, v), where `qkv` of the hidden row is [q ; k ; v], with padded heads.

    With `gains`, (2, padded head size), queries and keys pass through an RMS norm. If `gated`, `qkv` goes on with a
    gate for each value of the heads. With an `indexer`, its last two tensors are that one's queries and key.
    """

    def __init__(
        self,
        geometry: Geometry,
        pages: Pages,
        rotation: Rotation,
        qkv: Front,
        output: Projection,
        gains: np.ndarray | None = None,
        gated: bool = False,
        indexer: Indexer | None = None,
    ) -> None:
        self._geometry, self._pages, self._rotation, self._qkv, self._output = geometry, pages, rotation, qkv, output
        self._gains = None if gains is None else Buffer.holding(gains)
        self._gated, self._indexer = gated, indexer
        cell_values = geometry.num_kv_heads * padded_head_size(geometry)
        if indexer and pages.num_pages * PAGE * cell_values > _MAX_SPARSE_VALUES:
            raise StrataError(
                f"A stage can hold {_MAX_SPARSE_VALUES // cell_values:,} positions of this model in all. "
                "Lower --batch or --max-context."
            )
        cell_bytes = cell_values * KV_BYTES[pages.kv_type]
        self.keys, self.values = (pages.pool(PAGE * cell_bytes) for _ in range(2))

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        g, pages, head_size = self._geometry, self._pages, padded_head_size(self._geometry)
        yield from self._qkv.launches(work, width)
        qkv, stride = work.products(self._qkv.projection, width), self._qkv.projection.num_outputs
        cache, sizes = (
            (pages.table, self.keys, self.values),
            (pages.pages_per_slot, g.num_heads, g.num_kv_heads, stride),
        )
        yield work.independent(
            Kernel.of("attention.place", kv_type=pages.kv_type, normed=self._gains is not None),
            width * (g.num_heads + g.num_kv_heads),
            *(work.rows, qkv, self._rotation.turns, self._rotation.fractions, *cache, *sizes, head_size),
            *(math.log2(math.e) / math.sqrt(g.head_size), self._gains or work.rows, g.head_size, g.epsilon),
        )

        chosen, limits = work.rows, _DENSE
        if indexer := self._indexer:
            yield from indexer.launches(work, width, qkv.at(4 * self._qkv.projection.start_of(-2)), stride)
            chosen, limits = indexer.chosen(work, width), (indexer.sizes.block_size, indexer.sizes.budget)

        # A window has too few rows to fill a device, so its strands go to different teams.
        num_records = STRANDS if width <= MAX_WINDOW else 1
        records = work.scratch("records", 4 * width * num_records * g.num_heads * (RECORD_HEAD + head_size))
        heads, vectors = _register_tile(work.target, width, g.num_heads // g.num_kv_heads, head_size // LANES)
        yield work.independent(
            Kernel.of(
                "attention.attend",
                kv_type=pages.kv_type,
                head_size=head_size,
                heads=heads,
                vectors_at_once=vectors,
                sparse=bool(indexer),
            ),
            g.num_heads // heads * width * num_records,
            *(work.rows, qkv, *cache, records, *sizes, width, num_records, chosen, *limits),
        )

        gates, is_whole = qkv.at(4 * self._qkv.projection.start_of(3 if self._gated else 0)), head_size == g.head_size
        for encoding, out, panel in work.inputs(width, self._output):
            yield work.stepped(
                Kernel.of("attention.merge", encoding=encoding, whole_vectors=is_whole, gated=self._gated),
                *(width, self._output.row_length),
                *(
                    work.rows,
                    records,
                    gates,
                    out,
                    stride,
                    num_records,
                    g.num_heads,
                    g.head_size,
                    *limits,
                    work.step,
                    panel,
                ),
            )
        yield from work.multiply(self._output, width, self._qkv.result(work, width))

    def pieces(self, slot: int, length: int) -> list[Piece]:
        return self._indexer.history.pieces(slot, length) if self._indexer else []

    def cells(self, device: Device, pages: Sequence[int], length: int) -> Iterator[bytes]:
        num_heads, head_size = self._geometry.num_kv_heads, padded_head_size(self._geometry)
        cell = np.dtype(f"<u{KV_BYTES[self._pages.kv_type]}")
        for start, page in zip(range(0, length, PAGE), pages, strict=False):
            keys, values = np.empty((2, num_heads, PAGE, head_size), cell)
            device.read(self.keys.at(page * keys.nbytes), keys)
            device.read(self.values.at(page * values.nbytes), values)
            cells = np.stack([deinterleaved(keys, device.target), values])
            yield cells.transpose(2, 0, 1, 3)[: length - start].tobytes()
            if self._indexer:
                yield self._indexer.block_keys(device, page, start, min(start + PAGE, length))


def _register_tile(target: Target, width: int, heads_per_kv_head: int, num_vectors: int) -> tuple[int, int]:
    """The query heads that a team serves with one reading of K/V, and the vectors of each that it sums at once."""

    def largest_divisor(value: int, limit: int) -> int:
        return max(n for n in range(1, max(limit, 1) + 1) if value % n == 0)

    if not target.is_gpu:
        heads = largest_divisor(heads_per_kv_head, 6)
        return heads, largest_divisor(num_vectors, 6 // heads)
    heads = 1 if width <= MAX_WINDOW else largest_divisor(heads_per_kv_head, 12 * target.max_tiles // num_vectors)
    return heads, largest_divisor(num_vectors, 8)

"""The attention block: its K/V pages, its rotation table and its launches."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from strata.device.device import Device
from strata.device.plan import Argument, Buffer, Kernel, Launch, Place
from strata.device.target import Target
from strata.kernels.cell_sizes import RECORD_HEAD, RUN, STRANDS, Tile
from strata.kernels.sizes import BLOCK, LANES, MAX_TEAMS, PAGE
from strata.model.blocks import Front
from strata.model.geometry import Geometry
from strata.model.indexer import Indexer
from strata.model.layer import Piece
from strata.model.layout import deinterleaved, rounded_up
from strata.model.pages import Pages
from strata.model.projection import Projection
from strata.model.rotation import Rotation
from strata.model.tiling import MAX_WINDOW
from strata.model.workspace import Workspace

# The widest pass whose strands are split among groups, and the groups that such a pass should have.
_GPU_SPLIT, _CPU_SPLIT = (64, 2048), (8, 64)
# The sizes of heads that `strata.kernels.attention_chunks` takes. A team has the first.
_CHUNK_SIZES = 64, 128, 256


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
        self._tile = Tile(pages.kv_type, padded_head_size(geometry))
        self._head_tiles = PAGE // LANES * geometry.num_kv_heads
        self._pool = pages.pool(self._head_tiles * self._tile.num_bytes)
        # A kernel takes a block size of 0 for no indexer.
        self._block_size, self._budget = (indexer.sizes.block_size, indexer.sizes.budget) if indexer else (0, 0)
        self._window = indexer.window if indexer else pages.window

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        yield from self._qkv.launches(work, width)
        yield self._place(work, width)
        if self._indexer:
            yield from self._indexer.launches(work, width, self._part(work, width, -2), self._stride)
        yield from self._attend(work, width)
        yield from work.multiply(self._output, width, self._qkv.result(work, width))

    def remember(self, work: Workspace, width: int) -> Iterator[Launch]:
        """Just the launches that store what later rows will attend to. They leave no result."""
        yield from self._qkv.launches(work, width)
        yield self._place(work, width)
        if self._indexer:
            yield self._indexer.remember(work, width, self._part(work, width, -2), self._stride)

    def pieces(self, slot: int, length: int) -> list[Piece]:
        return self._indexer.history.pieces(slot, length) if self._indexer else []

    def cells(self, device: Device, pages: Sequence[int], length: int) -> Iterator[bytes]:
        tile, num_heads = self._tile, self._geometry.num_kv_heads
        for start, page in zip(range(0, length, PAGE), pages, strict=False):
            tiles = device.read(self._pool.at(page), np.empty((self._head_tiles, tile.num_bytes), np.uint8))
            values, keys, scales = (part.copy() for part in np.hsplit(tiles, [tile.keys_start, tile.scales_start]))
            keys = deinterleaved(keys.view(f"<u{tile.key_word_bytes}").reshape(num_heads, PAGE, -1), device.target)
            scales = scales.view("<u4").reshape(len(tiles), tile.num_scales, LANES).swapaxes(1, 2)
            for part in (keys, values, scales):
                yield part.reshape(num_heads, PAGE, part.size // (num_heads * PAGE))[:, : length - start].tobytes()
            if self._indexer:
                yield self._indexer.block_keys(device, page, start, min(start + PAGE, length))

    @property
    def _stride(self) -> int:
        return self._qkv.projection.num_outputs

    def _part(self, work: Workspace, width: int, index: int) -> Place:
        """Where the products of one of `qkv`'s tensors begin."""
        return work.products(self._qkv.projection, width).at(4 * self._qkv.projection.start_of(index))

    def _leading(self, work: Workspace, width: int) -> tuple[Argument, ...]:
        """The arguments that `place` and `attend` begin with. Any address will do for memory that a kernel lacks."""
        g, pages, pool = self._geometry, self._pages, self._pool
        heads = work.rows, self._part(work, width, 0), self._stride, g.num_heads, g.num_kv_heads
        return (
            *heads,
            pages.table,
            pages.pages_per_slot,
            pool.near,
            pool.far or work.rows,
            pool.num_near * self._head_tiles,
        )

    def _place(self, work: Workspace, width: int) -> Launch:
        g, indexer = self._geometry, self._indexer
        kernel = Kernel.of(
            "placing.place",
            kv_type=self._tile.kv_type,
            head_size=g.head_size,
            rope_size=g.rope_size,
            normed=self._gains is not None,
            key_type=indexer.key_type if indexer else "",
            index_size=indexer.sizes.head_size if indexer else 0,
            block_size=self._block_size,
        )
        turning = self._rotation.turns, self._rotation.fractions, g.epsilon, self._gains or work.rows
        placing = indexer.placing if indexer else (work.rows, work.rows, work.rows, 0)
        indexing: tuple[Argument, ...] = self._qkv.projection.start_of(-2), *placing
        num_heads = g.num_heads + 2 * g.num_kv_heads + (indexer.sizes.num_heads + 1 if indexer else 0)
        return work.independent(kernel, width * num_heads, *self._leading(work, width), *turning, *indexing)

    def _attend(self, work: Workspace, width: int) -> Iterator[Launch]:
        g, size, is_gpu = self._geometry, self._tile.head_size, work.target.is_gpu
        tiling = _tiling(work.target, g.num_heads // g.num_kv_heads, size // LANES)
        num_head_groups = width * g.num_heads // tiling["heads"]
        # A few rows do not fill a device, so their strands go to different groups.
        max_split_width, num_groups = _GPU_SPLIT if is_gpu else _CPU_SPLIT
        num_records = min(self._max_runs(), STRANDS) if width <= max_split_width else 1
        num_parts = min(-(-num_groups // num_head_groups), num_records)
        records = work.scratch("records", 4 * width * num_records * g.num_heads * (RECORD_HEAD + size))
        chosen = self._indexer.chosen(work, width) if self._indexer else work.rows
        recording = records, num_records, self._budget, self._window
        leading = *self._leading(work, width), chosen, width
        cells: dict[str, int | str] = {"kv_type": self._tile.kv_type, "head_size": size, "block_size": self._block_size}
        if (
            work.target.copies_ahead
            and width > max_split_width
            and self._max_runs() <= STRANDS
            and size in _CHUNK_SIZES
        ):
            heads, num_teams = tiling["heads"], size // _CHUNK_SIZES[0]
            kernel = Kernel.of("attention_chunks.attend", **cells, heads=heads, max_teams=num_teams)
            yield Launch(kernel, num_head_groups, num_teams, (*leading, records, self._budget, self._window))
        else:
            kernel = Kernel.of("attention.attend", **cells, **tiling)
            yield Launch(kernel, num_head_groups * num_parts, tiling["max_teams"], (*leading, num_parts, *recording))

        granule = math.gcd(g.head_size, BLOCK) if size == g.head_size else 1
        at_once = 4 * work.target.max_tiles if is_gpu and width <= max_split_width else 1
        gates = self._part(work, width, 3 if self._gated else 0), self._stride
        arguments = work.rows, *recording, self._block_size, *gates, g.num_heads, g.head_size
        length, out = self._output.row_length, work.encodings(width, self._output)
        if is_gpu and width <= MAX_WINDOW and granule == BLOCK:
            yield work.grouped(Kernel.of("merging.merge", gated=self._gated), width * length // BLOCK, *arguments, *out)
        else:
            kernel = Kernel.of("attention.merge", granule=granule, gated=self._gated, at_once=at_once)
            yield work.stepped(kernel, width, length, *arguments, work.step, *out)

    def _max_runs(self) -> int:
        limit = (self._budget + 1) * self._block_size - 1 if self._indexer else self._window + RUN - 1
        return -(-min(limit, self._pages.max_context) // RUN)


def _tiling(target: Target, heads_per_kv_head: int, vectors: int) -> dict[str, int]:
    """The options of `strata.kernels.attention.attend` that suit a target's registers and shared memory."""

    def largest_divisor(value: int, limit: int) -> int:
        return max(n for n in range(1, max(limit, 1) + 1) if value % n == 0)

    if not target.is_gpu:
        heads, num_sums = largest_divisor(heads_per_kv_head, 6), 12 if target.name == "cpu-vnni" else 6
        at_once = largest_divisor(vectors, min(num_sums // heads, 8))
        return {"heads": heads, "max_teams": 1, "vectors_at_once": at_once, "early": False}
    own_vectors, is_roomy = -(-vectors // MAX_TEAMS), target.max_tiles > 1
    return {
        "heads": largest_divisor(heads_per_kv_head, (12 if is_roomy else 4) // own_vectors),
        "max_teams": -(-vectors // own_vectors),
        "vectors_at_once": 1,
        "early": is_roomy and own_vectors == 1,
    }

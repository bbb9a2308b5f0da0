"""The attention block: RoPE, the store to the KV cache, and flash attention over it."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from strata.device.device import Device
from strata.device.plan import Arguments, Buffer, Kernel, Launch, Place
from strata.device.target import Target
from strata.kernels.attention.sizes import MAX_SPLITS, RECORD_HEAD, RUN, Tile
from strata.kernels.sizes import BLOCK, LANES, MAX_TEAMS, PAGE
from strata.model.blocks.dense import Front
from strata.model.blocks.indexer import Indexer
from strata.model.blocks.layer import Piece
from strata.model.blocks.rope import Rope
from strata.model.files.geometry import Geometry
from strata.model.ops import variants
from strata.model.ops.kv_pages import Keys, Pages
from strata.model.ops.linear import Projection
from strata.model.ops.repack import deinterleaved, rounded_up
from strata.model.ops.tiling import max_tiles
from strata.model.ops.workspace import Workspace

# The work-groups that flash-decoding should have.
_GPU_GROUPS, _CPU_GROUPS = 2048, 64
_NO_INDEXER: Arguments = dict(index_gains=None, rings=None, block_keys=None, num_index_heads=0)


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
        rotation: Rope,
        qkv: Front,
        output: Projection,
        gains: np.ndarray | None = None,
        gated: bool = False,
        indexer: Indexer | None = None,
    ) -> None:
        self._geometry, self._pages, self._rope, self._qkv, self._output = geometry, pages, rotation, qkv, output
        self._gains = None if gains is None else Buffer.holding(gains)
        self._gated, self._indexer = gated, indexer
        self._tile = tile = Tile(pages.kv_type, padded_head_size(geometry))
        self._head_tiles = PAGE // LANES * geometry.num_kv_heads
        keys = Keys(tile.num_bytes, tile.keys_start, tile.scales_start, tile.key_word_bytes)
        self._pool = pages.pool(self._head_tiles * tile.num_bytes, keys)
        self.pools = [self._pool, indexer.pool] if indexer else [self._pool]
        # A kernel takes a block size of 0 for no indexer.
        self._block_size, self._budget = (indexer.sizes.block_size, indexer.sizes.budget) if indexer else (0, 0)
        self._sliding_window = (indexer or pages).sliding_window

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        yield from self._qkv.launches(work, width)
        yield self._rope_and_store(work, width)
        if self._indexer:
            yield from self._indexer.launches(work, width, self._part(work, width, -2), self._stride)
        yield from self._attend(work, width)
        yield from work.multiply(self._output, width, self._qkv.result(work, width))

    def remember(self, work: Workspace, width: int) -> Iterator[Launch]:
        """Just the launches that store what later rows will attend to. They leave no result."""
        yield from self._qkv.launches(work, width)
        yield self._rope_and_store(work, width)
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

    def _heads_and_cache(self, work: Workspace, width: int) -> Arguments:
        g, pages, pool = self._geometry, self._pages, self._pool
        sizes = dict(stride=self._stride, num_heads=g.num_heads, num_kv_heads=g.num_kv_heads)
        sizes |= dict(pages_per_slot=pages.pages_per_slot, num_on_device=pool.num_on_device * self._head_tiles)
        cache = dict(page_table=pages.table, on_device=pool.on_device, in_host=pool.in_host)
        return dict(rows=work.rows, qkv=self._part(work, width, 0), **sizes, **cache)

    def _rope_and_store(self, work: Workspace, width: int) -> Launch:
        g, indexer = self._geometry, self._indexer
        kernel = Kernel.of(
            "attention.rope.rope_and_store",
            kv_type=self._tile.kv_type,
            head_size=g.head_size,
            rope_size=g.rope_size,
            normed=self._gains is not None,
            key_type=indexer.key_type if indexer else "",
            index_size=indexer.sizes.head_size if indexer else 0,
            block_size=self._block_size,
        )
        arguments = dict(self._heads_and_cache(work, width), epsilon=g.epsilon, gains=self._gains)
        arguments |= dict(turns=self._rope.turns, fractions=self._rope.fractions, axes=self._rope.axes)
        arguments |= dict(grids=self._pages.grids.buffer, grid_words=self._pages.grids.words_per_slot)
        arguments |= dict(indexer.storing if indexer else _NO_INDEXER, index_start=self._qkv.projection.start_of(-2))
        num_heads = g.num_heads + 2 * g.num_kv_heads + (indexer.sizes.num_heads + 1 if indexer else 0)
        return work.independent(kernel, width * num_heads, **arguments)

    def _attend(self, work: Workspace, width: int) -> Iterator[Launch]:
        g, size, target = self._geometry, self._tile.head_size, work.target
        tiling = _tiling(target, g.num_heads // g.num_kv_heads, size // LANES)
        num_head_groups = width * g.num_heads // tiling["heads"]
        is_split = variants.uses_flash_decoding(target, width)
        num_records = min(self._max_runs(), MAX_SPLITS) if is_split else 1
        records = work.scratch("records", 4 * width * num_records * g.num_heads * (RECORD_HEAD + size))
        recording: Arguments = dict(records=records, budget=self._budget, sliding_window=self._sliding_window)
        chosen = self._indexer.chosen(work, width) if self._indexer else None
        arguments = dict(self._heads_and_cache(work, width), chosen=chosen, max_rows=width, **recording)
        cache: dict[str, int | str] = dict(kv_type=self._tile.kv_type, head_size=size, block_size=self._block_size)
        if variants.uses_staged_attention(target, width, size, self._max_runs()):
            num_teams = size // variants.STAGED_TEAM_VALUES
            cache |= dict(heads=tiling["heads"], max_teams=num_teams)
            kernel = Kernel.of("attention.staged_prefill.attend", variants.STAGED_ATTENTION_NEEDS, **cache)
            yield Launch(kernel, num_head_groups, num_teams, arguments)
        else:
            num_parts = min(-(-(_GPU_GROUPS if target.is_gpu else _CPU_GROUPS) // num_head_groups), num_records)
            kernel = Kernel.of("attention.general.attend", **cache, **tiling)
            arguments |= dict(num_parts=num_parts, num_records=num_records)
            yield Launch(kernel, num_head_groups * num_parts, tiling["max_teams"], arguments)
        yield self._merge(work, width, is_split, dict(recording, num_records=num_records))

    def _merge(self, work: Workspace, width: int, is_split: bool, recording: Arguments) -> Launch:
        g, length = self._geometry, self._output.row_length
        arguments = dict(recording, rows=work.rows, block_size=self._block_size, num_heads=g.num_heads)
        arguments |= dict(gates=self._part(work, width, 3 if self._gated else 0), gate_stride=self._stride)
        arguments |= work.encodings(width, self._output)
        if variants.uses_decode_merge(work.target, width, g.head_size):
            kernel = Kernel.of("attention.merge_decode.merge", gated=self._gated)
            return work.grouped(kernel, width * length // BLOCK, head_size=g.head_size, **arguments)
        granule = math.gcd(g.head_size, BLOCK) if self._tile.head_size == g.head_size else 1
        at_once = 4 * max_tiles(work.target) if work.target.is_gpu and is_split else 1
        kernel = Kernel.of("attention.general.merge", granule=granule, gated=self._gated, at_once=at_once)
        return work.stepped(kernel, width, length, true_size=g.head_size, step=work.step, **arguments)

    def _max_runs(self) -> int:
        limit = (self._budget + 1) * self._block_size - 1 if self._indexer else self._sliding_window + RUN - 1
        return -(-min(limit, self._pages.max_context) // RUN)


def _tiling(target: Target, heads_per_kv_head: int, vectors: int) -> dict[str, int]:
    """The options of `strata.kernels.attention.general.attend` that suit a target's registers and shared memory."""

    def largest_divisor(value: int, limit: int) -> int:
        return max(n for n in range(1, max(limit, 1) + 1) if value % n == 0)

    if not target.is_gpu:
        heads, num_sums = largest_divisor(heads_per_kv_head, 6), 12 if target.registers > 16 else 6
        at_once = largest_divisor(vectors, min(num_sums // heads, 8))
        return {"heads": heads, "max_teams": 1, "vectors_at_once": at_once, "early": False}
    own_vectors, is_roomy = -(-vectors // MAX_TEAMS), max_tiles(target) > 1
    return {
        "heads": largest_divisor(heads_per_kv_head, (12 if is_roomy else 4) // own_vectors),
        "max_teams": -(-vectors // own_vectors),
        "vectors_at_once": 1,
        "early": is_roomy and own_vectors == 1,
    }

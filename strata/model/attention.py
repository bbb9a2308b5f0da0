"""The attention block: its K/V pages, its rotation table and its launches."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from strata.device.device import Device
from strata.device.plan import Buffer, Kernel, Launch
from strata.device.target import Target
from strata.kernels.sizes import BLOCK, LANES, PAGE, RECORD_HEAD, STRANDS
from strata.model.blocks import NormedProjection, blocks_per_team
from strata.model.geometry import Geometry
from strata.model.layout import interleaved_run_bytes, rounded_up
from strata.model.projection import MAX_WINDOW, Projection
from strata.model.workspace import Workspace

KV_BYTES = {"f32": 4, "fp16": 2}


class Pages:
    """How K/V is stored, and the table from a slot's positions to pages that all of a stage's layers share."""

    def __init__(self, kv_type: str, num_slots: int, max_context: int) -> None:
        self.kv_type = kv_type
        self.pages_per_slot = -(-max_context // PAGE)
        self.num_pages = num_slots * self.pages_per_slot
        self.table = Buffer(4 * self.num_pages)


def padded_head_size(geometry: Geometry) -> int:
    return rounded_up(geometry.head_size, LANES)


@dataclass(frozen=True)
class Rotation:
    """For each value of a head, its angle for each position in 2**-32 of a turn: a whole part and a fraction."""

    turns: Buffer
    fractions: Buffer

    @classmethod
    def of(cls, geometry: Geometry, divisors: np.ndarray | float = 1.0) -> "Rotation":
        radians = np.array([geometry.rope_base ** (-j / geometry.rope_size) for j in range(0, geometry.rope_size, 2)])
        angles = np.zeros(padded_head_size(geometry))
        angles[: geometry.rope_size] = np.repeat(radians / divisors / math.tau % 1 * 2**32, 2)
        return cls(Buffer.holding(angles.astype(np.uint32)), Buffer.holding((angles % 1).astype(np.float32)))


class Attention:
    """hidden += output @ attention(q, k, v), where [q ; k ; v] is `qkv` of the hidden row, with padded heads."""

    def __init__(
        self, geometry: Geometry, pages: Pages, rotation: Rotation, qkv: NormedProjection, output: Projection
    ) -> None:
        self._geometry, self._pages, self._rotation, self._qkv, self._output = geometry, pages, rotation, qkv, output
        cell_bytes = geometry.num_kv_heads * padded_head_size(geometry) * KV_BYTES[pages.kv_type]
        self.keys, self.values = (Buffer(pages.num_pages * PAGE * cell_bytes) for _ in range(2))

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        g, pages, head_size = self._geometry, self._pages, padded_head_size(self._geometry)
        yield from self._qkv.launches(work, width)
        qkv = work.products(self._qkv.projection, width)
        cache, sizes = (pages.table, self.keys, self.values), (pages.pages_per_slot, g.num_heads, g.num_kv_heads)
        yield work.independent(
            Kernel.of("attention.place", kv_type=pages.kv_type),
            width * (g.num_heads + g.num_kv_heads),
            *(work.rows, qkv, self._rotation.turns, self._rotation.fractions, *cache, *sizes),
            *(head_size, math.log2(math.e) / math.sqrt(g.head_size)),
        )

        # A window has too few rows to fill a device, so its strands go to different teams.
        num_records = STRANDS if width <= MAX_WINDOW else 1
        records = work.scratch("records", 4 * width * num_records * g.num_heads * (RECORD_HEAD + head_size))
        heads, vectors = _register_tile(work.target, width, g.num_heads // g.num_kv_heads, head_size // LANES)
        yield work.independent(
            Kernel.of(
                "attention.attend", kv_type=pages.kv_type, head_size=head_size, heads=heads, vectors_at_once=vectors
            ),
            g.num_heads // heads * width * num_records,
            *(work.rows, qkv, *cache, records, *sizes, width, num_records),
        )

        step = blocks_per_team(work.target)
        for encoding, out, panel in work.inputs(self._output, width):
            yield work.independent(
                Kernel.of("attention.merge", encoding=encoding, whole_vectors=head_size == g.head_size),
                width * -(-self._output.row_length // (BLOCK * step)),
                *(work.rows, records, out, num_records, g.num_heads, g.head_size, step, panel),
            )
        yield from work.multiply(self._output, width, into_hidden=True)

    def digest(self, device: Device, pages: Sequence[int], length: int) -> bytes:
        """The SHA-256 of the keys and values of the first `length` positions in `pages`, whatever their layout."""
        num_heads, head_size = self._geometry.num_kv_heads, padded_head_size(self._geometry)
        cell = np.dtype(f"<u{KV_BYTES[self._pages.kv_type]}")
        run = interleaved_run_bytes(device.target, cell.itemsize) // cell.itemsize
        digest = hashlib.sha256()
        for start, page in zip(range(0, length, PAGE), pages, strict=False):
            keys = np.empty((num_heads, PAGE // LANES, head_size // run, LANES, run), cell)
            values = np.empty((num_heads, PAGE, head_size), cell)
            device.read(self.keys.at(page * keys.nbytes), keys)
            device.read(self.values.at(page * values.nbytes), values)
            cells = np.stack([keys.swapaxes(2, 3).reshape(values.shape), values])
            digest.update(cells.transpose(2, 0, 1, 3)[: length - start].tobytes())
        return digest.digest()


def _register_tile(target: Target, width: int, heads_per_kv_head: int, num_vectors: int) -> tuple[int, int]:
    """The query heads that a team serves with one reading of K/V, and the vectors of each that it sums at once."""

    def largest_divisor(value: int, limit: int) -> int:
        return max(n for n in range(1, max(limit, 1) + 1) if value % n == 0)

    if not target.is_gpu:
        heads = largest_divisor(heads_per_kv_head, 6)
        return heads, largest_divisor(num_vectors, 6 // heads)
    heads = 1 if width <= MAX_WINDOW else largest_divisor(heads_per_kv_head, 12 * target.max_tiles // num_vectors)
    return heads, largest_divisor(num_vectors, 8)

"""Attention's own launches at Flash-Next's sizes, without the matrices round them.

Several layers take turns, so that a cache holds no more of one layer's K/V than it would in the whole model.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import median

import numpy as np

from strata.device.device import Device
from strata.device.plan import Kernel, Launch, buffers_of, kernels_of
from strata.device.target import Target
from strata.link.batch import Span
from strata.measure.bench.matmul import seconds
from strata.model.blocks.attention import Attention
from strata.model.blocks.dense import NormedProjection
from strata.model.blocks.indexer import Indexer, IndexerSizes
from strata.model.blocks.layer import Layer
from strata.model.blocks.rope import Rope
from strata.model.files.geometry import Geometry
from strata.model.ops.kv_pages import Pages
from strata.model.ops.linear import Projection
from strata.model.ops.repack import PaddedRows
from strata.model.ops.workspace import Workspace
from strata.model.synth.random_weights import random_tensor
from strata.worker.check import load_launches
from strata.worker.states import SlotStates

# The hidden row is narrow, since no matrix is timed.
_GEOMETRY = Geometry("qwen4exp", 1, 32, 24, 2, 256, 64, 1e7, 1e-6, 0, 262144)
_INDEXER = IndexerSizes(num_heads=4, head_size=128, block_size=4, budget=512)
_CHUNK = 512
CONTEXTS = 1024, 16384, 65536


@dataclass(frozen=True)
class Case:
    """A pass has `num_rows` for each slot. With a `window`, the layer is dense, as the draft layer may be."""

    name: str
    num_slots: int
    num_rows: int
    window: int = 0
    kv_type: str = "int8"
    capacity: int = 200_000


CASES = (
    Case("2 slots x 2 rows", 2, 2),
    Case("draft layer, 32K window", 1, 1, window=32768),
    Case("1 row, fp16", 1, 1, kv_type="fp16"),
    Case("512 rows, fp16", 1, _CHUNK, kv_type="fp16"),
)


@dataclass(frozen=True)
class AttentionTiming:
    """For one layer: all its launches in a row, and each kernel repeated by itself."""

    case: str
    context: int
    time_us: float
    kernels_us: dict[str, float]
    rounds_us: list[float]


class _Layers:
    def __init__(self, target: Target, case: Case, count: int) -> None:
        other_slots = (case.num_slots - 1) * case.capacity
        self.pages = Pages(case.kv_type, case.num_slots, case.capacity, 0, other_slots, sliding_window=case.window)
        self.work = Workspace(target, _GEOMETRY.width, _CHUNK)
        g, sizes = _GEOMETRY, _INDEXER
        queries, keys = g.num_heads * g.head_size, g.num_kv_heads * g.head_size
        heights = [queries, keys, keys, queries] + [sizes.num_heads * sizes.head_size, sizes.head_size] * (
            not case.window
        )
        qkv = Projection(target, [_unread(height, g.width) for height in heights])
        output, rotation = Projection(target, [_unread(g.width, queries)]), Rope.of(g)
        front, gains = NormedProjection(np.ones(g.width, np.float32), 0.0, qkv), np.ones((2, g.head_size), np.float32)
        index_gains = np.ones((2, sizes.head_size), np.float32)
        indexers = [None if case.window else Indexer(sizes, index_gains, self.pages) for _ in range(count)]
        blocks = [Attention(g, self.pages, rotation, front, output, gains, True, indexer) for indexer in indexers]

        def own(plans: Iterable[Iterable[Launch]], width: int) -> list[Launch]:
            work = self.work
            products = chain(front.launches(work, width), work.multiply(output, width, front.result(work, width)))
            left_out = kernels_of(products)
            return [launch for launch in chain(*plans) if launch.kernel not in left_out]

        width = case.num_slots * case.num_rows
        self.timed = own((block.launches(self.work, width) for block in blocks), width)
        self.filling = own((block.remember(self.work, _CHUNK) for block in blocks), _CHUNK)
        self.products, self.products_shape = self.work.products(qkv, _CHUNK), (_CHUNK, qkv.num_outputs)
        self.states = SlotStates([Layer(block) for block in blocks], self.pages, self.work)

    def upload(self, device: Device, spans: Sequence[Span]) -> None:
        with self.states.applied(device, spans):
            places = self.states.places(spans)
            self.work.upload(device, np.zeros((len(places), _GEOMETRY.width), np.float32), places)


def attention_kernels(target: Target, cases: Sequence[Case] = CASES) -> list[Kernel]:
    """Every kernel that `time_attention` needs for those cases."""
    built = [_Layers(target, case, 1) for case in cases]
    return kernels_of(chain(*(layers.timed + layers.filling for layers in built)))


def time_attention(
    device: Device, case: Case, contexts: Sequence[int] = CONTEXTS, repeats: int = 3
) -> Iterator[AttentionTiming]:
    """`contexts` rise, a pass's rows apart or more. Each counts those rows. The memory stays with the device."""
    count = 12 if device.target.is_gpu else 2
    layers = _Layers(device.target, case, count)
    launches = layers.timed + layers.filling
    device.check_room(buffers_of(launches), 0)
    load_launches(device, launches)
    device.write(layers.products, np.random.default_rng(0).standard_normal(layers.products_shape, np.float32))
    fill, length = device.prepare(layers.filling), 0
    for context in contexts:
        first_timed = context - case.num_rows
        for slot in range(case.num_slots):
            for position in range(length, first_timed, _CHUNK):
                num_rows = min(_CHUNK, first_timed - position)
                layers.upload(device, [Span(slot, position, num_rows, num_rows, 0)])
                fill()
        layers.upload(
            device, [Span(slot, first_timed, case.num_rows, case.num_rows, 0) for slot in range(case.num_slots)]
        )
        rounds_us, length = _times_us(device, layers.timed, repeats, count), context
        alike = {kernel.name: [x for x in layers.timed if x.kernel == kernel] for kernel in kernels_of(layers.timed)}
        kernels_us = {name: median(_times_us(device, plan, repeats, count)) for name, plan in alike.items()}
        yield AttentionTiming(case.name, context, median(rounds_us), kernels_us, rounds_us)


def _unread(num_rows: int, row_length: int) -> PaddedRows:
    return PaddedRows.whole(random_tensor("unread", "Q8_0", (num_rows, row_length), 0, 1.0))


def _times_us(device: Device, launches: Sequence[Launch], repeats: int, num_layers: int) -> list[float]:
    return [1e6 * taken / num_layers for taken in seconds(device, device.prepare(launches), repeats)]

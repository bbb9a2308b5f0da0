"""The memory that a range of layers takes, worked out with no device."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain, product
from typing import Any

import numpy as np

from strata.device.device import room
from strata.device.plan import Buffer, buffers_of
from strata.device.target import Target
from strata.kernels.sizes import encoding_of
from strata.model.blocks.cached_experts import MAX_FETCHING_ROWS
from strata.model.blocks.experts import Experts
from strata.model.model import Model
from strata.model.ops.kv_pages import Pages
from strata.model.ops.tiling import plan_widths
from strata.model.ops.workspace import Workspace
from strata.worker.expert_cache import ExpertCache, expert_blocks
from strata.worker.options import StageConfig

# The bytes that a layer wants under each name. Layers share what has the same name, at the largest size.
_Wants = Mapping[Any, int]


@dataclass(frozen=True)
class Footprint:
    """State is that of slots and checkpoints, the KV cache included. `pool_bytes` is its largest allocation.

    `host_bytes` is in host memory besides: the KV cache past `--kv-resident`, and experts. With an expert cache each
    layer has `cached_experts` on the device, and without one that is -1. In a table, each field is an array whose entry
    (K, K2) is for layers [K, K2).
    """

    weights_bytes: Any
    state_bytes: Any
    scratch_bytes: Any
    host_bytes: Any = 0
    pool_bytes: Any = 0
    cached_experts: Any = -1

    @property
    def device_bytes(self) -> Any:
        return self.weights_bytes + self.state_bytes + self.scratch_bytes

    def at(self, begin: int, end: int) -> "Footprint":
        values = (getattr(self, each.name) for each in fields(self))
        return Footprint(*(int(value[begin, end] if np.ndim(value) else value) for value in values))


class Footprints:
    """What a stage of any range within [begin, end) allocates. The default is the whole model."""

    def __init__(self, model: Model, target: Target, config: StageConfig, begin: int = 0, end: int = 0) -> None:
        self._model, self._target, self._config, self._begin = model, target, config, begin
        self._pages = pages = kv_pages(config, target)
        self._layers = model.layers(target, begin, end or model.geometry.num_layers, pages)
        self.num_experts = max((block.num_experts for block in expert_blocks(self._layers)), default=0)
        self.pool_bytes = max(map(room, pages.buffers))
        weights, states, in_host, kinds = [], [], [], []
        for index, layer in enumerate(self._layers, begin):
            work = self._workspace(1)
            own = {pages.table, *buffers_of(layer.launches(work, 1))}.difference(work.buffers)
            weights.append({buffer: room(buffer) for buffer in own if buffer.contents})
            states.append({buffer: room(buffer) for buffer in own if not (buffer.contents or buffer.in_host)})
            in_host.append({buffer: room(buffer) for buffer in own if buffer.in_host})
            encodings = frozenset(
                (t.name.split(".", 2)[-1], encoding_of(t.type.name)) for t in model.held_tensors(index)
            )
            kinds.append((encodings, *work.sizes.items()))
        # Building every plan of every layer takes seconds, and layers of one kind want the same scratch.
        self._kinds: list[Hashable] = [*kinds]
        shelves: Any = self._sums(sum(n for _, n in layer.pieces(0, config.max_context)) for layer in self._layers)
        state_bytes = self._table(states) + pages.num_checkpoints * room(Buffer(shelves))
        scratch = self._table(self._scratch(plan_widths(config.max_rows)))
        self.resident = Footprint(self._table(weights), state_bytes, scratch, self._table(in_host), self.pool_bytes)
        self.expert_bytes = self._per_block(lambda block: sum(map(room, expert_weights(block))))

    def of(self, begin: int, end: int) -> Footprint:
        """Exactly, with every expert on the device."""
        return self.resident.at(begin, end)

    def within(self, room_bytes: int) -> Footprint:
        """The table for a GPU with so much room, which caches its experts where it must. It may still need more.

        With a cache, `host_bytes` may be too high by what one layer has on the device, for each region of a loan.
        """
        whole, cap_mib = self.resident, self._config.expert_cache_mib
        cap_bytes = np.iinfo(np.int64).max if cap_mib is None else cap_mib << 20
        is_cached = (self.expert_bytes > cap_bytes) | (whole.device_bytes > room_bytes) & (self.expert_bytes > 0)
        if not (self._target.is_gpu and is_cached.any()):
            return whole
        empty, place_bytes, widest_bytes, loan_bytes, num_regions = self._empty_cache
        count = np.minimum(room_bytes - empty.device_bytes, cap_bytes) // np.maximum(place_bytes, 1)
        count = count.clip(0, self.num_experts)
        cache_bytes = count * place_bytes
        # The places under each region but the last may reach past its scratch, and that much holds none.
        loan_bytes = loan_bytes + np.minimum((num_regions - 1) * count * widest_bytes, cache_bytes)
        lent_bytes = np.minimum(cache_bytes, loan_bytes + count * widest_bytes) * (loan_bytes > 0)
        cached = replace(
            empty,
            weights_bytes=empty.weights_bytes + cache_bytes,
            scratch_bytes=empty.scratch_bytes + np.maximum(loan_bytes - cache_bytes, 0),
            host_bytes=empty.host_bytes - cache_bytes + lent_bytes,
            cached_experts=count,
        )
        return Footprint(*(np.where(is_cached, getattr(cached, f.name), getattr(whole, f.name)) for f in fields(whole)))

    @cached_property
    def _empty_cache(self) -> tuple[Footprint, np.ndarray, int, np.ndarray, int]:
        """The table with no expert on the device and no loan; the bytes of one place in each layer of a range, and in
        the largest layer; the scratch that a streaming plan borrows; and the most regions that hold it.
        """
        whole, max_rows = self.resident, self._config.max_rows
        cache = ExpertCache(self._layers, 0)
        # Each layer's counts may end up in a buffer of their own.
        kept = self._per_block(lambda block: sum(map(room, [*block.cache.device_buffers, Buffer(1)])))
        landing = self._scratch(plan_widths(min(max_rows, MAX_FETCHING_ROWS)))
        loan = self._scratch([max_rows], cache) if max_rows > MAX_FETCHING_ROWS else [{}] * len(self._layers)
        weights_bytes, host_bytes = whole.weights_bytes - self.expert_bytes + kept, whole.host_bytes + self.expert_bytes
        empty = replace(whole, weights_bytes=weights_bytes, scratch_bytes=self._table(landing), host_bytes=host_bytes)
        place_bytes = self._per_block(lambda block: sum(room(Buffer(m.matrix_bytes)) for m in block.matrices))
        largest = {name: Buffer(max(wants.get(name, 0) for wants in loan)) for name in {*chain(*loan)}}
        num_regions = len(cache.regions(self._target, largest)) or 1
        return empty, place_bytes, int(place_bytes.diagonal(1).max()), self._table(loan), num_regions

    def _scratch(self, widths: Sequence[int], streaming: ExpertCache | None = None) -> list[_Wants]:
        """What each layer's plans of those widths want."""
        of_kind: dict[Hashable, _Wants] = {}
        wants: list[_Wants] = []
        for kind, layer in zip(self._kinds, self._layers, strict=True):
            work = self._workspace(max(widths))
            if streaming:
                streaming.stream_in(work)
            if kind not in of_kind:
                list(chain(*(layer.launches(work, width) for width in widths)))
                of_kind[kind] = work.sizes
            # The room for experts on their way follows the types of their matrices, which differ within a kind.
            for block, width in product(expert_blocks([layer]), widths):
                if block.cache:
                    block.cache.stacks(work, width, block.most_used(width))
            wants.append({**of_kind[kind], **work.sizes})
        return wants

    def _workspace(self, max_rows: int) -> Workspace:
        return Workspace(self._target, self._model.geometry.row_width, max_rows)

    def _per_block(self, num_bytes: Callable[[Any], int]) -> np.ndarray:
        return self._sums(sum(map(num_bytes, expert_blocks([layer]))) for layer in self._layers)

    def _sums(self, each_layer: Iterable[int]) -> np.ndarray:
        cumulative = np.cumsum([0] * (self._begin + 1) + [*each_layer], dtype=np.int64)
        return np.triu(cumulative - cumulative[:, None])

    def _table(self, each_layer: Sequence[_Wants]) -> np.ndarray:
        names = {name: index for index, name in enumerate(dict.fromkeys(chain(*each_layer)))}
        sizes, end = np.zeros((len(each_layer), len(names)), np.int64), self._begin + len(each_layer)
        for row, wants in zip(sizes, each_layer, strict=True):
            row[[names[name] for name in wants]] = [*wants.values()]
        table = np.zeros((end + 1, end + 1), np.int64)
        for begin in range(self._begin, end):
            table[begin, begin + 1 :] = np.maximum.accumulate(sizes[begin - self._begin :]).sum(axis=1)
        return table


def expert_weights(block: Experts) -> list[Buffer]:
    return [matrix.weights for matrix in block.matrices]


def kv_pages(config: StageConfig, target: Target) -> Pages:
    limits = config.num_slots, config.max_context, config.num_checkpoints, config.usable_cache_tokens
    return Pages(config.kv_type, *limits, resident=config.kv_resident if target.is_gpu else 0)

"""The time of a pass, predicted from the bytes and products of its matrices. Attention is taken to be short."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np

from strata.device.target import Target
from strata.main.planner.memory import MemoryMap
from strata.main.planner.search import Split
from strata.main.planner.site import Site
from strata.model.blocks.cached_experts import MAX_FETCHING_ROWS
from strata.model.blocks.hyper import fused
from strata.model.files.geometry import positive
from strata.model.files.tensor import Tensor
from strata.model.model import Model
from strata.model.ops.kv_pages import Pages
from strata.model.ops.tiling import MAX_NARROW
from strata.model.ops.workspace import Workspace
from strata.worker.speed import CHUNK_ROWS, FETCH_SHARE, WINDOW_ROWS, Speed

_CACHE_LAUNCHES = 2
# The products' share of a prompt's time on an H200. The rest is attention, recurrence and bringing the rows.
_PRODUCTS_SHARE = 0.85


@dataclass(frozen=True)
class Prediction:
    """Tokens a second, without drafts: one stream's, that of `num_streams` together, and a long prompt's."""

    decode_tok_s: float
    batch_tok_s: float
    prompt_tok_s: float
    num_streams: int


class CostModel:
    """The times of a measured cluster that decodes `num_streams` sequences at once."""

    def __init__(self, model: Model, memory: MemoryMap, num_streams: int) -> None:
        self._model, self._memory, self._cluster = model, memory, (cluster := memory.cluster)
        self.num_streams, self.chunk_rows = num_streams, min(memory.config.prefill, memory.config.max_context)
        self._row_bytes = model.geometry.row_width * cluster.hop_value_bytes
        self.stages_s = cache(self._stages_s)
        self._num_launches = cache(self._count_launches)

    def predict(self, split: Split) -> Prediction:
        num_groups = min(self.num_streams, sum(begin < end for begin, end in split))
        return Prediction(
            decode_tok_s=1 / self._round_s(split, 1, 1),
            batch_tok_s=self.num_streams / self._round_s(split, num_groups, self.num_streams / num_groups),
            prompt_tok_s=_PRODUCTS_SHARE * self.chunk_rows / self._chunk_s(split, self.chunk_rows),
            num_streams=self.num_streams,
        )

    def hop_s(self, site: Site, num_rows: float) -> float:
        """For rows to go to a site and come back."""
        return site.hop.round_trip_s + 2 * num_rows * self._row_bytes / site.hop.bytes_per_s if site.hop else 0.0

    def head_s(self, num_rows: float) -> float:
        tensors = self._model.file.tensors
        return _matrix_s(tensors.get("output.weight", self._model.embedding), _speed(self._cluster.head), num_rows)

    def _round_s(self, split: Split, num_groups: int, num_rows: float) -> float:
        """For each group of slots to gain a token: one trip through the chain, or the busiest processor's share."""
        busy_s = self._busy_s(split, num_rows)
        busy_s[self._cluster.head.name] += self.head_s(num_rows)
        hops_s = sum(self.hop_s(site, num_rows) for site, _ in self._used(split))
        return max(sum(busy_s.values()) + hops_s, num_groups * max(busy_s.values()))

    def _chunk_s(self, split: Split, num_rows: int) -> float:
        """Chunks overlap, so the slowest processor or link sets the pace. Layer 0 takes one stream's width."""
        embedding_share = 1 / self._model.geometry.num_streams
        links_s = [
            num_rows * self._row_bytes / site.hop.bytes_per_s * (embedding_share if is_whole else 1)
            for site, is_whole in self._used(split)
            if site.hop
        ]
        return max(*self._busy_s(split, num_rows).values(), *links_s, 0.0)

    def _used(self, split: Split) -> list[tuple[Site, bool]]:
        """Each site that has layers, and whether it has them all."""
        whole = 0, self._model.geometry.num_layers
        return [
            (site, part == whole) for site, part in zip(self._cluster.sites, split, strict=True) if part[0] < part[1]
        ]

    def _busy_s(self, split: Split, num_rows: float) -> dict[str, float]:
        busy_s: dict[str, float] = defaultdict(float)
        for index, (site, (begin, end)) in enumerate(zip(self._cluster.sites, split, strict=True)):
            busy_s[site.name] += float(self.stages_s(index, num_rows)[begin, end])
        return busy_s

    def _stages_s(self, index: int, num_rows: float) -> np.ndarray:
        """Entry (K, K2) is the time that a site takes over layers [K, K2)."""
        site = self._cluster.sites[index]
        speed = _speed(site)
        times = [
            sum(self._tensor_s(tensor, speed, num_rows) for tensor in self._model.held_tensors(layer))
            + num_launches * speed.launch_s
            for layer, num_launches in enumerate(self._num_launches(site.target))
        ]
        cumulative = np.cumsum([0.0, *times])
        stages_s, memory = cumulative - cumulative[:, None], self._memory
        if not memory.allowed[index][np.triu_indices(len(stages_s), 1)].any():
            return stages_s
        table, touched, link = memory.table(index), self._touched_share(num_rows), speed.host_bytes_per_s
        if num_rows > MAX_FETCHING_ROWS:  # All that host memory holds crosses beside the work.
            cached_s = np.maximum(stages_s, table.host_bytes / link)
        elif num_rows > MAX_NARROW:
            cached_s = stages_s + table.host_bytes * touched / link
        else:
            num_layers = np.arange(len(stages_s)) - np.arange(len(stages_s))[:, None]
            fetch_s = memory.missed_bytes(index, max(num_rows, 1)) * touched / (FETCH_SHARE * link)
            cached_s = stages_s + fetch_s + _CACHE_LAUNCHES * num_layers * speed.launch_s
        return np.where(table.cached_experts < 0, stages_s, cached_s) + memory.over_bytes(index) * touched / link

    def _tensor_s(self, tensor: Tensor, speed: Speed, num_rows: float) -> float:
        if not tensor.name.endswith("_exps.weight"):
            return _matrix_s(tensor, speed, num_rows)
        touched = self._touched_share(num_rows)
        return touched * _matrix_s(tensor, speed, num_rows * self._touched_share(1) / touched)

    def _touched_share(self, num_rows: float) -> float:
        """Each row picks its experts at random, and an expert is read once for all the rows that picked it."""
        file = self._model.file
        return (
            1 - (1 - positive(file, "expert_used_count", int, 1) / positive(file, "expert_count", int, 1)) ** num_rows
        )

    def _count_launches(self, target: Target) -> list[int]:
        geometry = self._model.geometry
        work = Workspace(target, geometry.row_width, 1)
        layers = self._model.layers(target, 0, geometry.num_layers, Pages("fp16", 1, 1))
        return [len(fused(layer.launches(work, 1))) for layer in layers]


def _speed(site: Site) -> Speed:
    assert site.speed
    return site.speed


def _matrix_s(tensor: Tensor, speed: Speed, num_rows: float) -> float:
    """Straight lines through the three widths that were measured. No width is faster than reading the weights."""
    num_weights, read_s = math.prod(tensor.shape), tensor.num_bytes / speed.bytes_per_s
    window_s = max(read_s, WINDOW_ROWS * num_weights / speed.window_products_per_s)
    widest = max(num_rows, CHUNK_ROWS)
    chunk_s = max(window_s, widest * num_weights / speed.chunk_products_per_s)
    if num_rows <= WINDOW_ROWS:
        return read_s + (window_s - read_s) * (num_rows - 1) / (WINDOW_ROWS - 1)
    return window_s + (chunk_s - window_s) * (num_rows - WINDOW_ROWS) / (widest - WINDOW_ROWS)

"""The time of a pass, predicted from the bytes and products of its matrices. Attention is taken to be short."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from strata.device.target import Target
from strata.main.planner.site import Cluster, Site
from strata.model.architectures import Model
from strata.model.file import Tensor
from strata.model.geometry import positive
from strata.model.hyper import joined
from strata.model.pages import Pages
from strata.model.workspace import Workspace
from strata.worker.speed import CHUNK_ROWS, WINDOW_ROWS, Speed

Split = Sequence[tuple[int, int]]
"""A half-open range of layers for each site. An empty one leaves the site unused."""


@dataclass(frozen=True)
class Prediction:
    """Tokens a second, without drafts: one stream's, all slots' together, and a long prompt's."""

    decode_tok_s: float
    batch_tok_s: float
    prompt_tok_s: float


class Timing:
    def __init__(self, model: Model, cluster: Cluster) -> None:
        self._model, self._cluster = model, cluster
        self._row_bytes = model.geometry.row_width * cluster.hop_value_bytes
        self.cumulative_s = cache(self._cumulative_s)
        self._num_launches = cache(self._count_launches)

    def predict(self, split: Split) -> Prediction:
        options = self._cluster.head.options
        num_groups = min(options.num_slots, sum(begin < end for begin, end in split))
        chunk_rows = min(options.prefill, options.max_context)
        return Prediction(
            decode_tok_s=1 / self._round_s(split, 1, 1),
            batch_tok_s=options.num_slots / self._round_s(split, num_groups, options.num_slots / num_groups),
            prompt_tok_s=chunk_rows / self._chunk_s(split, chunk_rows),
        )

    def stage_s(self, index: int, begin: int, end: int, num_rows: float) -> float:
        times = self.cumulative_s(index, num_rows)
        return float(times[end] - times[begin])

    def hop_s(self, site: Site, num_rows: float) -> float:
        """For rows to go to a site and come back."""
        return site.hop.round_trip_s + 2 * num_rows * self._row_bytes / site.hop.bytes_per_s if site.hop else 0.0

    def head_s(self, num_rows: float) -> float:
        tensors = self._model.file.tensors
        return _matrix_s(tensors.get("output.weight", self._model.embedding), self._cluster.head.speed, num_rows)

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
            busy_s[site.name] += self.stage_s(index, begin, end, num_rows)
        return busy_s

    def _cumulative_s(self, index: int, num_rows: float) -> np.ndarray:
        """Entry K is the time that a site takes over layers [0, K)."""
        site = self._cluster.sites[index]
        times = [
            sum(self._tensor_s(tensor, site.speed, num_rows) for tensor in self._model.layer_tensors(layer))
            + num_launches * site.speed.launch_s
            for layer, num_launches in enumerate(self._num_launches(site.target))
        ]
        return np.cumsum([0.0, *times])

    def _tensor_s(self, tensor: Tensor, speed: Speed, num_rows: float) -> float:
        if not tensor.name.endswith("_exps.weight"):
            return _matrix_s(tensor, speed, num_rows)
        # Each row picks its experts at random, and an expert is read once for all the rows that picked it.
        chance = positive(self._model.file, "expert_used_count") / tensor.shape[0]
        touched = 1 - (1 - chance) ** num_rows
        return touched * _matrix_s(tensor, speed, num_rows * chance / touched)

    def _count_launches(self, target: Target) -> list[int]:
        geometry = self._model.geometry
        work = Workspace(target, geometry.row_width, 1)
        layers = self._model.layers(target, 0, geometry.num_layers, Pages("fp16", 1, 1))
        return [len(joined(layer.launches(work, 1))) for layer in layers]


def _matrix_s(tensor: Tensor, speed: Speed, num_rows: float) -> float:
    """Straight lines through the three widths that were measured. No width is faster than reading the weights."""
    num_weights, read_s = math.prod(tensor.shape), tensor.num_bytes / speed.bytes_per_s
    window_s = max(read_s, WINDOW_ROWS * num_weights / speed.window_products_per_s)
    widest = max(num_rows, CHUNK_ROWS)
    chunk_s = max(window_s, widest * num_weights / speed.chunk_products_per_s)
    if num_rows <= WINDOW_ROWS:
        return read_s + (window_s - read_s) * (num_rows - 1) / (WINDOW_ROWS - 1)
    return window_s + (chunk_s - window_s) * (num_rows - WINDOW_ROWS) / (widest - WINDOW_ROWS)

"""The choice of a split: the fastest that fits, or how far the cluster falls short."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from strata.errors import StrataError
from strata.main.planner.search import cheapest, frontier
from strata.main.planner.site import Cluster, Site
from strata.main.planner.timing import Prediction, Split, Timing
from strata.model.architectures import Model
from strata.worker.footprint import Footprint, Footprints

# Among splits that decode within this share of the best, the one that reads prompts fastest wins.
_NEAR_BEST = 0.98
_LESS_MEMORY = "lower --max-context, --batch, --prefill or --prompt-cache, or use a smaller quantization"


@dataclass(frozen=True)
class PlannedStage:
    """`row_s` is the time of one row in the stage, and `hop_s` on the link to it."""

    site: Site
    begin: int
    end: int
    memory: Footprint
    row_s: float
    hop_s: float


@dataclass(frozen=True)
class Plan:
    cluster: Cluster
    stages: tuple[PlannedStage, ...]
    head_s: float
    speed: Prediction


class Planner:
    def __init__(self, model: Model, cluster: Cluster) -> None:
        self._cluster, self._num_layers = cluster, model.geometry.num_layers
        self._timing = Timing(model, cluster)
        footprints = cache(lambda target, options: Footprints(model, target, options))
        self._footprints = [footprints(site.target, site.options) for site in cluster.sites]
        self._needed_bytes = [*map(cache(self._range_bytes), self._footprints)]

    def best(self) -> Plan:
        """With one slot the best split for one stream, and with more the best for all of them together."""
        self._check_head()
        for with_fallback in (False, True):
            allowed = [self._allowed(index, with_fallback) for index in range(len(self._cluster.sites))]
            speeds = {split: self._timing.predict(split) for split in dict.fromkeys(self._candidates(allowed))}
            if speeds:
                good_tok_s = _NEAR_BEST * max(speed.batch_tok_s for speed in speeds.values())
                good = [split for split, speed in speeds.items() if speed.batch_tok_s >= good_tok_s]
                return self._plan(max(good, key=lambda split: speeds[split].prompt_tok_s))
        raise self._shortfall(allowed)

    def given(self, split: Split) -> Plan:
        """The figures of a split that the user chose. Raises StrataError if it does not fit."""
        self._check_head()
        for site, needed_bytes, (begin, end) in zip(self._cluster.sites, self._needed_bytes, split, strict=True):
            if site.layers not in (None, (begin, end)):
                raise StrataError(
                    f"{site.label} was started with layers {_range(site.layers)}, not {_range((begin, end))}. "
                    "Change --layer-split, or start it without --stage-begin and --stage-end."
                )
            if begin < end and not site.layers and needed_bytes[begin, end] > site.free_bytes:
                raise StrataError(
                    f"Layers {_range((begin, end))} need {size(needed_bytes[begin, end])}, and {_named(site)} has "
                    f"{size(site.free_bytes)} for them. Use --layer-split auto, {_LESS_MEMORY}."
                )
        return self._plan(split)

    def _plan(self, split: Split) -> Plan:
        timing, stages = self._timing, []
        for index, (site, (begin, end)) in enumerate(zip(self._cluster.sites, split, strict=True)):
            if begin < end:
                times_s = timing.stage_s(index, begin, end, 1), timing.hop_s(site, 1)
                stages.append(PlannedStage(site, begin, end, self._footprints[index].of(begin, end), *times_s))
        return Plan(self._cluster, tuple(stages), timing.head_s(1), timing.predict(split))

    def _range_bytes(self, footprints: Footprints) -> np.ndarray:
        needed = np.zeros((self._num_layers + 1,) * 2, np.int64)
        for begin, end in zip(*np.triu_indices(len(needed), 1), strict=True):
            needed[begin, end] = footprints.of(int(begin), int(end)).device_bytes
        return needed

    def _allowed(self, index: int, with_fallback: bool) -> np.ndarray:
        """Entry (K, K2) says whether the site may take layers [K, K2)."""
        site, needed_bytes = self._cluster.sites[index], self._needed_bytes[index]
        allowed = np.zeros(needed_bytes.shape, bool)
        if site.layers:
            allowed[site.layers] = True
        elif with_fallback or site.need != "if short":
            allowed = np.triu(needed_bytes <= site.free_bytes, 1)
        np.fill_diagonal(allowed, site.need != "always")
        return allowed

    def _candidates(self, allowed: list[np.ndarray]) -> Iterator[Split]:
        """Slots travel in as many groups as there are stages in use, which is itself part of the choice."""
        sites, options = self._cluster.sites, self._cluster.head.options
        widths = [options.num_slots / count for count in range(1, min(options.num_slots, len(sites)) + 1)]
        for num_rows in dict.fromkeys([*widths, min(options.prefill, options.max_context)]):
            costs, loads = [], []
            for index, site in enumerate(sites):
                times = self._timing.cumulative_s(index, num_rows)
                busy_s = times - times[:, None]
                hop_s = self._timing.hop_s(site, num_rows) * (busy_s > 0)
                costs.append(np.where(allowed[index], busy_s + hop_s, np.inf))
                has_head = site.name == self._cluster.head.name and num_rows in widths
                loads.append(busy_s + has_head * self._timing.head_s(num_rows))
            yield from frontier(costs, loads)

    def _check_head(self) -> None:
        head, head_bytes = self._cluster.head, self._cluster.head_bytes
        if head_bytes > head.free_bytes:
            raise StrataError(
                f"The head and any draft layer need {size(head_bytes)}, and {head.device} has {size(head.free_bytes)} "
                "for them. Choose another --main-device, or lower --vram-reserve-mib."
            )

    def _shortfall(self, allowed: list[np.ndarray]) -> StrataError:
        sites = self._cluster.sites
        if (count := sum(site.need == "always" for site in sites)) > self._num_layers:
            return StrataError(f"{count} workers cannot share {self._num_layers} layers. Use fewer.")
        for site, needed_bytes, ranges in zip(sites, self._needed_bytes, allowed, strict=True):
            if not ranges.any():
                return StrataError(
                    f"{_named(site)} has {size(site.free_bytes)} for layers, and the smallest needs "
                    f"{size(needed_bytes.diagonal(1).min())}. Leave it out, {_LESS_MEMORY}."
                )
        # One more site, of any size, shows how little would have to be added, and where.
        costs = [np.where(ranges, 0.0, np.inf) for ranges in allowed]
        extra = np.where(np.triu(np.ones_like(allowed[0])), self._needed_bytes[0], np.inf)
        splits = [cheapest([*costs[:place], extra, *costs[place:]]) for place in range(len(sites) + 1)]
        gaps = [split[place] for place, split in enumerate(splits) if split]
        if not gaps:
            fixed = ", ".join(f"{site.label} has {_range(site.layers)}" for site in sites if site.layers)
            return StrataError(
                f"No split suits the ranges that the workers were started with: {fixed}. "
                "List them in layer order, or start them without --stage-begin and --stage-end."
            )
        begin, end = min(gaps, key=lambda gap: extra[gap])
        room = "; ".join(f"{_named(site)} has {size(site.free_bytes)}" for site in sites)
        return StrataError(
            f"The model does not fit: {end - begin} of its {self._num_layers} layers, such as {_range((begin, end))}, "
            f"have no place, and need {size(extra[begin, end])} more. After the head and the reserve, {room}. "
            f"Add a device, {_LESS_MEMORY}."
        )


def size(num_bytes: float) -> str:
    num_bytes = max(num_bytes, 0)
    return f"{num_bytes / 2**30:,.2f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"


def _range(layers: tuple[int, int] | None) -> str:
    return "[{}, {})".format(*layers or (0, 0))


def _named(site: Site) -> str:
    return f"{site.label} on {site.device}"

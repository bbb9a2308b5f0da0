"""The plan: the sizes that memory allows, and the fastest split that fits them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from strata.errors import StrataError
from strata.main.drafting import DraftOptions
from strata.main.drafting.layout import resolve_draft_layer
from strata.main.planner.memory import MemoryMap, Needs, Overflow
from strata.main.planner.search import Split, frontier
from strata.main.planner.site import Cluster, Site
from strata.main.planner.timing import CostModel, Prediction
from strata.main.vision.choice import Vision
from strata.model.model import Model
from strata.worker.footprint import Footprint
from strata.worker.options import StageConfig, StageOptions
from strata.worker.sizing import AGENT_CONTEXT, MAX_POOL_BYTES, Ladder, highest, miss_rate, useful, weighed

# Among splits that decode within this share of the best, the one that reads prompts fastest wins.
_NEAR_BEST = 0.98
# Remote workers keep their last split while it has this share of the best one's speeds, since measurements vary.
_WORTH_KEEPING = 0.9
# Of the share that the layers would have if the draft layer kept no experts.
_DRAFT_SHARE = 0.9


@dataclass(frozen=True)
class PlannedStage:
    """It may take `room_bytes`. `row_s` is the time of one row in the stage, and `hop_s` on the link to it.

    `miss_rate` is that of its expert cache, as predicted for one stream.
    """

    site: Site
    begin: int
    end: int
    memory: Footprint
    room_bytes: int
    row_s: float
    hop_s: float
    miss_rate: float

    @property
    def over_bytes(self) -> int:
        """The experts that a CPU leaves in a file."""
        return 0 if self.site.is_loaded else max(self.memory.device_bytes - self.room_bytes, 0)


@dataclass(frozen=True)
class Plan:
    """`drafting` names the draft layer, or has False for it. The times are 0, and `speed` None, unless measured.

    `head_bytes` counts the draft layer and the vision tower too. `warnings` are for whoever uses the plan to log.
    """

    model: Model
    config: StageConfig
    drafting: DraftOptions
    stages: tuple[PlannedStage, ...]
    head: Site
    head_bytes: int
    head_s: float
    speed: Prediction | None
    vision: Vision | None = None
    warnings: tuple[str, ...] = ()

    @property
    def num_workers(self) -> int:
        return sum(stage.site.kind != "main process" for stage in self.stages)


def make_plan(
    model: Model,
    cluster: Cluster,
    options: StageOptions,
    drafting: DraftOptions,
    measure: Callable[[Cluster], Cluster] = lambda cluster: cluster,
    vision: Vision | None = None,
) -> Plan:
    """`measure` adds the cluster's speeds, and is called only if several splits fit.

    A vision tower that is not required is given up if the model, or an agent's context, fits only without it.
    """
    needs, found = Needs(model), resolve_draft_layer(model, drafting)
    drafts = [*dict.fromkeys([found, found if drafting.mtp else replace(found, mtp=False)])]
    if not vision:
        return _fit(needs, cluster, options, drafts, measure)
    seeing, enough = None, min(AGENT_CONTEXT, options.full_context(model.geometry.context_length))
    try:
        with_tower = replace(cluster, tower_bytes=vision.memory_bytes)
        seeing = replace(_fit(needs, with_tower, options, drafts, measure), vision=vision)
    except StrataError:
        if vision.is_required:
            raise
    if seeing and (vision.is_required or seeing.config.max_context >= enough):
        return seeing
    plan = _fit(needs, cluster, options, drafts, measure)
    return seeing if seeing and plan.config.max_context < enough else plan


def _fit(
    needs: Needs,
    cluster: Cluster,
    options: StageOptions,
    drafts: list[DraftOptions],
    measure: Callable[[Cluster], Cluster],
) -> Plan:
    """`drafts` are the ways to draft, best first.

    The split is the best for one sequence, or with `--batch` for that many together.
    """
    model, is_gpu = needs.model, all(site.target.is_gpu for site in cluster.sites if site.need != "if short")

    def limited(rungs: Sequence[StageConfig]) -> list[StageConfig]:
        caps = {name: limit for name, limit in cluster.limits.items() if name not in options.given}
        return [*dict.fromkeys(c.resized({n: min(getattr(c, n), cap) for n, cap in caps.items()}) for c in rungs)]

    ladder = Ladder(options, model, is_gpu=is_gpu)
    memory = _fit_needs(needs, cluster, limited(ladder.needs), options, drafts)
    if memory.num_splits > 1 and not cluster.head.speed:
        cluster = measure(cluster)
    under = cache(partial(MemoryMap, needs, cluster, drafting=memory.drafting, overflow=memory.overflow))
    memory, num_streams = under(memory.config), options.num_slots or 1
    timing = CostModel(model, memory, num_streams) if cluster.head.speed else None
    split = _fastest(memory, timing) if timing else memory.any_split
    assert split

    # Extras move no layer, and leave half of what is spare to other programs.
    kept_bytes = memory.spare_bytes(split) / 2

    def has_room(config: StageConfig) -> bool:
        larger = under(config)
        fits = larger.pool_bytes <= MAX_POOL_BYTES and larger.miss_rate <= memory.miss_rate
        return fits and all(larger.spare_bytes(split) >= kept_bytes)

    # An expert cache takes all that is spare.
    is_full = memory.overflow is Overflow.HOST and memory.miss_rate > 0
    extras = limited([memory.config] if is_full else ladder.extras(memory.config))
    plan = _plan(model, under(highest(extras, has_room)), split, timing)
    return replace(plan, warnings=tuple(_full_disks(memory, split)))


def _fit_needs(
    needs: Needs, cluster: Cluster, rungs: list[StageConfig], options: StageOptions, drafts: list[DraftOptions]
) -> MemoryMap:
    """The best rung that fits. Raises StrataError if none does.

    To keep an agent's context, it first caches experts, then gives up a draft layer that nobody asked for, and only
    then gives layers to the CPU.
    """
    under = cache(partial(MemoryMap, needs, cluster))
    ways = [(choice, overflow) for choice in drafts for overflow in (Overflow.NOWHERE, Overflow.HOST)]
    has_fallback = any(site.need == "if short" for site in cluster.sites)
    ways += [(choice, Overflow.CPU) for choice in drafts if has_fallback]
    for part in (useful(rungs), rungs):
        for choice, overflow in ways:
            if overflow is Overflow.HOST:
                choice = _with_draft_cache(partial(under, part[0], overflow=overflow), choice)
            way = partial(under, drafting=choice, overflow=overflow)
            if way(part[-1]).num_splits or way(part[0]).num_splits:
                return way(weighed(part, options, lambda config: way(config).miss_rate))  # noqa: B023
    # A CPU is of no help where host memory is what is short.
    cached = under(rungs[0], drafting=replace(ways[-1][0], cached_share=0.0), overflow=Overflow.HOST)
    raise (cached if cached.any_split else under(rungs[0], drafting=ways[-1][0], overflow=ways[-1][1])).shortfall()


def _full_disks(memory: MemoryMap, split: Split) -> Iterator[str]:
    """A worker that could not keep one more layer may have left its share to a slower device."""
    for index, (site, (begin, end)) in enumerate(zip(memory.cluster.sites, split, strict=True)):
        over_bytes = memory.over_disk_bytes(index)
        is_full = over_bytes[max(begin - 1, 0), end] or over_bytes[begin, min(end + 1, len(over_bytes) - 1)]
        if site.disk and is_full and not site.layers:
            yield f"{site.label} can take no more layers, since {site.disk.limit}"


def _with_draft_cache(under: Callable[..., MemoryMap], drafting: DraftOptions) -> DraftOptions:
    """A draft layer beside an expert cache keeps about the same share of its own experts as the other layers."""
    if not drafting.mtp:
        return drafting
    least = under(drafting=replace(drafting, cached_share=0.0))
    if not (least.cluster.head.target.is_gpu and least.num_splits and least.any_split):
        return drafting
    parts = [(index, part) for index, part in enumerate(least.any_split) if part[0] < part[1]]
    counts = [(least.table(n).at(*part).cached_experts, least.footprints(n).num_experts) for n, part in parts]
    share = np.mean([count / whole if count >= 0 else 1 for count, whole in counts])
    shared = replace(drafting, cached_share=math.floor(_DRAFT_SHARE * share * 100) / 100)
    return shared if under(drafting=shared).num_splits else least.drafting


def _fastest(memory: MemoryMap, timing: CostModel) -> Split:
    assert memory.any_split
    splits = dict.fromkeys([*_candidates(memory, timing), memory.any_split])
    speeds = {split: timing.predict(split) for split in splits if not memory.host_shortfall(split)}
    good_tok_s = _NEAR_BEST * max(speed.batch_tok_s for speed in speeds.values())
    good = [split for split, speed in speeds.items() if speed.batch_tok_s >= good_tok_s]
    best, last = max(good, key=lambda split: speeds[split].prompt_tok_s), memory.cluster.last_split
    if last and all(memory.allowed[n][part] for n, part in enumerate(last)) and not memory.host_shortfall(last):
        old, new = timing.predict(last), speeds[best]
        if min(old.batch_tok_s / new.batch_tok_s, old.prompt_tok_s / new.prompt_tok_s) >= _WORTH_KEEPING:
            return last
    return best


def _candidates(memory: MemoryMap, timing: CostModel) -> Iterator[Split]:
    """Sequences travel in as many groups as there are stages in use, which is itself part of the choice."""
    cluster = memory.cluster
    widths = [timing.num_streams / count for count in range(1, min(timing.num_streams, len(cluster.sites)) + 1)]
    for num_rows in dict.fromkeys([*widths, timing.chunk_rows]):
        costs, loads = [], []
        for index, site in enumerate(cluster.sites):
            busy_s = timing.stages_s(index, num_rows)
            costs.append(np.where(memory.allowed[index], busy_s + timing.hop_s(site, num_rows) * (busy_s > 0), np.inf))
            has_head = site.name == cluster.head.name and num_rows in widths
            loads.append(busy_s + has_head * timing.head_s(num_rows))
        yield from frontier(costs, loads)


def _plan(model: Model, memory: MemoryMap, split: Split, timing: CostModel | None) -> Plan:
    stages = []
    for index, (site, (begin, end)) in enumerate(zip(memory.cluster.sites, split, strict=True)):
        if begin < end:
            footprint = memory.table(index).at(begin, end)
            rate = float(miss_rate(footprint, memory.footprints(index).num_experts))
            row_s, hop_s = (float(timing.stages_s(index, 1)[begin, end]), timing.hop_s(site, 1)) if timing else (0, 0)
            stages.append(PlannedStage(site, begin, end, footprint, memory.room_bytes[index], row_s, hop_s, rate))
    head = memory.cluster.head, memory.head_bytes, timing.head_s(1) if timing else 0
    return Plan(model, memory.config, memory.drafting, tuple(stages), *head, timing.predict(split) if timing else None)

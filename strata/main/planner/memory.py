"""Which layers each site has room for under one config, and how far a cluster falls short."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from functools import cache, cached_property, partial, reduce

import numpy as np

from strata.device.device import device_bytes, room
from strata.device.plan import Buffer
from strata.device.target import Target
from strata.errors import StrataError, size
from strata.main.drafting import DraftOptions
from strata.main.drafting.layout import head_buffers
from strata.main.planner.search import Split, cheapest
from strata.main.planner.site import Cluster, Site
from strata.model.layer_files import layer_bytes
from strata.model.model import Model
from strata.worker.footprint import Footprint, Footprints
from strata.worker.options import StageConfig
from strata.worker.sizing import MAX_POOL_BYTES, miss_rate

_SIZE_FLAGS = {
    "max_context": "--max-context",
    "num_slots": "--batch",
    "prefill": "--prefill",
    "num_checkpoints": "--prompt-cache",
    "cache_tokens": "--prompt-cache-tokens",
}
_ANY_ROOM = 1 << 60


class Overflow(Enum):
    """Where that goes which the devices cannot hold."""

    NOWHERE = "nowhere"
    HOST = "experts to host memory: a GPU caches them, and with --mmap-experts a CPU maps them"
    CPU = "layers to the CPU"


class Needs:
    """A model's memory on any target under any config, each worked out once."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.footprints: Callable[[Target, StageConfig], Footprints] = cache(partial(Footprints, model))
        self.head_buffers: Callable[..., set[Buffer]] = cache(partial(head_buffers, model))

    @cached_property
    def stored_bytes(self) -> np.ndarray:
        """What each range of layers takes on a worker's disk."""
        ends = np.cumsum([0, *(layer_bytes(self.model, index) for index in range(self.model.geometry.num_layers))])
        return ends - ends[:, None]


class MemoryMap:
    """The cluster's memory under one config. Arrays have an entry (K, K2) for layers [K, K2)."""

    def __init__(
        self, needs: Needs, cluster: Cluster, config: StageConfig, drafting: DraftOptions, overflow: Overflow
    ) -> None:
        self.cluster, self.config, self.drafting, self.overflow = cluster, config, drafting, overflow
        head = needs.head_buffers(cluster.head.target, replace(config, prefill=1), drafting)
        self.head_bytes = device_bytes(head) + cluster.tower_bytes
        self._head_host_bytes = sum(room(buffer) for buffer in head if buffer.in_host)
        self.configs = [replace(config, **site.own) for site in cluster.sites]
        # An unused fallback is not worth working out.
        self._is_usable = [site.need != "if short" or overflow is Overflow.CPU for site in cluster.sites]
        self._needs, self._num_layers = needs, needs.model.geometry.num_layers
        self.table: Callable[[int], Footprint] = cache(self._table)
        self.room_bytes = [self._room_bytes(index) for index in range(len(cluster.sites))]
        self.allowed = [self._allowed(index) for index in range(len(cluster.sites))]

    @property
    def num_splits(self) -> float:
        """How many splits the devices have room for, or 0 if host memory has room for none of them."""
        if self.head_bytes > self.cluster.head.free_bytes or not self.any_split or self.host_shortfall(self.any_split):
            return 0
        return reduce(np.matmul, (ranges.astype(float) for ranges in self.allowed))[0, -1]

    @property
    def pool_bytes(self) -> int:
        """The largest allocation of any site's KV cache."""
        return max((self.footprints(index).pool_bytes for index in self._to_load()), default=0)

    @cached_property
    def any_split(self) -> Split | None:
        """The one that asks the least of host memory."""
        return self._cheapest(lambda index: self.table(index).host_bytes)

    @cached_property
    def miss_rate(self) -> float:
        """The least of any split, over all experts, or infinity if nothing fits."""
        if not self.num_splits or self.pool_bytes > MAX_POOL_BYTES:
            return math.inf
        # A worker that came with a cache counts too, since it wants the same long chunks.
        sites = enumerate(self.cluster.sites)
        used = self._to_load() + [n for n, s in sites if s.is_loaded and self.configs[n].may_cache_experts(s.target)]
        split = self._cheapest(self.missed_bytes)
        assert split
        missed_bytes = sum(self.missed_bytes(index)[split[index]] for index in used)
        return missed_bytes and missed_bytes / self.footprints(used[0]).expert_bytes[0, -1]

    def footprints(self, index: int) -> Footprints:
        config = replace(self.configs[index], reserve_mib=0, mmap_experts=False)
        return self._needs.footprints(self.cluster.sites[index].target, config)

    def missed_bytes(self, index: int, num_streams: float = 1) -> np.ndarray:
        """The site's experts, times its miss rate."""
        footprints = self.footprints(index)
        return footprints.expert_bytes * miss_rate(self.table(index), footprints.num_experts, num_streams)

    def over_bytes(self, index: int) -> np.ndarray:
        """What a CPU would leave in a file."""
        return np.maximum(self._needed_bytes(index) - self.room_bytes[index], 0) * self._spills(index)

    def over_disk_bytes(self, index: int) -> np.ndarray:
        """What a worker could not keep."""
        disk = self.cluster.sites[index].disk
        return np.maximum(self._needs.stored_bytes - (float(disk.num_bytes) if disk else math.inf), 0)

    def spare_bytes(self, split: Split) -> np.ndarray:
        """What is left of the head's memory and of each site's that has yet to load its layers."""
        spare = [self.cluster.head.free_bytes - self.head_bytes]
        for index in self._to_load():
            if split[index][0] < split[index][1]:
                spare.append(self.room_bytes[index] - self._needed_bytes(index)[split[index]])
        return np.array(spare)

    def host_shortfall(self, split: Split) -> StrataError | None:
        """The refusal if the split's expert caches ask more of some machine's host memory than it has."""
        sites, needed = self.cluster.sites, Counter({self.cluster.head.machine: self._head_host_bytes})
        stages = {index: self.table(index).at(*split[index]) for index in self._to_load()}
        for index, stage in stages.items():
            needed[sites[index].machine] += stage.host_bytes + stage.device_bytes * (sites[index].memory == "cpu")
            chunks_bytes = self._chunks_bytes(*split[index])
            needed[sites[index].machine] += chunks_bytes
            needed[self.cluster.head.machine] += chunks_bytes * (sites[index].kind != "main process")
        for index, stage in stages.items():
            site, needed_bytes = sites[index], needed[sites[index].machine]
            if stage.cached_experts >= 0 and needed_bytes > site.host_bytes:
                return StrataError(
                    f"The model does not fit: {_named(site)} has room for {stage.cached_experts:,} of each layer's "
                    f"{self.footprints(index).num_experts:,} experts. Its host then needs {size(needed_bytes)} of "
                    f"memory, and has {size(site.host_bytes)} for that: {size(needed_bytes - site.host_bytes)} too "
                    f"little. Add memory or a device, {self._less_memory()}."
                )
        return None

    def _chunks_bytes(self, begin: int, end: int) -> int:
        """What a process holds of the rows of two chunks on their way into and out of those layers."""
        model, geometry = self._needs.model, self._needs.model.geometry
        num_in = (geometry.row_width if begin else geometry.width) + model.table_width(begin, end)
        num_out = geometry.row_width * bool(end < self._num_layers or self.drafting.mtp)
        return 2 * 4 * self.config.max_rows * (num_in + num_out) * (begin < end)

    def _cheapest(self, cost: Callable[[int], np.ndarray]) -> Split | None:
        used = self._to_load()
        return cheapest([np.where(a, cost(n) if n in used else 0.0, np.inf) for n, a in enumerate(self.allowed)])

    def _to_load(self) -> list[int]:
        return [n for n, site in enumerate(self.cluster.sites) if self._is_usable[n] and not site.is_loaded]

    def _spills(self, index: int) -> bool:
        may_spill = self.overflow is not Overflow.NOWHERE and self.configs[index].mmap_experts
        return may_spill and index in self._to_load() and not self.cluster.sites[index].target.is_gpu

    def _table(self, index: int) -> Footprint:
        """What the site allocates. A remote worker says itself whether it may cache experts."""
        site, config = self.cluster.sites[index], self.configs[index]
        may_cache = config.may_cache_experts(site.target)
        if site.is_loaded:
            return self.footprints(index).within(site.free_bytes if may_cache else _ANY_ROOM)
        may_shrink = self.overflow is Overflow.HOST and (may_cache or site.kind != "worker")
        return self.footprints(index).within(self.room_bytes[index] if may_shrink else _ANY_ROOM)

    def _needed_bytes(self, index: int) -> np.ndarray:
        return self.table(index).device_bytes

    def _room_bytes(self, index: int) -> int:
        """Sites on one memory share what the head leaves: evenly, or by their needs where their layers are given."""
        sites, site = self.cluster.sites, self.cluster.sites[index]
        # A remote worker's figure is its own: a container may have a share of the memory that it seems to have here.
        local = [other for other in self._to_load() if "worker" not in (site.kind, sites[other].kind)]
        sharing = {index, *(other for other in local if sites[other].memory == site.memory)}
        room_bytes = site.free_bytes - self.head_bytes * (site.memory == self.cluster.head.memory)
        room_bytes -= sum(sites[other].process_bytes for other in sharing)
        if len(sharing) == 1 or not all(sites[other].layers for other in sharing):
            return room_bytes // len(sharing)
        needed = {other: int(self.footprints(other).resident.device_bytes[sites[other].layers]) for other in sharing}
        return room_bytes * needed[index] // sum(needed.values())

    def _allowed(self, index: int) -> np.ndarray:
        site = self.cluster.sites[index]
        allowed = np.zeros((self._num_layers + 1,) * 2, bool)
        if site.is_loaded:
            allowed[site.layers] = True
        elif self._is_usable[index]:
            movable_bytes = self.footprints(index).expert_bytes * self._spills(index)
            fitting = np.triu(self._needed_bytes(index) - movable_bytes <= self.room_bytes[index], 1)
            fitting &= self.over_disk_bytes(index) == 0
            allowed[site.layers or ...] = fitting[site.layers or ...]
        np.fill_diagonal(allowed, site.need != "always")
        return allowed

    def shortfall(self) -> StrataError:
        """Why no split fits."""
        sites, head = self.cluster.sites, self.cluster.head
        if self.head_bytes > head.free_bytes:
            return StrataError(
                f"The head and any draft layer{' and the vision tower' * bool(self.cluster.tower_bytes)} need "
                f"{size(self.head_bytes)}, and {head.device} has {size(head.free_bytes)} for them. "
                "Choose another --main-device, or lower --vram-reserve-mib."
            )
        if self.any_split and (refusal := self.host_shortfall(self.any_split)):
            return refusal
        if not self.any_split and any(site.disk for site in sites):
            return self._disk_shortfall()
        if (count := sum(site.need == "always" for site in sites)) > self._num_layers:
            return StrataError(f"{count} workers cannot share {self._num_layers} layers. Use fewer.")
        for index in range(len(sites)):
            if not self.allowed[index].any():
                return self._too_small(index)
        # One more site, of any size, shows how little would have to be added, and where.
        costs = [np.where(ranges, 0.0, np.inf) for ranges in self.allowed]
        extra = np.where(np.triu(np.ones_like(self.allowed[0])), self._needed_bytes(0), np.inf)
        splits = [cheapest([*costs[:place], extra, *costs[place:]]) for place in range(len(sites) + 1)]
        gaps = [split[place] for place, split in enumerate(splits) if split]
        if not gaps:
            fixed = ", ".join(f"{site.label} has {_range(site.layers)}" for site in sites if site.layers)
            return StrataError(
                f"No split suits the ranges that the workers were started with: {fixed}. "
                "List them in layer order, or start them without --stage-begin and --stage-end."
            )
        begin, end = min(gaps, key=lambda gap: extra[gap])
        rooms = "; ".join(f"{_named(site)} has {size(n)}" for site, n in zip(sites, self.room_bytes, strict=True))
        return StrataError(
            f"The model does not fit: {end - begin} of its {self._num_layers} layers, such as {_range((begin, end))}, "
            f"have no place, and need {size(extra[begin, end])} more. After the head and the reserve, {rooms}. "
            f"Add a device, {self._less_memory()}.{self._cpu_remedy()}"
        )

    def _disk_shortfall(self) -> StrataError:
        """The least that a worker would have to keep, unless memory is short as well."""
        sites = self.cluster.sites
        unlimited = replace(self.cluster, sites=tuple(replace(site, disk=None) for site in sites))
        memory = MemoryMap(self._needs, unlimited, self.config, self.drafting, self.overflow)
        if not (split := memory._cheapest(self.over_disk_bytes)):
            return memory.shortfall()
        index = max(range(len(sites)), key=lambda index: self.over_disk_bytes(index)[split[index]])
        site, layers = sites[index], split[index]
        assert site.disk
        stored = size(self._needs.stored_bytes[layers])
        return StrataError(f"{site.label}: layers {_range(layers)} take {stored}, and {site.disk.limit}")

    def _less_memory(self) -> str:
        """Sizes that are already as small as fitting makes them have little left to give."""
        flags = [flag for name, flag in _SIZE_FLAGS.items() if getattr(self.config, name) > getattr(StageConfig, name)]
        return f"lower {' or '.join(flags)}, " * bool(flags) + "or use a smaller quantization"

    def _cpu_remedy(self) -> str:
        """A small machine loses more to the reserve and to a worker's process than to any size."""
        for site in self.cluster.sites:
            if site.memory == "cpu" and site.process_bytes and site.need == "always":
                kept_bytes = site.process_bytes + (site.own["reserve_mib"] << 20)
                return f" `--local-workers 0 --vram-reserve-mib 0` would free up to {size(kept_bytes)} more."
            if site.kind == "worker" and not site.is_loaded and (reserve_mib := site.own.get("reserve_mib")):
                return f" The {site.label} keeps {reserve_mib:,} MiB free, by a --vram-reserve-mib of its own."
        return ""

    def _too_small(self, index: int) -> StrataError:
        site, needed, has = self.cluster.sites[index], self._needed_bytes(index), size(self.room_bytes[index])
        if not site.layers:
            return StrataError(
                f"{_named(site)} has {has} for layers, and the smallest needs {size(needed.diagonal(1).min())}. "
                f"Leave it out, {self._less_memory()}.{self._cpu_remedy()}"
            )
        has_experts = self.footprints(index).expert_bytes[site.layers]
        may_spill = has_experts and not (site.target.is_gpu or self.configs[index].mmap_experts)
        return StrataError(
            f"Layers {_range(site.layers)} need {size(needed[site.layers])}, and {_named(site)} has {has} for them. "
            f"Use --layer-split auto{' or --mmap-experts' if may_spill else ''}, {self._less_memory()}."
        )


def _range(layers: tuple[int, int] | None) -> str:
    return "[{}, {})".format(*layers or (0, 0))


def _named(site: Site) -> str:
    return f"{site.label} on {site.device}"

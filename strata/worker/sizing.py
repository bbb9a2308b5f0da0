"""Fitting the sizes that the user left open to memory: a ladder of ever larger configs, and the highest that fits."""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from strata.device import ledger
from strata.device.target import Target
from strata.model.files.geometry import positive
from strata.model.model import Model
from strata.worker.footprint import Footprint, Footprints
from strata.worker.options import FITTED_CHECKPOINTS, FITTED_SLOTS, StageConfig, StageOptions

log = logging.getLogger(__name__)

# With less, a coding agent's first request is refused.
AGENT_CONTEXT = 16384
# With less, it has room for few turns.
_USABLE_CONTEXT = 32768
# An Intel GPU allocates less than 4 GiB at once, and some CPU runtimes 2 GiB.
MAX_POOL_BYTES = 2 << 30
_MIN_CACHE_TOKENS = 65536
# What host memory must have left beside the experts, for the processes themselves.
HOST_RESERVE_BYTES = 1536 << 20
# The cached share of a layer's experts, and how often a row's expert is then absent. These are the cache's own figures
# on `synth:flash-next,routing=topics`.
_SHARES = 0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.65, 0.8, 1
_MISS_RATES = 1, 0.8, 0.69, 0.49, 0.325, 0.23, 0.135, 0.078, 0.04, 0.022, 0.01, 0
# What context and slots may add to the miss rate. It slows Flash-Next's decoding by 2 to 4%.
_SPARE_MISS_RATE = 0.01
# What a usable context may add. Only a small cache loses that much, and a point then slows decoding least.
_BASIC_MISS_RATE = 0.03
_USUAL_CHUNK = 2048
# A chunk, and the miss rate from which so many experts are absent that it takes that long to bring them over.
_STREAMING_CHUNKS = (8192, 0.02), (4096, 0.007), (2048, 0.0), (1024, 0.0)


class Ladder:
    """Configs in the order in which memory is best spent, each larger than the one before.

    `needs` ends with the model's trained context, several slots and a prefix cache for several conversations. `extras`
    begins there, and adds the room to keep more and longer ones. Wide chunks pay on GPUs alone, and the widest only
    with experts, which every chunk reads anew.
    """

    def __init__(self, options: StageOptions, model: Model, *, is_gpu: bool) -> None:
        self._options, self._is_gpu = options, is_gpu
        self._has_experts = positive(model.file, "expert_count", int, 1) > 1
        self._full_context = options.full_context(model.geometry.context_length)
        self.needs = self._climb(StageConfig(), self._needs())

    def extras(self, config: StageConfig) -> list[StageConfig]:
        full_tokens = max((config.num_slots - 1) * config.max_context, _MIN_CACHE_TOKENS)
        steps = [("cache_tokens", count) for count in _growing(8192, full_tokens)]
        steps[4:4] = [("num_checkpoints", count) for count in (24, FITTED_CHECKPOINTS) if config.num_checkpoints >= 16]
        steps[6:6] = [("prefill", 4096)] * (self._has_experts and config.prefill == _USUAL_CHUNK)
        return self._climb(config, iter(steps))

    def _needs(self) -> Iterator[tuple[str, int]]:
        beside = {
            AGENT_CONTEXT: [("num_checkpoints", 4)],
            32768: [("num_slots", 2), ("num_checkpoints", 8)],
            65536: [("num_slots", FITTED_SLOTS), ("num_checkpoints", 16), *[("prefill", 1024)] * self._is_gpu],
            131072: [("prefill", _USUAL_CHUNK)] * self._is_gpu,
        }
        for context in _growing(8192, max(self._full_context, *beside)):
            yield "max_context", context
            yield from beside.get(context, ())

    def _climb(self, config: StageConfig, steps: Iterator[tuple[str, int]]) -> list[StageConfig]:
        rungs = [config]
        for name, value in steps:
            rungs.append(rungs[-1].resized({name: value}))
        given = map(self._options.over, rungs)
        return list(dict.fromkeys(replace(c, max_context=min(c.max_context, self._full_context)) for c in given))


def _growing(first: int, last: int) -> Iterator[int]:
    """Two steps to each doubling."""
    while first < last:
        yield from (count for count in (first, first * 3 // 2) if count < last)
        first *= 2
    yield last


def highest(rungs: Sequence[StageConfig], fits: Callable[[StageConfig], bool]) -> StageConfig:
    """The last rung that fits, or else the first."""
    if fits(rungs[-1]):
        return rungs[-1]
    return rungs[max(bisect_left(rungs[:-1], True, key=lambda config: not fits(config)) - 1, 0)]


def miss_rate(needs: Footprint, num_experts: int, num_streams: float = 1) -> Any:
    """The predicted share of a row's experts that are not on the device. Streams on other topics share the cache."""
    share = np.maximum(needs.cached_experts, 0) / max(num_experts, 1)
    rate = np.interp(share ** (1 + 0.3 * math.log2(num_streams)), _SHARES, _MISS_RATES)
    return np.where(needs.cached_experts < 0, 0.0, rate)


def weighed(rungs: Sequence[StageConfig], options: StageOptions, misses: Callable[[StageConfig], float]) -> StageConfig:
    """The last rung that fits and costs an expert cache little, or else the first, in chunks that suit that cache.

    `misses` gives a config's miss rate, or infinity if it does not fit.
    """
    least = misses(rungs[0]) if misses(rungs[-1]) else 0.0
    if least == math.inf:
        return rungs[0]

    def is_basic(config: StageConfig) -> bool:
        return config.max_context <= _USABLE_CONTEXT and config.num_slots == rungs[0].num_slots

    def costs_little(config: StageConfig) -> bool:
        return misses(config) <= least + (_BASIC_MISS_RATE if is_basic(config) else _SPARE_MISS_RATE) * bool(least)

    if least and options.prefill is None:
        basic = highest([*filter(is_basic, rungs)] or rungs[:1], costs_little)

        def suits(num_rows: int) -> bool:
            """Where host memory is short, the longest chunks gain less than the context that they would displace."""
            is_cheap = misses(replace(rungs[0], prefill=num_rows)) <= least + _SPARE_MISS_RATE / 4
            return is_cheap and (num_rows <= _USUAL_CHUNK or misses(replace(basic, prefill=num_rows)) < math.inf)

        prefill = next((n for n, rate in _STREAMING_CHUNKS if least > rate and suits(n)), rungs[0].prefill)
        rungs = [*dict.fromkeys(replace(config, prefill=prefill) for config in rungs)]
    return highest(rungs, costs_little)


def useful(rungs: Sequence[StageConfig]) -> list[StageConfig]:
    """From the first with an agent's context on, or with the longest if the model has less."""
    return [config for config in rungs if config.max_context >= min(AGENT_CONTEXT, rungs[-1].max_context)]


def warn_of_cap(options: StageOptions, model: Model) -> None:
    if (options.max_context or 0) > (trained := model.geometry.context_length):
        log.warning("--max-context %d is capped at %d, which the model was trained for", options.max_context, trained)


def fit_stage(
    model: Model, target: Target, options: StageOptions, layers: tuple[int, int], free_bytes: int, *, is_alone: bool
) -> StageConfig:
    """The config of a worker that loads its layers with no main process to size them.

    Unless it `is_alone` on its machine, it leaves half of what it could do without to a head or to other workers.
    """
    ladder = Ladder(options, model, is_gpu=target.is_gpu)
    footprints = cache(lambda config: Footprints(model, target, config, *layers))

    def memory(config: StageConfig) -> Footprint:
        return footprints(config).of(*layers)

    def highest_within(rungs: Sequence[StageConfig], share: float) -> StageConfig:
        least_bytes = memory(rungs[0]).device_bytes
        limit_bytes = least_bytes + share * (free_bytes - least_bytes)
        return highest(rungs, lambda c: (m := memory(c)).device_bytes <= limit_bytes and m.pool_bytes <= MAX_POOL_BYTES)

    def misses(config: StageConfig) -> float:
        needs = footprints(config).within(free_bytes).at(*layers)
        fits = (
            needs.device_bytes <= free_bytes and needs.host_bytes <= host_bytes and needs.pool_bytes <= MAX_POOL_BYTES
        )
        return float(miss_rate(needs, footprints(config).num_experts)) if fits else math.inf

    if len(ladder.extras(ladder.needs[0])) == len(ladder.needs) == 1:
        return ladder.needs[0]
    host_bytes = ledger.pinnable_bytes() - HOST_RESERVE_BYTES
    for rungs in (useful(ladder.needs), ladder.needs) if ladder.needs[0].may_cache_experts(target) else ():
        if 0 < misses(rungs[0]) < math.inf:
            return weighed(rungs, options, misses)
    return highest_within(ladder.extras(highest_within(ladder.needs, 1 if is_alone else 0.5)), 0.5)

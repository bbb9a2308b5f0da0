"""How time and memory grow when one side of the job is made ten times as large."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median

from strata import host
from strata.main.engine import Engine
from strata.main.placement import Placement
from strata.main.request import Request
from strata.main.sampler import SamplingOptions
from strata.measure.bench.model import Workload
from strata.model.model import Model
from strata.worker.options import StageConfig, StageOptions

FACTOR = 10
_MIB = 1 << 20


@dataclass(frozen=True)
class Growth:
    """Times are medians for a token of any slot. `host_mib` is what the machine has less free than at the start."""

    case: str
    load_s: float
    prompt_ms: float
    decode_ms: float
    stages_mib: float
    host_mib: float


def measure(model: Model, usual: Placement, job: Workload, repeats: int) -> Iterator[Growth]:
    """Every case has the context that the long prompt needs, so that each differs from the first in one way."""
    config = replace(usual.stage.over(StageConfig()), max_context=FACTOR * job.prompt_tokens + job.decode_tokens + 1)
    stage = replace(StageOptions.of(config), reserve_mib=usual.stage.reserve_mib)
    usual = replace(usual, stage=stage)
    long_job = replace(job, prompt_tokens=FACTOR * job.prompt_tokens)
    long_context = replace(stage, max_context=min(FACTOR * config.max_context, model.geometry.context_length))
    many_slots = replace(stage, num_slots=FACTOR * config.num_slots, cache_tokens=FACTOR * config.max_context)
    num_workers = min(FACTOR * max(usual.num_local_workers or len(usual.begins), 1), model.geometry.num_layers)
    cases = {
        "usual": (usual, job),
        f"prompt of {long_job.prompt_tokens:,}": (usual, long_job),
        f"context of {long_context.max_context:,}": (replace(usual, stage=long_context), job),
        f"{many_slots.num_slots} slots": (replace(usual, stage=many_slots), job),
        f"{num_workers} workers": (replace(usual, num_local_workers=num_workers, layer_split=()), job),
    }
    free_bytes = host.available_memory_bytes()
    for name, (placement, sizes) in cases.items():
        start = time.perf_counter()
        with Engine(model, placement) as engine:
            load_s = time.perf_counter() - start
            prompt_ms, decode_ms = map(median, zip(*(_round(engine, sizes) for _ in range(repeats)), strict=True))
            stage_bytes = sum(stage.memory_bytes for stage in engine.status().stages)
            host_bytes = free_bytes - host.available_memory_bytes()
        yield Growth(name, load_s, prompt_ms, decode_ms, stage_bytes / _MIB, host_bytes / _MIB)


def _round(engine: Engine, job: Workload) -> tuple[float, float]:
    """Every slot reads a prompt of its own, and goes on from it by sampling."""
    before, vocabulary = engine.status(), range(engine.model.geometry.vocab_size)
    requests = [
        Request(
            random.Random(slot).choices(vocabulary, k=job.prompt_tokens),
            job.decode_tokens + 1,
            SamplingOptions(temperature=1, seed=slot),
            reuse=False,
            draft=False,
        )
        for slot in range(before.num_slots)
    ]
    for generation in [engine.submit(request) for request in requests]:
        list(generation)
    old, new = before.totals, engine.status().totals
    prompt_s = (new.prompt_s - old.prompt_s) / job.prompt_tokens
    decode_s = (new.decode_s - old.decode_s) / job.decode_tokens
    return 1e3 * prompt_s / len(requests), 1e3 * decode_s / len(requests)

"""What the links cost a running model: the time that each adds to a window, and the speed of a prompt over them."""

import math
import time
from dataclasses import dataclass
from statistics import median

import numpy as np

from strata.errors import StrataError
from strata.main.engine import Engine
from strata.main.sampler import SamplingOptions
from strata.main.stages.remote import RemoteStage
from strata.main.stages.survey import measure_link
from strata.measure.bench.model import Workload

_GREEDY = SamplingOptions(temperature=0)


@dataclass(frozen=True)
class HopTiming:
    """A worker and its link. The times are medians for a window of one row, and `link_ms` is all but the stage's.

    Shared memory has no `link_mbit_s`, since it is no limit.
    """

    address: str
    bytes_in: int
    bytes_out: int
    compute_ms: float
    link_ms: float
    link_mbit_s: float | None


@dataclass(frozen=True)
class LinkReport:
    """The limits are the prompt speeds that the slowest link and the slowest stage would each allow alone."""

    hops: tuple[HopTiming, ...]
    prompt_tok_s: float
    link_limit_tok_s: float | None
    stage_limit_tok_s: float

    def lines(self) -> list[str]:
        share = self.prompt_tok_s / min(self.link_limit_tok_s or math.inf, self.stage_limit_tok_s)
        slowest_link = f"slowest link {self.link_limit_tok_s:.1f}, " if self.link_limit_tok_s else ""
        return [
            f"{'worker':24}{'row in':>9}{'row out':>9}{'stage ms':>10}{'link ms':>9}{'Mbit/s':>10}",
            *(
                f"{hop.address:24}{hop.bytes_in:9}{hop.bytes_out:9}{hop.compute_ms:10.2f}{hop.link_ms:9.2f}"
                + (f"{hop.link_mbit_s:10.1f}" if hop.link_mbit_s else f"{'memory':>10}")
                for hop in self.hops
            ),
            f"prompt: {self.prompt_tok_s:.1f} tokens/s, {share:.0%} of the lower limit "
            f"({slowest_link}slowest stage {self.stage_limit_tok_s:.1f})",
        ]


def time_links(engine: Engine, job: Workload, repeats: int) -> LinkReport:
    """Windows are timed between real passes, which leave the caches cold. A bare echo would flatter the link."""
    workers = [stage for stage in engine.pipeline.stages if isinstance(stage, RemoteStage)]
    if not workers:
        raise StrataError("There is no link to measure. Give --local-workers or --remote-stage.")
    prompt = np.random.default_rng(0).integers(engine.model.geometry.vocab_size, size=job.prompt_tokens).tolist()
    windows = [[worker.timing for worker in workers] for _ in engine.generate(prompt[:1], job.decode_tokens, _GREEDY)]
    hops = []
    for worker, timings in zip(workers, zip(*windows, strict=True), strict=True):
        value_bytes = worker.options.value_bytes
        speed = None if worker.shares_memory else measure_link(str(worker.address), worker.options)
        hops.append(
            HopTiming(
                address=str(worker.address),
                bytes_in=worker.info.input_width * value_bytes,
                bytes_out=worker.info.row_width * value_bytes,
                compute_ms=median(timing.compute_s for timing in timings) * 1e3,
                link_ms=median(timing.link_s for timing in timings) * 1e3,
                link_mbit_s=speed and speed.bytes_per_s * 8e-6,
            )
        )
    # The last stage keeps a prompt's rows to itself, and the two directions of a link do not slow each other.
    loads = [hop.bytes_in if hop is hops[-1] else max(hop.bytes_in, hop.bytes_out) for hop in hops]
    limits = [hop.link_mbit_s / 8e-6 / load for hop, load in zip(hops, loads, strict=True) if hop.link_mbit_s]
    total_s, stage_s = map(median, zip(*(_read(engine, prompt) for _ in range(repeats)), strict=True))
    return LinkReport(tuple(hops), len(prompt) / total_s, min(limits, default=None), len(prompt) / stage_s)


def _read(engine: Engine, prompt: list[int]) -> tuple[float, float]:
    """The seconds that the prompt takes, and that the slowest stage computes for."""
    before, start = engine.status().stages, time.perf_counter()
    list(engine.generate(prompt, 1, _GREEDY))
    total_s, after = time.perf_counter() - start, engine.status().stages
    return total_s, max(new.compute_s - old.compute_s for old, new in zip(before, after, strict=True))

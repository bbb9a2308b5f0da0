"""A whole model's speed, in rounds that alternate between contenders so that all meet the same noise."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from strata.main.engine import Engine
from strata.main.sampler import SamplingOptions
from strata.progress import progress_bar


@dataclass(frozen=True)
class Workload:
    """As in llama-bench: a prompt of random tokens and a run of decoding, each from an empty context."""

    prompt_tokens: int
    decode_tokens: int

    @property
    def context(self) -> int:
        return max(self.prompt_tokens, self.decode_tokens) + 1


@dataclass(frozen=True)
class Throughput:
    prompt_tok_s: float
    decode_tok_s: float


Contender = Callable[[], Throughput]


def engine_contender(engine: Engine, job: Workload) -> Contender:
    """Times include the embedding, the link, the head and a greedy pick. The engine is warmed up first."""
    prompt = np.random.default_rng(0).integers(engine.model.geometry.vocab_size, size=job.prompt_tokens).tolist()

    def seconds(tokens: list[int], num_answered: int) -> float:
        start = time.perf_counter()
        list(engine.generate(tokens, num_answered, SamplingOptions(temperature=0)))
        return time.perf_counter() - start

    seconds(prompt, 2)
    return lambda: Throughput(
        job.prompt_tokens / seconds(prompt, 1), job.decode_tokens / seconds(prompt[:1], job.decode_tokens)
    )


def interleave(contenders: Mapping[str, Contender], num_rounds: int) -> dict[str, list[Throughput]]:
    speeds: dict[str, list[Throughput]] = {name: [] for name in contenders}
    with progress_bar("bench", num_rounds * len(contenders), "run") as bar:
        for _ in range(num_rounds):
            for name, contender in contenders.items():
                speeds[name].append(contender())
                bar.update()
    return speeds

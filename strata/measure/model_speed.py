"""A whole model's speed, in rounds that alternate between contenders so that all meet the same noise."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from strata import host
from strata.errors import StrataError
from strata.main.engine import Engine
from strata.main.sampler import SamplingOptions
from strata.model.architectures import Model
from strata.progress import progress_bar


@dataclass(frozen=True)
class Job:
    """As in llama-bench: a prompt of random tokens and a run of decoding, each from an empty context."""

    prompt_tokens: int
    decode_tokens: int

    @property
    def context(self) -> int:
        return max(self.prompt_tokens, self.decode_tokens) + 1


@dataclass(frozen=True)
class Speed:
    prompt_tok_s: float
    decode_tok_s: float


Contender = Callable[[], Speed]


def engine_contender(engine: Engine, job: Job) -> Contender:
    """Times include the embedding, the link, the head and a greedy pick. The engine is warmed up first."""
    prompt = np.random.default_rng(0).integers(engine.model.geometry.vocab_size, size=job.prompt_tokens).tolist()

    def seconds(tokens: list[int], num_answered: int) -> float:
        start = time.perf_counter()
        list(engine.generate(tokens, num_answered, SamplingOptions(temperature=0)))
        return time.perf_counter() - start

    seconds(prompt, 2)
    return lambda: Speed(
        job.prompt_tokens / seconds(prompt, 1), job.decode_tokens / seconds(prompt[:1], job.decode_tokens)
    )


def llama_bench(program: Path, model: Model, job: Job) -> Contender:
    """llama.cpp on the same file, with a thread for each core and its defaults otherwise."""
    if not Path(model.file.source).is_file():
        raise StrataError(f"llama-bench needs a file. Make one with `strata synth {model.file.source} --out FILE`.")
    if not (program.is_file() and os.access(program, os.X_OK)):
        raise StrataError(f"{program} is not a program. Give the path of llama.cpp's llama-bench.")
    sizes = "-p", str(job.prompt_tokens), "-n", str(job.decode_tokens), "-t", str(host.num_cores()), "-r", "1"
    command = [str(program.absolute()), "-m", model.file.source, *sizes, "-o", "json"]

    def run() -> Speed:
        environment = host.environment_with_libraries(program.absolute().parent)
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
        try:
            prompt, decode = json.loads(done.stdout)
            return Speed(prompt["avg_ts"], decode["avg_ts"])
        except (ValueError, KeyError, TypeError):
            raise StrataError(f"{program} gave no result ({done.stderr.strip()[-300:]!r}). Try it alone.") from None

    return run


def interleave(contenders: Mapping[str, Contender], num_rounds: int) -> dict[str, list[Speed]]:
    speeds: dict[str, list[Speed]] = {name: [] for name in contenders}
    with progress_bar("bench", num_rounds * len(contenders), "run") as bar:
        for _ in range(num_rounds):
            for name, contender in contenders.items():
                speeds[name].append(contender())
                bar.update()
    return speeds

"""llama.cpp as a contender: alone, or with its layers on RPC servers on loopback."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path

from strata import host
from strata.errors import StrataError
from strata.main.planner.plan import Plan
from strata.measure.bench.model import Contender, Throughput, Workload
from strata.model.model import Model

_LOOPBACK = "127.0.0.1"
_START_S = 30.0
_HEAD_AND_SCRATCH_BYTES = 3 << 30


def gpu_flags(plan: Plan) -> list[str]:
    """What suits llama.cpp on the plan's card: wide chunks, and on the CPU only the experts that cannot be there."""
    if not plan.head.target.is_gpu:
        return []
    layers = [plan.model.layer_tensors(index) for index in range(plan.model.geometry.num_layers)]
    experts_bytes = [sum(tensor.num_bytes for tensor in layer if "_exps" in tensor.name) for layer in layers]
    needed_bytes = sum(tensor.num_bytes for layer in layers for tensor in layer) + _HEAD_AND_SCRATCH_BYTES
    num_on_cpu = sum(needed_bytes - moved > plan.head.free_bytes for moved in accumulate([0, *experts_bytes[:-1]]))
    chunk = "4096" if num_on_cpu else "2048"
    return ["-ngl", "999", "-fa", "1", "-b", chunk, "-ub", chunk, *["-ncmoe", str(num_on_cpu)] * bool(num_on_cpu)]


def check_peer(program: Path, model: Model) -> None:
    if not Path(model.file.source).is_file():
        raise StrataError(f"llama-bench needs a file. Make one with `strata synth {model.file.source} --out FILE`.")
    if not (program.is_file() and os.access(program, os.X_OK)):
        raise StrataError(f"{program} is not a program. Give the path of llama.cpp's llama-bench.")


def llama_bench(program: Path, model: Model, job: Workload, flags: Sequence[str]) -> Contender:
    """llama.cpp on the same file, with a thread for each core."""
    sizes = "-p", str(job.prompt_tokens), "-n", str(job.decode_tokens), "-t", str(host.num_cores()), "-r", "1"
    command = [str(program.absolute()), "-m", model.file.source, *sizes, *flags, "-o", "json"]

    def run() -> Throughput:
        environment = host.environment_with_libraries(program.absolute().parent)
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
        try:
            prompt, decode = json.loads(done.stdout)
            return Throughput(prompt["avg_ts"], decode["avg_ts"])
        except (ValueError, KeyError, TypeError):
            raise StrataError(f"{program} gave no result ({done.stderr.strip()[-300:]!r}). Try it alone.") from None

    return run


@contextmanager
def rpc_servers(program: Path, count: int) -> Iterator[list[str]]:
    """The addresses of servers from llama-bench's own folder. Like a worker, each has a thread for every core."""
    folder = program.absolute().parent
    server = next(folder.glob("*rpc-server"), None)
    if not server:
        raise StrataError(f"{folder} has no RPC server. Build llama.cpp with -DGGML_RPC=ON.")
    with ExitStack() as cleanup:
        addresses = []
        for _ in range(count):
            with socket.create_server((_LOOPBACK, 0)) as probe:
                port = probe.getsockname()[1]
            command = [str(server), "-H", _LOOPBACK, "-p", str(port), "-t", str(host.num_cores())]
            environment, quiet = host.environment_with_libraries(folder), subprocess.DEVNULL
            process = cleanup.enter_context(subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet))
            cleanup.callback(process.kill)
            _await_port(process, port)
            addresses.append(f"{_LOOPBACK}:{port}")
        yield addresses


def _await_port(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + _START_S
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((_LOOPBACK, port)) == 0:
                return
        time.sleep(0.05)
    raise StrataError("llama.cpp's RPC server did not start. Try it alone.")

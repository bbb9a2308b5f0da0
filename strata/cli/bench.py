"""`strata bench`: which measurement to make, and the one of a whole model beside its peer."""

import importlib
import json
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict, replace
from statistics import median

from strata.cli.options import open_model, placement
from strata.errors import StrataError
from strata.main.engine import Engine
from strata.measure import model_speed, peer

# Each flag's module, whose function is named after the flag. Some are slow to import.
_MEASUREMENTS = {
    "report": "bench_report",
    "against": "bench_report",
    "kernels": "bench_device",
    "passes": "bench_device",
    "attention": "bench_device",
    "decoding": "bench_decoding",
    "link": "bench_link",
    "http": "bench_http",
    "scaling": "bench_scaling",
}


def bench(arguments: Namespace) -> None:
    chosen = [flag for flag in _MEASUREMENTS if getattr(arguments, flag)]
    if len(chosen) > 1:
        raise StrataError(f"--{chosen[0]} and --{chosen[1]} are different measurements. Give one of them.")
    if chosen:
        getattr(importlib.import_module(f"strata.cli.{_MEASUREMENTS[chosen[0]]}"), f"bench_{chosen[0]}")(arguments)
    else:
        _bench_model(arguments)


def _bench_model(arguments: Namespace) -> None:
    first, model = placement(arguments), open_model(arguments.model)
    job = model_speed.Job(arguments.prompt_tokens, arguments.decode_tokens)
    if job.context > arguments.max_context:
        raise StrataError(f"The benchmark needs a context of {job.context}. Raise --max-context.")
    if arguments.llama_rpc and not arguments.llama_bench:
        raise StrataError("--llama-rpc needs --llama-bench, the path of that program. Give both.")
    others = [replace(first, num_local_workers=n, remote_stages=(), layer_split=()) for n in arguments.also_workers]
    with ExitStack() as cleanup:
        contenders, peers = {}, {}
        if program := arguments.llama_bench:
            alone = peer.llama_bench(program, model, job)
            if count := arguments.llama_rpc:
                servers = cleanup.enter_context(peer.rpc_servers(program, count))
                peers[f"llama.cpp, {count} RPC server(s)"] = peer.llama_bench(program, model, job, servers)
            peers["llama.cpp"] = alone
        for where in dict.fromkeys([first, *others]):
            name = f"strata, {where.num_workers} {'remote' if where.remote_stages else 'loopback'} worker(s)"
            contenders[name] = model_speed.engine_contender(cleanup.enter_context(Engine(model, where)), job)
        rounds = model_speed.interleave(contenders | peers, arguments.repeats)
    if arguments.json:
        print(json.dumps({name: [asdict(speed) for speed in speeds] for name, speeds in rounds.items()}))
        return
    print(f"tokens/s: the median of {arguments.repeats} interleaved rounds, their range, and the ratio to the last row")
    print(f"{'':32}{f'prompt ({job.prompt_tokens})':34}decode ({job.decode_tokens})")
    for name, speeds in rounds.items():
        cells = []
        for rate in ("prompt_tok_s", "decode_tok_s"):
            values = [getattr(speed, rate) for speed in speeds]
            ratio = median(values) / median(getattr(speed, rate) for speed in [*rounds.values()][-1])
            cells.append(f"{median(values):.1f} ({min(values):.1f}-{max(values):.1f}) {ratio:.2f}x")
        print(f"{name:32}{cells[0]:34}{cells[1]}")

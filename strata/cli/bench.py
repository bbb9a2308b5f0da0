"""`strata bench`: run the measurements, and print them as a table or as JSON."""

import json
from argparse import Namespace
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from statistics import median

from strata.cli.bench_decoding import bench_decoding
from strata.cli.options import open_model, placement
from strata.device.choice import open_device
from strata.errors import StrataError
from strata.main.engine import Engine
from strata.measure import kernel_speed, model_speed
from strata.model.layout import MATRIX_TYPES


def bench(arguments: Namespace) -> None:
    if arguments.decoding:
        return bench_decoding(arguments)
    (_bench_kernels if arguments.kernels else _bench_model)(arguments)


def _bench_model(arguments: Namespace) -> None:
    first, model = placement(arguments), open_model(arguments.model)
    job = model_speed.Job(arguments.prompt_tokens, arguments.decode_tokens)
    if job.context > arguments.max_context:
        raise StrataError(f"The benchmark needs a context of {job.context}. Raise --max-context.")
    peer = model_speed.llama_bench(arguments.llama_bench, model, job) if arguments.llama_bench else None
    others = [replace(first, num_local_workers=n, remote_stages=(), layer_split=()) for n in arguments.also_workers]
    with ExitStack() as cleanup:
        contenders = {}
        for where in dict.fromkeys([first, *others]):
            kind = "remote" if where.remote_stages else "loopback"
            name = f"strata, {len(where.remote_stages) or where.num_local_workers} {kind} worker(s)"
            contenders[name] = model_speed.engine_contender(cleanup.enter_context(Engine(model, where)), job)
        rounds = model_speed.interleave(contenders | ({"llama.cpp": peer} if peer else {}), arguments.repeats)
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


def _bench_kernels(arguments: Namespace) -> None:
    cases = [(name, shape) for name in arguments.types or MATRIX_TYPES for shape in arguments.shapes]
    for name, shape in cases:
        kernel_speed.check_case(name, shape)
    with closing(open_device(arguments.device)) as device:
        device_name, bandwidth = device.name, kernel_speed.measure_bandwidth(device)
    if not arguments.json:
        print(f"{device_name}: reads {bandwidth.read_gb_s:.1f} GB/s, copies {bandwidth.copy_gb_s:.1f} GB/s in and out")
        print(f"{'type':8}{'shape':>14}{'columns':>9}{'us':>11}{'GB/s':>9}{'of read':>9}{'of copy':>9}{'error':>9}")
    timings = []
    for name, shape in cases:
        with closing(open_device(arguments.device)) as device:
            for timing in kernel_speed.time_matrix(device, name, shape, arguments.columns, arguments.repeats):
                timings.append(asdict(timing))
                if not arguments.json:
                    print(
                        f"{name:8}{f'{shape[0]}x{shape[1]}':>14}{timing.columns:9}{timing.time_us:11.1f}"
                        f"{timing.gb_s:9.1f}{timing.gb_s / bandwidth.read_gb_s:9.0%}"
                        f"{timing.gb_s / bandwidth.copy_gb_s:9.0%}{timing.error:9.0e}",
                        flush=True,
                    )
    if arguments.json:
        print(json.dumps({"device": device_name, **asdict(bandwidth), "kernels": timings}))

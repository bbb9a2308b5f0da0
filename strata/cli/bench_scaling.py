"""`strata bench --scaling`."""

import json
from argparse import Namespace
from dataclasses import asdict

from strata.cli.options import open_model, placement
from strata.errors import StrataError
from strata.measure import scaling
from strata.measure.model_speed import Job


def bench_scaling(arguments: Namespace) -> None:
    usual, job = placement(arguments), Job(arguments.prompt_tokens, arguments.decode_tokens)
    if usual.remote_stages or len(usual.devices) > 1:
        raise StrataError("--scaling starts its own workers, on one device. Give one --device and no --remote-stage.")
    results = scaling.measure(open_model(arguments.model), usual, job, arguments.repeats)
    if arguments.json:
        print(json.dumps([*map(asdict, results)]))
        return
    print(f"{'':20}{'load s':>8}{'prompt ms':>11}{'decode ms':>11}{'stages MiB':>12}{'host MiB':>10}")
    for each in results:
        print(
            f"{each.case:20}{each.load_s:8.1f}{each.prompt_ms:11.3f}{each.decode_ms:11.3f}"
            f"{each.stages_mib:12,.0f}{each.host_mib:10,.0f}",
            flush=True,
        )

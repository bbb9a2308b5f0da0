"""Times every split of a model over two workers of unequal speed and capped memory, beside the planner's choice.

Each worker has a core of its own, and the first runs the CPU's slower form. Run it with the project's Python.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import median

from strata.errors import StrataError
from strata.main.drafting import DraftOptions
from strata.main.engine import Engine
from strata.main.placement import Placement
from strata.main.planner.inventory import Inventory
from strata.main.planner.plan import make_plan
from strata.main.request import Request
from strata.main.sampler import SamplingOptions
from strata.model.model import open_model
from strata.worker.footprint import Footprints
from strata.worker.options import StageConfig, StageOptions

MODEL = "synth:llama-1b,width=1024,heads=8,kv_heads=2,ffn=2816,layers=8,vocab=2048"


@contextmanager
def worker(model: str, device: str, core: int) -> Iterator[str]:
    command = ["taskset", "-c", str(core), sys.executable, "-m", "strata", "worker", model, "--device", device]
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            yield next(line for line in process.stderr if "listening on" in line).split()[-1]
        finally:
            process.kill()


def tokens_per_s(engine: Engine, num_streams: int, num_tokens: int) -> float:
    greedy, each = SamplingOptions(temperature=0), num_tokens // num_streams
    requests = [Request([n + 5], each, greedy, reuse=False, draft=False) for n in range(num_streams)]
    start = time.perf_counter()
    for generation in [engine.submit(request) for request in requests]:
        list(generation)
    return num_streams * each / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--devices", nargs=2, default=["cpu:portable", "cpu"])
    parser.add_argument("--room", nargs=2, type=int, default=[5, 6], help="the layers that each worker has memory for")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    model, cores = open_model(arguments.model), sorted(os.sched_getaffinity(0))
    num_layers, streams = model.geometry.num_layers, (1, arguments.batch)
    with ExitStack() as cleanup:
        places = zip(arguments.devices, (cores[0], cores[-1]), strict=True)
        addresses = tuple(cleanup.enter_context(worker(arguments.model, *place)) for place in places)
        configs = {n: StageConfig(max_context=arguments.tokens + 1, num_slots=n, prefill=64) for n in streams}
        placements = {n: Placement("cpu", remote_stages=addresses, stage=StageOptions.of(configs[n])) for n in streams}

        chosen, predicted = {}, {}
        for count, placement in placements.items():
            inventory = Inventory(model, placement)
            cluster = inventory.measured(inventory.cluster())
            sites = [
                replace(
                    site,
                    memory=site.name,
                    free_bytes=Footprints(model, site.target, configs[count], 0, room).of(0, room).device_bytes,
                )
                for site, room in zip(cluster.sites[-2:], arguments.room, strict=True)
            ]
            for cut in range(num_layers):
                ranges = [(0, cut), (cut, num_layers)] if cut else [None, None]
                pinned = tuple(replace(site, layers=layers) for site, layers in zip(sites, ranges, strict=True))
                try:
                    plan = make_plan(model, replace(cluster, sites=pinned), placement.stage, DraftOptions())
                except StrataError:
                    continue
                if cut:
                    predicted[count, cut] = plan.speed.batch_tok_s
                else:
                    chosen[count] = plan.stages[1].begin

        measured: dict[tuple[int, int], list[float]] = {case: [] for case in predicted}
        for _ in range(arguments.repeats):
            for cut in sorted({cut for _, cut in predicted}):
                with Engine(model, replace(placements[arguments.batch], layer_split=(cut,))) as engine:
                    for count in streams:
                        tokens_per_s(engine, count, 3 * count)
                        measured[count, cut].append(tokens_per_s(engine, count, arguments.tokens))

    print("streams  split  predicted  measured")
    for count in streams:
        rates = {cut: median(found) for (its_count, cut), found in measured.items() if its_count == count}
        for cut, rate in rates.items():
            note = f"  chosen: {rate / max(rates.values()):.0%} of the best" if cut == chosen[count] else ""
            print(f"{count:7}  {cut:5}  {predicted[count, cut]:9.1f}  {rate:8.1f}{note}")


if __name__ == "__main__":
    main()

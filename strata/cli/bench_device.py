"""`strata bench --kernels`, `--passes` and `--attention`: a device's own time, with no link and no sampling."""

import json
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from statistics import median
from typing import Any

from strata.cli.options import from_flags, open_model
from strata.device.choice import open_device
from strata.errors import StrataError
from strata.kernels.sizes import MAX_UNCERTAIN_ROWS
from strata.measure import attention_speed, kernel_speed, pass_speed
from strata.measure.kernel_speed import Bandwidth
from strata.model.layout import MATRIX_TYPES
from strata.worker.stage import StageOptions


def bench_kernels(arguments: Namespace) -> None:
    cases = [(name, shape) for name in arguments.types or MATRIX_TYPES for shape in arguments.shapes]
    for name, shape in cases:
        kernel_speed.check_case(name, shape)

    def timings() -> Iterator[kernel_speed.Timing]:
        for name, shape in cases:
            with closing(open_device(arguments.device)) as device:
                yield from kernel_speed.time_matrix(device, name, shape, arguments.columns, arguments.repeats)

    def line(timing: kernel_speed.Timing, bandwidth: Bandwidth) -> str:
        return (
            f"{timing.weight_type:8}{'x'.join(map(str, timing.shape)):>14}{timing.columns:9}{timing.time_us:11.1f}"
            f"{timing.gb_s:9.1f}{timing.gb_s / bandwidth.read_gb_s:9.0%}"
            f"{timing.gb_s / bandwidth.copy_gb_s:9.0%}{timing.error:9.0e}"
        )

    titles = f"{'type':8}{'shape':>14}{'columns':>9}{'us':>11}{'GB/s':>9}{'of read':>9}{'of copy':>9}{'error':>9}"
    _show(arguments, "kernels", titles, timings(), line)


def bench_passes(arguments: Namespace) -> None:
    model, contexts, widths = open_model(arguments.model), arguments.passes, arguments.columns
    if max(widths) > MAX_UNCERTAIN_ROWS:
        raise StrataError(f"A window has at most {MAX_UNCERTAIN_ROWS} rows here. Lower --columns.")
    options = replace(from_flags(StageOptions, arguments), num_checkpoints=0)
    options = replace(options, max_context=max(options.max_context, pass_speed.context_needed(contexts, widths)))

    def timings() -> Iterator[pass_speed.PassTime]:
        with closing(open_device(arguments.device)) as device:
            yield from pass_speed.time_passes(model, device, options, contexts, widths, arguments.repeats)

    def line(timing: pass_speed.PassTime, bandwidth: Bandwidth) -> str:
        shares = [
            f"{median(timing.gb_s[part]) / bandwidth.copy_gb_s:.0%}" if part in timing.gb_s else "-"
            for part in pass_speed.PARTS
        ]
        return (
            f"{timing.context:8}{timing.num_rows:6}{timing.launches_per_layer:10.1f}{median(timing.layers_ms):11.3f}"
            f"{median(timing.head_ms):9.3f}" + "".join(f"{share:>9}" for share in shares)
        )

    titles = f"{'context':>8}{'rows':>6}{'launches':>10}{'layers ms':>11}{'head ms':>9}"
    _show(arguments, "passes", titles + "".join(f"{part:>9}" for part in pass_speed.PARTS), timings(), line)


def bench_attention(arguments: Namespace) -> None:
    def timings() -> Iterator[attention_speed.AttentionTiming]:
        for case in attention_speed.CASES:
            with closing(open_device(arguments.device)) as device:
                yield from attention_speed.time_attention(device, case, repeats=arguments.repeats)

    def line(timing: attention_speed.AttentionTiming, bandwidth: Bandwidth) -> str:
        parts = ", ".join(f"{name.partition('.')[2]} {taken:.1f}" for name, taken in timing.kernels_us.items())
        return f"{timing.case:26}{timing.context:8}{timing.time_us:10.1f}  {parts}"

    _show(arguments, "attention", f"{'':26}{'context':>8}{'us':>10}  each kernel alone", timings(), line)


def _show(
    arguments: Namespace, key: str, titles: str, timings: Iterable[Any], line: Callable[[Any, Bandwidth], str]
) -> None:
    with closing(open_device(arguments.device)) as device:
        name, bandwidth = device.name, kernel_speed.measure_bandwidth(device)
    if arguments.json:
        print(json.dumps({"device": name, **asdict(bandwidth), key: [*map(asdict, timings)]}))
        return
    print(f"{name}: reads {bandwidth.read_gb_s:.1f} GB/s, copies {bandwidth.copy_gb_s:.1f} GB/s in and out")
    print(titles)
    for timing in timings:
        print(line(timing, bandwidth), flush=True)

"""`strata bench kernels`."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from strata.cli.commands.bench.device import DeviceArguments, columns_option, show
from strata.cli.options import shapes_option, types_option
from strata.device.choice import open_device
from strata.measure.bench import matmul
from strata.measure.bench.matmul import Bandwidth
from strata.model.ops.repack import MATRIX_TYPES


@dataclass(frozen=True, kw_only=True)
class Arguments(DeviceArguments):
    types: tuple[str, ...] = types_option("of the matrices (all)")
    shapes: tuple[tuple[int, int], ...] = shapes_option(((248320, 2560),), "of the matrices")
    columns: tuple[int, ...] = columns_option()


def main(arguments: Arguments) -> None:
    cases = [(name, shape) for name in arguments.types or MATRIX_TYPES for shape in arguments.shapes]
    for name, shape in cases:
        matmul.check_case(name, shape)

    def timings() -> Iterator[matmul.MatmulTiming]:
        for name, shape in cases:
            with closing(open_device(arguments.device)) as device:
                yield from matmul.time_matrix(device, name, shape, arguments.columns, arguments.repeats)

    def line(timing: matmul.MatmulTiming, bandwidth: Bandwidth) -> str:
        return (
            f"{timing.weight_type:8}{'x'.join(map(str, timing.shape)):>14}{timing.columns:9}{timing.time_us:11.1f}"
            f"{timing.gb_s:9.1f}{timing.gb_s / bandwidth.read_gb_s:9.0%}"
            f"{timing.gb_s / bandwidth.copy_gb_s:9.0%}{timing.error:9.0e}"
        )

    titles = f"{'type':8}{'shape':>14}{'columns':>9}{'us':>11}{'GB/s':>9}{'of read':>9}{'of copy':>9}{'error':>9}"
    show(arguments, "kernels", titles, timings(), line)

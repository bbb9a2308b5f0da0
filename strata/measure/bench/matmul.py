"""Single matrix kernels against the device's bandwidth, with weights rotated so that no cache holds them."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product
from statistics import median

import numpy as np

from strata.device.cache import compile_kernels
from strata.device.device import Device
from strata.device.plan import Arguments, Buffer, Kernel, Launch, buffers_of, kernels_of
from strata.device.target import Target
from strata.errors import StrataError
from strata.kernels.sizes import LANES
from strata.model.files.tensor_types import TENSOR_TYPES
from strata.model.ops.repack import MATRIX_TYPES
from strata.model.ops.tiling import plan_widths
from strata.model.ops.workspace import Workspace
from strata.model.synth.random_weights import random_tensor
from strata.worker.check import exact_case, load_launches, normed_product

REPORTED_LENGTHS = 2560, 6144
_ROTATED_BYTES = 512 << 20
_MAX_COPIES = 256
# Long enough for the host's share of a replay not to count.
_MIN_TIMED_S = 0.02
_CHECKED_ROWS = 64
_READ = Kernel.of("bandwidth.read")


@dataclass(frozen=True)
class Bandwidth:
    """A copy counts the bytes read and the bytes written."""

    read_gb_s: float
    copy_gb_s: float


@dataclass(frozen=True)
class MatmulTiming:
    """`gb_s` counts the weights' bytes, and `error` is relative to float64 on the same rounded inputs."""

    weight_type: str
    shape: tuple[int, int]
    columns: int
    time_us: float
    gb_s: float
    error: float
    rounds_gb_s: list[float]


def check_case(weight_type: str, shape: tuple[int, int]) -> None:
    if weight_type not in MATRIX_TYPES:
        raise StrataError(f"There is no kernel for {weight_type!r}. Give --types from {', '.join(MATRIX_TYPES)}.")
    if shape[1] % (block := TENSOR_TYPES[weight_type].block_values):
        raise StrataError(f"{weight_type} cannot have rows of {shape[1]}. Give a multiple of {block} in --shapes.")


def timed_kernels(
    target: Target, weight_types: Sequence[str], lengths: Collection[int] = REPORTED_LENGTHS
) -> list[Kernel]:
    """Every kernel that this module can ask for, with those types. On NVIDIA a window's depend on the rows' length."""
    launches = []
    for weight_type in weight_types:
        # A matrix of few rows may have a tiling of its own.
        for shape in product((LANES, 1 << 16), lengths):
            check_case(weight_type, shape)
            block = normed_product(target, random_tensor("weights", weight_type, shape, 0, 1.0))
            launches += [block.launches(Workspace(target, shape[1], width), width) for width in plan_widths(512)]
    return [_READ, *kernels_of(chain(*launches))]


def measure_bandwidth(device: Device) -> Bandwidth:
    piece = np.random.default_rng(0).integers(256, size=1 << 20, dtype=np.uint8)
    num_pieces = 2 * _ROTATED_BYTES // piece.size
    source, destination = (Buffer(num_pieces * piece.size, lambda: [piece] * num_pieces) for _ in range(2))
    num_teams, words_per_team = (16, 1024) if device.target.is_gpu else (1, 16384)
    num_groups = source.num_bytes // (4 * words_per_team * num_teams)
    compile_kernels(device.target, [_READ])
    device.check_room([source, destination], 0)
    device.load([source, destination])
    arguments: Arguments = dict(source=source, out=destination, num_words=words_per_team)
    read = device.prepare([Launch(_READ, num_groups, num_teams, arguments)])
    read_s = median(seconds(device, read, 9))
    copy_s = median(seconds(device, lambda: device.copy(destination, source), 9))
    return Bandwidth(source.num_bytes / read_s / 1e9, 2 * source.num_bytes / copy_s / 1e9)


def time_matrix(
    device: Device, weight_type: str, shape: tuple[int, int], widths: Sequence[int], repeats: int
) -> Iterator[MatmulTiming]:
    tensor = random_tensor("weights", weight_type, shape, 0, shape[1] ** -0.5)
    num_copies = min(-(-_ROTATED_BYTES // tensor.num_bytes), _MAX_COPIES)
    blocks = [normed_product(device.target, tensor) for _ in range(num_copies)]
    work = Workspace(device.target, shape[1], max(widths))
    plans = {width: [list(block.launches(work, width)) for block in blocks] for width in widths}
    products = work.products(blocks[0].projection, max(widths))
    launches = list(chain(*chain(*plans.values())))
    device.check_room(buffers_of(launches), 0)
    load_launches(device, launches)

    first_checked = max(shape[0] - _CHECKED_ROWS, 0)
    x, expected = exact_case(tensor, max(widths), first_checked)
    for width, pairs in plans.items():
        work.upload(device, x[:width])
        device.prepare([pairs[0][0]])()
        rounds = seconds(device, device.prepare([multiply for _, multiply in pairs]), repeats)
        time_s, speeds = median(rounds) / len(pairs), [tensor.num_bytes * len(pairs) / taken / 1e9 for taken in rounds]
        found = device.read(products, np.empty((width, blocks[0].projection.num_outputs), np.float32))
        error = np.linalg.norm(found[:, first_checked : shape[0]] - expected[:width]) / np.linalg.norm(expected[:width])
        yield MatmulTiming(weight_type, shape, width, time_s * 1e6, median(speeds), float(error), speeds)


def seconds(device: Device, queue_work: Callable[[], None], repeats: int) -> list[float]:
    """Times of `queue_work`, queued often enough in a row for each measurement to be long."""

    def once(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            queue_work()
        device.wait()
        return (time.perf_counter() - start) / count

    once(1)
    count = int(_MIN_TIMED_S / once(1)) + 1
    return [once(count) for _ in range(repeats)]

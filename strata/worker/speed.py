"""How fast a device multiplies a model's own kind of matrix, for the planner."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import chain

import numpy as np

from strata.device.choice import open_device
from strata.device.device import Device
from strata.device.plan import Buffer, Kernel, kernels_of
from strata.device.target import Target
from strata.model.model import Model
from strata.model.ops.workspace import Workspace
from strata.worker.check import dense_matrices, load_launches, normed_product

WINDOW_ROWS, CHUNK_ROWS = 8, 64
# Of the copy engine's speed, what kernels reach that fetch experts and send others back.
FETCH_SHARE = 0.8
# More than a cache holds.
_MAX_BYTES = 256 << 20
_MAX_COPIES = 256
# A chunk is bound by arithmetic, so a few copies tell as much as all.
_CHUNK_COPIES = 2
# It takes a wider chunk to fill a GPU. A whole layer then reaches this share of a lone product's speed, as on an H200.
_GPU_CHUNK_ROWS, _GPU_CHUNK_SHARE = 1024, 0.65
_NUM_LAUNCHES = 100
_COPIED_BYTES = 32 << 20
_TIMED_S, _MIN_REPEATS = 0.08, 3


@dataclass(frozen=True)
class Speed:
    """In a second: the bytes of weights that one row gets through, and the products (weights times rows) of more.

    `launch_s` is what a launch adds to a plan when it has almost nothing to do. `host_bytes_per_s` is the speed of a
    copy from host memory, which for a card is that of its PCIe link.
    """

    bytes_per_s: float
    window_products_per_s: float
    chunk_products_per_s: float
    launch_s: float
    host_bytes_per_s: float = 20e9


def measure_speed(model: Model, device_name: str) -> dict[str, float]:
    """The fields of `Speed`. It takes about a second, and up to 256 MiB of the device, which it gives back."""
    with closing(open_device(device_name)) as device:
        probe = _Probe(model, device.target, min(_MAX_BYTES, device.free_bytes() // 2))
        return asdict(probe.measure(device))


def timed_kernels(model: Model, target: Target) -> list[Kernel]:
    """Those that `measure_speed` runs."""
    return kernels_of(_Probe(model, target, 0).all_launches)


def copy_s_per_byte(device: Device, destination: Buffer, source: Buffer) -> float:
    """The time of a copy between loaded buffers, which overwrites the start of one."""
    num_bytes = min(destination.num_bytes, source.num_bytes, _COPIED_BYTES)
    return _seconds(device, lambda: device.copy(destination, source, num_bytes)) / num_bytes


class _Probe:
    """Copies of a large matrix of the model's commonest type, and a sliver of it."""

    def __init__(self, model: Model, target: Target, max_bytes: int) -> None:
        matrices = dense_matrices(t for index in range(model.geometry.num_layers) for t in model.held_tensors(index))
        num_weights: Counter[str] = Counter()
        for matrix in matrices:
            num_weights[matrix.type.name] += matrix.num_rows * matrix.shape[1]
        tensor = max(matrices, key=lambda matrix: (num_weights[matrix.type.name], matrix.num_bytes))
        stored = tensor.read_rows(0, tensor.num_rows)
        self._tensor = replace(tensor, read_rows=lambda start, stop: stored[start:stop])
        # A model that fits in a cache is timed there.
        total_bytes = min(max_bytes, sum(matrix.num_bytes for matrix in matrices))
        count = min(total_bytes // tensor.num_bytes + 1, _MAX_COPIES)
        blocks = [normed_product(target, self._tensor) for _ in range(count)]
        self._chunk_rows, self._chunk_share = (
            (_GPU_CHUNK_ROWS, _GPU_CHUNK_SHARE) if target.is_gpu else (CHUNK_ROWS, 1.0)
        )
        self._copies = {1: blocks, WINDOW_ROWS: blocks, self._chunk_rows: blocks[:_CHUNK_COPIES]}
        self._work = Workspace(target, tensor.shape[1], self._chunk_rows)
        self._plans = {
            width: [launch for block in copies for launch in block.launches(self._work, width)]
            for width, copies in self._copies.items()
        }
        self._sliver = list(normed_product(target, self._tensor.first_rows(1)).launches(self._work, 1))
        self.all_launches = list(chain(self._sliver, *self._plans.values()))

    def measure(self, device: Device) -> Speed:
        load_launches(device, self.all_launches)
        rows = np.random.default_rng(0).standard_normal((self._chunk_rows, self._tensor.shape[1]), np.float32)
        self._work.upload(device, rows[:1])
        idle = self._sliver * (_NUM_LAUNCHES // len(self._sliver))
        launch_s = _seconds(device, device.prepare(idle)) / len(idle)
        each_s = {}
        for width, plan in self._plans.items():
            self._work.upload(device, rows[:width])
            total_s = _seconds(device, device.prepare(plan))
            # Of a tiny matrix's time so little would be left that noise could make it negative.
            each_s[width] = max(total_s - launch_s * len(plan), total_s / 4) / len(self._copies[width])
        num_weights = self._tensor.num_rows * self._tensor.shape[1]
        window, chunk = (num_weights * width / each_s[width] for width in (WINDOW_ROWS, self._chunk_rows))
        speed = Speed(self._tensor.num_bytes / each_s[1], window, chunk * self._chunk_share, launch_s)
        return replace(speed, host_bytes_per_s=_host_bytes_per_s(device)) if device.target.is_gpu else speed


def _host_bytes_per_s(device: Device) -> float:
    pair = Buffer(_COPIED_BYTES), Buffer(_COPIED_BYTES, in_host=True)
    device.load(pair)
    return 1 / copy_s_per_byte(device, *pair)


def _seconds(device: Device, replay: Callable[[], None]) -> float:
    """The median time of a replay, after one that warms it up."""
    times: list[float] = []
    while len(times) <= _MIN_REPEATS or sum(times[1:]) < _TIMED_S:
        start = time.perf_counter()
        replay()
        device.wait()
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))

"""Matrix kernels against float64. A worker runs this on its own device and weights, and so does any stage on a GPU."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from strata.device.cache import compile_kernels
from strata.device.device import Device
from strata.device.plan import Kernel, Launch, buffers_of, kernels_of
from strata.device.target import Target
from strata.errors import StrataError
from strata.kernels.sizes import BLOCK
from strata.model.blocks.dense import NormedProjection
from strata.model.files.tensor import Tensor
from strata.model.files.tensor_types import decode_rows
from strata.model.model import Model
from strata.model.ops.linear import Projection
from strata.model.ops.repack import PaddedRows
from strata.model.ops.workspace import Workspace

TOLERANCE = 1e-5
_MAX_ROWS, _MAX_WIDTH = 64, 64


def check_kernels(model: Model, device: Device, begin: int, end: int, prefill: int) -> None:
    """Raise StrataError if the device multiplies some type of these layers' matrices wrongly.

    The dense products are those of the stage's narrowest and widest plans, so after its load they cost almost nothing.
    """
    check_products(device, _samples(model, device.target, begin, end), _widths(prefill))


def check_products(device: Device, tensors: Sequence[Tensor], widths: Sequence[int]) -> None:
    for (type_name, width), error in product_errors(device, tensors, widths).items() if tensors else ():
        if not error <= TOLERANCE:
            raise StrataError(
                f"{device.name} computes wrongly: a {type_name} matrix times {width} rows is off by {error:.1e}, and "
                f"{TOLERANCE:.0e} is allowed. Run `strata doctor`, and update the driver or choose another --device."
            )


def checked_kernels(model: Model, target: Target, begin: int, end: int, prefill: int) -> list[Kernel]:
    """Those that `check_kernels` runs."""
    return product_kernels(target, _samples(model, target, begin, end), _widths(prefill))


def product_kernels(target: Target, tensors: Iterable[Tensor], widths: Sequence[int]) -> list[Kernel]:
    """Those that `product_errors` runs."""
    products = [_Product(target, tensor, widths) for tensor in tensors]
    return kernels_of(chain(*(product.all_launches for product in products)))


def product_errors(device: Device, tensors: Iterable[Tensor], widths: Sequence[int]) -> dict[tuple[str, int], float]:
    """By type and number of rows, the worst row's error relative to float64. It is NaN if a result is."""
    products = [_Product(device.target, tensor, widths) for tensor in tensors]
    load_launches(device, list(chain(*(product.all_launches for product in products))))
    return {(p.tensor.type.name, width): p.error(device, width) for p in products for width in widths}


def load_launches(device: Device, launches: Sequence[Launch]) -> None:
    """Compile and load all that they need, so that any plan can be prepared of them."""
    compile_kernels(device.target, kernels_of(launches))
    device.build(kernels_of(launches))
    device.load(buffers_of(launches))


def dense_matrices(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Leaves out stacks of experts, vectors, and the taps of convolutions."""
    return [t for t in tensors if len(t.shape) == 2 and t.shape[0] > 1 and "conv1d" not in t.name]


def samples(tensors: Sequence[Tensor], target: Target) -> list[Tensor]:
    """The first rows of one matrix of each type. They are whole, since a kernel may be made for their length.

    On a GPU, an expert stands for any type that no dense matrix has.
    """
    experts = [tensor for tensor in tensors if target.is_gpu and "_exps." in tensor.name and len(tensor.shape) == 3]
    by_type = {tensor.type: tensor for tensor in (*experts, *dense_matrices(tensors))}
    return [tensor.first_rows(_MAX_ROWS) for tensor in by_type.values()]


def normed_product(target: Target, tensor: Tensor) -> NormedProjection:
    """tensor @ rms(row), with no gain."""
    return NormedProjection(np.ones(tensor.shape[1], np.float32), 0.0, Projection(target, [PaddedRows.whole(tensor)]))


def exact_case(tensor: Tensor, width: int, first_row: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """`width` rows for a `normed_product`, and its result in float64 from the matrix's `first_row` on."""
    # Whole numbers up to 127, with 127 in every block, pass through the rounding to int8 unchanged.
    x = np.random.default_rng(width).integers(-127, 128, (width, tensor.shape[1])).astype(np.float64)
    x[:, ::BLOCK] = 127
    normed = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True))
    return x.astype(np.float32), normed @ decode_rows(tensor, first_row, tensor.num_rows).T


class _Product:
    def __init__(self, target: Target, tensor: Tensor, widths: Sequence[int]) -> None:
        self.tensor, self._block = tensor, normed_product(target, tensor)
        self._work = Workspace(target, tensor.shape[1], max(widths))
        self._launches = {width: list(self._block.launches(self._work, width)) for width in widths}
        self._result = self._work.products(self._block.projection, max(widths))
        self.all_launches = list(chain(*self._launches.values()))

    def error(self, device: Device, width: int) -> float:
        x, expected = exact_case(self.tensor, width)
        self._work.upload(device, x)
        replay = device.prepare(self._launches[width])
        replay()
        found = device.read(self._result, np.empty((width, self._block.projection.num_outputs), np.float32))
        if not np.isfinite(expected).all():
            raise StrataError(f"The tensor {self.tensor.name} holds values that are not finite. Download it again.")
        size = np.maximum(np.linalg.norm(expected, axis=1), np.finfo(np.float32).tiny)
        return float(np.max(np.linalg.norm(found[:, : self.tensor.num_rows] - expected, axis=1) / size))


def _widths(prefill: int) -> list[int]:
    return sorted({1, min(prefill, _MAX_WIDTH)})


def _samples(model: Model, target: Target, begin: int, end: int) -> list[Tensor]:
    return samples([*chain(*(model.held_tensors(index) for index in range(begin, end)))], target)

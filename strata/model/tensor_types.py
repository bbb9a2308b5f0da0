"""The ggml storage types, and their decoding on the host."""

from collections.abc import Sequence
from dataclasses import replace

import gguf
import numpy as np

from strata.errors import StrataError
from strata.model.file import Tensor, TensorType

TENSOR_TYPES: dict[str, TensorType] = {
    kind.name: TensorType(kind.name, int(kind), block_values, block_bytes)
    for kind, (block_values, block_bytes) in gguf.GGML_QUANT_SIZES.items()
}
# The `gguf` package has neither this type nor its decoder.
TENSOR_TYPES["Q2_0"] = TensorType("Q2_0", 42, 64, 18)


def decode_rows(tensor: Tensor, start: int, stop: int) -> np.ndarray:
    """Rows [start, stop) of `tensor` as a new float32 array, (stop - start, row length)."""
    if start == stop:
        return np.empty((0, tensor.shape[-1]), np.float32)
    stored = tensor.read_rows(start, stop)
    if tensor.type.name == "Q2_0":
        return _decode_q2_0(stored)
    try:
        values = gguf.quants.dequantize(stored, gguf.GGMLQuantizationType(tensor.type.id))
    except NotImplementedError:
        raise StrataError(
            f"tensor {tensor.name} has type {tensor.type.name}, which Strata cannot decode; "
            "use another quantization of this model"
        ) from None
    return values.copy() if tensor.type.name == "F32" else values


def decode_picked_rows(tensor: Tensor, rows: Sequence[int]) -> np.ndarray:
    """The same for one or more scattered rows, such as an embedding's."""
    stored = np.concatenate([tensor.read_rows(row, row + 1) for row in rows])
    picked = replace(tensor, shape=(len(rows), tensor.shape[-1]), read_rows=lambda start, stop: stored[start:stop])
    return decode_rows(picked, 0, len(rows))


def _decode_q2_0(stored: np.ndarray) -> np.ndarray:
    """A block is a float16 scale and 64 two-bit codes, lowest bits first. A value is scale * (code - 1)."""
    blocks = stored.reshape(-1, 18)
    scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    codes = (blocks[:, 2:, None] >> np.array([0, 2, 4, 6], np.uint8)) & 3
    return (scales * (codes.reshape(-1, 64).astype(np.float32) - 1)).reshape(len(stored), -1)

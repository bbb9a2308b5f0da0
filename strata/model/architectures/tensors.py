"""A file's tensors by name and shape, with a record of which were asked for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from strata.errors import StrataError
from strata.model.architectures.requantized import as_held
from strata.model.files.geometry import unusable
from strata.model.files.tensor import ModelFile, Tensor
from strata.model.files.tensor_types import decode_rows
from strata.model.ops.repack import check_matrix_type

# A converter may write two matrices as one, the first one's rows above the second's.
_JOINED = {
    ("attn_qkv", "attn_gate"): "attn_qkv_gate",
    ("hc_attn_down", "hc_attn_inject"): "hc_attn_down_inject",
    ("hc_ffn_down", "hc_ffn_inject"): "hc_ffn_down_inject",
    ("ssm_beta", "ssm_alpha"): "ssm_beta_alpha",
    ("ffn_gate_exps", "ffn_up_exps"): "ffn_gate_up_exps",
}


class AbsentTensor(StrataError):
    """A file that is only a part of a model lacks a tensor."""


class Tensors:
    """Names are whole, such as "blk.3.attn_q.weight". A missing or misshapen tensor raises StrataError."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self.unused = dict.fromkeys(file.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._file.tensors

    def get(self, name: str, *shape: int) -> Tensor:
        tensor = self._file.tensors.get(name)
        if tensor is None:
            raise _missing(self._file, name)
        # A writer may drop leading dimensions of 1, or keep them.
        if (1,) * (len(shape) - len(tensor.shape)) + tensor.shape != (1,) * (len(tensor.shape) - len(shape)) + shape:
            raise unusable(self._file, f"the tensor {name} has shape {tensor.shape}, and the metadata says {shape}")
        self.unused.pop(name, None)
        return replace(tensor, shape=shape)

    def matrix(self, name: str, *shape: int) -> Tensor:
        """A tensor of a type that the kernels multiply, as a device holds it."""
        tensor = self.get(name, *shape)
        check_matrix_type(tensor)
        return as_held(self._file, tensor)

    def pair(self, prefix: str, names: tuple[str, str], num_rows: tuple[int, int], *rest: int) -> list[Tensor]:
        """Two matrices, whether or not the file joins them. `rest` is the row length, after any number of experts."""
        *stack, length = rest
        joined = f"{prefix}{_JOINED[names]}.weight"
        if joined not in self:
            return [
                self.matrix(f"{prefix}{n}.weight", *stack, rows, length)
                for n, rows in zip(names, num_rows, strict=True)
            ]
        tensor = self.matrix(joined, *stack, sum(num_rows), length)
        return [with_rows(tensor, rows) for rows in np.split(np.arange(sum(num_rows)), num_rows[:1])]

    def qkv(self, prefix: str, num_rows: Sequence[int], length: int) -> list[tuple[Tensor, np.ndarray | None]]:
        """Attention's three matrices, each with any bias. A file may fuse the matrices, the biases or both."""
        fused, starts = f"{prefix}attn_qkv.", np.cumsum(num_rows)[:-1]
        apart = [(f"{prefix}attn_{name}.", rows) for name, rows in zip("qkv", num_rows, strict=True)]
        if f"{fused}weight" in self:
            tensor = self.matrix(f"{fused}weight", sum(num_rows), length)
            matrices = [with_rows(tensor, rows) for rows in np.split(np.arange(tensor.num_rows), starts)]
        else:
            matrices = [self.matrix(f"{name}weight", rows, length) for name, rows in apart]
        bias = self.optional_values(f"{fused}bias", sum(num_rows))
        biases = [self.optional_values(f"{n}bias", r) for n, r in apart] if bias is None else np.split(bias, starts)
        return list(zip(matrices, biases, strict=True))

    def stream_gains(self, name: str, num_streams: int, width: int) -> np.ndarray:
        """A norm's gains, (num_streams, width). A file may store them like that, or in one row."""
        is_one_row = name in self and self._file.tensors[name].num_rows == 1
        shape = (num_streams * width,) if is_one_row else (num_streams, width)
        return self.values(name, *shape).reshape(num_streams, width)

    def optional_values(self, name: str, *shape: int) -> np.ndarray | None:
        return self.values(name, *shape) if name in self else None

    def values(self, name: str, *shape: int) -> np.ndarray:
        """A small tensor, decoded to float32."""
        tensor = self.get(name, *shape)
        return decode_rows(tensor, 0, tensor.num_rows).reshape(shape)


def _missing(file: ModelFile, name: str) -> StrataError:
    if file.slice:
        begin, end = file.slice
        return AbsentTensor(
            f"{file.source} is a slice with layers [{begin}, {end}), and lacks the tensor {name}. "
            "Keep to those layers, or make another slice."
        )
    if len(file.missing_shards) == 1:
        return AbsentTensor(f"The tensor {name} is in a shard that is missing. Copy {file.missing_shards[0]} here.")
    if file.missing_shards:
        return AbsentTensor(
            f"The tensor {name} is in one of the shards that are missing: {', '.join(file.missing_shards)}. "
            "Copy it here, or give this worker a file from `strata slice`."
        )
    return unusable(file, f"the tensor {name} is missing")


def with_rows(tensor: Tensor, rows: np.ndarray) -> Tensor:
    """The tensor made of those rows of each of its matrices, in that order. They are read when they are asked for."""

    def read_rows(start: int, stop: int) -> np.ndarray:
        if start == stop:
            return tensor.read_rows(0, 0)
        matrix, index = np.divmod(np.arange(start, stop), len(rows))
        wanted = matrix * tensor.shape[-2] + rows[index]
        first = int(wanted.min())
        return tensor.read_rows(first, int(wanted.max()) + 1)[wanted - first]

    return replace(tensor, shape=(*tensor.shape[:-2], len(rows), tensor.shape[-1]), read_rows=read_rows)

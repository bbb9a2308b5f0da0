"""Weights repacked for the kernels: tiles of 16 rows, interleaved so that lanes read neighbouring bytes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import gguf
import numpy as np

from strata.device.target import Target
from strata.errors import StrataError
from strata.kernels.sizes import BLOCK, FLOAT_TYPES, LANES
from strata.model.files.tensor import Tensor, TensorType

GPU_RUN_BYTES = 16

# For each quantized type, the byte ranges of a block in the order that they are stored, widest first.
_FIELDS = {
    "Q8_0": ((2, 34), (0, 2)),
    "Q4_0": ((2, 18), (0, 2)),
    "Q4_1": ((4, 20), (0, 4)),
    "Q5_0": ((6, 22), (2, 6), (0, 2)),
    "Q5_1": ((8, 24), (4, 8), (0, 4)),
    "IQ4_NL": ((2, 18), (0, 2)),
    "MXFP4": ((2, 18), (0, 2)),
    "Q2_0": ((2, 18), (0, 2)),
    "Q2_K": ((0, 80), (80, 84)),
    "Q3_K": ((0, 96), (96, 108), (108, 110)),
    "Q4_K": ((0, 144),),
    "Q5_K": ((0, 176),),
    "Q6_K": ((0, 208), (208, 210)),
    "IQ4_XS": ((8, 136), (0, 8)),
    "IQ1_S": ((2, 50), (0, 2)),
    "IQ1_M": ((0, 48), (48, 56)),
    "IQ2_XXS": ((2, 66), (0, 2)),
    "IQ2_XS": ((2, 66), (66, 74), (0, 2)),
    "IQ2_S": ((2, 82), (0, 2)),
    "IQ3_XXS": ((2, 98), (0, 2)),
    "IQ3_S": ((2, 66), (74, 106), (66, 74), (106, 110), (0, 2)),
}
MATRIX_TYPES = (*FLOAT_TYPES, *_FIELDS)

_PIECE_BYTES = 1 << 20


def rounded_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def check_matrix_type(tensor: Tensor) -> None:
    if tensor.type.name not in MATRIX_TYPES:
        raise StrataError(
            f"The tensor {tensor.name} has type {tensor.type.name}, which Strata has no kernel for. "
            f"Use a file whose matrices are among {', '.join(MATRIX_TYPES)}."
        )


@dataclass(frozen=True)
class PaddedRows:
    """A matrix whose rows come in sets of `set_rows`, such as heads, each followed by zero rows up to `padded_rows`.

    A tensor with three dimensions is a stack of such matrices, one for each expert.
    """

    tensor: Tensor
    set_rows: int
    padded_rows: int

    def __post_init__(self) -> None:
        assert self.padded_rows % LANES == 0 and self.tensor.shape[-2] % self.set_rows == 0

    @classmethod
    def whole(cls, tensor: Tensor) -> "PaddedRows":
        """One set, padded so that the product can be another matrix's input."""
        return cls(tensor, tensor.shape[-2], rounded_up(tensor.shape[-2], BLOCK))

    @property
    def num_rows(self) -> int:
        """Of one matrix."""
        return self.tensor.shape[-2] // self.set_rows * self.padded_rows

    @property
    def row_bytes(self) -> int:
        """On the device. A float row is padded with zeros to whole blocks."""
        kind = held_type(self.tensor.type)
        return rounded_up(self.tensor.shape[-1], BLOCK) // kind.block_values * kind.block_bytes

    def pad(self, values: np.ndarray) -> np.ndarray:
        """A vector with one value for each row of the tensor, with zeros for the added rows."""
        return np.pad(values.reshape(-1, self.set_rows), ((0, 0), (0, self.padded_rows - self.set_rows))).ravel()

    def tiles(self, target: Target, matrix: int) -> Iterator[np.ndarray]:
        """One matrix's laid-out bytes, in pieces small enough to stay in the processor's cache."""
        step = rounded_up(-(-_PIECE_BYTES // self.row_bytes), LANES)
        for first in range(matrix * self.tensor.shape[-2], (matrix + 1) * self.tensor.shape[-2], self.set_rows):
            for start in range(0, self.padded_rows, step):
                count = min(step, self.padded_rows - start)
                stored = self.tensor.read_rows(*(first + min(n, self.set_rows) for n in (start, start + count)))
                if self.tensor.type.name == "MXFP4":
                    stored = _with_wide_scales(stored)
                if stored.shape != (count, self.row_bytes):
                    stored = np.pad(stored, ((0, count - len(stored)), (0, self.row_bytes - stored.shape[1])))
                yield interleave(stored, held_type(self.tensor.type), target)


def held_type(kind: TensorType) -> TensorType:
    """The type with the size that its blocks have on a device. Only MXFP4's differs from the file's."""
    return replace(kind, block_bytes=18) if kind.name == "MXFP4" else kind


def _with_wide_scales(rows: np.ndarray) -> np.ndarray:
    """Rows of MXFP4, with the bfloat16 2 ** (e - 128) in place of each block's exponent e. A subnormal becomes 0."""
    blocks = rows.reshape(-1, 17)
    wide = np.empty((len(blocks), 18), np.uint8)
    wide[:, 2:], wide.view("<u2")[:, 0] = blocks[:, 1:], (np.maximum(blocks[:, 0], 1).astype(np.uint16) - 1) << 7
    return wide.reshape(len(rows), rows.shape[1] // 17 * 18)


@cache
def grid_words(type_name: str, target: Target) -> np.ndarray:
    """The type's grid as `strata.kernels.formats` reads it. Most types have none, and get an empty one."""
    if type_name.startswith("IQ4") and target.backend == "intel":
        levels = np.array(gguf.quants.IQ4_NL.kvalues, np.int8).view(np.uint8).astype(np.uint32)
        return (levels | levels[:, None] << 16).ravel()
    reference = getattr(gguf.quants, type_name, None)
    if reference is None or reference.grid_hex is None:
        return np.empty(0, np.uint32)
    reference.init_grid()
    if type_name.startswith({"cpu": (), "intel": ("IQ2", "IQ3"), "nvidia": ("IQ3",)}[target.backend]):
        return reference.grid.astype(np.uint8).ravel().view(np.uint32)
    ranks = np.searchsorted(reference.grid_map, reference.grid.reshape(reference.grid_shape))
    shifts = np.array([0, 8, 16, 24, 4, 12, 20, 28])[: ranks.shape[1]]
    return (ranks << shifts).sum(axis=1).astype(np.uint32)


def interleaved_run_bytes(target: Target, element_bytes: int) -> int:
    """How many bytes of one lane come before the next lane's."""
    return GPU_RUN_BYTES if target.is_gpu else element_bytes


def deinterleaved(tiles: np.ndarray, target: Target) -> np.ndarray:
    """Rows that a kernel stored as tiles, in their plain order. The last axis is as long as a row."""
    run = interleaved_run_bytes(target, tiles.itemsize) // tiles.itemsize
    return tiles.reshape(-1, tiles.shape[-1] // run, LANES, run).swapaxes(1, 2).reshape(tiles.shape)


def interleave(rows: np.ndarray, kind: TensorType, target: Target) -> np.ndarray:
    """Whole tiles of rows (uint8, as in the file) in the order that `strata.kernels.formats` describes."""
    is_float = kind.name in FLOAT_TYPES
    fields = ((0, rows.shape[1]),) if is_float else _FIELDS[kind.name]
    blocks = rows.reshape(len(rows) // LANES, LANES, -1, rows.shape[1] if is_float else kind.block_bytes)
    tiles = np.empty((len(blocks), blocks.shape[2], LANES * blocks.shape[3]), np.uint8)
    offset = 0
    for start, stop in fields:
        size = stop - start
        run_bytes = min(size, 4) if size % 16 else interleaved_run_bytes(target, kind.block_bytes if is_float else 4)
        run = {2: "u2", 4: "u4", 16: "V16"}[run_bytes]
        # From (tile, lane, block, run) to (tile, block, run, lane).
        runs = blocks[..., start:stop].view(run).transpose(0, 2, 3, 1)
        tiles[..., offset : offset + LANES * size].view(run).reshape(runs.shape)[...] = runs
        offset += LANES * size
    return tiles

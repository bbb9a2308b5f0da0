"""Linear layers: weight matrices that share an input, and the matmuls that apply them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from strata.device.plan import Arguments, Buffer, Kernel, Launch, Place
from strata.device.target import Target
from strata.kernels.sizes import BLOCK, LANES, MAX_TEAMS, SEGMENT, TILE_TEAMS, encoding_of
from strata.model.files.tensor_types import TENSOR_TYPES, decode_rows
from strata.model.ops import tiling, variants
from strata.model.ops.repack import PaddedRows, grid_words, rounded_up

# Weights are padded to whole groups of the most tiles that a team of any tiling takes at once.
_MAX_TILES = 4


class Stacks(NamedTuple):
    """One matrix of each expert, by its place: the first `num_resident` places in `weights`, the rest in `absent`."""

    weights: Buffer | Place
    absent: Buffer | Place
    num_resident: int


@dataclass(frozen=True)
class Jobs:
    """What `strata.kernels.experts` writes for up to `width` rows: at most `count` jobs of up to `size` assignments.

    A matrix that is not in `stacks` has all its experts in its own `weights`, in the file's order.
    """

    table: Buffer
    order: Buffer
    width: int
    num_used: int
    size: int
    count: int
    stacks: Mapping["Matrix", Stacks]


class Matrix:
    """Tensors of one type and row length, stacked so that one launch serves them all."""

    def __init__(self, target: Target, parts: Sequence[PaddedRows], bias: np.ndarray | None = None) -> None:
        self._target, self._parts = target, parts
        self.weight_type = parts[0].tensor.type.name
        self.encoding = encoding_of(self.weight_type)
        self.num_rows = sum(part.num_rows for part in parts)
        self.num_blocks = -(-parts[0].tensor.shape[-1] // BLOCK)
        self._num_matrices = math.prod(parts[0].tensor.shape[:-2])
        self.matrix_bytes = self.num_rows * parts[0].row_bytes
        self.weights = self.stack(range(self._num_matrices))
        words = grid_words(self.weight_type, target)
        self.grid = Buffer.holding(words) if words.size else None
        self._bias = None if bias is None else Buffer.holding(bias)

    def stack(self, matrices: range) -> Buffer:
        """Those of a tensor's matrices, one every `matrix_bytes`."""
        padding_bytes = -self.num_rows % (_MAX_TILES * LANES) * self._parts[0].row_bytes
        return Buffer(len(matrices) * self.matrix_bytes + padding_bytes, partial(self._contents, matrices))

    def launch(
        self, rows: Buffer, width: int, x: Buffer, y: Place, y_stride: int, add: bool, num_splits: int
    ) -> Launch:
        """y = weights @ x + bias, or y += that, for up to `width` rows."""
        panel, num_tiles = variants.panel_rows(self._target, self.encoding, width), self.num_rows // LANES
        num_panels, num_blocks = -(-width // panel), self.num_blocks // num_splits
        arguments: Arguments = dict(rows=rows, weights=self.weights, grid=self.grid, x=x, y=y, y_stride=y_stride)
        arguments = dict(arguments, num_tiles=num_tiles, bias=self._bias, has_bias=bool(self._bias), accumulate=add)
        if gemv := variants.shared_gemv(self._target, self.weight_type, width, num_blocks, num_tiles * num_splits):
            kernel = self._gemv("gemv", gemv, columns=gemv.columns, num_blocks=num_blocks, num_splits=num_splits)
            num_groups, num_shares = -(-num_tiles // gemv.sets) * num_splits, panel // gemv.columns
            return Launch(kernel, num_groups * num_shares, gemv.num_teams, dict(arguments, num_shares=num_shares))
        arguments = dict(arguments, num_blocks=num_blocks, panel=panel, num_panels=num_panels, num_splits=num_splits)
        return self._tiled(width, num_panels, num_splits, arguments, is_routed=False)

    def routed_launch(self, jobs: Jobs, x: Buffer, y: Place, y_stride: int, by_row: bool) -> Launch:
        """Each assignment's expert times its row of `x` if `by_row`, else times its own."""
        panel = variants.panel_rows(self._target, self.encoding, jobs.width * (1 if by_row else jobs.num_used))
        sizes = {"num_blocks": self.num_blocks, "num_tiles": self.num_rows // LANES}
        stacks = jobs.stacks.get(self) or Stacks(self.weights, self.weights, self._num_matrices)
        arguments: Arguments = dict(stacks._asdict(), jobs=jobs.table, grid=self.grid, x=x, y=y)
        arguments = dict(arguments, y_stride=y_stride, panel=panel, max_jobs=jobs.count)
        if jobs.size == 1 and (gemv := variants.staged_gemv(self._target, self.weight_type, 1, self.num_blocks)):
            kernel = self._gemv("routed_gemv", gemv, **sizes, per_row=jobs.num_used * by_row)
            return Launch(kernel, -(-sizes["num_tiles"] // gemv.sets) * jobs.count, gemv.num_teams, arguments)
        arguments = dict(arguments, **sizes, order=jobs.order, assignments_per_row=jobs.num_used if by_row else 1)
        return self._tiled(jobs.width if jobs.size > 1 else 1, jobs.count, 1, arguments, is_routed=True)

    def _gemv(self, name: str, gemv: variants.Gemv, **sizes: int) -> Kernel:
        sizes |= {"sets": gemv.sets, "max_teams": gemv.num_teams}
        return Kernel.of(f"matmul.staged_gemv.{name}", gemv.needs, weight_type=self.weight_type, **sizes)

    def _tiled(self, width: int, num_jobs: int, num_splits: int, arguments: Arguments, *, is_routed: bool) -> Launch:
        """A GEMM or the general kernel, which take the same arguments."""
        target, weight_type, num_tiles = self._target, self.weight_type, self.num_rows // LANES
        routed, tiles, num_teams = "routed_" * is_routed, TILE_TEAMS, TILE_TEAMS
        if variants.uses_tensor_cores(target, self.encoding, width):
            needs = variants.TENSOR_CORE_NEEDS
            kernel = Kernel.of(f"matmul.tensor_core_gemm.{routed}gemm", needs, weight_type=weight_type)
        elif variants.uses_quantized_gemm(target, self.encoding, width):
            tiles, sizes = 2, {"job_size": variants.DP4A_JOB_SIZE} if is_routed else {}
            kernel = Kernel.of(f"matmul.dp4a_gemm.{routed}gemm", variants.USUAL_NEEDS, weight_type=weight_type, **sizes)
        elif variants.uses_staged_gemm(target, self.encoding, width) and not is_routed:
            # A matrix of few rows needs small groups to fill a GPU.
            tiles = 4 if num_tiles * num_splits > 16 else 2
            kernel = Kernel.of("matmul.staged_gemm.gemm", variants.GEMM_NEEDS, weight_type=weight_type, tiles=tiles)
        else:
            tiles = tiling.tiles(target, weight_type, width, num_tiles * num_splits * num_jobs)
            columns = tiling.columns(target, self.encoding, width)
            num_segments = -(-(self.num_blocks // num_splits) * BLOCK // SEGMENT)
            num_rounds = -(-num_segments // (MAX_TEAMS if target.is_gpu else 1))
            num_teams = -(-num_segments // num_rounds)
            kernel = Kernel.of(
                f"matmul.general.{routed}matmul",
                variants.matmul_needs(target, weight_type, tiles, columns, is_routed=is_routed),
                weight_type=weight_type,
                tiles=tiles,
                columns=columns,
                rolled=tiling.is_rolled(target, self.encoding, width),
                max_teams=tiling.max_teams(target, columns, num_teams),
            )
        return Launch(kernel, -(-num_tiles // tiles) * num_splits * num_jobs, num_teams, arguments)

    def _contents(self, matrices: range) -> Iterator[np.ndarray]:
        for matrix in matrices:
            for part in self._parts:
                yield from part.tiles(self._target, matrix)


class Projection:
    """Tensors of any types that multiply one input. Their products lie side by side in rows of `num_outputs`."""

    def __init__(
        self, target: Target, parts: Sequence[PaddedRows], biases: Sequence[np.ndarray | None] | None = None
    ) -> None:
        self._target, self._parts, self.num_splits = target, parts, 1
        pairs = zip(parts, biases or [None] * len(parts), strict=True)
        self.matrices = []
        for (_, unbiased), run in groupby(pairs, lambda pair: (pair[0].tensor.type, pair[1] is None)):
            stacked = list(run)
            bias = None if unbiased else np.concatenate([part.pad(bias) for part, bias in stacked if bias is not None])
            self.matrices.append(Matrix(target, [part for part, _ in stacked], bias))
        self.row_length = parts[0].tensor.shape[-1]
        self.padded_row_length = rounded_up(self.row_length, BLOCK)
        *self._starts, self.num_outputs = accumulate((part.num_rows for part in parts), initial=0)
        self.encodings = sorted({matrix.encoding for matrix in self.matrices})

    def split_k(self, count: int) -> "Projection":
        """The same with its input in `count` equal splits. It gives a row of products for each in turn."""
        length, parts = self.row_length // count, []
        assert length % BLOCK == 0
        for part in self._parts:
            # A split cannot begin inside a block. Only very narrow models have such splits.
            parts.append(_as_floats(part) if length % part.tensor.type.block_values else part)
        split = Projection(self._target, parts)
        split.num_splits, split.num_outputs = count, count * self.num_outputs
        return split

    def start_of(self, part: int) -> int:
        """Where a tensor's products begin in a row of outputs."""
        return self._starts[part]

    def placed(self, y: Place) -> Iterator[tuple[Matrix, Place]]:
        """Each matrix, with where its products begin."""
        for matrix in self.matrices:
            yield matrix, y
            y = y.at(4 * matrix.num_rows)


def _as_floats(part: PaddedRows) -> PaddedRows:
    def read_rows(start: int, stop: int) -> np.ndarray:
        return decode_rows(part.tensor, start, stop).view(np.uint8)

    return replace(part, tensor=replace(part.tensor, type=TENSOR_TYPES["F32"], read_rows=read_rows))

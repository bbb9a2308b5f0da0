"""Matrices that share an input, as buffers and launches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import numpy as np

from strata.device.plan import Argument, Buffer, Kernel, Launch, Place
from strata.device.target import Target
from strata.kernels.sizes import BLOCK, LANES, MAX_TEAMS, SEGMENT, TILE_TEAMS
from strata.model import tiling
from strata.model.layout import FLOAT_TYPES, PaddedRows, grid_words, rounded_up
from strata.model.tensor_types import TENSOR_TYPES, decode_rows

# Weights are padded to whole groups of the most tiles that a team of any tiling takes at once.
_MAX_TILES = 4


@dataclass(frozen=True)
class Jobs:
    """What `strata.kernels.experts` writes for up to `width` rows: at most `count` jobs of up to `size` assignments."""

    table: Buffer
    order: Buffer
    width: int
    num_used: int
    size: int
    count: int


class Matrix:
    """Tensors of one type and row length, stacked so that one launch serves them all."""

    def __init__(self, target: Target, parts: Sequence[PaddedRows], bias: np.ndarray | None = None) -> None:
        self._target, self._parts = target, parts
        self.weight_type = parts[0].tensor.type.name
        self.encoding = "f32" if self.weight_type in FLOAT_TYPES else "int8"
        self.num_rows = sum(part.num_rows for part in parts)
        self.num_blocks = -(-parts[0].tensor.shape[-1] // BLOCK)
        self._num_matrices = math.prod(parts[0].tensor.shape[:-2])
        stored_rows = (self._num_matrices - 1) * self.num_rows + rounded_up(self.num_rows, _MAX_TILES * LANES)
        self.weights = Buffer(stored_rows * parts[0].row_bytes, self._contents)
        # A kernel never reads a grid or a bias that it lacks, so any address will do for those.
        words = grid_words(self.weight_type, target.is_gpu)
        self.grid = Buffer.holding(words) if words.size else self.weights
        self._bias = self.weights if bias is None else Buffer.holding(bias)

    def launch(
        self, rows: Buffer, width: int, x: Buffer, y: Place, y_stride: int, add: bool, num_pieces: int
    ) -> Launch:
        """y = weights @ x + bias, or y += that, for up to `width` rows."""
        panel, num_tiles = tiling.panel_rows(self._target, self.encoding, width), self.num_rows // LANES
        num_panels, num_blocks = -(-width // panel), self.num_blocks // num_pieces
        additions = self._bias, int(self._bias is not self.weights), int(add)
        if shape := tiling.window_group(self._target, self.weight_type, width, num_blocks):
            sizes = {"columns": panel, "num_blocks": num_blocks, "num_pieces": num_pieces, **shape}
            kernel = Kernel.of("windows.product", weight_type=self.weight_type, **sizes)
            arguments = rows, self.weights, self.grid, x, y, y_stride, num_tiles, *additions
            return Launch(kernel, -(-num_tiles // shape["sets"]) * num_pieces, shape["max_teams"], arguments)
        rest = panel, num_panels, num_pieces, *additions
        return self._launch("product", width, num_panels, num_pieces, rows, x, y, y_stride, *rest)

    def routed_launch(self, jobs: Jobs, x: Buffer, y: Place, y_stride: int, by_row: bool) -> Launch:
        """Each assignment's expert times its row of `x` if `by_row`, else times its own."""
        panel = tiling.panel_rows(self._target, self.encoding, jobs.width * (1 if by_row else jobs.num_used))
        if jobs.size == 1 and (shape := tiling.window_group(self._target, self.weight_type, 1, self.num_blocks)):
            num_tiles, per_row = self.num_rows // LANES, jobs.num_used * by_row
            sizes = {"num_blocks": self.num_blocks, "num_tiles": num_tiles, "per_row": per_row, **shape}
            kernel = Kernel.of("windows.routed_product", weight_type=self.weight_type, **sizes)
            arguments = jobs.table, self.weights, self.grid, x, y, y_stride, panel
            return Launch(kernel, -(-num_tiles // shape["sets"]) * jobs.count, shape["max_teams"], arguments)
        rest = x, y, y_stride, jobs.order, panel, jobs.num_used if by_row else 1
        return self._launch("routed_product", jobs.width if jobs.size > 1 else 1, jobs.count, 1, jobs.table, *rest)

    def _launch(
        self,
        name: str,
        width: int,
        num_jobs: int,
        num_pieces: int,
        rows: Buffer,
        x: Buffer,
        y: Place,
        y_stride: int,
        *rest: Argument,
    ) -> Launch:
        target, num_tiles, num_blocks = self._target, self.num_rows // LANES, self.num_blocks // num_pieces
        if tiling.uses_tile_product(target, self.encoding, width):
            kernel, tiles, num_teams = Kernel.of(f"tiles.{name}", weight_type=self.weight_type), TILE_TEAMS, TILE_TEAMS
        elif self.encoding == "f32" and name == "product" and tiling.is_staged(target, width):
            tiles, num_teams = tiling.float_tiles(num_tiles * num_pieces), TILE_TEAMS
            kernel = Kernel.of("float_tiles.product", weight_type=self.weight_type, tiles=tiles)
        else:
            tiles = tiling.tiles(target, self.weight_type, width, num_tiles * num_pieces * num_jobs)
            num_segments = -(-num_blocks * BLOCK // SEGMENT)
            num_rounds = -(-num_segments // (MAX_TEAMS if target.is_gpu else 1))
            num_teams = -(-num_segments // num_rounds)
            kernel = Kernel.of(
                f"matrix.{name}",
                weight_type=self.weight_type,
                tiles=tiles,
                columns=tiling.columns(target, self.encoding, width),
                rolled=tiling.is_rolled(target, self.encoding, width),
            )
        arguments = rows, self.weights, self.grid, x, y, y_stride, num_tiles, num_blocks, *rest
        return Launch(kernel, -(-num_tiles // tiles) * num_pieces * num_jobs, num_teams, arguments)

    def _contents(self) -> Iterator[np.ndarray]:
        for matrix in range(self._num_matrices):
            for part in self._parts:
                yield from part.tiles(self._target, matrix)


class Projection:
    """Tensors of any types that multiply one input. Their products lie side by side in rows of `num_outputs`."""

    def __init__(
        self, target: Target, parts: Sequence[PaddedRows], biases: Sequence[np.ndarray | None] | None = None
    ) -> None:
        self._target, self._parts, self.num_pieces = target, parts, 1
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

    def in_pieces(self, count: int) -> "Projection":
        """One that cuts its input into `count` equal pieces, and gives a row of products for each in turn."""
        length, parts = self.row_length // count, []
        assert length % BLOCK == 0
        for part in self._parts:
            # A piece cannot begin inside a block. Only very narrow models have such pieces.
            parts.append(_as_floats(part) if length % part.tensor.type.block_values else part)
        pieces = Projection(self._target, parts)
        pieces.num_pieces, pieces.num_outputs = count, count * self.num_outputs
        return pieces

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

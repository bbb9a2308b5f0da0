"""Matrices that share an input, as buffers and launches, and the tiling that each target wants for them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np

from strata.device.plan import Argument, Buffer, Kernel, Launch, Place
from strata.device.target import Target
from strata.kernels.sizes import BLOCK, BLOCK_WORDS, LANES, MAX_TEAMS, SEGMENT
from strata.model.layout import FLOAT_TYPES, PaddedRows, grid_words, rounded_up

MAX_WINDOW = 8
# Weights are padded to whole groups of the most tiles that any tiling takes at once.
_MAX_TILES = 4
_CPU_PANEL = 32
_SHORT_CHUNK = 64


def panel_rows(target: Target, encoding: str, width: int) -> int:
    """The rows in a panel of the input to a product with up to `width` columns."""
    if target.is_gpu:
        return min(width, MAX_WINDOW)
    if encoding == "f32":
        # Six columns of sums, a weight and an activation are what AVX2's registers hold. Few sizes mean few kernels.
        return {1: 1, 2: 2, 3: 4, 4: 4, 7: 4, 8: 4}.get(width, 6)
    return min(width, _CPU_PANEL)


def _tiles(target: Target, weight_type: str, width: int) -> int:
    """The tiles that a team multiplies with each load of the input."""
    if width > MAX_WINDOW:
        return target.max_tiles
    if weight_type in ("Q5_K", "Q6_K"):  # Two tiles of their codes take too many registers.
        return 1
    # Looking up a table leaves less time for loading, even at one column.
    return min(2, target.max_tiles) if width > 2 or (width == 1 and weight_type.startswith("IQ4")) else 1


def plan_widths(max_rows: int) -> list[int]:
    """The widths that get a plan: every window, a short chunk and a full one."""
    return sorted({min(width, max_rows) for width in (*range(1, MAX_WINDOW + 1), _SHORT_CHUNK, max_rows)})


def activation_bytes(encoding: str, width: int, row_length: int) -> int:
    """Room for a matrix's input of up to `width` rows, in whole panels of any tiling."""
    return (width + _CPU_PANEL) * -(-row_length // BLOCK) * BLOCK_WORDS[encoding] * 4


def job_size(target: Target, encodings: Iterable[str], width: int) -> int:
    """The most rows that pass through an expert together."""
    # The rows of a window seldom share an expert, and a GPU would compute all of a job's empty columns.
    if target.is_gpu and width <= MAX_WINDOW:
        return min(width, 2)
    return min(panel_rows(target, encoding, width) for encoding in encodings)


@dataclass(frozen=True)
class Jobs:
    """The `table` that `strata.kernels.experts.sort` writes for up to `width` rows, in jobs of up to `size`."""

    table: Buffer
    width: int
    num_used: int
    size: int

    @property
    def num_assignments(self) -> int:
        return self.width * self.num_used


class Matrix:
    """Tensors of one type and row length, stacked so that one launch serves them all."""

    def __init__(self, target: Target, parts: Sequence[PaddedRows], bias: np.ndarray | None = None) -> None:
        self._target, self._parts = target, parts
        self.weight_type = parts[0].tensor.type.name
        self.encoding = "f32" if self.weight_type in FLOAT_TYPES else "int8"
        self.num_rows = sum(part.num_rows for part in parts)
        self._num_blocks = -(-parts[0].tensor.shape[-1] // BLOCK)
        self._num_matrices = math.prod(parts[0].tensor.shape[:-2])
        stored_rows = (self._num_matrices - 1) * self.num_rows + rounded_up(self.num_rows, _MAX_TILES * LANES)
        self.weights = Buffer(stored_rows * parts[0].row_bytes, self._contents)
        grid = grid_words(self.weight_type)
        self._grid = Buffer.holding(grid) if grid.size else None
        self._bias = None if bias is None else Buffer.holding(bias)

    def launch(self, rows: Buffer, width: int, x: Buffer, y: Place, y_stride: int, add: bool) -> Launch:
        """y = weights @ x + bias, or y += that, for up to `width` rows."""
        panel = panel_rows(self._target, self.encoding, width)
        num_panels = -(-width // panel)
        # A kernel never reads a bias or a grid that it lacks, so any address will do for those.
        rest = panel, num_panels, self._bias or self.weights, int(self._bias is not None), int(add)
        return self._launch("matrix.product", width, panel, num_panels, rows, x, y, y_stride, *rest)

    def routed_launch(self, jobs: Jobs, x: Buffer, y: Place, y_stride: int, by_row: bool) -> Launch:
        """Each assignment's expert times its row of `x` if `by_row`, else times its own."""
        panel = panel_rows(self._target, self.encoding, jobs.width if by_row else jobs.num_assignments)
        rest = x, y, y_stride, panel, jobs.num_used if by_row else 1
        return self._launch("matrix.routed_product", jobs.width, jobs.size, jobs.num_assignments, jobs.table, *rest)

    def _launch(
        self,
        name: str,
        width: int,
        columns: int,
        num_jobs: int,
        rows: Buffer,
        x: Buffer,
        y: Place,
        y_stride: int,
        *rest: Argument,
    ) -> Launch:
        tiles, max_teams = _tiles(self._target, self.weight_type, width), MAX_TEAMS if self._target.is_gpu else 1
        rolled = not self._target.is_gpu and self.encoding == "int8" and columns > 1
        kernel = Kernel.of(
            name,
            weight_type=self.weight_type,
            tiles=tiles,
            columns=_CPU_PANEL if rolled else columns,
            rolled=rolled,
            max_teams=max_teams,
        )
        num_tiles, num_segments = self.num_rows // LANES, -(-self._num_blocks * BLOCK // SEGMENT)
        num_rounds = -(-num_segments // max_teams)
        arguments = rows, self.weights, self._grid or self.weights, x, y, y_stride, num_tiles, self._num_blocks, *rest
        return Launch(kernel, -(-num_tiles // tiles) * num_jobs, -(-num_segments // num_rounds), arguments)

    def _contents(self) -> Iterator[np.ndarray]:
        for matrix in range(self._num_matrices):
            for part in self._parts:
                yield from part.tiles(self._target, matrix)


class Projection:
    """Tensors of any types that multiply one input. Their products lie side by side in rows of `num_outputs`."""

    def __init__(
        self, target: Target, parts: Sequence[PaddedRows], biases: Sequence[np.ndarray | None] | None = None
    ) -> None:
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

    def start_of(self, part: int) -> int:
        """Where a tensor's products begin in a row of outputs."""
        return self._starts[part]

    def placed(self, y: Place) -> Iterator[tuple[Matrix, Place]]:
        """Each matrix, with where its products begin."""
        for matrix in self.matrices:
            yield matrix, y
            y = y.at(4 * matrix.num_rows)

"""Matrices that share an input, as buffers and launches, and the tiling that each target wants for them."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from strata.device.plan import Buffer, Kernel, Launch, Place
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
        # Six columns of sums, a weight and an activation are what AVX2's registers hold.
        return 6 if width > MAX_WINDOW else width
    return min(width, _CPU_PANEL)


def _tiles(target: Target, weight_type: str, width: int) -> int:
    """The tiles that a team multiplies with each load of the input."""
    if width > MAX_WINDOW:
        return target.max_tiles
    # Looking up a table leaves less time for loading, even at one column.
    return min(2, target.max_tiles) if width > 2 or (width == 1 and weight_type.startswith("IQ4")) else 1


def plan_widths(max_rows: int) -> list[int]:
    """The widths that get a plan: every window, a short chunk and a full one."""
    return sorted({min(width, max_rows) for width in (*range(1, MAX_WINDOW + 1), _SHORT_CHUNK, max_rows)})


def activation_bytes(encoding: str, width: int, row_length: int) -> int:
    """Room for a matrix's input of up to `width` rows, in whole panels of any tiling."""
    return (width + _CPU_PANEL) * -(-row_length // BLOCK) * BLOCK_WORDS[encoding] * 4


class Matrix:
    """Tensors of one type and row length, stacked so that one launch serves them all."""

    def __init__(self, target: Target, parts: Sequence[PaddedRows], bias: np.ndarray | None = None) -> None:
        self._target, self._parts = target, parts
        self.weight_type = parts[0].tensor.type.name
        self.encoding = "f32" if self.weight_type in FLOAT_TYPES else "int8"
        self.num_rows = sum(part.num_rows for part in parts)
        self._num_blocks = -(-parts[0].tensor.shape[-1] // BLOCK)
        self.weights = Buffer(rounded_up(self.num_rows, _MAX_TILES * LANES) * parts[0].row_bytes, self._contents)
        grid = grid_words(self.weight_type)
        self._grid = Buffer.holding(grid) if grid.size else None
        self._bias = None if bias is None else Buffer.holding(bias)

    def launch(
        self, rows: Buffer, width: int, x: Buffer, y: Buffer | Place, y_stride: int, accumulate: bool = False
    ) -> Launch:
        """y = weights @ x + bias, or y += that, for up to `width` rows."""
        tiles, panel = _tiles(self._target, self.weight_type, width), panel_rows(self._target, self.encoding, width)
        rolled = not self._target.is_gpu and self.encoding == "int8" and width > 1
        max_teams = MAX_TEAMS if self._target.is_gpu else 1
        kernel = Kernel.of(
            "matrix.product",
            weight_type=self.weight_type,
            tiles=tiles,
            columns=_CPU_PANEL if rolled else panel,
            rolled=rolled,
            max_teams=max_teams,
        )
        num_tiles, num_panels = self.num_rows // LANES, -(-width // panel)
        num_segments = -(-self._num_blocks * BLOCK // SEGMENT)
        num_rounds = -(-num_segments // max_teams)
        arguments = (
            # A kernel never reads a grid or a bias that it lacks, so any address will do for those.
            *(rows, self.weights, self._grid or self.weights, x, self._bias or self.weights, y, y_stride),
            *(num_tiles, self._num_blocks, panel, num_panels, int(self._bias is not None), int(accumulate)),
        )
        return Launch(kernel, -(-num_tiles // tiles) * num_panels, -(-num_segments // num_rounds), arguments)

    def _contents(self) -> Iterator[np.ndarray]:
        for part in self._parts:
            yield from part.tiles(self._target)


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
        self.num_outputs = sum(part.num_rows for part in parts)
        self.encodings = sorted({matrix.encoding for matrix in self.matrices})

    def launches(
        self, rows: Buffer, width: int, inputs: dict[str, Buffer], y: Place, accumulate: bool = False
    ) -> Iterator[Launch]:
        """`inputs` holds the input in each of `encodings`."""
        offset = 0
        for matrix in self.matrices:
            yield matrix.launch(rows, width, inputs[matrix.encoding], y.at(4 * offset), self.num_outputs, accumulate)
            offset += matrix.num_rows

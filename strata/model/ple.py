"""PLE: the table of hashed n-grams that the main process reads, and the block that takes its rows into the streams."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from strata.device.plan import Buffer, Kernel, Launch
from strata.model.file import Tensor
from strata.model.history import History
from strata.model.layer import Piece
from strata.model.projection import Projection
from strata.model.tensor_types import decode_picked_rows
from strata.model.workspace import Workspace


@dataclass(frozen=True)
class NgramTable:
    """Each order of n-gram from 2 up has the same number of heads, and each head its own stretch of the table.

    `multipliers` has one entry for each token of the longest n-gram. No n-gram reaches back across `boundary`.
    """

    tensor: Tensor
    boundary: int
    multipliers: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray

    @property
    def width(self) -> int:
        """The values that one position gathers."""
        return len(self.sizes) * self.tensor.shape[-1]

    def row_ids(self, tokens: Sequence[int], start: int, stop: int) -> np.ndarray:
        """The table's row for each head at each position in [start, stop)."""
        reach, count = len(self.multipliers) - 1, stop - start
        first = max(start - reach, 0)
        context = np.array([self.boundary] * (reach - (start - first)) + list(tokens[first:stop]), np.uint64)
        running, is_cut, hashes = context[reach:] * self.multipliers[0], np.zeros(count, bool), []
        for back in range(1, reach + 1):
            earlier = context[reach - back :][:count]
            is_cut |= earlier == self.boundary
            running = running ^ np.where(is_cut, np.uint64(self.boundary), earlier) * self.multipliers[back]
            hashes.append(running)
        return self.offsets + np.stack(hashes, axis=1).repeat(len(self.sizes) // reach, axis=1) % self.sizes

    def rows(self, tokens: Sequence[int], start: int, stop: int) -> np.ndarray:
        """float32, (stop - start, width)."""
        return decode_picked_rows(self.tensor, self.row_ids(tokens, start, stop).ravel()).reshape(-1, self.width)


class Ple:
    """`key_value` of the table's rows is [a key for each stream ; value].

    `gains` is (3, streams, width), and `taps` (streams * width, taps), which lie `dilation` positions apart.
    """

    def __init__(
        self, key_value: Projection, gains: np.ndarray, taps: np.ndarray, dilation: int, epsilon: float, num_slots: int
    ) -> None:
        self._key_value, self._dilation, self._epsilon = key_value, dilation, epsilon
        self._shape, self._num_taps = (gains.shape[1], gains.shape[2]), taps.shape[1]
        self._gains, self._taps = Buffer.holding(gains), Buffer.holding(np.ascontiguousarray(taps.T))
        self._history = History(num_slots, (self._num_taps - 1) * dilation, len(taps))

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        key_value, count = self._key_value, work.row_width
        projected, injected = work.products(key_value, width), work.scratch("normed streams", 4 * width * count)
        yield from work.encode(
            "none", width, work.table_rows(key_value.row_length), key_value.padded_row_length, key_value
        )
        yield from work.multiply(key_value, width, projected)
        arguments = work.rows, projected, self._gains, work.hidden, injected, *self._shape, self._epsilon
        yield work.grouped(Kernel.of("ple.inject"), width * self._shape[0], *arguments)
        past = self._history.past(work, injected, count)
        taps = self._taps, work.hidden, self._num_taps, self._dilation
        yield work.stepped(Kernel.of("ple.convolve"), width, count, *past, *taps, work.step)
        yield self._history.remember(work, width, past)

    def pieces(self, slot: int, length: int) -> list[Piece]:
        return self._history.pieces(slot, length)

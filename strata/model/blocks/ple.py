"""PLE: the table of hashed n-grams that the main process reads, and the block that takes its rows into the streams."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from strata.device.plan import Arguments, Buffer, Kernel, Launch
from strata.model.blocks.layer import Piece
from strata.model.blocks.ring import Ring
from strata.model.files.tensor import Tensor
from strata.model.files.tensor_types import decode_picked_rows
from strata.model.ops.linear import Projection
from strata.model.ops.workspace import Workspace


@dataclass(frozen=True)
class NgramTable:
    """Embeddings of hashed n-grams. Each order from 2 up has as many heads, and each head a stretch of the table.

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
        context = [self.boundary] * (reach - (start - first)) + list(tokens[first:stop])
        # Each position's n-gram, from its own token back.
        grams = np.array([context[reach - back :][:count] for back in range(reach + 1)], np.uint64).T
        if self.boundary in context:
            grams[:, 1:][np.logical_or.accumulate(grams[:, 1:] == self.boundary, axis=1)] = self.boundary
        hashes = np.bitwise_xor.accumulate(grams * self.multipliers, axis=1)[:, 1:]
        return self.offsets + hashes.repeat(len(self.sizes) // reach, axis=1) % self.sizes

    def rows(self, tokens: Sequence[int], start: int, stop: int) -> np.ndarray:
        """float32, (stop - start, width)."""
        return decode_picked_rows(self.tensor, self.row_ids(tokens, start, stop).ravel()).reshape(-1, self.width)


class Ple:
    """The per-layer embedding block. `key_value` of the table's rows is [a key for each stream ; value].

    `gains` is (3, streams, width), and `taps` (streams * width, taps), which lie `dilation` positions apart.
    """

    def __init__(
        self, key_value: Projection, gains: np.ndarray, taps: np.ndarray, dilation: int, epsilon: float, num_slots: int
    ) -> None:
        self._key_value, self._dilation, self._epsilon = key_value, dilation, epsilon
        self._shape, self._num_taps = (gains.shape[1], gains.shape[2]), taps.shape[1]
        self._gains, self._taps = Buffer.holding(gains), Buffer.holding(np.ascontiguousarray(taps.T))
        self._ring = Ring(num_slots, (self._num_taps - 1) * dilation, len(taps))

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        key_value, count = self._key_value, work.row_width
        projected, injected = work.products(key_value, width), work.scratch("normed streams", 4 * width * count)
        yield from work.encode(
            "none", width, work.table_rows(key_value.row_length), key_value.padded_row_length, key_value
        )
        yield from work.multiply(key_value, width, projected)
        num_streams, hidden_size = self._shape
        arguments: Arguments = dict(projected=projected, gains=self._gains, hidden=work.hidden, injected=injected)
        arguments = dict(arguments, num_streams=num_streams, hidden_size=hidden_size, epsilon=self._epsilon)
        yield work.grouped(Kernel.of("ple.inject"), width * num_streams, rows=work.rows, **arguments)
        past = self._ring.past(work, injected, count)
        arguments = dict(past, taps=self._taps, num_taps=self._num_taps, dilation=self._dilation)
        yield work.stepped(Kernel.of("ple.convolve"), width, count, hidden=work.hidden, **arguments)
        yield self._ring.append(work, width, past)

    def pieces(self, slot: int, length: int) -> list[Piece]:
        return self._ring.pieces(slot, length)

"""The buffers that all the blocks of a pass share, and the rows that go in and come out of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from strata.device.device import Device
from strata.device.plan import Argument, Buffer, Kernel, Launch
from strata.device.target import Target
from strata.kernels.sizes import BLOCK, ROW_COUNT, ROW_POSITION, ROW_SLOT, ROW_WORDS
from strata.model.layout import rounded_up
from strata.model.projection import Projection, activation_bytes, panel_rows

_GPU_TEAMS = 4


class Workspace:
    """`rows` describes a pass, and `hidden` holds its rows, padded to whole blocks. One upload fills both."""

    def __init__(self, target: Target, row_width: int, max_rows: int) -> None:
        self.target, self.row_width = target, row_width
        self._stride = rounded_up(row_width, BLOCK)
        self._header_words = rounded_up(1 + ROW_WORDS * max_rows, BLOCK)
        self._staging = np.zeros(self._header_words + max_rows * self._stride, np.int32)
        self.rows = Buffer(self._staging.nbytes)
        self.hidden = self.rows.at(4 * self._header_words)
        self._scratch: dict[str, Buffer] = defaultdict(lambda: Buffer(0))

    def scratch(self, name: str, num_bytes: int) -> Buffer:
        """The buffer of that name, grown to the largest size asked for. Every plan must be built before any loads."""
        buffer = self._scratch[name]
        assert not buffer.address
        buffer.num_bytes = max(buffer.num_bytes, num_bytes)
        return buffer

    def independent(self, kernel: Kernel, num_units: int, *arguments: Argument) -> Launch:
        """A launch of at least `num_units` teams that work alone."""
        num_teams = _GPU_TEAMS if self.target.is_gpu else 1
        return Launch(kernel, -(-num_units // num_teams), num_teams, arguments)

    def inputs(self, projection: Projection, width: int) -> Iterator[tuple[str, Buffer, int]]:
        """For each encoding that `projection` reads: its name, the buffer to write it to, and the rows in a panel."""
        for encoding in projection.encodings:
            buffer = self.scratch(encoding, activation_bytes(encoding, width, projection.row_length))
            yield encoding, buffer, panel_rows(self.target, encoding, width)

    def products(self, projection: Projection, width: int) -> Buffer:
        """Where `multiply` leaves its result."""
        return self.scratch("products", 4 * width * projection.num_outputs)

    def multiply(self, projection: Projection, width: int, into_hidden: bool = False) -> Iterator[Launch]:
        """Multiply what was written to `inputs`, into `products` or onto the hidden rows."""
        inputs = {encoding: buffer for encoding, buffer, _ in self.inputs(projection, width)}
        y = self.hidden if into_hidden else self.products(projection, width).at(0)
        return projection.launches(self.rows, width, inputs, y, accumulate=into_hidden)

    def upload(self, device: Device, rows: np.ndarray, slots: Sequence[int], positions: Sequence[int]) -> None:
        count = len(rows)
        staging = self._staging[: self._header_words + count * self._stride]
        staging[ROW_COUNT] = count
        staging[ROW_SLOT::ROW_WORDS][:count] = slots
        staging[ROW_POSITION::ROW_WORDS][:count] = positions
        staging[self._header_words :].view(np.float32).reshape(count, -1)[:, : self.row_width] = rows
        device.write(self.rows, staging)

    def download(self, device: Device, start: int, stop: int) -> np.ndarray:
        """Hidden rows [start, stop), once the pass is over."""
        rows = np.empty((stop - start, self._stride), np.float32)
        return device.read(self.hidden.at(4 * start * self._stride), rows)[:, : self.row_width]

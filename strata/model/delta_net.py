"""The gated delta net block: its sizes, each slot's recurrent state and its launches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from strata.device.plan import Buffer, Kernel, Launch
from strata.kernels.sizes import LANES, MAX_UNCERTAIN_ROWS
from strata.model.blocks import Front
from strata.model.history import History
from strata.model.layer import Piece
from strata.model.layout import rounded_up
from strata.model.projection import Projection
from strata.model.workspace import Workspace

# A GPU's team keeps 16 columns of a head's state in shared memory.
MAX_STATE_SIZE = 128
MAX_TAPS = 16


@dataclass(frozen=True)
class DeltaSizes:
    num_key_heads: int
    num_value_heads: int
    head_size: int
    num_taps: int

    @property
    def num_values(self) -> int:
        return self.num_value_heads * self.head_size

    @property
    def num_channels(self) -> int:
        return 2 * self.num_key_heads * self.head_size + self.num_values


@dataclass(frozen=True)
class DeltaVectors:
    """`taps` is (channels, taps). `rates` is (2, value heads): the decay's factor, then alpha's bias.

    `gate`, "silu" or "sigmoid", is what z passes through.
    """

    taps: np.ndarray
    rates: np.ndarray
    gain: np.ndarray
    gate: str


class DeltaNet:
    """result = output @ delta_net(p, z, beta, alpha), where those four are `front` of the hidden row."""

    def __init__(
        self,
        sizes: DeltaSizes,
        vectors: DeltaVectors,
        front: Front,
        output: Projection,
        epsilon: float,
        num_slots: int,
    ) -> None:
        self._sizes, self._front, self._output, self._epsilon = sizes, front, output, epsilon
        self._taps, self._gain = Buffer.holding(np.ascontiguousarray(vectors.taps.T)), Buffer.holding(vectors.gain)
        self._rates = Buffer.holding(np.pad(vectors.rates, ((0, 0), (0, -sizes.num_value_heads % LANES))))
        self._mixed_stride = sizes.num_channels + 2 * rounded_up(sizes.num_value_heads, LANES)
        self._gate = vectors.gate
        self._state = Buffer(4 * num_slots * sizes.num_values * sizes.head_size)
        self._history = History(num_slots, sizes.num_taps - 1, sizes.num_channels)
        self._kept = Buffer(4 * num_slots * MAX_UNCERTAIN_ROWS * self._mixed_stride)

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        s, front = self._sizes, self._front.projection
        yield from self._front.launches(work, width)
        past = self._history.past(work, work.products(front, width), front.num_outputs)
        mixed = work.scratch("mixed", 4 * width * self._mixed_stride)
        heads = work.scratch("delta heads", 4 * width * s.num_values)
        yield work.independent(
            Kernel.of("delta_net.convolve", num_taps=s.num_taps),
            width * s.num_channels // s.head_size,
            *(*past, self._taps, self._rates, mixed, self._mixed_stride),
            *(s.num_key_heads, s.num_value_heads, s.head_size, front.start_of(2), front.start_of(3), self._epsilon),
        )
        yield work.independent(
            Kernel.of("delta_net.advance", head_size=s.head_size, max_teams=work.teams_per_group),
            width * s.num_values // LANES,
            *(work.rows, mixed, self._kept, self._state, heads),
            *(self._mixed_stride, s.num_key_heads, s.num_value_heads, width),
        )
        for encoding, out, panel in work.inputs(width, self._output):
            yield work.stepped(
                Kernel.of("delta_net.finish", encoding=encoding, gate=self._gate),
                width,
                s.num_values,
                *(*past, heads, mixed, self._gain, self._kept, out),
                *(self._mixed_stride, front.start_of(1), s.num_values, s.head_size, self._epsilon),
                *(work.step, panel),
            )
        yield from work.multiply(self._output, width, self._front.result(work, width))

    def catch_up(self, work: Workspace) -> Launch:
        return next(launch for launch in self.launches(work, 1) if launch.kernel.name == "delta_net.advance")

    def pieces(self, slot: int, length: int) -> list[Piece]:
        state_bytes = 4 * self._sizes.num_values * self._sizes.head_size
        return (
            [(self._state.at(slot * state_bytes), state_bytes), *self._history.pieces(slot, length)] if length else []
        )

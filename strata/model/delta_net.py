"""The gated delta net block: its sizes, each slot's recurrent state and its launches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from strata.device.plan import Argument, Buffer, Kernel, Launch
from strata.kernels.sizes import BLOCK, KEY_PARTS, LANES, MAX_UNCERTAIN_ROWS, UNWANTED
from strata.model.blocks import Front
from strata.model.history import History
from strata.model.layer import Piece
from strata.model.projection import Projection
from strata.model.tiling import is_staged
from strata.model.workspace import Workspace

# A GPU's group keeps a head's state in registers.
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
        rates = np.pad(vectors.rates, ((0, 0), (0, -sizes.num_value_heads % LANES)))
        self._vectors = Buffer.holding(np.concatenate([vectors.gain, rates, vectors.taps.T], axis=None))
        self._gate, self._num_slots = vectors.gate, num_slots
        self._state = Buffer(4 * num_slots * sizes.num_values * sizes.head_size)
        self._history = History(num_slots, sizes.num_taps - 1, sizes.num_value_heads * (3 * sizes.head_size + LANES))

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        s, output = self._sizes, self._output
        yield from self._front.launches(work, width)
        is_whole = s.head_size % BLOCK == 0
        plain = work.scratch("delta heads", 0 if is_whole else 4 * width * output.padded_row_length)
        out: tuple[Argument, ...] = work.encodings(width, output) if is_whole else (plain, 1, work.rows, UNWANTED)
        yield from (self._in_phases if is_staged(work.target, width) else self._at_once)(work, width, out)
        if not is_whole:
            yield from work.encode("none", width, plain.at(0), output.padded_row_length, output)
        yield from work.multiply(output, width, self._front.result(work, width))

    def catch_up(self, work: Workspace) -> Launch:
        return next(launch for launch in self.launches(work, 1) if launch.kernel.name == "delta_net.advance")

    def pieces(self, slot: int, length: int) -> list[Piece]:
        state_bytes = 4 * self._sizes.num_values * self._sizes.head_size
        return (
            [(self._state.at(slot * state_bytes), state_bytes), *self._history.pieces(slot, length)] if length else []
        )

    def _at_once(self, work: Workspace, width: int, out: tuple[Argument, ...]) -> Iterator[Launch]:
        s, front = self._sizes, self._front.projection
        num_teams = s.head_size // LANES * KEY_PARTS if work.target.is_gpu else 1
        kernel = Kernel.of(
            "delta_net.advance", head_size=s.head_size, num_taps=s.num_taps, gate=self._gate, max_teams=num_teams
        )
        arguments = (
            *(work.rows, work.products(front, width), front.num_outputs, self._history.rings, self._state),
            *(self._vectors, s.num_key_heads, s.num_value_heads, *map(front.start_of, (1, 2, 3)), self._epsilon, *out),
        )
        yield Launch(kernel, min(width, self._num_slots) * s.num_value_heads, num_teams, arguments)

    def _in_phases(self, work: Workspace, width: int, out: tuple[Argument, ...]) -> Iterator[Launch]:
        s, front, heads = self._sizes, self._front.projection, self._sizes.num_value_heads
        projected, stride = work.products(front, width), s.num_channels + heads * LANES
        inputs = work.scratch("delta inputs", 4 * (width + self._num_slots * MAX_UNCERTAIN_ROWS) * stride)
        leading = (
            *(work.rows, projected, front.num_outputs, self._history.rings, inputs, stride, width),
            *(s.num_key_heads, heads, front.start_of(2), front.start_of(3)),
        )
        prepare = Kernel.of("delta_chunks.prepare", head_size=s.head_size, num_taps=s.num_taps)
        yield work.independent(prepare, width * 2 * (s.num_key_heads + heads), *leading, self._vectors, self._epsilon)

        group_columns = math.gcd(s.head_size, 64)
        num_teams = group_columns * KEY_PARTS // LANES
        recur = Kernel.of("delta_chunks.recur", head_size=s.head_size, num_taps=s.num_taps, max_teams=num_teams)
        num_groups = min(width, self._num_slots) * s.num_values // group_columns
        yield Launch(recur, num_groups, num_teams, (*leading, self._state))

        finish = Kernel.of("delta_chunks.finish", head_size=s.head_size, gate=self._gate)
        outputs, z = inputs.at(4 * (s.num_channels - s.num_values)), projected.at(4 * front.start_of(1))
        arguments = work.rows, outputs, stride, z, front.num_outputs, heads, self._vectors, self._epsilon, *out
        yield work.independent(finish, width * heads, *arguments)

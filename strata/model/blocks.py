"""Norms and the dense feed-forward block, as buffers and the launches over them for a pass of up to `width` rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from strata.device.plan import Buffer, Kernel, Launch, Place
from strata.kernels.sizes import BLOCK, MAX_TEAMS
from strata.model.projection import Projection
from strata.model.workspace import Workspace


class NormedProjection:
    """products = projection @ rms(hidden; gain)"""

    def __init__(self, gain: np.ndarray, epsilon: float, projection: Projection) -> None:
        self.projection, self._epsilon = projection, epsilon
        self._gain = Buffer.holding(np.pad(gain, (0, -len(gain) % BLOCK)))

    def launches(self, work: Workspace, width: int, *others: Projection) -> Iterator[Launch]:
        """The normed rows are also left as the input of the `others`."""
        num_teams = MAX_TEAMS if work.target.is_gpu else 1
        for encoding, out, panel in work.inputs(width, self.projection, *others):
            arguments = work.rows, work.hidden, self._gain, out, work.row_width, self._epsilon, panel
            yield Launch(Kernel.of("activations.norm", encoding=encoding), width, num_teams, arguments)
        yield from work.multiply(self.projection, width, work.products(self.projection, width))


def swiglu(work: Workspace, rows: Buffer, width: int, x: Place, x_stride: int, down: Projection) -> Iterator[Launch]:
    """Make silu(gate) * up the input of `down`, for as many rows of `x` as `rows` counts."""
    for encoding, out, panel in work.inputs(width, down):
        arguments = rows, x, out, x_stride, -(-down.row_length // BLOCK), work.step, panel
        yield work.stepped(Kernel.of("activations.swiglu", encoding=encoding), width, down.row_length, *arguments)


@dataclass(frozen=True)
class FeedForward:
    """hidden += down @ (silu(gate) * up), where [gate ; up] is `gate_up` of the hidden row."""

    gate_up: NormedProjection
    down: Projection

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        gate_up = self.gate_up.projection
        yield from self.gate_up.launches(work, width)
        yield from swiglu(work, work.rows, width, work.products(gate_up, width), gate_up.num_outputs, self.down)
        yield from work.multiply(self.down, width, work.hidden)

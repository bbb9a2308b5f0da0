"""Norms and the dense feed-forward block, as buffers and the launches over them for a pass of up to `width` rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from strata.device.plan import Buffer, Kernel, Launch
from strata.device.target import Target
from strata.kernels.sizes import BLOCK, MAX_TEAMS
from strata.model.projection import Projection
from strata.model.workspace import Workspace

_CPU_BLOCKS_PER_TEAM = 32


def blocks_per_team(target: Target) -> int:
    """A GPU wants many small pieces of a row, and a CPU few large ones."""
    return 1 if target.is_gpu else _CPU_BLOCKS_PER_TEAM


class NormedProjection:
    """products = projection @ rms(hidden; gain)"""

    def __init__(self, gain: np.ndarray, epsilon: float, projection: Projection) -> None:
        self.projection, self._epsilon = projection, epsilon
        self._gain = Buffer.holding(np.pad(gain, (0, -len(gain) % BLOCK)))

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        num_teams = MAX_TEAMS if work.target.is_gpu else 1
        for encoding, out, panel in work.inputs(self.projection, width):
            arguments = work.rows, work.hidden, self._gain, out, work.row_width, self._epsilon, panel
            yield Launch(Kernel.of("activations.norm", encoding=encoding), width, num_teams, arguments)
        yield from work.multiply(self.projection, width)


@dataclass(frozen=True)
class FeedForward:
    """hidden += down @ (silu(gate) * up), where [gate ; up] is `gate_up` of the hidden row."""

    gate_up: NormedProjection
    down: Projection

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        yield from self.gate_up.launches(work, width)
        products = work.products(self.gate_up.projection, width)
        num_blocks, step = -(-self.down.row_length // BLOCK), blocks_per_team(work.target)
        for encoding, out, panel in work.inputs(self.down, width):
            kernel, num_units = Kernel.of("activations.swiglu", encoding=encoding), width * -(-num_blocks // step)
            yield work.independent(kernel, num_units, work.rows, products, out, num_blocks, step, panel)
        yield from work.multiply(self.down, width, into_hidden=True)

"""Hyper-connections: how a block reads several streams as one input, and how its result goes back to them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from strata.device.plan import Argument, Buffer, Kernel, Launch, Place
from strata.model.projection import Projection
from strata.model.workspace import Workspace


class HyperRead:
    """`gains` is (streams, width). `down` gives [low-rank values ; injects], and `up` a gate for each hidden value.

    If `writes`, the read first gives the streams the result of the block before it, as `HyperWrite` would.
    """

    def __init__(self, gains: np.ndarray, epsilon: float, down: Projection, up: Projection, writes: bool) -> None:
        self.num_streams, self.stream_width = gains.shape
        self._gains, self._epsilon, self._down, self._up, self._writes = (
            Buffer.holding(gains),
            epsilon,
            down,
            up,
            writes,
        )

    def result(self, work: Workspace, width: int) -> Place:
        return work.scratch("block result", 4 * width * self.stream_width).at(0)

    def write_arguments(self, work: Workspace, width: int) -> tuple[Argument, ...]:
        """Every read of a model has the same shapes, so these find the injects of whichever came last."""
        injects = work.products(self._down, width, "hyper low").at(4 * self._up.padded_row_length * self._has_injects)
        sizes = self._down.num_outputs, self.num_streams, self.stream_width
        return work.rows, work.hidden, self.result(work, width), injects, *sizes

    def launches(self, work: Workspace, width: int, *projections: Projection) -> Iterator[Launch]:
        """Make the mixed streams the input of the `projections`."""
        normed = work.scratch("normed streams", 4 * width * work.row_width)
        for index, (encoding, out, panel) in enumerate(work.inputs(width, self._down)):
            kernel = Kernel.of("hyper.norm", encoding=encoding, writes=self._writes and index == 0)
            arguments = *self.write_arguments(work, width), self._gains, normed, out, self._epsilon, panel
            yield work.grouped(kernel, width * self.num_streams, *arguments)
        low, gates = work.products(self._down, width, "hyper low"), work.products(self._up, width)
        yield from work.multiply(self._down, width, low)
        yield from work.encode("silu", width, low, self._down.num_outputs, self._up, scale=1 / self.num_streams)
        yield from work.multiply(self._up, width, gates)
        for encoding, out, panel in work.inputs(width, *projections):
            arguments = work.rows, gates, normed, out, self.num_streams, self.stream_width, work.step, panel
            yield work.stepped(Kernel.of("hyper.mix", encoding=encoding), width, self.stream_width, *arguments)

    @property
    def _has_injects(self) -> bool:
        return self._down.num_outputs > self._up.padded_row_length


@dataclass
class HyperProjection:
    """A block's `Front`, behind hyper-connections."""

    read: HyperRead
    projection: Projection

    def launches(self, work: Workspace, width: int, *others: Projection) -> Iterator[Launch]:
        yield from self.read.launches(work, width, self.projection, *others)
        yield from work.multiply(self.projection, width, work.products(self.projection, width))

    def result(self, work: Workspace, width: int) -> Place:
        return self.read.result(work, width)


@dataclass(frozen=True)
class HyperWrite:
    """Gives the streams the result of the block that `read` fed."""

    read: HyperRead

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        arguments = *self.read.write_arguments(work, width), work.step
        yield work.stepped(Kernel.of("hyper.write"), width * self.read.num_streams, self.read.stream_width, *arguments)

"""Hyper-connections: how a block reads several streams as one input, and how its result goes back to them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from strata.device.plan import Argument, Buffer, Kernel, Launch, Place
from strata.kernels.sizes import BLOCK, LANES, MAX_TEAMS, SEGMENT
from strata.model import tiling
from strata.model.layout import rounded_up
from strata.model.projection import Projection
from strata.model.workspace import Workspace

_EXCHANGE = "hyper.exchange"
# Where that kernel's arguments for the result end, and its flags for writing and for reading stand.
_RESULT_END, _WRITES, _READS = 5, 10, 11
# Blocks of a row that a CPU's group mixes, in a window and in a chunk. Each group first prepares `up`'s whole input.
_CPU_STEPS = 2, 16


class HyperRead:
    """`gains` is (streams, width). `down` gives [low-rank values ; injects], and `up` a gate for each hidden value.

    If `writes`, the read first gives the streams the result of the block before it, as `HyperWrite` would.
    """

    def __init__(self, gains: np.ndarray, epsilon: float, down: Projection, up: Projection, writes: bool) -> None:
        self.num_streams, self.stream_width = gains.shape
        self._gains, self._epsilon, self._writes = Buffer.holding(gains), epsilon, writes
        self._down, self._up = down.in_pieces(self.num_streams), up
        self._sizes = {"num_streams": self.num_streams, "width": self.stream_width, "rank": up.padded_row_length}
        self._num_low_blocks = self._down.num_outputs // self.num_streams // BLOCK

    def result(self, work: Workspace, width: int) -> Place:
        return work.scratch("block result", 4 * width * self.stream_width).at(0)

    def exchange(self, work: Workspace, width: int, *, writes: bool, reads: bool) -> Launch:
        result = self.result(work, width)
        arguments: list[Argument] = [result, result, result, result, 0, work.rows, work.hidden]
        arguments += [self._shares(work, width), self.stream_width, work.step, int(writes), int(reads)]
        arguments += [self._gains, self._squares(work, width), *work.encodings(width, self._down)]
        # A window on a GPU needs many short teams more than it needs to read the result only once.
        streams = 1 if work.target.is_gpu and width <= tiling.MAX_NARROW else self.num_streams
        kernel = Kernel.of(_EXCHANGE, num_streams=self.num_streams, streams=streams)
        return work.stepped(kernel, width * self.num_streams // streams, self.stream_width, *arguments)

    def launches(self, work: Workspace, width: int, *projections: Projection) -> Iterator[Launch]:
        """Make the mixed streams the input of the `projections`."""
        lows, out = work.products(self._down, width, "hyper low"), work.encodings(width, *projections)
        yield self.exchange(work, width, writes=self._writes, reads=True)
        yield from work.multiply(self._down, width, lows)
        if work.target.is_gpu and width > tiling.MAX_NARROW:
            yield from self._mix_apart(work, width, lows, out)
        else:
            yield self._mix(work, width, lows, out)

    def _mix_apart(self, work: Workspace, width: int, lows: Place, out: tuple[Argument, ...]) -> Iterator[Launch]:
        """A chunk gains more from the best tiling of `up` than it loses to two more launches."""
        scales = work.scratch("stream scales", 4 * width * self.num_streams * LANES)
        arguments = (
            *(work.rows, lows, self._num_low_blocks, self._squares(work, width), self._epsilon, scales),
            *(self._shares(work, width), *work.encodings(width, self._up)),
        )
        yield work.independent(Kernel.of("hyper_chunks.lower", **self._sizes), width * self._num_low_blocks, *arguments)
        gates, blend = work.products(self._up, width), Kernel.of("hyper_chunks.blend", **self._sizes)
        yield from work.multiply(self._up, width, gates)
        yield work.stepped(blend, width, self.stream_width, work.rows, gates, scales, work.hidden, self._gains, *out)

    def _mix(self, work: Workspace, width: int, lows: Place, out: tuple[Argument, ...]) -> Launch:
        (up,), target = self._up.matrices, work.target
        panel = tiling.columns(target, up.encoding, width)
        squares, shares = self._squares(work, width), self._shares(work, width)
        leading = work.rows, up.weights, up.grid, lows, squares, work.hidden, self._gains, shares
        if shape := tiling.window_group(target, up.weight_type, width, up.num_blocks, 2 * self.num_streams):
            sizes = {"columns": panel, "num_low_blocks": self._num_low_blocks, "max_teams": shape["max_teams"]}
            kernel = Kernel.of("hyper_windows.mix", weight_type=up.weight_type, **sizes, **self._sizes)
            return Launch(kernel, self.stream_width // BLOCK, shape["max_teams"], (*leading, self._epsilon, *out))
        sets = math.gcd(2 * self.num_streams, 8) if target.is_gpu else 1
        num_teams = min(sets * -(-up.num_blocks * BLOCK // SEGMENT), MAX_TEAMS) if target.is_gpu else 1
        step = 1 if target.is_gpu else _CPU_STEPS[width > tiling.MAX_NARROW]
        num_panels = -(-width // panel)
        kernel = Kernel.of(
            "hyper.mix",
            weight_type=up.weight_type,
            columns=panel,
            rolled=tiling.is_rolled(target, up.encoding, width),
            sets=sets,
            **self._sizes,
        )
        arguments = *leading, self._num_low_blocks, self._epsilon, panel, num_panels, step, *out
        return Launch(kernel, -(-self.stream_width // (BLOCK * step)) * num_panels, num_teams, arguments)

    def _shares(self, work: Workspace, width: int) -> Buffer:
        """How much of the next result each stream takes, as the latest read has decided."""
        return work.scratch("stream shares", 4 * width * rounded_up(self.num_streams, BLOCK))

    def _squares(self, work: Workspace, width: int) -> Buffer:
        return work.scratch("stream squares", 4 * (width * work.row_width // BLOCK + LANES))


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
        yield self.read.exchange(work, width, writes=True, reads=False)


def joined(launches: Iterable[Launch]) -> list[Launch]:
    """The same work in fewer launches: one exchange mixes a layer's experts, writes, and begins the next one's read."""
    plan: list[Launch] = []
    for launch in launches:
        own = launch.arguments
        if plan and launch.kernel.name == _EXCHANGE:
            last = plan[-1]
            if last.kernel.name == "experts.combine" and own[_WRITES]:
                kernel = Kernel(_EXCHANGE, launch.kernel.options + last.kernel.options)
                launch = replace(
                    launch, kernel=kernel, arguments=plan.pop().arguments[:_RESULT_END] + own[_RESULT_END:]
                )
            elif last.kernel.name == _EXCHANGE and not last.arguments[_READS] and not own[_WRITES]:
                launch = replace(plan.pop(), arguments=last.arguments[:_READS] + own[_READS:])
        plan.append(launch)
    return plan

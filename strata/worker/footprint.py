"""The memory that a range of layers takes, worked out with no device."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

from strata.device.device import room
from strata.device.plan import Buffer, buffers_of
from strata.device.target import Target
from strata.model.architectures import Model
from strata.model.tiling import plan_widths
from strata.model.workspace import Workspace

if TYPE_CHECKING:
    from strata.worker.stage import StageOptions


@dataclass(frozen=True)
class Footprint:
    """State is that of slots and checkpoints, K/V included. `host_bytes` is the K/V past `--kv-resident`, besides."""

    weights_bytes: int
    state_bytes: int
    scratch_bytes: int
    host_bytes: int = 0

    @property
    def device_bytes(self) -> int:
        return self.weights_bytes + self.state_bytes + self.scratch_bytes


@dataclass(frozen=True)
class _LayerNeeds:
    """`buffers` are its own and the tables that layers share. `scratch` has the bytes that it wants under each name."""

    buffers: frozenset[Buffer]
    scratch: Counter[str]
    shelf_bytes: int


class _NamedWorkspace(Workspace):
    """It knows the names of the buffers that it has handed out."""

    def __init__(self, target: Target, row_width: int, max_rows: int) -> None:
        self.names: dict[Buffer, str] = {}
        super().__init__(target, row_width, max_rows)
        self.names[self.rows] = "rows"

    def scratch(self, name: str, num_bytes: int) -> Buffer:
        buffer = super().scratch(name, num_bytes)
        self.names[buffer] = name
        return buffer


class Footprints:
    """Exactly what a stage of any range within [begin, end) allocates, with every expert on the device.

    The default is the whole model. Each layer is worked out once, so a range then takes microseconds.
    """

    def __init__(self, model: Model, target: Target, options: "StageOptions", begin: int = 0, end: int = 0) -> None:
        self._pages, self._needs = options.pages(target), {}
        layers = model.layers(target, begin, end or model.geometry.num_layers, self._pages)
        for index, layer in enumerate(layers, begin):
            work = _NamedWorkspace(target, model.geometry.row_width, options.max_rows)
            used = buffers_of(chain(*(layer.launches(work, width) for width in plan_widths(options.max_rows))))
            self._needs[index] = _LayerNeeds(
                frozenset(buffer for buffer in used if buffer not in work.names),
                Counter({work.names[buffer]: room(buffer) for buffer in used if buffer in work.names}),
                sum(num_bytes for _, num_bytes in layer.pieces(0, options.max_context)),
            )

    def of(self, begin: int, end: int) -> Footprint:
        layers = [self._needs[index] for index in range(begin, end)]
        buffers = {self._pages.table}.union(*(layer.buffers for layer in layers))
        scratch: Counter[str] = Counter()
        for layer in layers:
            scratch |= layer.scratch
        weights = {buffer for buffer in buffers if buffer.contents}
        in_host = {buffer for buffer in buffers if buffer.in_host}
        shelves_bytes = self._pages.num_checkpoints * room(Buffer(sum(layer.shelf_bytes for layer in layers)))
        state_bytes = sum(map(room, buffers - weights - in_host)) + shelves_bytes
        return Footprint(sum(map(room, weights)), state_bytes, scratch.total(), sum(map(room, in_host)))


def footprint(model: Model, target: Target, options: "StageOptions", begin: int, end: int) -> Footprint:
    return Footprints(model, target, options, begin, end).of(begin, end)

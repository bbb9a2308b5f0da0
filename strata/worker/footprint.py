"""The memory that a stage takes, worked out with no device."""

from dataclasses import dataclass

from strata.device.device import room
from strata.device.target import Target
from strata.model.architectures import Model
from strata.worker.stage import StageLayout, StageOptions


@dataclass(frozen=True)
class Footprint:
    """State is that of slots and checkpoints, K/V included. `host_bytes` lie in host memory, beside the other three."""

    weights_bytes: int
    state_bytes: int
    scratch_bytes: int
    host_bytes: int = 0

    @property
    def device_bytes(self) -> int:
        return self.weights_bytes + self.state_bytes + self.scratch_bytes


def footprint(model: Model, target: Target, options: StageOptions, begin: int, end: int) -> Footprint:
    """Exactly what a stage of layers [begin, end) allocates."""
    layout = StageLayout(model, target, options, begin, end)
    slot_buffers = {place.buffer for layer in layout.layers for place, _ in layer.pieces(0, options.max_context)}
    state = slot_buffers.union(layout.states.buffers)
    weights = {buffer for buffer in layout.buffers if buffer.contents} - state
    return Footprint(*(sum(map(room, part)) for part in (weights, state, set(layout.buffers) - weights - state)))

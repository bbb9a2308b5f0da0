"""What a worker tells a main process that is choosing the split."""

from dataclasses import dataclass
from typing import NamedTuple


class Disk(NamedTuple):
    """The most bytes of layers that a worker can keep. `limit` tells people what sets that, and the remedy.

    `volume` numbers its file system on its machine, and `volume_bytes` is what that alone would allow.
    """

    num_bytes: int
    limit: str
    volume: int = 0
    volume_bytes: int = 0


@dataclass(frozen=True)
class Offer:
    """A worker's device, free memory and speed, for the planner.

    `machine` is equal for workers on one machine, and `free_bytes` is what a stage may use on `device`. `target` names
    what that device's kernels are compiled for, which decides the sizes of its buffers. `host_bytes` is the host memory
    that a stage may use.

    `layers` are those that the worker was started for, or None if it takes any. `options` are the fields of
    `StageConfig` that it would not take from the main process. `disk` is None if it has its weights already.
    """

    device: str
    machine: str
    free_bytes: int
    layers: tuple[int, int] | None
    speed: dict[str, float]
    options: dict[str, int | str]
    target: str
    host_bytes: int = 0
    disk: Disk | None = None

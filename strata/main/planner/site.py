"""A place that could hold a range of layers."""

from dataclasses import dataclass
from typing import Literal

from strata.device.target import Target
from strata.worker.speed import Speed
from strata.worker.stage import StageOptions

# What a worker's process takes of a device before any layer: a driver's context, or Python and the CPU's runtime.
PROCESS_BYTES = 600 << 20


@dataclass(frozen=True)
class Hop:
    """The cost of a link to a worker."""

    round_trip_s: float
    bytes_per_s: float


LOOPBACK = Hop(round_trip_s=1e-3, bytes_per_s=5e8)


@dataclass(frozen=True)
class Site:
    """`free_bytes` is what its layers may take, after the reserve and anything else that goes on the device.

    `name` is a `--device` name or, for a remote worker, its address. Sites of one name share a processor. A site with
    no `hop` is in the main process. One with `layers` has loaded them already.
    """

    kind: Literal["main process", "loopback worker", "worker", "card"]
    name: str
    device: str
    target: Target
    free_bytes: int
    speed: Speed
    options: StageOptions
    hop: Hop | None = None
    layers: tuple[int, int] | None = None
    need: Literal["always", "if faster", "if short"] = "always"

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}" if self.kind in ("worker", "card") else self.kind


@dataclass(frozen=True)
class Cluster:
    """The sites in layer order, and the device of the head, which with the draft layer takes `head_bytes` of it."""

    sites: tuple[Site, ...]
    head: Site
    head_bytes: int
    hop_value_bytes: int = 4

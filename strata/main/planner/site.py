"""The places that could hold layers: a cluster of sites."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from strata.device.target import Target
from strata.link.offer import Disk
from strata.main.planner.search import Split
from strata.worker.speed import Speed

# What a worker's process takes of a device before any layer: a driver's context, or Python and the CPU's runtime.
_PROCESS_BYTES = 600 << 20


@dataclass(frozen=True)
class Hop:
    """The cost of a link to a worker."""

    round_trip_s: float
    bytes_per_s: float


# Shared memory within a PC, and the most that gRPC gives between two.
LOOPBACK, NETWORK = Hop(round_trip_s=1e-4, bytes_per_s=3e9), Hop(round_trip_s=1.2e-3, bytes_per_s=5e8)


@dataclass(frozen=True)
class Site:
    """A process on a device. `name` is a `--device` name or, for a remote worker, its address.

    Sites with one `memory` share `free_bytes`, from which the reserve has been taken. `own` has the fields of a
    `StageConfig` in which the site differs from the main process. `layers` are set where they are not the planner's to
    choose, and a worker that was started with them `is_loaded`. `speed` and a remote `hop` are None until measured.
    The sites of one `machine` share `host_bytes` for the experts that their GPUs do not hold. A worker that has no
    weights yet must keep its layers on its `disk`.
    """

    kind: Literal["main process", "loopback worker", "worker", "card"]
    name: str
    device: str
    target: Target
    memory: str
    free_bytes: int
    own: Mapping[str, Any] = field(default_factory=dict)
    layers: tuple[int, int] | None = None
    need: Literal["always", "if faster", "if short"] = "always"
    speed: Speed | None = None
    hop: Hop | None = None
    is_loaded: bool = False
    machine: str = ""
    host_bytes: float = math.inf
    disk: Disk | None = None

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}" if self.kind in ("worker", "card") else self.kind

    @property
    def process_bytes(self) -> int:
        """What its process will take of the memory, once started."""
        return _PROCESS_BYTES if self.kind in ("loopback worker", "card") and self.hop else 0


@dataclass(frozen=True, eq=False)
class Cluster:
    """The sites in layer order, and that of the head. `limits` caps the sizes that are fitted, as workers demand.

    `tower_bytes` of the head's memory go to a vision tower. `last_split` is the one that its remote workers last had.
    """

    sites: tuple[Site, ...]
    head: Site
    hop_value_bytes: int = 4
    limits: Mapping[str, int] = field(default_factory=dict)
    tower_bytes: int = 0
    last_split: Split | None = None

"""Where the layers and the head go, and the opening of all of them."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from strata.device.choice import open_device
from strata.errors import StrataError
from strata.link.batch import Stage
from strata.link.handshake import split_ranges
from strata.link.options import LinkOptions
from strata.main.head import Head
from strata.main.loopback import LoopbackWorkers
from strata.model.architectures import Model
from strata.worker.stage import DeviceStage, StageOptions, describe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    """Workers are either `num_local_workers` on this machine or those at `remote_stages`.

    `layer_split` lists where each worker begins; without it local workers share the layers evenly. Leading layers
    that no worker owns run in the main process, on `device`. The head runs on `main_device`, by default the same.
    """

    device: str = "auto"
    main_device: str | None = None
    num_local_workers: int = 1
    remote_stages: tuple[str, ...] = ()
    layer_split: tuple[int, ...] = ()
    stage: StageOptions = field(default_factory=StageOptions)
    link: LinkOptions = field(default_factory=LinkOptions)

    def __post_init__(self) -> None:
        if self.num_local_workers and self.remote_stages:
            raise StrataError("--local-workers and --remote-stage exclude each other. Give one of them.")
        if self.layer_split and not (self.num_local_workers or self.remote_stages):
            raise StrataError("--layer-split needs workers. Leave it out, or raise --local-workers.")

    def local_ranges(self, num_layers: int) -> list[tuple[int, int]]:
        count = self.num_local_workers
        if count > num_layers:
            raise StrataError(f"{count} workers cannot share {num_layers} layers. Lower --local-workers.")
        if not count:
            return []
        return split_ranges(self.layer_split or [num_layers * n // count for n in range(count)], count, num_layers)

    def worker_arguments(self) -> list[str]:
        return [f"--device={self.device}", *self.stage.flags()]


def open_parts(model: Model, placement: Placement, cleanup: ExitStack) -> tuple[list[Stage], Head]:
    """The stages in layer order, and the head. `cleanup` learns how to close each as soon as it exists."""
    num_layers, options = model.geometry.num_layers, placement.stage
    ranges = placement.local_ranges(num_layers)
    workers = cleanup.enter_context(
        LoopbackWorkers(model.file.source, ranges, [placement.worker_arguments()] * len(ranges))
    )
    wanted = describe(model, options, 0, num_layers, "main")

    def owned(linked: Sequence[Stage]) -> list[Stage]:
        for stage in linked:
            cleanup.callback(stage.close)
        return list(linked)

    # A remote worker that is absent or unsuitable is reported before anything slow; local ones load meanwhile.
    stages = []
    if placement.remote_stages:
        from strata.main.remote import connect_stages

        addresses, split = placement.remote_stages, placement.layer_split
        stages = owned(connect_stages(addresses, wanted, split, placement.link, model.fingerprint))
    head_device = open_device(placement.main_device or placement.device)
    cleanup.callback(head_device.close)
    head = Head(model, head_device, options.reserve_mib)

    num_leading = stages[0].info.begin if stages else ranges[0][0] if ranges else num_layers
    if num_leading:
        device = open_device(placement.device)
        cleanup.callback(device.close)
        stages.insert(0, DeviceStage(model, device, options, 0, num_leading))
    stages += owned(workers.connect(wanted, placement.link, model.fingerprint))

    for stage in stages:
        where = f"worker {stage.address}" if hasattr(stage, "address") else "main process"
        log.info("layers [%d, %d): %s, on %s", stage.info.begin, stage.info.end, where, stage.info.device)
    log.info("head: main process, on %s", head_device.name)
    return stages, head

"""Where the layers and the head go, and the opening of all of them."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

from strata.device.choice import open_device
from strata.errors import StrataError, printable, size
from strata.link.batch import Stage
from strata.link.handshake import check_worker
from strata.link.options import LinkOptions
from strata.main.check import check_head
from strata.main.drafting import DraftOptions
from strata.main.drafting.layout import resolve_draft_layer
from strata.main.head import Head
from strata.main.planner.inventory import Inventory
from strata.main.planner.last_split import remember_split
from strata.main.planner.plan import Plan, PlannedStage, make_plan
from strata.main.planner.site import Cluster
from strata.main.stages.local import LocalStage
from strata.main.stages.loopback import LoopbackWorkers
from strata.main.vision.choice import choose_tower, choose_vision, vision_with
from strata.main.vision.options import VisionOptions
from strata.model.draft_file import has_draft_layer, open_draft_file
from strata.model.files.tensor import DiskNeed
from strata.model.hub.room import check_room
from strata.model.model import Model
from strata.model.vision.mmproj import Tower
from strata.options import as_flags, group, list_of, option, whole
from strata.worker.check import check_kernels
from strata.worker.disk.folder import Folder
from strata.worker.options import LIMITS, StageConfig, StageOptions, device_option
from strata.worker.sizing import warn_of_cap
from strata.worker.stage import DeviceStage, describe

log = logging.getLogger(__name__)


def _layer_split(text: str) -> tuple[int, ...] | str:
    return text if text == "auto" else list_of(whole(0))(text)


@dataclass(frozen=True)
class Placement:
    """Workers are either `num_local_workers` on this machine or those at `remote_stages`.

    `device` is one name, or a name for each local worker with commas between. With None for `num_local_workers` there
    is one for each device or each entry of `layer_split`, and none beside remote workers.

    `layer_split` lists where each worker begins. Without it the planner chooses, but several workers on one device
    share the layers evenly unless it is "auto". Leading layers that no worker owns run in the main
    process, on the first device. The head and any vision tower run on `main_device`, by default the first GPU.
    """

    device: str = device_option("; a list gives each local worker its own")
    main_device: str | None = option(None, "--main-device", "DEVICE", str, "the head's device (the first GPU)")
    num_local_workers: int | None = option(
        None, "--local-workers", "N", whole(0, 64), "loopback workers; 0 for none (one for each device)"
    )
    remote_stages: tuple[str, ...] = option(
        (), "--remote-stage", "HOST:PORT,...", list_of(str), "workers, in layer order"
    )
    layer_split: tuple[int, ...] | Literal["auto"] = option(
        (), "--layer-split", "K,...", _layer_split, "each worker's first layer, or auto (the planner chooses)"
    )
    stage: StageOptions = group(StageOptions)
    link: LinkOptions = group(LinkOptions)
    vision: VisionOptions = group(VisionOptions)

    def __post_init__(self) -> None:
        if self.num_local_workers and self.remote_stages:
            raise StrataError("--local-workers and --remote-stage exclude each other. Give one of them.")
        if self.begins and self.num_local_workers == 0 and not self.remote_stages:
            raise StrataError("--layer-split needs workers. Leave it out, or raise --local-workers.")
        if len(self.devices) > 1 and self.num_local_workers not in (None, 0, len(self.devices)):
            raise StrataError(
                f"--device lists {len(self.devices)} devices for {self.num_local_workers} local workers. "
                "Leave --local-workers out, or list a device for each."
            )
        if len(self.devices) > 1 and self.begins and self.remote_stages:
            raise StrataError(
                "--layer-split does not say how to share the leading layers among a list of devices. "
                "Give one --device, or --layer-split auto."
            )

    @property
    def devices(self) -> list[str]:
        return [name.strip() for name in self.device.split(",")]

    @property
    def begins(self) -> tuple[int, ...]:
        """The split, if the user chose it."""
        return () if self.layer_split == "auto" else self.layer_split


def plan_placement(model: Model, placement: Placement, drafting: DraftOptions, *, is_timed: bool = False) -> Plan:
    """What `Engine` will load. Speeds are measured if they decide the split, or if the plan `is_timed`."""
    inventory = Inventory(model, placement)
    cluster = inventory.measured(inventory.cluster()) if is_timed else inventory.cluster()
    return plan_cluster(model, cluster, placement, drafting, inventory.measured)


def check_fit(model: Model, placement: Placement, drafting: DraftOptions) -> None:
    """Raise the StrataError that `Engine` would for want of room, or over a worker's flags.

    Nothing is timed, and no draft layer or vision tower is looked for that the plan could do without.
    """
    if drafting.mtp:
        drafting = resolve_draft_layer(model, drafting)
    elif not has_draft_layer(model):
        drafting = replace(drafting, mtp=False)
    tower = choose_tower(model, placement.vision) if placement.vision.mmproj else None
    cluster = Inventory(model, placement, _companion_needs(model, drafting, tower)).cluster()
    vision = vision_with(model, tower, placement.vision, cluster.head.target)
    plan = make_plan(model, cluster, placement.stage, drafting, vision=vision)
    for stage in plan.stages:
        # A worker that came with its layers may have fitted these sizes itself, and would then load anew.
        own = {name: value for name, value in stage.site.own.items() if not (stage.site.is_loaded and name in LIMITS)}
        configs = plan.config.resized(own), plan.config
        try:
            check_worker(*(describe(model, config, stage.begin, stage.end, stage.site.device) for config in configs))
        except StrataError as error:
            raise StrataError(f"{stage.site.label}: {error}") from None


def _companion_needs(model: Model, drafting: DraftOptions, tower: Tower | None) -> list[DiskNeed]:
    """What the draft layer and the tower add to the download. Raises StrataError unless the disks hold all of it."""
    files = [open_draft_file(model, drafting.mtp)] if isinstance(drafting.mtp, Path) else []
    if tower:
        files.append(tower.file)
    if needs := [need for file in files for need in file.disk_needs]:
        what = f"{model.file.source} with {' and '.join(file.source for file in files)}"
        check_room(what, *model.file.disk_needs, *needs)
    return needs


def plan_cluster(
    model: Model,
    cluster: Cluster,
    placement: Placement,
    drafting: DraftOptions,
    measure: Callable[[Cluster], Cluster] = lambda cluster: cluster,
) -> Plan:
    """The plan with any vision tower. It logs where that is not what the user may expect."""
    warn_of_cap(placement.stage, model)
    vision = choose_vision(model, placement.vision, cluster.head.target)
    plan = make_plan(model, cluster, placement.stage, drafting, measure, vision)
    for warning in plan.warnings:
        log.warning("%s", warning)
    if vision and not plan.vision:
        log.warning("not reading images: there is no room for the vision tower's %s", size(vision.memory_bytes))
    elif vision and vision.tower.name != model.name:
        names = printable(Path(vision.tower.file.source).name), vision.tower.name, model.name
        log.warning("%s calls itself %s, and the model %s; images will be misread unless they belong together", *names)
    return plan


def open_parts(plan: Plan, link: LinkOptions, folder: Folder | None, cleanup: ExitStack) -> tuple[list[Stage], Head]:
    """The stages in layer order, and the head. `cleanup` learns how to close each as soon as it exists."""
    model = plan.model
    in_process, loopback, remote = (
        [stage for stage in plan.stages if stage.site.kind == kind]
        for kind in ("main process", "loopback worker", "worker")
    )
    ranges = [(stage.begin, stage.end) for stage in loopback]
    arguments = [[f"--device={s.site.name}", *as_flags(StageOptions.of(_config(plan, s)))] for s in loopback]
    if folder:
        arguments = [[*own, *as_flags(replace(folder.options, folder=folder.path.parent))] for own in arguments]
    workers = cleanup.enter_context(
        LoopbackWorkers(model.file.source, ranges, arguments, check_model=model.file.check_not_replaced)
    )
    wanted = describe(model, plan.config, 0, model.geometry.num_layers, "main")

    def owned(opened: Sequence[Stage]) -> list[Stage]:
        for stage in opened:
            cleanup.callback(stage.close)
        return list(opened)

    @cache
    def load_own() -> tuple[Head, list[Stage]]:
        head_device = open_device(plan.head.name)
        cleanup.callback(head_device.close)
        head, own = Head(model, head_device, num_slots=plan.config.num_slots), []
        check_head(model, head_device, plan.drafting)
        for part in in_process:
            device = open_device(part.site.name)
            own += owned([LocalStage(DeviceStage(model, device, _config(plan, part), part.begin, part.end, folder))])
            if device.target.is_gpu:
                check_kernels(model, device, part.begin, part.end, plan.config.max_rows)
        return head, own

    # A remote worker that is absent or has other layers is reported before anything slow. Then all load at once.
    linked = []
    if remote:
        from strata.main.stages.remote import connect_stages
        from strata.main.stages.weights import Weights

        remember_split(model, [(stage.site, stage.end) for stage in plan.stages])
        addresses, begins = [stage.site.name for stage in remote], [stage.begin for stage in remote]
        # An expert cache would take all of a card that the head has yet to load on.
        budgets = {s.begin: s.room_bytes for s in remote if s.site.memory == plan.head.memory and s.site.target.is_gpu}
        weights = Weights(model)
        linked = owned(connect_stages(addresses, wanted, begins, link, model.fingerprint, weights, budgets, load_own))
    head, own = load_own()
    stages = own + linked + owned(workers.connect(wanted, link, model.fingerprint))

    for stage in stages:
        where = f"worker {stage.address}" if stage.address else "main process"
        log.info("layers [%d, %d): %s, on %s", stage.info.begin, stage.info.end, where, stage.info.device)
    log.info("head: main process, on %s", head.device.name)
    return stages, head


def _config(plan: Plan, stage: PlannedStage) -> StageConfig:
    """The stage's budget leaves room for all else on its card, whichever loads first."""
    config = replace(plan.config, mmap_experts=plan.config.mmap_experts or stage.memory.cached_experts >= 0)
    return config.resized(stage.site.own).as_planned(stage.room_bytes)

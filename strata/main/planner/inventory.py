"""The real cluster: this machine's devices and the remote workers, with their free memory and measured speed."""

import math
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import fields, replace
from functools import cache
from typing import TYPE_CHECKING

from strata import host
from strata.device import ledger
from strata.device.choice import choose, usable_devices
from strata.device.target import TARGETS
from strata.errors import StrataError, size
from strata.folders import CACHE_REMEDY
from strata.link.address import parse_address
from strata.link.handshake import Range, chain_ranges, split_ranges
from strata.link.offer import Disk, Offer
from strata.main.planner.last_split import last_split
from strata.main.planner.site import LOOPBACK, Cluster, Hop, Site
from strata.model.files.tensor import DiskNeed
from strata.model.hub.room import volume_of
from strata.model.model import Model
from strata.worker.options import LIMITS, StageConfig
from strata.worker.sizing import HOST_RESERVE_BYTES
from strata.worker.speed import Speed, measure_speed

if TYPE_CHECKING:
    from strata.main.placement import Placement


class Inventory:
    """The devices and workers that a placement names or leaves to be found.

    `companion_needs` are those of the files that will be downloaded beside the model.
    """

    def __init__(self, model: Model, placement: "Placement", companion_needs: Sequence[DiskNeed] = ()) -> None:
        self._disk_needs = *model.file.disk_needs, *companion_needs
        self._model, self._placement, self._num_layers = model, placement, model.geometry.num_layers
        self._site, self._worker_speeds = cache(self._local_site), cache(self._measure_worker)
        self._local_speed = cache(lambda name: Speed(**measure_speed(model, name)))
        self._choices = [*map(choose, placement.devices)]
        if placement.device == "auto":
            found = [choice for choice in usable_devices() if not _is_cpu(choice.name)]
            self._choices += [choice for choice in found if choice.name != self._choices[0].name]

    def cluster(self) -> Cluster:
        """With free memory, and no speeds yet."""
        placement, limits = self._placement, dict[str, int]()
        if placement.remote_stages:
            sites, limits = self._remote_sites()
        else:
            sites = self._local_sites()
        is_last_resort = not (sites[0].layers or placement.stage.mmap_experts or any(s.memory == "cpu" for s in sites))
        if is_last_resort and any(choice.name == "cpu" for choice in usable_devices()):
            sites.insert(0, replace(self._site("cpu"), need="if short"))
        first_gpu = next((choice for choice in self._choices if not _is_cpu(choice.name)), self._choices[0])
        head = self._site(choose(placement.main_device).name if placement.main_device else first_gpu.name)
        last = last_split(self._model, sites) if placement.remote_stages else None
        return Cluster(tuple(sites), head, placement.link.value_bytes, limits, last_split=last)

    def measured(self, cluster: Cluster) -> Cluster:
        """One device at a time, since two on one machine could halve each other's speed."""

        def measure(site: Site) -> Site:
            if site.kind != "worker":
                return replace(site, speed=self._local_speed(site.name))
            speed, hop = self._worker_speeds(site.name)
            return replace(site, speed=speed, hop=hop)

        return replace(cluster, sites=tuple(map(measure, cluster.sites)), head=measure(cluster.head))

    def _local_sites(self) -> list[Site]:
        """A loopback worker on each device in turn, or with no workers a stage of the main process on each."""
        placement, choices = self._placement, self._choices
        count = placement.num_local_workers
        if count is None and placement.begins:
            count = len(choices) if len(placement.devices) > 1 else len(placement.begins)
        if (count or 0) > self._num_layers:
            raise StrataError(f"{count} workers cannot share {self._num_layers} layers. Lower --local-workers.")
        sites = [self._site(choices[n % len(choices)].name) for n in range(count or len(choices))]
        if not count and placement.device == "auto" and len(sites) > 1:
            sites = [replace(site, need="if faster") for site in sites]
        if count != 0:
            sites = [replace(site, kind="loopback worker", hop=LOOPBACK) for site in sites]
        begins = placement.begins
        if placement.layer_split == () and len(choices) == 1 < len(sites):
            begins = tuple(self._num_layers * n // len(sites) for n in range(len(sites)))
        return self._pinned(sites, split_ranges(begins, len(sites), self._num_layers)) if begins else sites

    def _remote_sites(self) -> tuple[list[Site], dict[str, int]]:
        """The main process may take leading layers on its own devices; on one that a worker has too, if it must."""
        from strata.main.stages.survey import fixed_ranges, survey_worker

        placement, addresses, link = self._placement, self._placement.remote_stages, self._placement.link
        held = fixed_ranges(addresses, self._num_layers, link)
        ranges = None
        if placement.begins or all(held):
            ranges = chain_ranges(
                [*zip(map(parse_address, addresses), held, strict=True)], placement.begins, self._num_layers
            )
        offers = [survey_worker(address, link) for address in addresses]
        workers = [self._worker_site(address, offer) for address, offer in zip(addresses, offers, strict=True)]
        for address in link.standbys:
            # One that is away now must make do with the sizes that it finds.
            with suppress(StrataError):
                offers.append(survey_worker(address, replace(link, wait_for_workers=False)))
        limits = {
            name: min(values)
            for name in LIMITS
            if (values := [int(offer.options[name]) for offer in offers if name in offer.options])
        }
        if ranges and (placement.begins or not ranges[0][0]):
            return self._pinned(workers, ranges), limits

        own = [self._site(choice.name) for choice in self._choices]
        has_gpu, taken = not all(_is_cpu(site.device) for site in (*own, *workers)), {site.memory for site in workers}
        last_resorts = taken | {"cpu"} if has_gpu else taken
        own = [replace(site, need="if short" if site.memory in last_resorts else "if faster") for site in own]
        return [*own, *workers], limits

    def _pinned(self, workers: Sequence[Site], ranges: Sequence[Range]) -> list[Site]:
        """The main process runs the layers before the first worker's, on the first device."""
        leading = [replace(self._site(self._choices[0].name), layers=(0, ranges[0][0]))] if ranges[0][0] else []
        return leading + [replace(site, layers=layers) for site, layers in zip(workers, ranges, strict=True)]

    def _local_site(self, name: str) -> Site:
        choice = choose(name)
        reserve_mib = self._placement.stage.reserve_mib_on(choice.target)
        with closing(choice.open(choice.title)) as device:
            free_bytes = device.free_bytes() - (reserve_mib << 20)
        own = {"reserve_mib": reserve_mib}
        site = Site("main process", name, choice.title, choice.target, _memory(choice.title), free_bytes, own)
        host_bytes = ledger.pinnable_bytes() - HOST_RESERVE_BYTES
        return replace(site, machine=host.machine_id(), host_bytes=host_bytes)

    def _worker_site(self, address: str, offer: Offer) -> Site:
        if not {field.name for field in fields(StageConfig)}.issuperset(offer.options) or offer.target not in TARGETS:
            raise _other_release(address)
        if offer.layers and not offer.layers[0] < offer.layers[1] <= self._num_layers:
            raise StrataError(f"worker {address} has layers that this model lacks. Give both the same model file.")
        memory = _memory(offer.device) if offer.machine == host.machine_id() else address
        target = TARGETS[offer.target]
        return Site(
            *("worker", address, offer.device, target, memory, offer.free_bytes, offer.options, offer.layers),
            is_loaded=offer.layers is not None,
            machine=offer.machine,
            host_bytes=offer.host_bytes - HOST_RESERVE_BYTES,
            disk=self._after_download(offer.disk) if offer.disk and offer.machine == host.machine_id() else offer.disk,
        )

    def _after_download(self, disk: Disk) -> Disk:
        """A worker on this machine may keep its layers on the disk that the model is yet to be downloaded to."""
        taken = sum(need.num_bytes for need in self._disk_needs if volume_of(need.folder) == disk.volume)
        if (left := max(disk.volume_bytes - taken, 0)) >= disk.num_bytes or not taken:
            return disk
        room = f"its disk has {size(left)} for layers once the model's {size(taken)} are downloaded to it"
        return disk._replace(num_bytes=left, limit=f"{room}. Free some space there, or {CACHE_REMEDY}.")

    def _measure_worker(self, address: str) -> tuple[Speed, Hop]:
        from strata.main.stages.survey import measure_link, survey_worker
        from strata.main.stages.weights import header_of

        header = header_of(self._model, 0, self._num_layers)
        speed = survey_worker(address, self._placement.link, is_timed=True, header=header).speed
        figures = [speed.get(field.name, math.nan) for field in fields(Speed)]
        if not all(0 < figure < math.inf for figure in figures):
            raise _other_release(address)
        return Speed(*figures), Hop(*measure_link(address, self._placement.link))


def _other_release(address: str) -> StrataError:
    return StrataError(f"worker {address} describes itself in other terms. Run one release of Strata on both.")


def _is_cpu(device_name: str) -> bool:
    return device_name.startswith("cpu")


def _memory(device_title: str) -> str:
    """Every form of the CPU has the same."""
    return "cpu" if _is_cpu(device_title) else device_title

"""Where a worker's stage comes from: its model, its device, and the options that it was or was not given."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from strata import host
from strata.device import ledger
from strata.device.choice import choose, open_device
from strata.link.batch import StageInfo
from strata.link.handshake import DamagedLayers, unlike_layers
from strata.link.offer import Disk, Offer
from strata.model.hub.room import volume_of
from strata.model.layer_cache import LayerCache
from strata.model.layer_digests import HashedLoad, weights_path
from strata.model.model import Model
from strata.model.slices import with_layers
from strata.worker.check import check_kernels
from strata.worker.disk.folder import Folder
from strata.worker.options import LIMITS, StageConfig, StageOptions
from strata.worker.sizing import fit_stage, warn_of_cap
from strata.worker.speed import measure_speed
from strata.worker.stage import DeviceStage, config_for, describe

log = logging.getLogger(__name__)


class ModelSource:
    """Implements `StageSource`. A worker that is given its layers fits the sizes that `options` leave open itself.

    It loads anew for a main process that needs more of those, such as its own after a restart with less memory free.
    `is_alone` says that the main process is expected on another machine. One that `is_owned` has the very
    files of its main process, and so takes no digests. If `open_model` gives none, each method is given the model.
    """

    def __init__(
        self,
        open_model: Callable[[], Model | None],
        device_name: str,
        layers: tuple[int, int] | None,
        options: StageOptions,
        cache: LayerCache,
        *,
        is_alone: bool,
        is_owned: bool = False,
        folder: Folder | None = None,
    ) -> None:
        self.layers, self.cache, self._folder = layers, cache, folder
        self._open_model, self._device_name, self._options, self._is_alone = open_model, device_name, options, is_alone
        self._is_owned = is_owned
        self._timed_model: Model | None = None
        self._speed: dict[str, float] = {}
        self._fitted: StageOptions | None = None
        self._host_bytes = self._free_before_load = self._offered_bytes = 0

    def open(self) -> None:
        self._model = model = self._open_model()
        if model:
            held = model.file.slice or (0, model.geometry.num_layers)
            self.layers = (self.layers[0], self.layers[1] or held[1]) if self.layers else model.file.slice
            warn_of_cap(self._options, model)
        self._target = target = choose(self._device_name).target
        self._options = replace(self._options, reserve_mib=self._options.reserve_mib_on(target))
        if target.is_gpu and not self.layers:  # Its layers come from a plan, which counts on an expert cache.
            self._options = replace(self._options, mmap_experts=True)
        free_bytes = self._free_bytes()[1]
        if model and self.layers:
            model.check_layers(*self.layers)
            config = fit_stage(model, target, self._options, self.layers, free_bytes, is_alone=self._is_alone)
            self._fitted = StageOptions.of(config)
            still_open: dict[str, Any] = {name: None for name in LIMITS if name not in self._options.given}
            self._options = replace(self._fitted, **still_open)
            self._model = with_layers(model, *self.layers, self.cache)

    def describe(self, wanted: StageInfo, model: Model | None = None) -> StageInfo:
        model = model or self._model
        assert model
        num_layers = model.geometry.num_layers
        # A main process with another model is told of that, and not of layers that this one lacks.
        layers = self.layers or ((wanted.begin, wanted.end) if wanted.num_layers == num_layers else (0, 1))
        info = describe(model, config_for(wanted, self._options), *layers, self._device_name)
        # Layers that are still on the hub are compared by the main process, once they have loaded.
        return replace(info, model_fingerprint=info.model_fingerprint or wanted.model_fingerprint)

    def load(self, wanted: StageInfo | None, model: Model | None = None) -> DeviceStage:
        layers = self.layers or (wanted and (wanted.begin, wanted.end))
        model = model or self._model
        assert layers and model
        was_on_hub, model = model.file.is_preview, with_layers(model, *layers, self.cache)
        hashed = HashedLoad(model, *layers) if model.file.open_files and not self._is_owned else None
        config = config_for(wanted, self._options if wanted else self._fitted or self._options)
        device = open_device(self._device_name)
        self._free_before_load = device.free_bytes() - (config.reserve_mib << 20)
        config = config if self.layers else config.as_planned(self._budget_bytes(config))
        with ExitStack() as on_error:
            stage = DeviceStage(hashed.model if hashed else model, device, config, *layers, self._folder)
            on_error.callback(stage.close)
            if hashed:
                stage.info = replace(stage.info, layer_digests=hashed.digests(), weights_path=weights_path(model))
            if wanted and wanted.layer_digests not in (b"", stage.info.layer_digests):
                raise DamagedLayers(unlike_layers(stage.info.layer_digests, wanted.layer_digests, layers[0]))
            check_kernels(model, device, *layers, config.max_rows)
            on_error.pop_all()
        for file in model.file.open_files if was_on_hub else ():
            file.close()  # One that stayed open could not make room for another.
        log.info("context: %d tokens; slots: %d", config.max_context, config.num_slots)
        self._host_bytes = stage.host_bytes
        return stage

    def offer(self, held_bytes: int, is_timed: bool, model: Model | None = None) -> Offer:
        model = model or self._model
        if is_timed and model and model is not self._timed_model:
            self._speed, self._timed_model = measure_speed(model, self._device_name), model
        name, free_bytes = self._free_bytes()
        if not self._target.is_gpu:  # Scratch that it has yet to touch is counted as free already.
            held_bytes = min(held_bytes, max(self._free_before_load - free_bytes, 0))
        self._offered_bytes = max(free_bytes + held_bytes, 0)
        return Offer(
            name,
            host.machine_id(),
            self._offered_bytes,
            self.layers,
            self._speed,
            (self._fitted or self._options).given,
            self._target.name,
            ledger.pinnable_bytes(self._host_bytes * bool(held_bytes)),
            None if self._model and not self._model.file.is_preview else self._disk(),
        )

    def _disk(self) -> Disk:
        num_bytes, limit, disk_bytes = self.cache.capacity()
        return Disk(num_bytes, limit, volume_of(self.cache.folder), disk_bytes)

    def _budget_bytes(self, config: StageConfig) -> int:
        """Experts take whatever room there is, so they are held to what was offered, or to more if that is free now."""
        room_bytes = max(self._offered_bytes, self._free_before_load, 1)
        return min(config.budget_bytes or room_bytes, room_bytes) if config.mmap_experts else config.budget_bytes

    def _free_bytes(self) -> tuple[str, int]:
        """The device's title, and its free memory less the reserve."""
        with closing(open_device(self._device_name)) as device:
            return device.name, device.free_bytes() - (self._options.reserve_mib_on(self._target) << 20)

"""A layer range on a device in this process."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from strata.device.device import Device
from strata.device.replay import Plans
from strata.device.target import Target
from strata.errors import StrataError, printable
from strata.kernels.sizes import PAGE
from strata.link.batch import Batch, StageInfo
from strata.model.architectures import Model
from strata.model.attention import Pages
from strata.model.geometry import fingerprint
from strata.model.projection import plan_widths
from strata.model.workspace import Workspace
from strata.worker.slots import Slots

# The name goes into messages and the handshake, and a file may give one of any length.
_MAX_NAME_LENGTH = 200


@dataclass(frozen=True)
class StageOptions:
    """`prefill` is the most rows in one pass; a longer batch takes several."""

    max_context: int = 4096
    num_slots: int = 1
    prefill: int = 512
    kv_type: str = "fp16"
    reserve_mib: int = 0


def describe(model: Model, options: StageOptions, begin: int, end: int, device_name: str) -> StageInfo:
    geometry = model.geometry
    if not 0 <= begin < end <= geometry.num_layers:
        raise StrataError(
            f"Layers [{begin}, {end}) are not a range of this model's {geometry.num_layers}. "
            f"Choose --stage-begin below --stage-end, and that at most {geometry.num_layers}."
        )
    name = str(model.file.metadata.get("general.name", Path(model.file.source).name))
    return StageInfo(
        model_name=printable(name[:_MAX_NAME_LENGTH]),
        architecture=geometry.architecture,
        model_fingerprint=fingerprint(model.file, geometry),
        num_layers=geometry.num_layers,
        row_width=geometry.width,
        begin=begin,
        end=end,
        max_context=options.max_context,
        num_slots=options.num_slots,
        kv_type=options.kv_type,
        device=device_name,
    )


class StageLayout:
    """A stage's buffers and launches for a target, with no device involved."""

    def __init__(self, model: Model, target: Target, options: StageOptions, begin: int, end: int) -> None:
        max_rows = min(options.prefill, options.num_slots * options.max_context)
        self.pages = Pages(options.kv_type, options.num_slots, options.max_context)
        self.work = Workspace(target, model.geometry.width, max_rows)
        self.layers = model.layers(target, begin, end, self.pages)
        self.launches = {
            width: [launch for layer in self.layers for launch in layer.launches(self.work, width)]
            for width in plan_widths(max_rows)
        }


class DeviceStage:
    """Implements `strata.link.batch.Stage`. It owns `device`, and closes it."""

    def __init__(self, model: Model, device: Device, options: StageOptions, begin: int, end: int) -> None:
        self.info = describe(model, options, begin, end, device.name)
        self._device = device
        self._layout = StageLayout(model, device.target, options, begin, end)
        self._plans = Plans(device, self._layout.launches, options.reserve_mib)
        self._slots = Slots(options.num_slots, options.max_context, PAGE)
        self._page_table = np.zeros(self._slots.num_pages, np.int32)

    def run(self, batch: Batch) -> np.ndarray:
        assert batch.rows.shape == (sum(span.num_rows for span in batch.spans), self.info.row_width)
        self._map_pages(self._slots.apply(batch.spans))
        slots: list[int] = []
        positions: list[int] = []
        wanted: list[bool] = []
        for span in batch.spans:
            slots += [span.slot] * span.num_rows
            positions += range(span.position, span.position + span.num_rows)
            wanted += [False] * (span.num_rows - span.num_returned) + [True] * span.num_returned
        step = self._plans.max_rows
        cuts = [slice(start, start + step) for start in range(0, len(slots), step)]
        results = [self._pass(batch.rows[cut], slots[cut], positions[cut], wanted[cut]) for cut in cuts]
        return np.concatenate(results or [batch.rows])

    def digests(self, slot: int) -> list[bytes]:
        pages, length = self._page_table.reshape(self.info.num_slots, -1)[slot], self._slots.length(slot)
        return [layer.attention.digest(self._device, pages.tolist(), length) for layer in self._layout.layers]

    def close(self) -> None:
        self._device.close()

    def _pass(self, rows: np.ndarray, slots: list[int], positions: list[int], wanted: list[bool]) -> np.ndarray:
        self._layout.work.upload(self._device, rows, slots, positions)
        self._plans.replay(len(rows))
        start = wanted.index(True) if True in wanted else len(rows)
        return self._layout.work.download(self._device, start, len(rows))[np.array(wanted[start:], bool)]

    def _map_pages(self, entries: list[tuple[int, int, int]]) -> None:
        if entries:
            places = [slot * self._slots.pages_per_slot + index for slot, index, _ in entries]
            self._page_table[places] = [page for _, _, page in entries]
            start, stop = min(places), max(places) + 1
            self._device.write(self._layout.pages.table.at(4 * start), self._page_table[start:stop])

"""A layer range on a device in this process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from strata.device.device import Device
from strata.device.replay import Plans
from strata.device.target import Target
from strata.errors import StrataError, printable
from strata.kernels.sizes import PAGE
from strata.link.batch import Batch, Span, StageInfo
from strata.model.architectures import Model
from strata.model.geometry import fingerprint
from strata.model.pages import Pages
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
    num_checkpoints: int = 0
    cache_tokens: int = 0

    def flags(self) -> list[str]:
        """What gives a worker these options."""
        values = {
            "max-context": self.max_context,
            "batch": self.num_slots,
            "prefill": self.prefill,
            "kv": self.kv_type,
            "vram-reserve-mib": self.reserve_mib,
        }
        return [f"--{name}={value}" for name, value in values.items()]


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
        row_width=geometry.row_width,
        begin=begin,
        end=end,
        max_context=options.max_context,
        num_slots=options.num_slots,
        kv_type=options.kv_type,
        device=device_name,
        input_width=(geometry.row_width if begin else geometry.width) + model.table_width(begin, end),
        table_width=model.table_width(begin, end),
    )


class StageLayout:
    """A stage's buffers and launches for a target, with no device involved."""

    def __init__(self, model: Model, target: Target, options: StageOptions, begin: int, end: int) -> None:
        max_rows = min(options.prefill, options.num_slots * options.max_context)
        self.pages = Pages(options.kv_type, options.num_slots, options.max_context)
        self.work = Workspace(target, model.geometry.row_width, max_rows)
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
        device.load([self._layout.pages.table])  # No plan mentions it if every layer is recurrent.
        self._slots = Slots(options.num_slots, options.max_context, PAGE)
        self._page_table = np.zeros(self._slots.num_pages, np.int32)
        # How many of each slot's rows the stored recurrent state has taken in.
        self._absorbed = [0] * options.num_slots

    def run(self, batch: Batch) -> np.ndarray:
        assert batch.rows.shape == (sum(span.num_rows for span in batch.spans), self.info.input_width)
        self._map_pages(self._slots.apply(batch.spans))
        for span in batch.spans:
            if span.reset:
                self._absorbed[span.slot] = 0
        results, start = [np.empty((0, self.info.row_width), np.float32)], 0
        for spans in _passes(batch.spans, self._plans.max_rows):
            stop = start + sum(span.num_rows for span in spans)
            results.append(self._pass(spans, batch.rows[start:stop]))
            start = stop
        return np.concatenate(results)

    def digests(self, slot: int) -> list[bytes]:
        pages = self._page_table.reshape(self.info.num_slots, -1)[slot].tolist()
        return [layer.digest(self._device, slot, pages, self._slots.length(slot)) for layer in self._layout.layers]

    def close(self) -> None:
        self._device.close()

    def _pass(self, spans: list[Span], rows: np.ndarray) -> np.ndarray:
        places, wanted = [], []
        for span in spans:
            end = span.position + span.num_rows
            absorbed, certain = self._absorbed[span.slot], min(self._slots.num_certain(span.slot), end)
            places += [(span.slot, position, absorbed, certain, end) for position in range(span.position, end)]
            wanted += [False] * (span.num_rows - span.num_returned) + [True] * span.num_returned
            self._absorbed[span.slot] = certain
        self._layout.work.upload(self._device, rows, np.array(places))
        self._plans.replay(len(rows))
        start = wanted.index(True) if True in wanted else len(rows)
        return self._layout.work.download(self._device, start, len(rows))[np.array(wanted[start:], bool)]

    def _map_pages(self, entries: list[tuple[int, int, int]]) -> None:
        if entries:
            places = [slot * self._slots.pages_per_slot + index for slot, index, _ in entries]
            self._page_table[places] = [page for _, _, page in entries]
            start, stop = min(places), max(places) + 1
            self._device.write(self._layout.pages.table.at(4 * start), self._page_table[start:stop])


def _passes(spans: Sequence[Span], max_rows: int) -> Iterator[list[Span]]:
    """The spans' rows, `max_rows` at a time. Only a piece's slot, position and numbers of rows mean anything."""
    pieces: list[Span] = []
    room = max_rows
    for span in spans:
        position, end = span.position, span.position + span.num_rows
        while position < end:
            count = min(room, end - position)
            num_returned = min(max(position + count - (end - span.num_returned), 0), count)
            pieces.append(Span(span.slot, position, count, 0, num_returned))
            position, room = position + count, room - count
            if not room:
                yield pieces
                pieces, room = [], max_rows
    if pieces:
        yield pieces

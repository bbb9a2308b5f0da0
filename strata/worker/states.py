"""What some layers remember of each slot, on a device, and the checkpoints of it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from strata.device.device import Device
from strata.device.plan import Buffer, Place
from strata.kernels.sizes import PAGE, ROW_WORDS
from strata.link.batch import Span
from strata.model.blocks.layer import Layer, Piece
from strata.model.ops.image_grids import Grids
from strata.model.ops.kv_pages import Pages
from strata.model.ops.workspace import Workspace
from strata.worker.slots import Slots, Transfer

# The unit in which a device is told of memory that is still untouched.
_UNTOUCHED_STEP_BYTES = 64 << 20


class SlotStates:
    """Making one needs no device. Load its `buffers` beside those of the layers' plans, on the device it will get.

    A checkpoint is a shelf, which holds a copy of all that cannot be rewound, and a share in the slot's pages.
    """

    def __init__(self, layers: Sequence[Layer], pages: Pages, work: Workspace) -> None:
        self._layers, self._pages, self._work = layers, pages, work
        self.slots = Slots(pages.num_slots, pages.max_context, PAGE, pages.num_checkpoints, pages.cache_tokens)
        shelf_bytes = sum(num_bytes for _, num_bytes in self._pieces(0, pages.max_context))
        self._shelves = [Buffer(shelf_bytes) for _ in range(pages.num_checkpoints if shelf_bytes else 0)]
        self.buffers = [*pages.buffers, *self._shelves]
        self._catch_up_launches = [launch for layer in layers for launch in layer.catch_up(work)]
        self._catch_up_plan: Callable[[], None] | None = None
        # How many of each slot's rows the stored recurrent state has taken in.
        self._absorbed = [0] * pages.num_slots
        self._untouched_bytes = 0

    @contextmanager
    def applied(self, device: Device, spans: Sequence[Span], forget: Collection[int] = ()) -> Iterator[None]:
        """Carry out a batch's orders round the block that runs its rows. A refused batch raises before any change."""
        changes = self.slots.apply(spans, forget)
        self._pages.map(device, changes.entries)
        if changes.entries or changes.saves:
            self.note_untouched(device)
        for span in spans:
            if span.reset or span.restore or span.num_loaded:
                self._absorbed[span.slot] = span.position + span.num_loaded
        for transfer in changes.restores:
            self._transfer(device, transfer, to_shelf=False)
        yield
        for transfer in changes.saves:
            self._catch_up(device, transfer.slot)
            self._transfer(device, transfer, to_shelf=True)

    def note_untouched(self, device: Device) -> None:
        """Tell the device of the pages and shelves that have never been used."""
        pages_bytes = sum(max(p.num_on_device - self.slots.most_pages, 0) * p.page_bytes for p in self._pages.pools)
        num_bytes = pages_bytes + sum(shelf.num_bytes for shelf in self._shelves[self.slots.most_shelves :])
        num_bytes -= num_bytes % _UNTOUCHED_STEP_BYTES
        device.note_untouched(num_bytes - self._untouched_bytes)
        self._untouched_bytes = num_bytes

    def checkpoint(self, number: int) -> tuple[Sequence[int], Place | None]:
        """Its pages, and its shelf, on which each layer's pieces follow those of the one before."""
        held = self.slots.checkpoint(number)
        return held.pages, self._shelves[held.shelf].at(0) if self._shelves else None

    def place_images(self, device: Device, grids: Mapping[int, Grids]) -> None:
        """The images of some slots, for their next rows' RoPE. Only attention reads them."""
        if self._pages.pools:
            for slot, images in grids.items():
                self._pages.grids.set(device, slot, images)

    def places(self, spans: Sequence[Span]) -> np.ndarray:
        """What `Workspace.upload` must know of a pass of these rows, which is then taken to have run."""
        places: list[int] = []
        for span in spans:
            end = span.position + span.num_rows
            absorbed, certain = self._absorbed[span.slot], min(self.slots.num_certain(span.slot), end)
            words = [span.slot, 0, absorbed, certain, end] * span.num_rows
            words[1::ROW_WORDS] = range(span.position, end)
            places += words
            self._absorbed[span.slot] = certain
        return np.fromiter(places, np.int32, len(places)).reshape(-1, ROW_WORDS)

    def digests(self, device: Device, slot: int) -> list[bytes]:
        """For each layer, a digest of the state after the slot's certain rows."""
        self._catch_up(device, slot)
        pages, length = self.slots.pages(slot), self.slots.num_certain(slot)
        return [layer.digest(device, slot, pages, length) for layer in self._layers]

    def _catch_up(self, device: Device, slot: int) -> None:
        """Move the recurrent state through the rows that were accepted since the slot's last pass."""
        absorbed, certain = self._absorbed[slot], self.slots.num_certain(slot)
        if absorbed < certain and self._catch_up_launches:
            self._catch_up_plan = self._catch_up_plan or device.prepare(self._catch_up_launches)
            self._work.describe(device, np.array([(slot, certain, absorbed, certain, certain)]))
            self._catch_up_plan()
        self._absorbed[slot] = certain

    def _transfer(self, device: Device, transfer: Transfer, *, to_shelf: bool) -> None:
        offset = 0
        for place, num_bytes in self._pieces(transfer.slot, transfer.length):
            stored = self._shelves[transfer.shelf].at(offset)
            destination, source = (stored, place) if to_shelf else (place, stored)
            device.copy(destination, source, num_bytes)
            offset += num_bytes
        if transfer.page_copy:
            self._pages.copy(device, *transfer.page_copy)

    def _pieces(self, slot: int, length: int) -> list[Piece]:
        return [piece for layer in self._layers for piece in layer.pieces(slot, length)]

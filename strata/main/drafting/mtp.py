"""The draft (MTP) layer on the main device, and what it remembers of each slot.

Entry j joins the last layer's row at position j to token j + 1, and predicts token j + 2. A slot's newest row waits on
the host, and its entry stays uncertain, because a checkpoint that ends with that row may go on with any token.
"""

from collections import deque
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import numpy as np

from strata.device.device import Device
from strata.device.replay import Plans
from strata.kernels.sizes import MAX_UNCERTAIN_ROWS
from strata.link.batch import NAME_BYTES, Span
from strata.main.drafting.chains import Chain, ChainStart
from strata.main.drafting.layout import DraftLayout
from strata.main.drafting.odds import Guess
from strata.main.drafting.stored import Manifest, StoredDrafts, named_pages, new_order
from strata.model.ops.image_grids import Grids
from strata.model.ops.tiling import MAX_WINDOW
from strata.worker.disk.folder import Folder

# Rows wait for a step until there are this many.
_MAX_WAITING = 64
_REMEMBERED_RUNS = 3
_ADMITTED_AT_REST = 16
# The runs in which the layer's expert cache takes up a new text.
_COLD_RUNS = 16


@dataclass
class _Slot:
    """Rows have been fed up to position `end`, and the latest of them are `waiting` for a certain entry.

    The layer counts its own positions from the first row that it was fed, its `origin`, so the early rows of a long
    prompt need never come back from the stages.
    """

    end: int = 0
    waiting: list[np.ndarray] = field(default_factory=list)
    tokens: Sequence[int] = ()
    num_admitted: int = 0
    is_resting: bool = False
    origin: int = 0
    page_names: bytes = b""  # Those of its first pages on disk.


class DraftLayer:
    def __init__(self, device: Device, layout: DraftLayout, reserve_mib: int = 0) -> None:
        self._device, self._layout, self._states = device, layout, layout.states
        device.check_room([buffer for buffer in layout.buffers if not buffer.address], reserve_mib)
        self._plans = Plans(device, layout.launches, 0)
        device.load(layout.buffers)
        self._slots = [_Slot() for _ in range(self._states.slots.num_slots)]
        # From the least recently used on.
        self._saved: dict[int, _Slot] = {}
        self._stored: StoredDrafts | None = None
        self._unadmitted: list[int] = []
        self._num_warming = 0  # The runs since the layer last rested or began a text.
        # A GPU gets as many steps at once as each of the latest runs took. A CPU loses nothing by a look after each.
        self.recent_steps = deque[int](maxlen=_REMEMBERED_RUNS * device.target.is_gpu)

    @property
    def num_plans(self) -> int:
        """How many plans have been prepared. On a CPU, a run may add one."""
        return self._plans.num_prepared

    @property
    def is_cold(self) -> bool:
        """Whether the next run will miss more experts than later ones."""
        return self._layout.has_cache and self._num_warming < _COLD_RUNS

    def use_disk(self, folder: Folder) -> StoredDrafts:
        """From now on. The caller closes what is returned, before the device."""
        self._stored = StoredDrafts(folder, self._device, self._layout)
        return self._stored

    def write(self, checkpoint: int, name: bytes) -> None:
        if self._stored and (saved := self._saved.get(checkpoint)):
            order = new_order(self._states.slots.checkpoints[checkpoint], saved.page_names)
            self._stored.keep(checkpoint, name, Manifest(order, saved.end, saved.origin, saved.waiting[0]))

    def load(self, slot: int, name: bytes) -> None:
        if self._stored and (found := self._stored.find(slot, name)):
            order = found.order
            self.restore(slot, 0)
            self._order(Span(slot, 0, 0, 0, 0, num_loaded=order.length))
            if self._stored.load(order, 0, order.length):
                self._slots[slot] = _Slot(
                    found.end, [found.row], origin=found.origin, page_names=order.names[:-NAME_BYTES]
                )
            else:
                self.restore(slot, 0)

    def restore(self, slot: int, checkpoint: int) -> None:
        """Start the slot as that checkpoint, or empty if it is not here."""
        self._num_warming = 0
        if saved := self._saved.pop(checkpoint, None):
            self._order(Span(slot, self._states.slots.checkpoints[checkpoint], 0, 0, 0, restore=checkpoint))
            self._saved[checkpoint], self._slots[slot] = saved, replace(saved, waiting=saved.waiting.copy())
        else:
            self._order(Span(slot, 0, 0, 0, 0, reset=True))
            self._slots[slot] = _Slot()

    def save(self, slot: int, checkpoint: int) -> None:
        self.forget([checkpoint])
        held = self._slots[slot]
        if held.waiting and self._states.slots.num_checkpoints:
            self._store(slot)
            self._order(Span(slot, self._states.slots.length(slot), 0, 0, 0, save=checkpoint))
            held.page_names = named_pages(held.page_names, self._states.slots.length(slot))
            self._saved[checkpoint] = _Slot(
                held.end, held.waiting.copy(), origin=held.origin, page_names=held.page_names
            )

    def forget(self, checkpoints: Collection[int]) -> None:
        if self._stored:
            self._stored.release(checkpoints)
        self._states.slots.apply([], checkpoints)
        for checkpoint in checkpoints:
            self._saved.pop(checkpoint, None)

    def feed(self, slot: int, tokens: Sequence[int], position: int, rows: np.ndarray, grids: Grids = ()) -> None:
        """Verified rows from `position` on. After a gap, the layer sees nothing of what came before."""
        if len(rows) and position > self._slots[slot].end:
            self.restore(slot, 0)
            self._slots[slot] = _Slot(position, origin=position)
        held = self._slots[slot]
        if not held.tokens:
            self._states.place_images(self._device, {slot: tuple((start - held.origin, a, b) for start, a, b in grids)})
        new = rows[max(held.end - position, 0) :]
        held.waiting.extend(new)
        held.end, held.tokens = held.end + len(new), tokens
        if len(held.waiting) > MAX_WINDOW and held.is_resting:
            held.origin += len(held.waiting) - MAX_WINDOW
            del held.waiting[:-MAX_WINDOW]
        elif len(held.waiting) > _MAX_WAITING:
            self._store(slot)

    def rest(self, slot: int, tokens: Sequence[int]) -> None:
        """Make no entries for the slot until its next chain, which goes on as if only the last rows had been.

        Its `tokens` still become draftable, a few at a time while the stages work.
        """
        held = self._slots[slot]
        held.is_resting, self._num_warming = True, 0
        if len(tokens) >= held.num_admitted + _ADMITTED_AT_REST:
            self._unadmitted += tokens[held.num_admitted : held.num_admitted + _ADMITTED_AT_REST]
            held.num_admitted += _ADMITTED_AT_REST

    def can_begin(self, slot: int, tokens: Sequence[int]) -> bool:
        """Whether the slot has been fed the row before the last of its `tokens`."""
        return bool(self._slots[slot].waiting) and self._slots[slot].end == len(tokens) - 1

    def is_behind(self, slot: int) -> bool:
        """Whether more rows wait than a step takes."""
        return len(self._slots[slot].waiting) > MAX_WINDOW + self._has_uncertain(slot)

    def run(self, chains: Sequence[Chain]) -> list[list[Guess]]:
        """The guesses of chains for distinct slots. This drops the entries of earlier drafts."""
        self.admit()
        self._num_warming += 1
        slots = self._states.slots
        for slot, tokens, *_ in chains:
            assert self.can_begin(slot, tokens)
            held = self._slots[slot]
            self._unadmitted += tokens[held.num_admitted :]
            held.tokens, held.num_admitted, held.is_resting = tokens, len(tokens), False
            if self.is_behind(slot):
                self._store(slot)
        # A chain takes at most one more page.
        while len(chains) > slots.num_free_pages < sum(self._chain_pages(chain.slot) for chain in chains):
            self._free_pages(spared=())
        spans, pieces, starts, rows, next_tokens = [], [], [], list[np.ndarray](), list[int]()
        for slot, tokens, *_ in chains:
            held = self._slots[slot]
            position, count, num_accepted, num_dropped = self._settle(slot)
            # Taking room for the longest chain at once keeps the bookkeeping out of the further steps.
            room = min(MAX_UNCERTAIN_ROWS, slots.max_context - position - count)
            spans.append(Span(slot, position, count + room, count, 0, num_accepted, num_dropped))
            pieces.append(Span(slot, position, count + 1, 0, 0))
            starts.append(ChainStart(len(rows) + count, position + count, position + count))
            rows += held.waiting
            next_tokens += tokens[-count - 1 :]
            del held.waiting[:-1]
        if len(self._unadmitted) > MAX_WINDOW * len(chains):
            self.admit()
        with self._applied(spans):
            self._upload(pieces, rows, next_tokens)
            self._layout.chains.upload(self._device, chains, starts)
            return self._steps(chains, len(rows))

    def admit(self) -> None:
        """Make the latest run's tokens draftable. The next run does, unless this is called while the stages work."""
        if self._unadmitted:
            self._layout.vocabulary.admit(self._device, self._unadmitted)
            self._unadmitted = []

    def logits(self, index: int) -> np.ndarray:
        """Those behind the last guess of the latest run's chain with that index, if no other chain took more steps."""
        return self._layout.vocabulary.logits(self._device, self._layout.chains.latest_row(self._device, index))

    def _steps(self, chains: Sequence[Chain], num_rows: int) -> list[list[Guess]]:
        self._plans.replay(num_rows)
        usual = min(self.recent_steps, default=1)
        for _ in range(max(len(chain.given) + min(usual, chain.limit) for chain in chains) - 1):
            self._plans.replay(len(chains))
        while True:
            num_going, guesses = self._layout.chains.read(self._device, len(chains))
            if not num_going:
                self.recent_steps.append(max(1, *map(len, guesses)))
                return guesses
            self._plans.replay(num_going)

    def _has_uncertain(self, slot: int) -> bool:
        return self._states.slots.length(slot) > self._states.slots.num_certain(slot)

    def _settle(self, slot: int) -> tuple[int, int, int, int]:
        """The position, rows, and accepted and dropped entries of a span that drops the drafts, and takes all waiting
        rows but the newest. The first may have its entry already."""
        waiting, slots = self._slots[slot].waiting, self._states.slots
        num_accepted = int(self._has_uncertain(slot) and len(waiting) > 1)
        del waiting[:num_accepted]
        position, count = slots.num_certain(slot) + num_accepted, len(waiting) - 1
        return position, count, num_accepted, slots.length(slot) - position

    def _store(self, slot: int) -> None:
        """Make the entries of all waiting rows but the newest, with no candidates."""
        held, size = self._slots[slot], self._layout.chunk_rows
        position, count, num_accepted, num_dropped = self._settle(slot)
        span = Span(slot, position, count, count, 0, num_accepted, num_dropped)
        next_tokens = held.tokens[held.end - span.num_rows : held.end]
        with self._applied([span]):
            for start in range(0, span.num_rows, size):
                count = min(size, span.num_rows - start)
                piece, taken = Span(slot, span.position + start, count, count, 0), slice(start, start + count)
                self._upload([piece], held.waiting[taken], next_tokens[taken])
                self._plans.replay(size)
        # The copy lets go of the chunk that the row came in.
        held.waiting = [held.waiting[-1].copy()]

    def _upload(self, spans: list[Span], rows: list[np.ndarray], tokens: Sequence[int]) -> None:
        self._layout.entry.upload(self._device, self._layout.recent_embeddings.get(tokens))
        self._layout.work.upload(self._device, np.array(rows), self._states.places(spans))

    def _order(self, span: Span) -> None:
        """Carry out a span that has no rows."""
        with self._applied([span]):
            pass

    def _applied(self, spans: list[Span]) -> AbstractContextManager[None]:
        while not self._states.slots.fits(spans):
            self._free_pages(spared={span.slot for span in spans})
        return self._states.applied(self._device, spans)

    def _chain_pages(self, slot: int) -> int:
        """The pages that the slot's longest chain would add."""
        slots = self._states.slots
        length = slots.num_certain(slot) + len(self._slots[slot].waiting) - 1 + MAX_UNCERTAIN_ROWS
        return slots.pages_for(min(length, slots.max_context)) - len(slots.pages(slot))

    def _free_pages(self, spared: Collection[int]) -> None:
        """Give up a checkpoint, or else all but the newest row of the longest slot. Either only costs drafts.

        The stages may have room for more checkpoints, and may share pages that came from the disk twice here.
        """
        if self._saved:
            self.forget([next(iter(self._saved))])
            return
        slots = self._states.slots
        slot = max((each for each in range(slots.num_slots) if each not in spared), key=slots.length)
        assert slots.length(slot), "one slot alone always fits"
        self._order(Span(slot, 0, 0, 0, 0, reset=True))
        self._states.place_images(self._device, {slot: ()})
        held = self._slots[slot]
        del held.waiting[:-1]
        held.origin, held.page_names = held.end - 1, b""

"""The draft (MTP) layer on the main device, and what it remembers of each slot.

Entry j joins the last layer's row at position j to token j + 1, and predicts token j + 2. A slot's newest row waits on
the host, and its entry stays uncertain, because a checkpoint that ends with that row may go on with any token.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from strata.device.device import Device
from strata.device.replay import Plans
from strata.link.batch import Span
from strata.main.drafting.layout import DraftLayout
from strata.model.projection import MAX_WINDOW
from strata.model.tensor_types import decode_picked_rows

Pick = tuple[int, float]
"""A token, and its probability under the draft layer."""

# Rows wait for a step until there are this many.
_MAX_WAITING = 64


@dataclass
class _Slot:
    """Rows have been fed up to position `end`, and the latest of them are `waiting` for a certain entry.

    The layer counts its own positions from the first row that it was fed, so the early rows of a long prompt need never
    come back from the stages.
    """

    end: int = 0
    waiting: list[np.ndarray] = field(default_factory=list)
    tokens: Sequence[int] = ()
    num_admitted: int = 0


class DraftLayer:
    def __init__(self, device: Device, layout: DraftLayout, reserve_mib: int = 0) -> None:
        self._device, self._layout, self._states = device, layout, layout.states
        device.check_room([buffer for buffer in layout.buffers if not buffer.address], reserve_mib)
        self._plans = Plans(device, layout.launches, 0)
        device.load(layout.buffers)
        self._slots = [_Slot() for _ in range(self._states.slots.num_slots)]
        # From the least recently used on.
        self._saved: dict[int, _Slot] = {}
        # Where each slot's newest row lies in the latest step.
        self._newest: dict[int, int] = {}

    def restore(self, slot: int, checkpoint: int) -> None:
        """Start the slot as that checkpoint, or empty if it is not here."""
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
            self._saved[checkpoint] = _Slot(held.end, held.waiting.copy())

    def forget(self, checkpoints: Collection[int]) -> None:
        self._states.slots.apply([], checkpoints)
        for checkpoint in checkpoints:
            self._saved.pop(checkpoint, None)

    def feed(self, slot: int, tokens: Sequence[int], position: int, rows: np.ndarray) -> None:
        """Verified rows from `position` on. After a gap, the layer sees nothing of what came before."""
        if len(rows) and position > self._slots[slot].end:
            self.restore(slot, 0)
            self._slots[slot] = _Slot(position)
        held = self._slots[slot]
        new = rows[max(held.end - position, 0) :]
        held.waiting.extend(new)
        held.end, held.tokens = held.end + len(new), tokens
        if len(held.waiting) > _MAX_WAITING:
            self._store(slot)

    def can_begin(self, slot: int, tokens: Sequence[int]) -> bool:
        """Whether the slot has been fed the row before the last of its `tokens`."""
        return bool(self._slots[slot].waiting) and self._slots[slot].end == len(tokens) - 1

    def begin(self, texts: Mapping[int, Sequence[int]]) -> list[Pick]:
        """For each slot's tokens, the one that follows. This drops the entries of earlier drafts."""
        spans, rows, next_tokens = [], [], list[int]()
        for slot, tokens in texts.items():
            assert self.can_begin(slot, tokens)
            held = self._slots[slot]
            self._layout.vocabulary.admit(self._device, tokens[held.num_admitted :])
            held.tokens, held.num_admitted = tokens, len(tokens)
            if len(held.waiting) > MAX_WINDOW + self._has_uncertain(slot):
                self._store(slot)
            spans.append(self._span(slot, with_newest=True))
            rows += held.waiting
            next_tokens += tokens[-len(held.waiting) :]
            del held.waiting[:-1]
        return self._step(spans, rows, next_tokens, are_drafted=False)

    def extend(self, tokens: Mapping[int, int]) -> list[Pick]:
        """For some of the latest step's slots, what would follow if the given token came next."""
        places = [self._newest[slot] for slot in tokens]
        first = min(places)
        hidden = self._layout.work.download(self._device, first, max(places) + 1)
        spans = [Span(slot, self._states.slots.length(slot), 1, 0, 0) for slot in tokens]
        return self._step(spans, [hidden[place - first] for place in places], [*tokens.values()], are_drafted=True)

    def logits(self, slot: int) -> np.ndarray:
        """Those behind the slot's pick in the latest step."""
        return self._layout.vocabulary.logits(self._device, self._newest[slot])

    def _has_uncertain(self, slot: int) -> bool:
        return self._states.slots.length(slot) > self._states.slots.num_certain(slot)

    def _span(self, slot: int, *, with_newest: bool) -> Span:
        """For the slot's waiting rows. One whose entry was made while it was the newest stops waiting instead."""
        waiting, slots = self._slots[slot].waiting, self._states.slots
        num_accepted = int(self._has_uncertain(slot) and len(waiting) > 1)
        del waiting[:num_accepted]
        position, count = slots.num_certain(slot) + num_accepted, len(waiting) - 1
        return Span(slot, position, count + with_newest, count, 0, num_accepted, slots.length(slot) - position)

    def _store(self, slot: int) -> None:
        """Make the entries of all waiting rows but the newest, with no picks."""
        held, size = self._slots[slot], self._layout.chunk_rows
        span = self._span(slot, with_newest=False)
        next_tokens = held.tokens[held.end - span.num_rows : held.end]
        with self._applied([span]):
            for start in range(0, span.num_rows, size):
                count = min(size, span.num_rows - start)
                piece, taken = Span(slot, span.position + start, count, count, 0), slice(start, start + count)
                self._upload([piece], held.waiting[taken], next_tokens[taken], are_drafted=False)
                self._plans.replay(size)
        # The copy lets go of the chunk that the row came in.
        held.waiting = [held.waiting[-1].copy()]

    def _step(self, spans: list[Span], rows: list[np.ndarray], tokens: list[int], *, are_drafted: bool) -> list[Pick]:
        with self._applied(spans):
            self._upload(spans, rows, tokens, are_drafted=are_drafted)
            self._plans.replay(len(rows))
        ends = accumulate(span.num_rows for span in spans)
        self._newest = {span.slot: end - 1 for span, end in zip(spans, ends, strict=True)}
        return self._layout.vocabulary.picks(self._device, len(rows), self._newest.values())

    def _upload(self, spans: list[Span], rows: list[np.ndarray], tokens: Sequence[int], *, are_drafted: bool) -> None:
        inputs = self._layout.entry.inputs(rows, decode_picked_rows(self._layout.embedding, tokens), are_drafted)
        self._layout.work.upload(self._device, inputs, self._states.places(spans))

    def _order(self, span: Span) -> None:
        """Carry out a span that has no rows."""
        with self._applied([span]):
            pass

    def _applied(self, spans: list[Span]) -> AbstractContextManager[None]:
        # The stages may have room for more checkpoints than this layer has, and losing one here only costs drafts.
        while self._saved and not self._states.slots.fits(spans):
            self.forget([next(iter(self._saved))])
        return self._states.applied(self._device, spans)

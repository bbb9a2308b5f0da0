"""The lengths of a stage's slots and the K/V pages they hold. Bookkeeping only: no device is involved."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from strata.errors import StrataError
from strata.kernels.sizes import MAX_UNCERTAIN_ROWS
from strata.link.batch import Span, check_spans


@dataclass(frozen=True)
class _Extent:
    """A slot's rows, of which the last `num_uncertain` may yet be dropped."""

    length: int = 0
    num_uncertain: int = 0


class Slots:
    """Every slot's length and page table. The pool is large enough for all slots to be full at once."""

    def __init__(self, num_slots: int, max_context: int, page_size: int) -> None:
        assert min(num_slots, max_context, page_size) > 0
        self.num_slots = num_slots
        self.max_context = max_context
        self.page_size = page_size
        self.pages_per_slot = self._pages_for(max_context)
        self.num_pages = num_slots * self.pages_per_slot
        self._extents = [_Extent()] * num_slots
        self._pages: list[list[int]] = [[] for _ in range(num_slots)]
        self._free_pages = list(range(self.num_pages))  # A heap.

    def length(self, slot: int) -> int:
        """The rows that the slot holds, certain or not."""
        return self._extents[slot].length

    def num_certain(self, slot: int) -> int:
        return self._extents[slot].length - self._extents[slot].num_uncertain

    def apply(self, spans: Sequence[Span]) -> list[tuple[int, int, int]]:
        """Commit and extend the slots. Returns the new page-table entries as (slot, page index in the slot, page).

        Entries past a slot's length are void and are not reported. Raises StrataError, with nothing changed, if any
        span does not fit.
        """
        check_spans(spans)
        extents = {span.slot: self._extent_after(span) for span in spans}
        for slot, extent in extents.items():
            self._extents[slot] = extent
            while len(self._pages[slot]) > self._pages_for(extent.length):
                heapq.heappush(self._free_pages, self._pages[slot].pop())
        entries = []
        for slot, extent in extents.items():
            pages = self._pages[slot]
            for index in range(len(pages), self._pages_for(extent.length)):
                pages.append(heapq.heappop(self._free_pages))
                entries.append((slot, index, pages[index]))
        return entries

    def _pages_for(self, num_rows: int) -> int:
        return -(-num_rows // self.page_size)

    def _extent_after(self, span: Span) -> _Extent:
        if span.slot >= self.num_slots:
            raise StrataError(f"slot {span.slot} does not exist: this stage has {self.num_slots}. Raise --batch.")
        held = _Extent() if span.reset else self._extents[span.slot]
        num_unsettled = held.num_uncertain - span.num_accepted - span.num_dropped
        if num_unsettled < 0:
            raise StrataError(
                f"slot {span.slot} cannot accept {span.num_accepted} rows and drop {span.num_dropped}: "
                f"it holds {held.num_uncertain} uncertain rows."
            )
        position = held.length - span.num_dropped
        if span.position != position:
            raise StrataError(f"slot {span.slot} continues at position {position}, not {span.position}.")
        if span.num_certain and num_unsettled:
            raise StrataError(
                f"slot {span.slot} cannot take certain rows after {num_unsettled} uncertain ones. "
                "Accept or drop those first."
            )
        extent = _Extent(position + span.num_rows, num_unsettled + span.num_rows - span.num_certain)
        if extent.num_uncertain > MAX_UNCERTAIN_ROWS:
            raise StrataError(
                f"slot {span.slot} would hold {extent.num_uncertain} uncertain rows, and a stage keeps at most "
                f"{MAX_UNCERTAIN_ROWS}. Accept or drop some first."
            )
        if extent.length > self.max_context:
            raise StrataError(
                f"slot {span.slot} would hold {extent.length} tokens, and the context is {self.max_context}. "
                "Raise --max-context."
            )
        return extent

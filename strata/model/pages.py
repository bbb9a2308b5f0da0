"""K/V lives in pages, behind a table."""

from collections.abc import Sequence

import numpy as np

from strata.device.device import Device
from strata.device.plan import Buffer
from strata.kernels.sizes import PAGE

KV_BYTES = {"f32": 4, "fp16": 2}


def count_pages(num_slots: int, max_context: int, num_checkpoints: int, cache_tokens: int, page_size: int) -> int:
    """The pool: every slot in full, `cache_tokens`, and each checkpoint's unfinished page."""
    return num_slots * -(-max_context // page_size) + -(-cache_tokens // page_size) + num_checkpoints


class Pages:
    """How K/V is stored, and the table from a slot's positions to pages that all of a stage's layers share."""

    def __init__(
        self, kv_type: str, num_slots: int, max_context: int, num_checkpoints: int = 0, cache_tokens: int = 0
    ) -> None:
        self.kv_type, self.num_slots, self.max_context = kv_type, num_slots, max_context
        self.num_checkpoints, self.cache_tokens = num_checkpoints, cache_tokens
        self.pages_per_slot = -(-max_context // PAGE)
        self.num_pages = count_pages(num_slots, max_context, num_checkpoints, cache_tokens, PAGE)
        self._entries = np.zeros(num_slots * self.pages_per_slot, np.int32)
        self.table = Buffer(self._entries.nbytes)
        self._pools: list[Buffer] = []

    @property
    def buffers(self) -> list[Buffer]:
        return [self.table, *self._pools]

    def pool(self, page_bytes: int) -> Buffer:
        """Room for `page_bytes` more in every page."""
        self._pools.append(Buffer(self.num_pages * page_bytes))
        return self._pools[-1]

    def map(self, device: Device, entries: Sequence[tuple[int, int, int]]) -> None:
        """Set entries of the table, each given as (slot, page index in the slot, page)."""
        if entries:
            places = [slot * self.pages_per_slot + index for slot, index, _ in entries]
            self._entries[places] = [page for _, _, page in entries]
            start, stop = min(places), max(places) + 1
            device.write(self.table.at(4 * start), self._entries[start:stop])

    def copy(self, device: Device, source: int, destination: int) -> None:
        for pool in self._pools:
            page_bytes = pool.num_bytes // self.num_pages
            device.copy(pool.at(destination * page_bytes), pool.at(source * page_bytes), page_bytes)

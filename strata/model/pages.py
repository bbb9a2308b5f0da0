"""K/V lives in pages, behind a table."""

from strata.device.plan import Buffer
from strata.kernels.sizes import PAGE

KV_BYTES = {"f32": 4, "fp16": 2}


class Pages:
    """How K/V is stored, and the table from a slot's positions to pages that all of a stage's layers share."""

    def __init__(self, kv_type: str, num_slots: int, max_context: int) -> None:
        self.kv_type, self.num_slots = kv_type, num_slots
        self.pages_per_slot = -(-max_context // PAGE)
        self.num_pages = num_slots * self.pages_per_slot
        self.table = Buffer(4 * self.num_pages)

"""A kernel that does nothing but read, to measure what the others are up against."""

from typing import Any

from numba_dpex import kernel

from strata.kernels.lanes import Int, Words, load_interleaved, prefetch, row_at, span, spread, store, unit
from strata.kernels.sizes import LANES, PREFETCH_BYTES


def read() -> Any:
    """Each team adds up its own `num_words` of `source`, a multiple of 256, into 16 words of `out`."""

    @kernel
    def read(source: Words, out: Words, num_words: Int) -> None:
        mine, total = row_at(source, unit(), num_words), spread(0)
        for start in span(0, num_words, 16 * LANES):
            for k in range(16):
                prefetch(mine + start, k * LANES + PREFETCH_BYTES // 4)
                total += load_interleaved(mine + start, k)
        store(out, unit() * LANES, total)

    return read

"""The best logits of a row, found on the device so that the row itself need not be read back."""

import math
from typing import Any

from numba_dpex import kernel

from strata.kernels.lanes import (
    Int,
    Reals,
    as_words,
    fma,
    lane,
    load,
    maximum,
    minimum,
    row_at,
    span,
    spread,
    store,
    unit,
    where,
)
from strata.kernels.sizes import LANES, SHORTLIST_CLASSES, SHORTLIST_FIELDS


def shortlist() -> Any:
    """For each class of tokens (id mod SHORTLIST_CLASSES): the two best ids, their logits, and the third best logit.

    A tie goes to the lower id. The third logit is NaN if the class holds one that is not finite. `out` is
    (rows, SHORTLIST_FIELDS, SHORTLIST_CLASSES), and a lane takes one class of one row.
    """
    loads_at_once = 8

    @kernel
    def shortlist(logits: Reals, out: Reals, vocab_size: Int, stride: Int) -> None:
        row, first_class = unit() * LANES // SHORTLIST_CLASSES, unit() * LANES % SHORTLIST_CLASSES
        values = row_at(logits, row, stride)
        best = second = third = spread(-math.inf)
        best_id = second_id = spread(0)
        fault = spread(0.0)
        for start in span(first_class, vocab_size, loads_at_once * SHORTLIST_CLASSES):
            for k in range(loads_at_once):
                first = start + k * SHORTLIST_CLASSES
                token, stored = first + lane(), load(values, minimum(first, stride - LANES))
                fault = fma(stored, 0.0, fault)
                logit = where(token < vocab_size, stored, -math.inf)
                third = maximum(minimum(logit, second), third)
                second_id = where(logit > best, best_id, where(logit > second, token, second_id))
                second = maximum(minimum(logit, best), second)
                best_id = where(logit > best, token, best_id)
                best = maximum(logit, best)
        fields = out + (row * (SHORTLIST_FIELDS * SHORTLIST_CLASSES) + first_class)
        store(as_words(fields), 0, best_id)
        store(as_words(fields), SHORTLIST_CLASSES, second_id)
        store(fields, 2 * SHORTLIST_CLASSES, best)
        store(fields, 3 * SHORTLIST_CLASSES, second)
        store(fields, 4 * SHORTLIST_CLASSES, third + fault)

    return shortlist

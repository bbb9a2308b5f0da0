import random

import pytest

from strata.errors import StrataError
from strata.link.batch import Span
from strata.worker.slots import Slots


def chunk(slot, position, num_rows, **commit):
    return Span(slot, position, num_rows, num_certain=num_rows, num_returned=0, **commit)


def drafts(slot, position, num_rows, **commit):
    return Span(slot, position, num_rows, num_certain=0, num_returned=num_rows, **commit)


def test_the_pool_holds_every_slot_in_full():
    slots = Slots(num_slots=3, max_context=10, page_size=4)
    assert (slots.pages_per_slot, slots.num_pages) == (3, 9)
    entries = slots.apply([chunk(slot, 0, 10) for slot in range(3)])
    assert [page for _, _, page in entries] == list(range(9))


def test_only_new_pages_are_reported():
    slots = Slots(2, 16, 4)
    assert slots.apply([chunk(1, 0, 3), chunk(0, 0, 5)]) == [(1, 0, 0), (0, 0, 1), (0, 1, 2)]
    assert slots.apply([chunk(1, 3, 1)]) == []
    assert slots.apply([chunk(1, 4, 1)]) == [(1, 1, 3)]
    assert (slots.length(0), slots.length(1)) == (5, 5)


def test_pages_freed_by_a_batch_serve_that_batch_lowest_first():
    slots = Slots(2, 16, 4)
    slots.apply([chunk(0, 0, 12)])
    assert slots.apply([chunk(1, 0, 5), chunk(0, 0, 0, reset=True)]) == [(1, 0, 0), (1, 1, 1)]
    assert slots.length(0) == 0


def test_a_commit_accepts_the_oldest_rows_and_drops_the_newest():
    slots = Slots(1, 32, 4)
    slots.apply([drafts(0, 0, 8)])
    slots.apply([drafts(0, 8, 8)])
    slots.apply([chunk(0, 6, 0, num_accepted=2, num_dropped=10)])
    assert slots.length(0) == 6
    slots.apply([chunk(0, 6, 26, num_accepted=4)])
    assert slots.length(0) == 32


@pytest.mark.parametrize(
    ("span", "reason"),
    [
        (chunk(2, 0, 1), "slot 2 does not exist.*--batch"),
        (chunk(-1, 0, 1), "negative"),
        (chunk(0, 0, 1), "slot 0 appears twice"),
        (Span(1, 6, 1, num_certain=2, num_returned=0), "2 certain"),
        (Span(1, 6, 1, num_certain=0, num_returned=2), "2 returned"),
        (drafts(1, 5, 1), "position 6, not 5"),
        (drafts(1, 6, 1, reset=True), "position 0, not 6"),
        (drafts(1, 4, 1, num_accepted=2, num_dropped=2), "holds 3 uncertain"),
        (drafts(1, 0, 1, num_accepted=1, reset=True), "holds 0 uncertain"),
        (chunk(1, 6, 1, num_accepted=2), "certain rows after 1 uncertain"),
        (drafts(1, 6, 14), "17 uncertain rows"),
        (chunk(1, 6, 27, num_accepted=3), "33 tokens.*32.*--max-context"),
    ],
)
def test_a_refused_batch_changes_nothing(span, reason):
    slots = Slots(2, 32, 4)
    slots.apply([Span(1, 0, 6, num_certain=3, num_returned=0)])
    with pytest.raises(StrataError, match=reason):
        slots.apply([chunk(0, 0, 4), span])
    assert slots.apply([chunk(0, 0, 4), chunk(1, 6, 1, num_accepted=3)]) == [(0, 0, 2)]


def test_no_two_slots_ever_share_a_page():
    rng = random.Random(0)
    slots = Slots(4, 50, 4)
    table = {}
    for _ in range(500):
        spans = []
        for slot in rng.sample(range(4), rng.randint(1, 4)):
            reset = rng.random() < 0.2
            position = 0 if reset else slots.length(slot)
            spans.append(chunk(slot, position, rng.randint(0, min(12, 50 - position)), reset=reset))
        table.update({(slot, index): page for slot, index, page in slots.apply(spans)})
        held = [table[slot, row // 4] for slot in range(4) for row in range(0, slots.length(slot), 4)]
        assert len(set(held)) == len(held)
        assert set(held) <= set(range(slots.num_pages))

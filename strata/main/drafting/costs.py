"""The prices of drafts, measured on the passes that run anyway, for each number of slots."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from statistics import median_low

import numpy as np

from strata.main.drafting.options import MAX_ROWS
from strata.main.drafting.prices import Prices

# In units of a pass of one row, until there are measurements.
_ROW, _STEP = 0.25, 0.05
_LEAST_ROW = 0.02
# Rows tend to get cheaper in wider passes, which are tried only if their estimate allows for that.
_HOPE = 0.75
# A price is a median, so that a stall does not move it.
_FEW_SAMPLES, _MAX_SAMPLES = 3, 15
# A price that keeps every draft out is never corrected, and on a CPU the first pass of each width also prepares its
# plan. So the first few that are this much slower than plain decoding of as many tokens are taken for stalls.
_STALLED = 1.2
# So is a pass without drafts that is this much slower than one of the last few. Whatever drafts seem to gain, there is
# one such pass in this window, in case the first ones all stalled.
_STALLED_PLAIN, _CHECKED_AT = 1.4, 16
# The first windows have no drafts, and nor has one in every few while they are needed for comparison.
_FIRST_PLAIN, _PLAIN_EVERY, _COMPARED_WINDOWS, _CLEAR_GAIN = 3, 8, 128, 1.25
# A price too high for any draft brings no more measurements, so all are taken anew after this many windows.
_LAPSE_WINDOWS = 1024
# A window's misses in an expert cache grow with this power of its rows, which share some.
_MISS_POWER = 0.85
# The weight of the newest pass in the usual wait for misses, and the change in that wait at which prices are renewed.
_WAIT_RECENCY, _WAIT_CHANGE = 1 / 16, 0.05
# A wait is an estimate, and is not believed beyond this share of its pass.
_MOST_WAIT = 0.9


class _Ledger:
    """The measurements of one number of slots. Passes of about the same number of drafts share a price.

    A sample compares a pass with those of other widths just before it, so neither a growing context nor a machine that
    slows down for a while misleads it. A pass gives one sample at most, or one stall would bear itself out.

    Samples leave out the wait for absent experts, and prices add the usual one. A pass's own wait tells little of its
    width: it changes with each token, and rejected drafts shorten that of the passes after them.
    """

    def __init__(self, num_slots: int) -> None:
        self.num_slots, self.age = num_slots, 0
        most = num_slots * MAX_ROWS
        totals = [*range(MAX_ROWS + 1), *(rows << n for n in range(most.bit_length()) for rows in (12, 16))]
        self._counts = sorted({min(total, most) - num_slots for total in totals if total > num_slots})
        self._row = _ROW / (1 + _ROW * (num_slots - 1))
        self.passes: dict[int, list[float]] = {}
        self._steps: deque[float] = deque(maxlen=_MAX_SAMPLES)
        self._recent: deque[tuple[int, float]] = deque(maxlen=_FEW_SAMPLES)
        self._plains: deque[float] = deque(maxlen=_FEW_SAMPLES)
        self._unsampled: tuple[int, float] | None = None  # The latest pass, if it had nothing to be compared with.
        self._num_stalls = Counter[int]()
        self._prices: Prices | None = None
        self._usual_wait_s, self._num_passes = 0.0, 0
        self._wait = 0.0  # The usual wait of a pass without drafts, against the rest of its time.

    @property
    def prices(self) -> Prices:
        self._prices = self._prices or self._estimate()
        return self._prices

    def time_pass(self, num_drafts: int, seconds: float, wait_s: float) -> None:
        wait_s = min(wait_s, _MOST_WAIT * seconds)
        self._time_work(num_drafts, seconds - wait_s)
        self._num_passes += 1
        weight = max(_WAIT_RECENCY, 1 / self._num_passes)
        self._usual_wait_s += weight * (wait_s / self._misses(num_drafts) - self._usual_wait_s)
        if self._usual_wait_s and (plain_s := self._plain_s({0, *self.passes})):
            wait = self._usual_wait_s / plain_s
            if abs(wait - self._wait) > _WAIT_CHANGE * (1 + self._wait):
                self._wait, self._prices = wait, None

    def time_steps(self, num_steps: int, seconds: float, is_typical: bool) -> float:
        plain_s = self._plain_s({0, *self.passes})
        if not plain_s:
            return self.prices.of_steps(num_steps)
        if is_typical:
            self._steps.append(seconds / plain_s / (num_steps + 1))
            if len(self._steps) <= _FEW_SAMPLES or self.age % _PLAIN_EVERY == 0:
                self._prices = None
        return seconds / plain_s / (1 + self._wait)

    def _misses(self, num_drafts: int) -> float:
        """Against those of a pass without drafts."""
        return float((1 + num_drafts / self.num_slots) ** _MISS_POWER)

    def _time_work(self, num_drafts: int, seconds: float) -> None:
        count = num_drafts and self._counts[bisect_left(self._counts, num_drafts)]
        unsampled, self._unsampled = self._unsampled, None
        if count:
            # Comparing two prices with each other over and over would let both drift.
            is_new = len(self.passes.get(count, ())) < _FEW_SAMPLES
            if plain_s := self._plain_s({each for each in (0, *self.passes) if each != count} if is_new else {0}):
                self._sample(count, seconds / plain_s)
            else:
                self._unsampled = count, seconds
        else:
            if self.age <= _CHECKED_AT and min(self._plains, default=0) > _STALLED_PLAIN * seconds:
                self._forget()
            self._plains.append(seconds)
            if unsampled and not self._is_stall(seconds):
                self._sample(unsampled[0], unsampled[1] / seconds)
        self._recent.append((count, seconds))

    def _sample(self, count: int, price: float) -> None:
        if price > _STALLED * (1 + count / self.num_slots) and self._num_stalls[count] < _FEW_SAMPLES:
            self._num_stalls[count] += 1
        elif len(samples := self.passes.setdefault(count, [])) < _MAX_SAMPLES:
            samples.append(price)
            self._prices = None

    def _forget(self) -> None:
        """Every pass that the samples were compared with has turned out to be a stall."""
        for samples in (self.passes, self._steps, self._recent):
            samples.clear()
        self._prices = None

    def _plain_s(self, counts: set[int]) -> float:
        """What a pass without drafts would take now, going by recent passes with these counts; or 0."""
        recent = [(n, s) for n, s in self._recent if n in counts and (n or not self._is_stall(s))]
        found = [s / median_low(self.passes[n]) if n else s for n, s in recent]
        return median_low(found) if found else 0.0

    def _is_stall(self, plain_s: float) -> bool:
        """Of a pass without drafts, beside which they would look cheap."""
        return plain_s > _STALLED_PLAIN * min(self._plains, default=plain_s)

    def _estimate(self) -> Prices:
        measured = {0: 1.0} | {count: median_low(samples) for count, samples in self.passes.items()}
        known = measured.copy()
        for count, samples in self.passes.items():
            if len(samples) == 1:  # It may be a stall, unless the other prices bear it out.
                others = {each: price for each, price in measured.items() if each != count}
                known[count] = min(measured[count], *self._line(others, [count]))
        steps = sorted([*self._steps, *[_STEP] * (len(self._steps) < _FEW_SAMPLES)])
        step = steps[(len(steps) - 1) // 3]  # Stalls only ever add time.
        works, whole = zip(self._counts, self._line(known, self._counts), strict=True), 1 + self._wait
        passes = [(work + self._wait * self._misses(count)) / whole for count, work in works]
        return Prices(self.num_slots, self._counts, passes, step / whole)

    def _line(self, known: dict[int, float], counts: list[int]) -> list[float]:
        """Prices on straight lines between the known ones, and past the last by its average price of a draft."""
        given, wanted = sorted(known), np.array(counts)
        slope = _HOPE * (known[given[-1]] - 1) / given[-1] if given[-1] else self._row
        prices = np.interp(wanted, given, [known[n] for n in given]) + slope * np.maximum(wanted - given[-1], 0)
        return np.maximum(prices, 1 + _LEAST_ROW * wanted / self.num_slots).tolist()


class Costs:
    """Prices for each number of slots in a pass. They stay fixed, whatever the clock says, for `num_fixed` passes."""

    def __init__(self, num_fixed: int) -> None:
        self._num_fixed = num_fixed
        self._ledgers: dict[int, _Ledger] = {}
        self._gains: dict[int, float] = defaultdict(float)

    def prices(self, num_slots: int) -> Prices:
        return self._ledger(num_slots).prices

    def begin_window(self, num_slots: int) -> bool:
        """Returns whether this window should have no drafts, to show what they are up against."""
        if self._num_fixed:
            return False
        if self._ledger(num_slots).age == _LAPSE_WINDOWS:
            del self._ledgers[num_slots]
        ledger = self._ledger(num_slots)
        ledger.age += 1
        if ledger.age % _PLAIN_EVERY or ledger.age > _COMPARED_WINDOWS:
            return ledger.age <= _FIRST_PLAIN
        return ledger.age == _CHECKED_AT or not ledger.passes or self._gains[num_slots] < _CLEAR_GAIN

    def expect_gain(self, num_slots: int, gain: float) -> None:
        """Note what the latest window's drafts were thought to be worth."""
        self._gains[num_slots] = gain

    def time_pass(self, num_slots: int, num_rows: int, seconds: float, wait_s: float = 0.0) -> None:
        if self._num_fixed:
            self._num_fixed -= 1
        else:
            self._ledger(num_slots).time_pass(num_rows - num_slots, seconds, wait_s)

    def time_steps(self, num_slots: int, num_steps: int, seconds: float, is_typical: bool) -> float:
        """Report a run of the draft layer, which is not typical if it had to catch up. Returns its price."""
        return self._ledger(num_slots).time_steps(num_steps, seconds, is_typical)

    def _ledger(self, num_slots: int) -> _Ledger:
        if num_slots not in self._ledgers:
            self._ledgers[num_slots] = _Ledger(num_slots)
        return self._ledgers[num_slots]

"""What a window's further rows and the draft layer's steps cost, and how many drafts are worth that."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

# In units of a pass of one row, until there are measurements.
_ROW, _STEP = 0.25, 0.05
_LEAST_ROW, _GREATEST_ROW = 0.05, 1.0
_MIN_SAMPLES, _MAX_SAMPLES = 9, 31
_REVIEW_PASSES = 8
# A price too high for any draft brings no more measurements, so old ones lapse and the drafts get another try.
_LAPSE_PASSES = 512

_Samples = deque[tuple[int, float]]
"""Prices, each after the number of the pass that it was measured at."""


class Prices(NamedTuple):
    """Of one more row and of one step of the draft layer, in units of a slot's share of a pass without drafts."""

    row: float
    step: float

    def best_count(self, chances: Iterable[float], num_steps: int = 0) -> tuple[int, float]:
        """How many drafts to send for the most tokens in a unit of time, and that rate, once `num_steps` are paid for.

        Each chance is that of a draft holding if all before it do.
        """
        tokens, time, reach = 1.0, 1 + num_steps * self.step, 1.0
        best = 0, tokens / time
        for count, chance in enumerate(chances, 1):
            reach *= chance
            tokens, time = tokens + reach, time + self.row
            if tokens / time > best[1]:
                best = count, tokens / time
        return best

    def further_rate(self, chances: Sequence[float], next_chance: float, limit: int) -> float:
        """The best rate within reach if the draft layer goes on from `chances`, to at most `limit` drafts."""
        tokens, reach, best = 1.0, 1.0, 0.0
        for count in range(1, limit + 1):
            reach *= chances[count - 1] if count <= len(chances) else next_chance
            tokens += reach
            if count > len(chances):
                best = max(best, tokens / (1 + count * (self.row + self.step)))
        return best


class Costs:
    """Prices for each number of slots in a pass. They stay fixed, whatever the clock says, for `num_fixed` passes.

    A row's price comes from successive passes of different widths, so neither a growing context nor a machine that
    slows down for a while misleads it; and it is a median, so that a stall does not.
    """

    def __init__(self, num_fixed: int) -> None:
        self._num_fixed, self._num_passes = num_fixed, 0
        self._prices: dict[int, Prices] = {}
        self._widths: set[int] = set()
        self._rows: dict[int, _Samples] = defaultdict(lambda: deque(maxlen=_MAX_SAMPLES))
        self._steps: dict[int, _Samples] = defaultdict(lambda: deque(maxlen=_MAX_SAMPLES))
        # The latest pass's drafts for each slot, and its seconds.
        self._latest: dict[int, tuple[float, float]] = {}

    def prices(self, num_slots: int) -> Prices:
        if num_slots not in self._prices:
            row = self._learned(self._rows[num_slots], _ROW * num_slots / (1 + _ROW * (num_slots - 1)))
            step = self._learned(self._steps[num_slots], _STEP)
            self._prices[num_slots] = Prices(min(max(row, _LEAST_ROW), _GREATEST_ROW), step)
        return self._prices[num_slots]

    def wants_narrow_pass(self, num_slots: int) -> bool:
        """Whether the next pass should have fewer drafts than pay, since passes of one width tell nothing."""
        return self._num_passes % 4 == 3 and self._may_learn and not self._are_enough(self._rows[num_slots])

    def time_pass(self, num_slots: int, num_rows: int, seconds: float) -> None:
        self._num_passes += 1
        if self._num_passes % _REVIEW_PASSES == 0:
            self._prices.clear()
        if num_rows not in self._widths:  # The first pass of a width may also prepare its plan.
            self._widths.add(num_rows)
            return
        drafts = num_rows / num_slots - 1
        earlier_drafts, earlier_seconds = self._latest.get(num_slots, (drafts, seconds))
        self._latest[num_slots] = drafts, seconds
        if drafts != earlier_drafts:
            # The line through both passes gives the time of a row and of a pass without drafts.
            slope = (seconds - earlier_seconds) / (drafts - earlier_drafts)
            plain = seconds - slope * drafts
            self._rows[num_slots].append((self._num_passes, slope / plain if plain > 0 else _GREATEST_ROW))

    def time_step(self, num_slots: int, seconds: float) -> None:
        if num_slots in self._latest:
            drafts, pass_seconds = self._latest[num_slots]
            plain = pass_seconds / (1 + drafts * self.prices(num_slots).row)
            self._steps[num_slots].append((self._num_passes, seconds / plain))

    def _learned(self, samples: _Samples, prior: float) -> float:
        return median(price for _, price in samples) if self._may_learn and self._are_enough(samples) else prior

    def _are_enough(self, samples: _Samples) -> bool:
        while samples and self._num_passes - samples[0][0] >= _LAPSE_PASSES:
            samples.popleft()
        return len(samples) >= _MIN_SAMPLES

    @property
    def _may_learn(self) -> bool:
        return self._num_passes >= self._num_fixed

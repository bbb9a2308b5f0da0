"""What a window's further rows and the draft layer's steps cost, and how many drafts are worth that."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

# In units of a pass of one row, until there are measurements.
_ROW, _STEP = 0.25, 0.05
# Below the upper bound the surest drafts still go out, and they keep the measurements coming.
_LEAST_ROW, _GREATEST_ROW = 0.05, 0.85
_MIN_SAMPLES, _MAX_SAMPLES = 5, 31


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
        self._num_fixed = num_fixed
        self._rows: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_MAX_SAMPLES))
        self._steps: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_MAX_SAMPLES))
        # The latest pass's drafts for each slot, and its seconds.
        self._latest: dict[int, tuple[float, float]] = {}

    def prices(self, num_slots: int) -> Prices:
        plain = 1 + _ROW * (num_slots - 1)
        row, step = self._learned(self._rows[num_slots]), self._learned(self._steps[num_slots])
        return Prices(
            min(max(_ROW * num_slots / plain if row is None else row, _LEAST_ROW), _GREATEST_ROW),
            _STEP if step is None else step,
        )

    def time_pass(self, num_slots: int, num_rows: int, seconds: float) -> None:
        self._num_fixed -= 1
        drafts = num_rows / num_slots - 1
        earlier_drafts, earlier_seconds = self._latest.get(num_slots, (drafts, seconds))
        self._latest[num_slots] = drafts, seconds
        if drafts != earlier_drafts:
            # The line through both passes gives the time of a row and of a pass without drafts.
            slope = (seconds - earlier_seconds) / (drafts - earlier_drafts)
            plain = seconds - slope * drafts
            self._rows[num_slots].append(slope / plain if plain > 0 else 1)

    def time_step(self, num_slots: int, seconds: float) -> None:
        if num_slots in self._latest:
            drafts, pass_seconds = self._latest[num_slots]
            self._steps[num_slots].append(seconds * (1 + drafts * self.prices(num_slots).row) / pass_seconds)

    def _learned(self, samples: deque[float]) -> float | None:
        return median(samples) if self._num_fixed <= 0 and len(samples) >= _MIN_SAMPLES else None

"""How many drafts a pass should hold, and how far the draft layer should go, at given prices."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

# Chances are rounded to this many levels, so that plans can be kept.
_LEVELS = 100


class LayerPlan(NamedTuple):
    """`depth` steps suit guesses of average chance, and give `gain` times the speed of plain decoding.

    A chain of better or worse guesses should end once the chance that they all hold is under `min_reach`.
    """

    depth: int
    gain: float
    min_reach: float


class Prices:
    """The cost of passes of `num_slots` windows, in units of such a pass without drafts.

    One with up to `counts[n]` drafts in all costs `passes[n]`. A run of the draft layer costs `step` for each of its
    steps, and once more for starting.
    """

    def __init__(self, num_slots: int, counts: Sequence[int], passes: Sequence[float], step: float) -> None:
        self.num_slots, self.counts, self.passes, self.step = num_slots, counts, passes, step
        self._plans: dict[tuple[int, int], LayerPlan] = {}

    def of_pass(self, num_drafts: int) -> float:
        return self.passes[min(bisect_left(self.counts, num_drafts), len(self.counts) - 1)] if num_drafts else 1.0

    def of_steps(self, num_steps: int) -> float:
        return (num_steps + 1) * self.step if num_steps else 0.0

    def best_count(self, reaches: Sequence[float], num_steps: int = 0) -> tuple[int, float]:
        """How many drafts to send for the most tokens in a unit of time, and the gain, once `num_steps` are paid for.

        `reaches` has each draft's chance of being accepted, from the greatest down.
        """
        spent, tokens, start = self.of_steps(num_steps), float(self.num_slots), 0
        best_count, best_rate = 0, tokens / (1 + spent)
        for count, price in zip(self.counts, self.passes, strict=True):
            if start >= len(reaches):
                break
            tokens, start = tokens + sum(reaches[start:count]), count
            if tokens / (price + spent) > best_rate:
                best_count, best_rate = min(count, len(reaches)), tokens / (price + spent)
        return best_count, best_rate / self.num_slots

    def layer_plan(self, chance: float, limit: int) -> LayerPlan:
        """For up to `limit` guesses a slot, each of which holds with that chance if those before it do."""
        key = max(round(chance * _LEVELS), 1), limit
        if key not in self._plans:
            self._plans[key] = self._layer_plan(key[0] / _LEVELS, limit)
        return self._plans[key]

    def choosy_gain(self, mix: Sequence[tuple[float, float]]) -> float:
        """That of one step, if only the guesses that pay are sent. `mix` has chances and shares, likeliest first."""
        best, tokens, num_drafts = 0.0, 1.0, 0.0
        for chance, share in mix:
            tokens, num_drafts = tokens + share * chance, num_drafts + share * self.num_slots
            fewer, part = divmod(num_drafts, 1)
            price = (1 - part) * self.of_pass(int(fewer)) + part * self.of_pass(int(fewer) + 1)
            best = max(best, tokens / (price + self.of_steps(1)))
        return best

    def _layer_plan(self, chance: float, limit: int) -> LayerPlan:
        gain, depth, reaches = 0.0, 1, []
        for steps in range(1, limit + 1):
            reaches += [chance**steps] * self.num_slots
            if (found := self.best_count(reaches, steps)[1]) > gain:
                gain, depth = found, steps
        price, deeper = (self.of_pass(n * self.num_slots) for n in (depth, depth + 1))
        # A further guess must win back the time of its step and its row.
        worthwhile = gain * (max(deeper - price, (price - 1) / depth) + self.step) / chance
        return LayerPlan(depth, gain, min(worthwhile, chance ** (depth - 0.5)))

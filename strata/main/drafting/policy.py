"""Which guesses are worth a row, and when a draft layer that does not pay is tried again."""

from collections.abc import Sequence
from dataclasses import dataclass

from strata.main.drafting.odds import Guess, Odds
from strata.main.drafting.prices import Prices

# No draft is sent at a smaller chance than this, even in a pass that has room at its price.
_LEAST_REACH = 0.05
# The windows between trials of the layer, and the most of the time that trials may take.
_SHORTEST_REST, _LONGEST_REST, _TRIAL_SHARE = 16, 256, 0.005
# A trial that stalled puts off the next by no more windows than this.
_MOST_OWED = 512
# A layer that has paid for this many windows on end starts again with short rests.
_PROVEN_WINDOWS = 64


@dataclass
class Proposal:
    """One window's guesses: those `looked_up`, and up to `layer_limit` that the draft layer has `guessed`.

    The first `num_free` are sent in any case, since they are no drafts but the first row of a speculative window.
    """

    odds: Odds
    looked_up: Sequence[Guess]
    layer_limit: int
    num_free: int = 0
    guessed: Sequence[Guess] = ()

    def merged(self) -> tuple[list[int], list[float]]:
        """The layer's guesses, and the rest of the lookup if that agrees with them all; and the chance of each."""
        tokens, chances = [guess.token for guess in self.guessed], [self.odds.chance(g.kind) for g in self.guessed]
        for index, (token, kind) in enumerate(self.looked_up):
            if index >= len(self.guessed):
                tokens.append(token)
                chances.append(self.odds.chance(kind))
            elif token == tokens[index]:
                chances[index] = max(chances[index], self.odds.chance(kind))
            else:
                break
        return tokens, chances


def share_rows(chances: Sequence[Sequence[float]], prices: Prices, num_steps: int) -> tuple[list[int], float]:
    """How many drafts each window of a pass gets, and the gain. Those likeliest to be accepted go first.

    Each of a window's `chances` is that of a draft holding if all before it do.
    """
    ranked = []
    for window, own in enumerate(chances):
        reach = 1.0
        for chance in own:
            if (reach := reach * chance) < _LEAST_REACH:
                break
            ranked.append((reach, window))
    ranked.sort(reverse=True)
    counts, (total, gain) = [0] * len(chances), prices.best_count([reach for reach, _ in ranked], num_steps)
    for _, window in ranked[:total]:
        counts[window] += 1
    return counts, gain


class Trials:
    """A layer that does not pay rests, for twice as long after each trial. A trial lasts while its chance rises."""

    def __init__(self) -> None:
        self._rest, self._remaining, self._num_paid = _SHORTEST_REST, 0.0, 0
        self._owed = 0.0  # The windows that must pass to make up for the latest trial's time.
        self._tried_at = 1.0  # The chance before the trial's latest guesses.

    @property
    def is_paying(self) -> bool:
        return self._num_paid > 0

    def pays(self) -> None:
        self._num_paid, self._remaining, self._owed, self._tried_at = self._num_paid + 1, self._rest, 0.0, 1.0
        if self._num_paid == _PROVEN_WINDOWS:
            self._rest = _SHORTEST_REST

    def invite(self) -> None:
        """A new text deserves trials soon, whatever became of the last, as far as their share of the time allows."""
        self._rest, self._remaining = _SHORTEST_REST, min(self._remaining, _SHORTEST_REST)

    def begins(self) -> bool:
        """Whether this window, in which the layer would not pay, begins a trial."""
        self._num_paid, self._remaining, self._owed = 0, self._remaining - 1, max(self._owed - 1, 0)
        if self._remaining >= 0 or self._owed:
            return False
        self._rest = min(2 * self._rest, _LONGEST_REST)
        self._remaining, self._tried_at = self._rest, -1.0
        return True

    def goes_on(self, chance: float) -> bool:
        """Whether the window is part of a trial."""
        has_risen = chance > self._tried_at
        self._tried_at = chance if has_risen else 1.0
        return has_risen

    def charge(self, price: float) -> None:
        """Put off the next trial by what this window's part of one has cost."""
        self._owed = min(self._owed + price / _TRIAL_SHARE, _MOST_OWED)

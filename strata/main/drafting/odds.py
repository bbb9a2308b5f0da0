"""How often guesses of each kind come true, learned by watching one slot's text. A guess need not be sent to count."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# The prior counts for this many guesses, and each new guess leaves this much of the weight of the earlier ones.
_PRIOR_WEIGHT, _DECAY = 4, 0.98


class Kind(NamedTuple):
    """Guesses that are about equally likely to hold, given that those before them did. `prior` is that chance."""

    name: str
    prior: float


class Guess(NamedTuple):
    token: int
    kind: Kind


_MATCH_BOUNDS = 3, 4, 6, 10, 18, 32
_LOOKUP_KINDS = [Kind("lookup", prior) for prior in (0.2, 0.35, 0.5, 0.65, 0.8, 0.88, 0.93)]
_PROBABILITY_BOUNDS = 0.2, 0.35, 0.5, 0.7, 0.9
_LAYER_KINDS = [Kind("layer", prior) for prior in (0.4, 0.5, 0.65, 0.8, 0.9, 0.97)]
# All of the draft layer's guesses together: the best estimate for one that is yet to be made.
ANY_LAYER_GUESS = Kind("any", 0.8)


def lookup_kind(match_length: int) -> Kind:
    return _LOOKUP_KINDS[bisect_right(_MATCH_BOUNDS, match_length)]


def layer_kind(probability: float) -> Kind:
    """By the draft layer's own probability."""
    return _LAYER_KINDS[bisect_right(_PROBABILITY_BOUNDS, probability)]


@dataclass
class _Forecast:
    """Tokens from `position` on. Those that were only assumed have no kind."""

    position: int
    guesses: deque[tuple[int, Kind | None]]


class Odds:
    def __init__(self) -> None:
        self._counts: dict[Kind, tuple[float, float]] = {}
        self._open: list[_Forecast] = []

    def chance(self, kind: Kind) -> float:
        hits, tries = self._counts.get(kind, (0, 0))
        return (hits + _PRIOR_WEIGHT * kind.prior) / (tries + _PRIOR_WEIGHT)

    def expect(self, position: int, assumed: Sequence[int], guesses: Sequence[Guess]) -> None:
        """Note guesses that follow the `assumed` tokens at `position`."""
        if guesses:
            self._open.append(_Forecast(position, deque([*((token, None) for token in assumed), *guesses])))

    def settle(self, tokens: Sequence[int]) -> None:
        """Judge the guesses that `tokens` now reach, each only if all before it held."""
        if not self._open:
            return
        for forecast in self._open:
            while forecast.guesses and forecast.position < len(tokens):
                token, kind = forecast.guesses.popleft()
                is_hit = token == tokens[forecast.position]
                forecast.position += 1
                if kind:
                    self._count(kind, is_hit)
                if kind in _LAYER_KINDS:
                    self._count(ANY_LAYER_GUESS, is_hit)
                if not is_hit:
                    forecast.guesses.clear()
        self._open = [forecast for forecast in self._open if forecast.guesses]

    def _count(self, kind: Kind, is_hit: bool) -> None:
        hits, tries = self._counts.get(kind, (0, 0))
        self._counts[kind] = _DECAY * hits + is_hit, _DECAY * tries + 1

"""How often guesses of each kind come true, learned by watching a slot's text. A guess need not be sent to count."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from strata.kernels.sampling.sizes import NUM_KINDS

# The prior counts for this many guesses, and each new guess leaves this much of the weight of the earlier ones.
_PRIOR_WEIGHT, _POOLED_PRIOR_WEIGHT, _DECAY = 4, 8, 0.98
# About the standard deviation of one guess's outcome.
_SPREAD = 0.4

# Guesses of a kind are about equally likely to hold, given that those before them did. The draft layer's kinds go by
# its own probability, and are followed by one for all of them together, and then by the lookups' kinds.
LAYER_KINDS, ANY_LAYER_GUESS = range(NUM_KINDS), NUM_KINDS
_MATCH_BOUNDS = 3, 4, 6, 10, 18, 32
_PRIORS = *(0.4, 0.5, 0.65, 0.8, 0.9, 0.97), 0.8, *(0.2, 0.35, 0.5, 0.65, 0.8, 0.88, 0.93)


class Guess(NamedTuple):
    token: int
    kind: int


def lookup_kind(match_length: int) -> int:
    return ANY_LAYER_GUESS + 1 + bisect_right(_MATCH_BOUNDS, match_length)


@dataclass
class _Forecast:
    """Tokens from `position` on. Those that were only assumed have no kind."""

    position: int
    guesses: deque[tuple[int, int | None]]


class Odds:
    """The chance of each kind of guess. One request's odds take those `pooled` over all requests as their prior."""

    def __init__(self, pooled: "Odds | None" = None) -> None:
        self._pooled, self._weight = pooled, _PRIOR_WEIGHT if pooled else _POOLED_PRIOR_WEIGHT
        self._hits, self._tries = [0.0] * len(_PRIORS), [0.0] * len(_PRIORS)
        self._recent = [0.0] * len(LAYER_KINDS)  # How many of the layer's recent guesses were of each kind.
        self._open: list[_Forecast] = []

    def chance(self, kind: int) -> float:
        prior = self._pooled.chance(kind) if self._pooled else _PRIORS[kind]
        return (self._hits[kind] + self._weight * prior) / (self._tries[kind] + self._weight)

    def doubt(self, kind: int) -> float:
        """About the standard error of that chance."""
        return _SPREAD / math.sqrt(self._tries[kind] + self._weight)

    def mix(self, chance: float) -> list[tuple[float, float]]:
        """The chance and share of each kind that the layer has guessed, likeliest first, shifted to that average."""
        total = sum(self._recent)
        kinds = [(self.chance(kind), count / total) for kind, count in enumerate(self._recent) if count]
        shift = chance - sum(own * share for own, share in kinds)
        return sorted([(min(own + shift, 1), share) for own, share in kinds], reverse=True)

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
                if kind is not None:
                    self._count(kind, is_hit)
                    if kind < ANY_LAYER_GUESS:
                        self._count(ANY_LAYER_GUESS, is_hit)
                if not is_hit:
                    forecast.guesses.clear()
        self._open = [forecast for forecast in self._open if forecast.guesses]

    def fade(self, kind: int) -> None:
        """Halve the weight of what is known, because the text has moved on unwatched."""
        self._hits[kind] /= 2
        self._tries[kind] /= 2

    def _count(self, kind: int, is_hit: bool) -> None:
        self._hits[kind] = _DECAY * self._hits[kind] + is_hit
        self._tries[kind] = _DECAY * self._tries[kind] + 1
        if self._pooled:
            self._pooled._count(kind, is_hit)
        elif kind < ANY_LAYER_GUESS:
            self._recent = [_DECAY * count + (other == kind) for other, count in enumerate(self._recent)]

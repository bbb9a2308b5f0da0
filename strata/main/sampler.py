"""Picks the next token from a row of logits, or from the best few of them.

The steps are llama.cpp's, in its order: penalties, top-k, top-p, min-p, temperature, draw. So top-p and min-p see
the probabilities at temperature 1. Tokens rank by logit, and the lower id comes first among equals. Nothing is
remembered between picks, so drafts, batching and restarts cannot change the text.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from strata.errors import StrataError

# The kind, least and greatest value of each option. Within these bounds a penalized logit stays finite.
_LIMITS: dict[str, tuple[type, float, float]] = {
    "temperature": (Real, 0, 10**6),
    "top_k": (Integral, 0, 2**31 - 1),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repeat_penalty": (Real, 1e-6, 10**6),
    "presence_penalty": (Real, -(10**6), 10**6),
    "frequency_penalty": (Real, -(10**6), 10**6),
    "penalty_window": (Integral, -1, 2**31 - 1),
    "seed": (Integral, -(2**63), 2**64 - 1),
}

_METADATA_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
    "penalty_window": "general.sampling.penalty_last_n",
}


def _check(option: str, value: Any, label: str) -> None:
    kind, least, greatest = _LIMITS[option]
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (is_number and least <= value <= greatest):
        noun = "a whole number" if kind is Integral else "a number"
        raise StrataError(f"{label} is {value!r:.40}; set {option} to {noun} from {least} to {greatest}")


@dataclass(frozen=True)
class SamplingOptions:
    """Temperature 0 is greedy. A filter is off at top_k 0, top_p 1 or min_p 0.

    Penalties apply to the last `penalty_window` tokens, the prompt's included; -1 stands for all of them.
    """

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_window: int = 64
    seed: int = 0

    def __post_init__(self) -> None:
        for option in _LIMITS:
            _check(option, getattr(self, option), option)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], **chosen: Any) -> Self:
        """The `chosen` options that are not None, then what the model recommends, then the defaults."""
        options = {option: value for option, value in chosen.items() if value is not None}
        for option, key in _METADATA_KEYS.items():
            if option not in options and key in metadata:
                value = metadata[key]
                # Some models say "no top-k" with -1.
                options[option] = 0 if option == "top_k" and isinstance(value, int) and value < 0 else value
                _check(option, options[option], f"the model's {key}")
        return cls(**options)


def _penalized_tokens(options: SamplingOptions, history: Sequence[int]) -> Sequence[int]:
    if options.repeat_penalty == 1 and options.presence_penalty == 0 and options.frequency_penalty == 0:
        return ()
    return history if options.penalty_window < 0 else history[max(0, len(history) - options.penalty_window) :]


def _num_kept(options: SamplingOptions) -> int | None:
    return 1 if options.temperature == 0 else options.top_k or None


def num_candidates(options: SamplingOptions, history: Sequence[int]) -> int | None:
    """How many of the best-ranked raw logits decide the pick, or None if it takes the whole row.

    The count may exceed the vocabulary. Whoever selects the candidates must break ties by id as well.
    """
    num_kept = _num_kept(options)
    penalized = _penalized_tokens(options, history)
    if num_kept is None or len(penalized) == 0:
        return num_kept
    if options.repeat_penalty < 1 or options.presence_penalty < 0 or options.frequency_penalty < 0:
        # A reward can lift a token from anywhere in the row.
        return None
    return num_kept + len(set(penalized))


def _keep_best(ids: np.ndarray, logits: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` best-ranked candidates, in the order given."""
    if count >= len(ids):
        return ids, logits
    last = logits.max() if count == 1 else np.partition(logits, -count)[-count]
    (kept,) = (logits >= last).nonzero()
    if surplus := len(kept) - count:
        (tied,) = (logits[kept] == last).nonzero()
        kept = np.delete(kept, tied[ids[kept[tied]].argsort()[-surplus:]])
    return ids[kept], logits[kept]


def _penalize(options: SamplingOptions, ids: np.ndarray, logits: np.ndarray, penalized: Sequence[int]) -> None:
    """Changes `logits` in place. `ids` must be rising."""
    tokens, counts = np.unique(penalized, return_counts=True)
    places = np.minimum(ids.searchsorted(tokens), len(ids) - 1)
    found = ids[places] == tokens
    places, counts = places[found], counts[found]
    raw = logits[places]
    scaled = np.where(raw > 0, raw / options.repeat_penalty, raw * options.repeat_penalty)
    logits[places] = scaled - (counts * options.frequency_penalty + options.presence_penalty)


def _nucleus_size(logits: np.ndarray, top_p: float) -> int:
    """The fewest best-ranked candidates whose probabilities add up to `top_p`."""
    weights = np.exp(logits - logits.max())
    total = weights.sum()
    # Those below this floor hold less than 1 - top_p between them, so they need no sorting.
    likely = weights[weights >= (1 - top_p) * total / len(weights)]
    likely.sort()
    return int(likely[::-1].cumsum().searchsorted(top_p * total)) + 1


def _uniform(seed: int, position: int) -> float:
    """A number in [0, 1)."""
    digest = hashlib.blake2b(b"%d,%d" % (seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def pick(options: SamplingOptions, ids: np.ndarray, logits: np.ndarray, history: Sequence[int], position: int) -> int:
    """The token that follows `history`. The arguments are left as they are.

    `ids` and their raw `logits` are distinct tokens in any order, among them the `num_candidates` best.
    """
    if not np.isfinite(logits).all():
        raise StrataError(
            f"the logits at position {position} are not finite; the model file may be damaged, "
            "or its values may need --kv f32"
        )
    if (count := num_candidates(options, history)) is not None:
        ids, logits = _keep_best(ids, logits, count)
    if len(ids) == 1:
        return int(ids[0])

    # Every sum below runs in the order of the ids, so its rounding does not depend on what the caller passed.
    order = ids.argsort(kind="stable")
    ids, logits = ids[order], logits[order].astype(np.float64)
    if len(penalized := _penalized_tokens(options, history)):
        _penalize(options, ids, logits, penalized)
    ids, logits = _keep_best(ids, logits, _num_kept(options) or len(ids))
    if options.top_p < 1:
        ids, logits = _keep_best(ids, logits, _nucleus_size(logits, options.top_p))
    gaps = logits - logits.max()
    if options.min_p > 0:
        kept = gaps >= math.log(options.min_p)
        ids, gaps = ids[kept], gaps[kept]
    # The floor keeps the quotient finite. At temperature 0 only one candidate is left.
    bounds = np.exp(gaps / max(options.temperature, 1e-100)).cumsum()
    return int(ids[bounds.searchsorted(_uniform(options.seed, position) * bounds[-1], side="right")])

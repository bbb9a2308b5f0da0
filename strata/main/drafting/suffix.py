"""The suffix drafter: what followed the last time that a conversation ended as it does now."""

from array import array
from collections.abc import Sequence

import numpy as np

from strata.main.drafting.options import MAX_MATCH

_MULTIPLIER = 0x9E3779B1
_MAX_CANDIDATES = 8
# Fewer new tokens than this are indexed one by one.
_MANY = 64


class SuffixIndex:
    """Hash chains over each run of `min_match` tokens of one conversation, which may only grow until `clear`.

    A run is named by the position that follows it, so 0 is none. Each chain goes from the latest run back.
    """

    def __init__(self, min_match: int, max_context: int) -> None:
        self._min_match, bits = min_match, max(max_context - 1, 1024).bit_length()
        self._shift, self._num_indexed = 32 - bits, min_match
        self._latest, self._earlier = array("i", bytes(4 << bits)), array("i", bytes(4 * max_context))

    def clear(self) -> None:
        np.frombuffer(self._latest, np.int32).fill(0)
        self._num_indexed = self._min_match

    def lookup(self, tokens: Sequence[int], assumed: Sequence[int], count: int) -> tuple[list[int], int]:
        """`count` tokens to follow `tokens` and then `assumed`, and the length of the match behind them; or none.

        The longest match wins, and the latest among equals.
        """
        self._index(tokens)
        tail = [*tokens[-MAX_MATCH:], *assumed][-MAX_MATCH:]
        source, longest = 0, self._min_match - 1
        candidate = self._latest[self._hash(tail[-self._min_match :])]
        for _ in range(_MAX_CANDIDATES):
            if not candidate or longest == MAX_MATCH:
                break
            length, reach = 0, min(candidate, len(tail))
            while length < reach and tokens[candidate - 1 - length] == tail[-1 - length]:
                length += 1
            if length > longest:
                source, longest = candidate, length
            candidate = self._earlier[candidate]
        if not source:
            return [], 0
        # A copy that runs into its own output goes round again.
        period = [*tokens[source : source + count], *assumed]
        return [period[index % len(period)] for index in range(count)], longest

    def _index(self, tokens: Sequence[int]) -> None:
        """Take in every run that a token follows."""
        start, stop = self._num_indexed, min(len(tokens), len(self._earlier))
        self._num_indexed = max(start, stop)
        if stop - start >= _MANY:
            self._index_many(tokens, start, stop)
            return
        for position in range(start, stop):
            key = self._hash(tokens[position - self._min_match : position])
            self._earlier[position], self._latest[key] = self._latest[key], position

    def _index_many(self, tokens: Sequence[int], start: int, stop: int) -> None:
        ids, hashes = np.array(tokens[start - self._min_match : stop], np.uint32), np.zeros(stop - start, np.uint32)
        for offset in range(self._min_match):
            hashes = (hashes + ids[offset:][: stop - start]) * np.uint32(_MULTIPLIER)
        pairs = np.sort((hashes >> self._shift).astype(np.int64) << 32 | np.arange(start, stop))
        keys, positions = pairs >> 32, pairs & 0xFFFFFFFF
        latest, earlier = np.frombuffer(self._latest, np.int32), np.frombuffer(self._earlier, np.int32)
        begins = np.diff(keys, prepend=-1) != 0
        earlier[positions] = np.where(begins, latest[keys], np.roll(positions, 1))
        ends = np.roll(begins, -1)
        latest[keys[ends]] = positions[ends]

    def _hash(self, run: Sequence[int]) -> int:
        value = 0
        for token in run:
            value = (value + token) * _MULTIPLIER & 0xFFFFFFFF
        return value >> self._shift

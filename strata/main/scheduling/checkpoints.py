"""Which prefixes the stages keep as checkpoints, and which of them goes when room is short.

A checkpoint's priority is the clock at its last use plus its worth, and evicting one moves the clock up to its
priority. Short side requests therefore replace each other many times before a long conversation has aged enough.
"""

from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_TOKEN_BYTES = array("i").itemsize
# A checkpoint inside a conversation pays only if a later prompt parts from it there.
_INNER_SHARE = 0.25


def packed(tokens: Sequence[int]) -> bytes:
    """Tokens in a form whose prefixes compare at the speed of memory."""
    return array("i", tokens).tobytes()


@dataclass(eq=False)
class Checkpoint:
    """`parent` is the longest shorter checkpoint of the same text.

    A **tip** is where the next turn of a conversation is likely to start, and `tip_of` numbers the request that left
    it, from 1. A **fork** is any other that a prompt has started from, such as a system message's end. `is_stored` is
    set once every stage has answered the batch that saves it.
    """

    id: int
    text: bytes
    parent: "Checkpoint | None"
    used_at: float
    tip_of: int = 0
    is_fork: bool = False
    is_stored: bool = False

    @property
    def length(self) -> int:
        return len(self.text) // _TOKEN_BYTES

    @property
    def priority(self) -> float:
        if self.tip_of or self.is_fork:
            base = next((other.length for other in self.lineage() if other.is_fork and other is not self), 0)
            return self.used_at + self.length - base
        return self.used_at + _INNER_SHARE * (self.length - (self.parent.length if self.parent else 0))

    def lineage(self) -> Iterator["Checkpoint"]:
        checkpoint: Checkpoint | None = self
        while checkpoint:
            yield checkpoint
            checkpoint = checkpoint.parent


class Checkpoints:
    """At most `capacity` checkpoints, whose ids run from 1 to that."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._held: dict[int, Checkpoint] = {}
        self._clock = 0.0

    def __len__(self) -> int:
        return len(self._held)

    def __iter__(self) -> Iterator[Checkpoint]:
        return iter(list(self._held.values()))

    def longest_prefix(self, text: bytes, max_length: int | None = None) -> Checkpoint | None:
        found = [c for c in self if (max_length is None or c.length <= max_length) and text.startswith(c.text)]
        return max(found, key=lambda checkpoint: checkpoint.length, default=None)

    def shared_length(self, text: bytes) -> int:
        """How far `text` agrees with the checkpoint that it follows furthest."""
        tokens, longest = np.frombuffer(text, np.intc), 0
        for checkpoint in self:
            count = min(len(tokens), checkpoint.length)
            differs = tokens[:count] != np.frombuffer(checkpoint.text, np.intc, count)
            longest = max(longest, int(differs.argmax()) if differs.any() else count)
        return longest

    def use(self, checkpoint: Checkpoint, tip_of: int = 0) -> None:
        """Refresh a checkpoint and its ancestors. A new tip supersedes those of the turns that led to it."""
        lineage = list(checkpoint.lineage())
        for ancestor in lineage:
            ancestor.used_at = self._clock
        if tip_of:
            superseded = {ancestor.tip_of for ancestor in lineage} - {tip_of}
            for other in self:
                if other.tip_of in superseded:
                    other.tip_of = 0
            checkpoint.tip_of = tip_of

    def add(self, text: bytes) -> Checkpoint:
        number = next(number for number in range(1, self.capacity + 1) if number not in self._held)
        self._held[number] = Checkpoint(number, text, self.longest_prefix(text), self._clock)
        return self._held[number]

    def evict(self, pinned: Collection[Checkpoint], spared: Collection[Checkpoint], for_pages: bool) -> Checkpoint:
        """Remove the least useful one: never a `pinned` one, and a `spared` one only as a last resort.

        A parent shares its pages with its children, so it frees none while they live.
        """
        parents = {checkpoint.parent for checkpoint in self} if for_pages else set()
        candidates = (checkpoint for checkpoint in self if checkpoint not in pinned)
        victim = min(candidates, key=lambda c: (c in spared or c in parents, c.priority))
        self._clock = max(self._clock, min(checkpoint.priority for checkpoint in self))
        self.remove(victim)
        return victim

    def remove(self, checkpoint: Checkpoint) -> None:
        del self._held[checkpoint.id]
        for other in self:
            if other.parent is checkpoint:
                other.parent = checkpoint.parent

"""Drafters whose guesses are known beforehand, since no real one can foresee random weights."""

from collections.abc import Callable, Iterator, Sequence

from strata.main.drafting import Ask, Draft, Drafter, DraftOptions
from strata.main.drafting.chains import Chain
from strata.main.drafting.mtp import DraftLayer
from strata.main.drafting.odds import Guess

Script = Callable[[int, int], Guess]  # The guess for a slot and a position.


class ScriptedDrafter(Drafter):
    """Replaces `other`. The draft layer does all its work, and then each of its guesses gives way to the script's."""

    def __init__(self, other: Drafter, options: DraftOptions, script: Script | None = None) -> None:
        super().__init__(other.model, options, other.head, other.stage, other.loaded_layer)
        self._script = script

    def guess(self, layer: DraftLayer, chains: Sequence[Chain]) -> list[list[Guess]]:
        if not self._script:
            return layer.run(chains)
        scripted = [[*scripted_guesses(self._script, chain)] for chain in chains]
        lengths = zip(chains, map(len, scripted), strict=True)
        found = layer.run([chain._replace(limit=n, expected=-1, min_p=0.0, min_reach=0.0) for chain, n in lengths])
        return [guesses[: len(own)] for guesses, own in zip(scripted, found, strict=True)]


class FreeDrafter(Drafter):
    """Replaces `other`. It costs nothing and fills every window from the script, which is right with `acceptance`."""

    def __init__(self, other: Drafter, num_drafts: int, script: Script, acceptance: float) -> None:
        super().__init__(other.model, DraftOptions(spec=0), other.head, other.stage, other.loaded_layer)
        self.max_drafts, self._script, self._acceptance = num_drafts, script, acceptance

    def draft(self, asks: Sequence[Ask]) -> list[Draft]:
        drafts = []
        for ask in asks:
            start, count = len(ask.tokens) + len(ask.assumed), min(self.max_drafts + ask.is_ahead, ask.limit)
            tokens = tuple(self._script(ask.slot, position).token for position in range(start, start + count))
            drafts.append(Draft(tokens, self._acceptance ** (len(ask.assumed) + 1)))
        return drafts


def scripted_guesses(script: Script, chain: Chain) -> Iterator[Guess]:
    """They end where the layer's own would."""
    start, reach = len(chain.tokens) + len(chain.given), 1.0
    for position in range(start, start + chain.limit):
        yield (guess := script(chain.slot, position))
        reach *= chain.chances[guess.kind]
        if reach < chain.min_reach or (position == start and guess.token == chain.expected):
            return

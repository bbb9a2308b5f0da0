"""The drafts of every slot, from the suffix drafter and the draft layer."""

import logging
import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from strata.main.drafting.chains import GREEDY, Chain
from strata.main.drafting.costs import Costs
from strata.main.drafting.layout import DraftLayout, uses_draft_layer
from strata.main.drafting.mtp import DraftLayer
from strata.main.drafting.odds import ANY_LAYER_GUESS, LAYER_KINDS, Guess, Odds, lookup_kind
from strata.main.drafting.options import DraftOptions
from strata.main.drafting.policy import Proposal, Trials, share_rows
from strata.main.drafting.prices import LayerPlan, Prices
from strata.main.drafting.suffix import SuffixIndex
from strata.main.head import Head
from strata.main.sampler import SamplingOptions
from strata.model.model import Model
from strata.model.ops.image_grids import Grids
from strata.worker.options import StageConfig

log = logging.getLogger(__name__)

# With --spec given, the clock has no say in this many windows, so that a run's counts repeat on any split.
_REPEATABLE_WINDOWS = 512
# The draft layer runs if it promises this gain. Prices are no more exact than that.
_LEAST_GAIN = 1.02
# A chain of unusually likely guesses may go this much further than the plan.
_EXTRA_STEPS = 2
# The steps that a lookup saves are worth about this much of a chance.
_LOOKUP_LEEWAY = 0.05
# No reach is enough for a second step.
_TRIAL = LayerPlan(1, 1.0, 2.0)
# Below this chance no speculative window is sent, so the draft layer is spared the work.
_HOPELESS = 0.1


class Ask(NamedTuple):
    """A request for up to `limit` drafts after a slot's `tokens`, of which the last has yet to enter the stages.

    One that `is_ahead` is for the whole window after the one in flight, whose drafts are `assumed` to hold.
    The draft layer draws with the request's `sampling`, its random numbers and its `penalties`, so that it agrees with
    the model far more often than the likeliest token would.
    """

    slot: int
    tokens: Sequence[int]
    limit: int
    assumed: Sequence[int] = ()
    is_ahead: bool = False
    sampling: SamplingOptions = GREEDY
    penalties: Callable[[Sequence[int]], np.ndarray | None] = lambda tokens: None


class Draft(NamedTuple):
    """Guessed tokens. `chance` estimates that the first is right, along with all that was assumed."""

    tokens: tuple[int, ...] = ()
    chance: float = 0.0


@dataclass
class _Slot:
    """What is known of one slot. `chances` has those of the latest drafts, by position and token."""

    index: SuffixIndex
    odds: Odds
    chances: dict[tuple[int, int], float] = field(default_factory=dict)


class Drafter:
    """Proposes the drafts of speculative decoding, by prompt lookup and with the draft (MTP) layer.

    One thread uses it, the same as the head's. Between resets and restores, a slot's tokens may only grow. It loads the
    draft layer unless it is given the `loaded_layer` of a drafter that it replaces.
    """

    clock = staticmethod(time.perf_counter)

    def __init__(
        self,
        model: Model,
        options: DraftOptions,
        head: Head,
        stage: StageConfig,
        loaded_layer: DraftLayer | None = None,
    ) -> None:
        self.model, self.head, self.stage, self.loaded_layer = model, head, stage, loaded_layer
        self._options, self._window = options, options.mtp_window
        self._costs = Costs(0 if options.spec is None else _REPEATABLE_WINDOWS)
        self._pooled, self._trials = Odds(), Trials()
        self._layer: DraftLayer | None = None
        if uses_draft_layer(model, options):
            if not loaded_layer:
                layout = DraftLayout(model, head.layout, stage, options)
                self.loaded_layer = DraftLayer(head.device, layout, stage.reserve_mib)
                log.info("draft layer: main process, on %s, from %s", head.device.name, layout.source)
            self._layer = self.loaded_layer
        self._max_lookups, self._max_guesses = options.max_lookup_drafts, options.max_layer_drafts
        self.max_drafts = max(self._max_lookups, self._max_guesses if self._layer else 0)
        indexes = (SuffixIndex(options.suffix_draft, self.stage.max_context) for _ in range(self.stage.num_slots))
        self._slots = [_Slot(index, Odds(self._pooled)) for index in indexes]

    def first_wanted(self, prompt_length: int) -> int:
        """The first position of a prompt whose row the last stage must return."""
        if not self._layer:
            return prompt_length - 1
        return max(prompt_length - self._window, 0) if self._window else 0

    def reset(self, slot: int) -> None:
        self.restore(slot, 0)

    def restore(self, slot: int, checkpoint: int) -> None:
        """Start the slot as that checkpoint, or empty if there is none."""
        self._slots[slot].index.clear()
        self._slots[slot] = _Slot(self._slots[slot].index, Odds(self._pooled))
        self._trials.invite()
        if self.loaded_layer:
            self.loaded_layer.restore(slot, checkpoint)

    def feed(self, slot: int, tokens: Sequence[int], position: int, rows: np.ndarray, grids: Grids = ()) -> None:
        """The last stage's `rows` from `position` on, which are verified. Rows that were fed before are ignored."""
        if self._layer:
            self._layer.feed(slot, tokens, position, rows, grids)

    def save(self, slot: int, checkpoint: int) -> None:
        """Keep the slot, as far as it has been fed."""
        if self._layer:
            self._layer.save(slot, checkpoint)
        else:
            self.forget([checkpoint])

    def write(self, checkpoint: int, name: bytes) -> None:
        """Keep a checkpoint on disk too, under its prefix's name."""
        if self._layer:
            self._layer.write(checkpoint, name)

    def load(self, slot: int, name: bytes) -> None:
        """Go on from what was written under that name, if it is still there."""
        if self._layer:
            self._layer.load(slot, name)

    def forget(self, checkpoints: Collection[int]) -> None:
        if self.loaded_layer and checkpoints:
            self.loaded_layer.forget(checkpoints)

    def timed(self, num_slots: int, num_rows: int, seconds: float, wait_s: float = 0.0) -> None:
        """Report a pass of windows: its time from the first stage to its picks, and its wait for absent experts."""
        self._costs.time_pass(num_slots, num_rows, seconds, wait_s)

    def overlap(self) -> None:
        """Do the work that could wait, now that the stages are busy."""
        if self._layer:
            self._layer.admit()

    def draft(self, asks: Sequence[Ask]) -> list[Draft]:
        """For distinct slots that will share a pass."""
        if not self.max_drafts:
            return [Draft()] * len(asks)
        is_plain = not asks[0].is_ahead and self._costs.begin_window(len(asks)) and self._options.spec_min_p is None
        prices, proposals = self._costs.prices(len(asks)), [*map(self._propose, asks)]
        num_steps = self._run_layer(self._layer, asks, proposals, prices) if self._layer and not is_plain else 0
        if is_plain or not (num_steps or any(proposal.looked_up for proposal in proposals)):
            return [Draft()] * len(asks)
        merged = [proposal.merged() for proposal in proposals]
        chances = [own[proposal.num_free :] for proposal, (_, own) in zip(proposals, merged, strict=True)]
        counts, gain = share_rows(chances, prices, num_steps)
        self._costs.expect_gain(len(asks), gain)
        return [self._conclude(*each) for each in zip(asks, proposals, merged, counts, strict=True)]

    def guess(self, layer: DraftLayer, chains: Sequence[Chain]) -> list[list[Guess]]:
        return layer.run(chains)

    def _propose(self, ask: Ask) -> Proposal:
        """With the lookup's guesses in it."""
        slot, looked_up = self._slots[ask.slot], []
        slot.odds.settle(ask.tokens)
        limit = min(ask.limit, self.stage.max_context - len(ask.tokens) - len(ask.assumed))
        if limit > 0 and self._max_lookups:
            tokens, length = slot.index.lookup(ask.tokens, ask.assumed, min(limit, self._max_lookups + ask.is_ahead))
            looked_up = [Guess(token, lookup_kind(length + index)) for index, token in enumerate(tokens)]
            slot.odds.expect(len(ask.tokens), ask.assumed, looked_up)
        return Proposal(slot.odds, looked_up, min(limit, self._max_guesses + ask.is_ahead), int(ask.is_ahead))

    def _run_layer(self, layer: DraftLayer, asks: Sequence[Ask], proposals: Sequence[Proposal], prices: Prices) -> int:
        """Fill in the layer's guesses, and return the number of its steps. Those of a trial are only watched."""
        plan = self._plan(proposals, prices, asks[0].is_ahead)
        if not plan:
            for ask in asks:
                layer.rest(ask.slot, ask.tokens)
            return 0
        started_s = self.clock()
        going = [
            (proposal, self._chain(ask, proposal, plan))
            for ask, proposal in zip(asks, proposals, strict=True)
            if proposal.layer_limit > 0 and layer.can_begin(ask.slot, ask.tokens) and not self._is_hopeless(ask)
        ]
        if not going:
            return 0
        is_typical = not any(chain.given or layer.is_behind(chain.slot) for _, chain in going)
        is_typical &= not layer.is_cold
        num_plans = layer.num_plans
        found = self.guess(layer, [chain for _, chain in going])
        for (proposal, chain), guesses in zip(going, found, strict=True):
            proposal.odds.expect(len(chain.tokens), chain.given, guesses)
            proposal.guessed = () if plan is _TRIAL else guesses
        num_steps = max(1, *map(len, found))
        if layer.num_plans == num_plans:
            price = self._costs.time_steps(len(asks), num_steps, self.clock() - started_s, is_typical)
        else:  # The time went into preparing a plan.
            price = prices.of_steps(num_steps)
        if plan is _TRIAL:
            self._trials.charge(price)
            return 0
        return num_steps

    def _plan(self, proposals: Sequence[Proposal], prices: Prices, is_ahead: bool) -> LayerPlan | None:
        def chance() -> float:
            return sum([proposal.odds.chance(ANY_LAYER_GUESS) for proposal in proposals]) / len(proposals)

        if self._options.spec_min_p is not None:
            return LayerPlan(self._max_guesses, 1.0, 0.0)
        now = hoped = chance()
        if self._trials.is_paying:
            # A resting layer learns slowly, so a few unlucky guesses must not stop one that gains a little.
            hoped += sum(proposal.odds.doubt(ANY_LAYER_GUESS) for proposal in proposals) / len(proposals) ** 1.5
        if self._pays(prices, min(hoped, 1)):
            self._trials.pays()
            return prices.layer_plan(now, self._max_guesses)
        if is_ahead or prices.layer_plan(1, self._max_guesses).gain < _LEAST_GAIN:
            return None
        if self._trials.begins():
            for proposal in proposals:
                proposal.odds.fade(ANY_LAYER_GUESS)
            now = chance()
        return _TRIAL if self._trials.goes_on(now) else None

    def _pays(self, prices: Prices, chance: float) -> bool:
        """Where rows are dear, the layer's surest guesses may pay though the average one does not."""
        return (
            prices.layer_plan(chance, self._max_guesses).gain >= _LEAST_GAIN
            or prices.choosy_gain(self._pooled.mix(chance)) >= _LEAST_GAIN
        )

    def _is_hopeless(self, ask: Ask) -> bool:
        return ask.is_ahead and self._options.spec_min_p is None and self._chance_of_assumed(ask) < _HOPELESS

    def _chain(self, ask: Ask, proposal: Proposal, plan: LayerPlan) -> Chain:
        odds, looked_up, min_p = proposal.odds, proposal.looked_up, self._options.spec_min_p
        limit = min(proposal.layer_limit, plan.depth + _EXTRA_STEPS + proposal.num_free)
        chain = ask.slot, ask.tokens, limit, ask.assumed, ask.sampling, ask.penalties(ask.tokens)
        if min_p is not None:
            return Chain(*chain, min_p=min_p)
        # A lookup that goes on from the first guess as reliably as the layer would saves the further steps.
        chance = odds.chance(ANY_LAYER_GUESS)
        is_continued = len(looked_up) > 1 and odds.chance(looked_up[1].kind) >= chance - _LOOKUP_LEEWAY
        return Chain(
            *chain,
            expected=looked_up[0].token if is_continued else -1,
            min_reach=plan.min_reach * chance**proposal.num_free,
            chances=[*map(odds.chance, LAYER_KINDS)],
        )

    def _conclude(self, ask: Ask, proposal: Proposal, merged: tuple[list[int], list[float]], count: int) -> Draft:
        (tokens, chances), count = merged, count + proposal.num_free
        if self._options.spec_min_p is not None:
            count = max(count, len(proposal.guessed))
        if not (tokens := tokens[:count]):
            return Draft()
        draft = Draft(tuple(tokens), self._chance_of_assumed(ask) * chances[0] if ask.assumed else chances[0])
        places = enumerate(tokens, len(ask.tokens) + len(ask.assumed))
        self._slots[ask.slot].chances = dict(zip(places, chances, strict=False))
        return draft

    def _chance_of_assumed(self, ask: Ask) -> float:
        chances = self._slots[ask.slot].chances
        return math.prod(chances.get(place, 0.5) for place in enumerate(ask.assumed, len(ask.tokens)))

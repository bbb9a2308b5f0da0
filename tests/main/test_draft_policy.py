"""The policy with learned prices, on paper: the real drafter, with a made-up draft layer, text and clock."""

import random
from bisect import bisect_left
from dataclasses import dataclass, replace
from statistics import mean, median

import pytest

from strata.main.drafting import Ask, Drafter, DraftOptions
from strata.main.drafting.costs import Costs
from strata.main.drafting.odds import LAYER_KINDS, Guess
from strata.measure.bench.scripted_drafter import scripted_guesses
from strata.worker.options import StageConfig

pytestmark = pytest.mark.quick

WIDTHS = 1, 2, 4, 6, 8, 16, 32, 64
PROMPT = 10


@dataclass(frozen=True)
class Machine:
    """A pass takes the time of the narrowest plan that holds it, and `row` for each row. `noise` is relative.

    The drafter sees more than that: with chance `stall` a pass or a run of the layer takes up to four plain passes
    longer, and the first of each width `preparing` of them. With an expert cache a row also has a `wait`.
    """

    plans: tuple[float, ...]
    row: float
    step: float
    noise: float
    stall: float = 0.01
    preparing: float = 0.0
    wait: float = 0.0

    def time(self, num_rows):
        return self.plans[bisect_left(WIDTHS, num_rows)] + self.row * num_rows + self.waiting(num_rows)

    def waiting(self, num_rows):
        return self.wait * num_rows**0.8


MACHINES = {
    "gpu": Machine((3.0, 3.4, 4.2, 5.3, 6.2, 9.5, 14, 17), 0.3, 0.2, 0.02),
    "gpu with a dear wide plan": Machine((3.0, 3.4, 4.2, 5.3, 6.2, 14, 27, 50), 0.3, 0.3, 0.02),
    # Flash-Next through a worker, fitted to measured passes of 1, about 4 and 8 rows. The wider plans are guesses.
    "h200": Machine((3.1, 3.15, 3.25, 4.0, 4.6, 6, 8, 10), 0.67, 0.2, 0.02),
    "h200 held to 12 GB": Machine((3.5, 3.55, 3.65, 4.4, 5, 6.4, 8.4, 10.4), 0.67, 0.3, 0.02, wait=4.5),
    "cpu": Machine((30, *[45] * 7), 15, 3, 0.08, preparing=5),
    "no gain from rows": Machine((0,) * 8, 10, 1, 0.05),
}
BUSY_CPU = Machine((3, *[3.3] * 7), 0.4, 0.3, 0.1, stall=0.2, preparing=30)


class Paper:
    """A drafter, and its draft layer and clock. Each step takes time, and so does catching up after a rest."""

    def __init__(self, machine, num_slots=1, seed=0, mtp=True, kind=LAYER_KINDS[3]):
        self._machine, self._rng, self._kind, self._num_slots = machine, random.Random(seed), kind, num_slots
        self._resting, self._prepared = set(), {("pass", 0)}
        self.is_behind, self.is_cold, self.now = self._resting.__contains__, False, 0.0
        stage = StageConfig(max_context=32768, num_slots=num_slots)
        self._drafter = Drafter(None, DraftOptions(mtp=mtp), None, stage, self)
        self._drafter.clock = lambda: self.now

    def decode(self, acceptance, length=256, num_words=10**6, period=None):
        """The speed against plain decoding, on a new text. The layer is right with `acceptance(position)`."""
        size = PROMPT + 8 * length + 8
        texts = [self._rng.choices(range(num_words), k=period or size) for _ in range(self._num_slots)]
        self._texts, self._acceptance = [(text * size)[:size] if period else text for text in texts], acceptance
        self.num_runs, self.counts, self._spent = 0, [], 0.0
        held = [text[:PROMPT] for text in self._texts]
        for slot in range(self._num_slots):
            self._drafter.reset(slot)
        while (num_tokens := sum(map(len, held)) / self._num_slots - PROMPT) < length:
            drafts = self._drafter.draft([Ask(slot, tokens, 7) for slot, tokens in enumerate(held)])
            for text, tokens, draft in zip(self._texts, held, drafts, strict=True):
                for token in (*draft.tokens, None):
                    tokens.append(text[len(tokens)])
                    if token != tokens[-1]:
                        break
            self.counts.append(sum(len(draft.tokens) for draft in drafts))
            num_rows = self._num_slots + self.counts[-1]
            # Some tokens miss far more often than others.
            wait = self._machine.waiting(num_rows)
            noise = wait and wait * (self._rng.lognormvariate(-0.125, 0.5) - 1)
            seconds = self._spend("pass", num_rows, self._machine.time(num_rows))
            self._drafter.timed(self._num_slots, num_rows, seconds + noise, wait + noise)
        return num_tokens * self._machine.time(self._num_slots) / self._spent

    @property
    def num_plans(self):
        return sum(work == "step" for work, _ in self._prepared) if self._machine.preparing else 0

    def restore(self, slot, checkpoint):
        self._resting.discard(slot)

    def rest(self, slot, tokens):
        self._resting.add(slot)

    def can_begin(self, slot, tokens):
        return True

    def run(self, chains):
        found = [[*scripted_guesses(self._guess, chain)] for chain in chains]
        num_rows = len(chains) + sum(self.counts[-1:]) + 7 * len(self._resting)
        self._spend("step", min(num_rows, 64), self._machine.step * (1 + max(map(len, found)) + len(self._resting)))
        self._resting.clear()
        self.num_runs += 1
        return found

    def _guess(self, slot, position):
        kind, chance = self._kind, self._acceptance(position)
        if kind is None:  # Half of the guesses are sure ones.
            side = self._rng.choice([-1, 1])
            kind, chance = LAYER_KINDS[3 + 2 * side], chance + 0.8 * side * min(chance, 1 - chance)
        return Guess(self._texts[slot][position] ^ (self._rng.random() >= chance), kind)

    def _spend(self, work, num_rows, seconds):
        """Returns what the clock says."""
        machine, rng, plan = self._machine, self._rng, (work, bisect_left(WIDTHS, num_rows))
        late = machine.preparing * (plan not in self._prepared) + 4 * rng.random() * (rng.random() < machine.stall)
        self._prepared.add(plan)
        self._spent += seconds
        seconds = seconds * rng.lognormvariate(0, machine.noise) + late * machine.time(self._num_slots)
        self.now += seconds
        return seconds


def always(rate):
    return lambda position: rate


def best_gain(machine, num_slots, acceptance):
    """Of the best fixed number of drafts."""

    def gain(count):
        time = machine.time(num_slots * (1 + count)) + machine.step * (1 + count) * bool(count)
        return sum(acceptance**n for n in range(1 + count)) * machine.time(num_slots) / time

    return max(map(gain, range(8)))


@pytest.mark.parametrize("num_slots", [1, 2, 4, 8])
@pytest.mark.parametrize("name", MACHINES)
def test_short_answers_lose_under_3_percent_at_any_acceptance_and_get_most_of_the_best_gain(name, num_slots):
    machine = MACHINES[name]
    for acceptance in (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1):
        speeds = [Paper(machine, num_slots, seed).decode(always(acceptance)) for seed in range(3)]
        assert sum(speeds) / 3 >= max(0.97, 0.8 * best_gain(machine, num_slots, acceptance)), acceptance


@pytest.mark.parametrize("name", MACHINES)
def test_lookups_that_mislead_lose_under_3_percent(name):
    for num_slots in (1, 4):
        for num_words in (2, 3, 8):
            assert Paper(MACHINES[name], num_slots, mtp=False).decode(None, 512, num_words) >= 0.97


def test_a_layer_that_does_not_pay_is_tried_rarely_and_resumes_when_the_text_changes():
    paper = Paper(MACHINES["gpu"])
    assert paper.decode(always(0), 2000) > 0.99 and paper.num_runs < 25
    assert Paper(MACHINES["gpu"]).decode(lambda position: 0.9 * (position > 500), 2000) > 1.2


@pytest.mark.parametrize("machine", [BUSY_CPU, replace(BUSY_CPU, stall=0, preparing=1)], ids=["busy", "preparing"])
def test_stalls_and_first_passes_do_not_stop_drafts_that_plainly_pay(machine):
    copying, guessing = [], []
    for seed in range(20):
        lookups, layer = Paper(machine, seed=seed, mtp=False), Paper(machine, seed=seed)
        lookups.decode(None, 40, num_words=3)
        copying.append(lookups.decode(None, 120, period=3))
        guessing.append(layer.decode(always(0.8)))
    assert min(copying) > 2 and mean(guessing) > 0.9 * best_gain(machine, 1, 0.8)


def test_stalls_of_the_first_plain_passes_do_not_make_drafts_look_cheap_for_long():
    costs = Costs(0)
    for window in range(40):
        num_rows = 1 if costs.begin_window(1) else 3
        costs.expect_gain(1, 2)
        costs.time_pass(1, num_rows, 3 if window < 3 else num_rows)
    assert costs.prices(1).of_pass(2) == 3


def test_one_stall_is_not_borne_out_by_the_plain_passes_on_both_sides_of_it():
    costs = Costs(0)
    for num_rows, seconds in ((1, 1), (1, 1), (4, 4), (1, 1)):
        costs.time_pass(1, num_rows, seconds)
    assert costs.prices(1).best_count([0.7] * 3)[0] == 3


def test_a_text_that_the_layer_foresees_gains_after_a_long_one_that_it_did_not():
    for seed in range(10):
        paper = Paper(MACHINES["gpu"], seed=seed)
        paper.decode(always(0), 700)
        assert paper.decode(always(0.9)) > 1.4


@pytest.mark.parametrize("num_slots", [1, 8])
def test_a_stream_of_short_requests_loses_under_1_percent_to_trials(num_slots):
    paper = Paper(MACHINES["h200"], num_slots)
    assert mean([paper.decode(always(0.1), 18) for _ in range(50)][5:]) > 0.99


@pytest.mark.parametrize("name", MACHINES)
def test_a_layer_that_is_always_wrong_is_soon_given_up(name):
    paper = Paper(MACHINES[name], 2, kind=LAYER_KINDS[-1])
    paper.decode(always(0), 48)
    assert sum(paper.counts) < 24


def test_an_h200_at_70_percent_gets_its_best_widths():
    machine = MACHINES["h200"]
    paper = Paper(machine, kind=LAYER_KINDS[-1])
    assert paper.decode(always(0.7), 2000) > 0.95 * best_gain(machine, 1, 0.7)
    assert median(paper.counts) in (2, 3)


def test_beside_a_small_expert_cache_every_answer_gains_where_drafts_pay():
    machine = MACHINES["h200 held to 12 GB"]
    speeds = [Paper(machine, seed=seed).decode(always(0.85), 512) for seed in range(20)]
    assert min(speeds) > 1.08 and mean(speeds) > 0.93 * best_gain(machine, 1, 0.85)


@pytest.mark.parametrize("num_slots", [1, 4])
@pytest.mark.parametrize("name", MACHINES)
def test_guesses_of_mixed_confidence_lose_under_3_percent(name, num_slots):
    for acceptance in (0.2, 0.4, 0.6, 0.8):
        speeds = [Paper(MACHINES[name], num_slots, seed, kind=None).decode(always(acceptance)) for seed in range(8)]
        assert mean(speeds) >= 0.97, acceptance


def test_sure_guesses_are_sent_where_the_average_one_does_not_pay():
    machine = replace(MACHINES["h200 held to 12 GB"], row=1.5, step=0.2)
    speeds = [Paper(machine, seed=seed, kind=None).decode(always(0.5), 1000) for seed in range(10)]
    assert best_gain(machine, 1, 0.5) == 1 and mean(speeds) > 1.08


def test_a_wrong_first_guess_does_not_stop_a_layer_that_gains_a_little():
    paper = Paper(MACHINES["h200 held to 12 GB"])
    paper.decode(lambda position: position != PROMPT + 3, 16)
    # The first three windows and the eighth go without drafts.
    assert paper.num_runs == len(paper.counts) - 4 > 5


def test_a_pass_whose_experts_rejected_drafts_have_fetched_does_not_make_drafts_look_dear():
    costs = Costs(0)
    for window in range(40):
        num_rows = 1 if costs.begin_window(1) else 2
        wait_s = 0 if window == 15 else num_rows**0.85
        costs.expect_gain(1, 2)
        costs.time_pass(1, num_rows, 0.9 + 0.1 * num_rows + wait_s, wait_s)
    assert costs.prices(1).of_pass(1) == pytest.approx((1.1 + 2**0.85) / 2, abs=0.04)


def test_a_rows_price_is_found_through_drift_and_stalls():
    costs, rng = Costs(0), random.Random(0)
    for index in range(200):
        num_rows = rng.randint(1, 8)
        costs.time_pass(1, num_rows, (1 + index / 100) * (1 + 0.4 * (num_rows - 1)) * (50 if index % 11 == 0 else 1))
    prices = costs.prices(1)
    assert [(prices.of_pass(n) - 1) / n for n in range(1, 8)] == pytest.approx([0.4] * 7, abs=0.03)


def test_a_price_that_stopped_all_drafts_lapses():
    costs = Costs(0)
    for num_rows in [1, 2] * 20:
        costs.time_pass(1, num_rows, num_rows)
    assert costs.prices(1).best_count([0.99])[0] == 0
    for _ in range(1030):
        costs.begin_window(1)
        costs.time_pass(1, 1, 1)
    assert costs.prices(1).best_count([0.5])[0] == 1

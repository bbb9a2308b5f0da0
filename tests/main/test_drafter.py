"""The policy, against texts and costs that the tests make up."""

from dataclasses import dataclass

import numpy as np
import pytest

from strata.device.device import room
from strata.errors import StrataError
from strata.main.drafting import Ask, Draft, Drafter, DraftOptions
from strata.main.drafting.odds import LAYER_KINDS, Guess
from strata.main.head import Head
from strata.main.sampler import SamplingOptions
from strata.measure.bench.scripted_drafter import ScriptedDrafter
from strata.model.blocks.race import PENALTY
from strata.model.model import Model
from strata.model.synth.presets import synthetic_model
from strata.worker.options import StageConfig
from tests.support.drafts import head_bytes
from tests.support.forms import FORMS, opened

MODEL, STAGE = Model(synthetic_model("flash-tiny,mtp=1")), StageConfig(max_context=1024, num_slots=2)
ROWS = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
FRESH = np.random.default_rng(1).integers(512, size=1024).tolist()


@pytest.fixture(scope="module")
def loaded():
    with opened(FORMS[0]) as device:
        yield Drafter(MODEL, DraftOptions(), Head(MODEL, device, num_slots=2), STAGE)


@dataclass
class Run:
    drafts: list[int]
    num_guesses: int
    speed: float
    drafter: Drafter


def decode(drafter, options, text, start=10, accuracy=0.0, row_cost=0.25):
    """Have the model write `text`, with a draft layer that is right so often. A plain token takes one unit of time."""
    generator, guesses = np.random.default_rng(2), []

    def script(slot, position):
        guesses.append(position)
        return Guess(text[position] ^ int(generator.random() >= accuracy), LAYER_KINDS[-1])

    drafter = ScriptedDrafter(drafter, options, script)
    drafter.reset(0)
    tokens, drafts, time = text[: start + 1], [], 0.0
    drafter.feed(0, tokens, 0, ROWS[:start])
    while len(tokens) < len(text):
        position = len(tokens) - 1
        (draft,) = drafter.draft([Ask(0, tokens, len(text) - len(tokens) - 1)])
        count = next((n for n, token in enumerate(draft.tokens) if token != text[position + 1 + n]), len(draft.tokens))
        tokens += text[position + 1 : position + 2 + count]
        drafter.feed(0, tokens, position, ROWS[position : position + 1 + count])
        drafts.append(len(draft.tokens))
        cost = 1 + row_cost * len(draft.tokens)
        drafter.timed(1, 1 + len(draft.tokens), 1000 * cost * generator.uniform(0.97, 1.03))
        time += cost
    return Run(drafts, len(guesses), (len(text) - start - 1) / time, drafter)


def test_plain_decoding_drafts_nothing_and_wants_one_row(loaded):
    run = decode(loaded, DraftOptions(spec=0, mtp=True), FRESH[:20] * 3, accuracy=1)
    assert (set(run.drafts), run.num_guesses, run.drafter.max_drafts, run.drafter.first_wanted(100)) == ({0}, 0, 0, 99)


@pytest.mark.parametrize(("spec", "longest"), [(2, 3), (4, 5), (8, 7), (None, 7)])
def test_lookups_fill_their_windows_on_a_copy(loaded, spec, longest):
    run = decode(loaded, DraftOptions(spec=spec, mtp=False), FRESH[:200] * 2, start=200)
    assert np.median(run.drafts) == max(run.drafts) == longest == run.drafter.max_drafts


def test_lookups_stop_where_repeats_lead_nowhere(loaded):
    text = [token for other in FRESH[:250] for token in (1, 2, 3, other)]
    assert decode(loaded, DraftOptions(spec=2, suffix_draft=0), text).speed == 1
    misleading = np.random.default_rng(3).integers(8, size=1000).tolist()
    assert decode(loaded, DraftOptions(spec=2), misleading).speed > 0.97


def test_the_draft_layer_goes_further_the_more_often_it_is_right(loaded):
    options = DraftOptions(spec=8, mtp=True, suffix_draft=0)
    never, often, always = (decode(loaded, options, FRESH[:300], accuracy=each) for each in (0, 0.7, 1))
    assert not any(never.drafts[100:]) and never.num_guesses < 80
    assert 1.5 < np.mean(often.drafts) < 4 and often.speed > 1.3
    assert np.median(always.drafts) == 7


def test_dear_rows_are_learned_unless_spec_asks_for_repeatable_counts(loaded):
    def drafts(spec, row_cost):
        options = DraftOptions(spec=spec, mtp=True, suffix_draft=0)
        return decode(loaded, options, FRESH[:300], accuracy=0.7, row_cost=row_cost).drafts

    assert np.mean(drafts(None, 0.9)[30:]) < 0.3 < 3 < np.mean(drafts(None, 0.05)[30:])
    assert drafts(4, 0.9) == drafts(4, 0.05)


def test_a_layer_with_an_expert_cache_is_cold_on_a_new_text_and_after_a_rest(loaded, monkeypatch):
    layer, options = loaded.loaded_layer, DraftOptions(spec=2, mtp=True, spec_min_p=0)
    decode(loaded, options, FRESH[:20])
    assert not layer.is_cold
    monkeypatch.setattr(layer._layout, "has_cache", True)
    assert layer.is_cold
    decode(loaded, options, FRESH[:40])
    assert not layer.is_cold
    layer.rest(0, FRESH[:40])
    assert layer.is_cold


def test_min_p_replaces_the_policy(loaded):
    assert set(decode(loaded, DraftOptions(spec=4, mtp=True, spec_min_p=0), FRESH[:60]).drafts[:-3]) == {3}
    tokens = FRESH[:11]
    for min_p, count in ((0.001, 3), (0.999, 0)):
        drafter = ScriptedDrafter(loaded, DraftOptions(spec=4, mtp=True, spec_min_p=min_p))
        drafter.reset(0)
        drafter.feed(0, tokens, 0, ROWS[:10])
        assert len(drafter.draft([Ask(0, tokens, 7)])[0].tokens) == count


def test_a_lookup_that_the_layer_agrees_with_saves_its_steps_and_goes_further(loaded):
    run = decode(loaded, DraftOptions(spec=4, mtp=True), FRESH[:200] * 2, start=240, accuracy=1)
    assert np.median(run.drafts) == 5 and run.num_guesses <= len(run.drafts)


def test_a_bet_goes_on_from_the_window_in_flight_beside_another_slots_window(loaded):
    def start(spec):
        drafter = ScriptedDrafter(loaded, DraftOptions(spec=spec, mtp=True, spec_min_p=0, suffix_draft=0))
        for slot in (0, 1):
            drafter.reset(slot)
            drafter.feed(slot, tokens, 0, ROWS[:10])
        return drafter

    tokens = FRESH[:11]
    (chain,) = start(8).draft([Ask(0, tokens, 7)])
    drafter = start(4)
    (window,) = drafter.draft([Ask(0, tokens, 7)])
    bet, other = drafter.draft([Ask(0, tokens, 8, window.tokens, is_ahead=True), Ask(1, tokens, 2)])
    assert (window.tokens, bet.tokens, other.tokens) == (chain.tokens[:3], chain.tokens[3:], chain.tokens[:2])
    assert 0 < bet.chance < window.chance < 1


def test_the_layer_draws_with_the_requests_sampling_and_penalties(loaded):
    drafter = ScriptedDrafter(loaded, DraftOptions(spec=3, mtp=True, spec_min_p=0))
    drafter.reset(0)
    drafter.feed(0, FRESH, 0, ROWS[:10])

    def first(**request):
        return drafter.draft([Ask(0, FRESH[:11], 7, **request)])[0].tokens[0]

    banned = np.array([(first(), 1, -1e9)], PENALTY)
    assert first(penalties=lambda tokens: banned) != first()
    assert len({first(sampling=SamplingOptions(temperature=100, seed=seed)) for seed in range(8)}) > 3


def test_a_damaged_layer_drafts_nothing(loaded):
    drafter = ScriptedDrafter(loaded, DraftOptions(spec=4, mtp=True, spec_min_p=0))
    drafter.reset(0)
    drafter.feed(0, FRESH, 0, ROWS[:10] * np.nan)
    assert drafter.draft([Ask(0, FRESH[:11], 7)]) == [Draft()]


def test_a_bet_on_a_long_copy_is_a_good_one(loaded):
    drafter = ScriptedDrafter(loaded, DraftOptions(spec=2))
    tokens = FRESH[:100] + FRESH[:40]
    (window,) = drafter.draft([Ask(0, tokens, 7)])
    (bet,) = drafter.draft([Ask(0, tokens, 8, window.tokens, is_ahead=True)])
    assert [*window.tokens, *bet.tokens] == FRESH[40:47] and bet.chance > 0.7


def test_drafts_stop_at_the_end_of_the_context(loaded):
    drafter = ScriptedDrafter(loaded, DraftOptions(spec=8, mtp=True, spec_min_p=0))
    drafter.reset(0)
    drafter.feed(0, FRESH, 0, ROWS[:1021])
    assert len(drafter.draft([Ask(0, FRESH[:1022], 7)])[0].tokens) == 2
    assert drafter.draft([Ask(0, FRESH[:1022], 8, FRESH[1022:], is_ahead=True)]) == [Draft()]


def test_only_the_rows_within_the_window_are_wanted(loaded):
    drafter = ScriptedDrafter(loaded, DraftOptions())
    assert [drafter.first_wanted(length) for length in (1000, 40000)] == [0, 40000 - 32768]


def test_memory_is_foretold():
    buffers = set()
    with opened(FORMS[0]) as device:
        load, device.prepare = device.load, lambda launches: None
        device.load = lambda given: buffers.update(given) or load(given)
        Drafter(MODEL, DraftOptions(), Head(MODEL, device, num_slots=2), STAGE)
    assert sum(map(room, buffers)) == head_bytes(MODEL, device.target, STAGE, DraftOptions())


@pytest.mark.parametrize("options", [{"spec": 9}, {"spec_min_p": 1.5}, {"spec_min_p": np.nan}, {"suffix_draft": -1}])
def test_options_out_of_range_are_refused(options):
    with pytest.raises(StrataError, match="number from 0 to"):
        DraftOptions(**options)

"""However the engine runs a request, on real workers, it gives the tokens, log-probabilities and state of a plain run.

STRATA_TEST_SEEDS sets how many random mixes each chain of stages gets.
"""

import json
import os
import random
from dataclasses import replace

import numpy as np
import pytest

from strata.main.api.metrics import Metrics
from strata.main.decoding import DecodingOptions
from strata.main.drafting import Drafter, DraftOptions
from strata.main.engine import Engine
from strata.main.placement import Placement
from strata.main.request import Finished, GenerationFailed, Reading, Request, Token
from strata.main.sampler import SamplingOptions
from strata.main.scheduling import inputs
from strata.main.scheduling.speculation import Speculation
from strata.main.tokenizer import Tokenizer
from strata.model.model import open_model
from strata.worker.stage import StageOptions
from tests.support.forms import DEVICE, GPU_FORM, keep_few_widths
from tests.support.gguf_bytes import fixture_path
from tests.support.guard_pages import guard_buffers
from tests.support.paper_model import ScriptedDrafter

# The indexer leaves positions out once there are more than its budget of 32.
MODEL = "synth:flash-tiny,mtp=1,top_k=32"
MAX_CONTEXT = 320
INDEXER_BLOCK = 4
NUM_SEEDS = int(os.environ.get("STRATA_TEST_SEEDS", 9))
GREEDY = SamplingOptions(temperature=0)
SAMPLED = SamplingOptions(top_k=20, repeat_penalty=1.2, presence_penalty=0.5, penalty_window=-1, seed=7)
# Each chain's placement, and its slots.
CHAINS = {
    1: ({"num_local_workers": 1}, 4),
    2: ({"num_local_workers": 1, "layer_split": (3,)}, 2),
    3: ({"num_local_workers": 3}, 3),
}


def text(length, seed=0):
    return random.Random(seed).choices(range(100), k=length)


def request(prompt, max_tokens=20, sampling=SAMPLED, **options):
    return Request(prompt, max_tokens, sampling, num_logprobs=2, hash_state=True, **options)


def outcome(generation):
    events = list(generation)
    return [event for event in events if isinstance(event, Token)], events[-1]


class Plain:
    """One stage, one slot, one row at a time."""

    def __init__(self, engine):
        self._engine, self._outcomes, self._texts = engine, {}, []

    def outcome(self, asked):
        key = asked.prompt, asked.max_tokens, asked.sampling, asked.stop_ids, type(asked.constraint)
        if key not in self._outcomes:
            constraint = asked.constraint and type(asked.constraint)()
            plain = replace(asked, reuse=False, draft=False, constraint=constraint)
            self._outcomes[key] = tokens, _ = outcome(self._engine.submit(plain))
            self._texts.append([*asked.prompt, *(token.id for token in tokens)])
        return self._outcomes[key]

    def ids(self, asked):
        return [token.id for token in self.outcome(asked)[0]]

    def foresee(self, tokens, count):
        known = max((each for each in self._texts if each[: len(tokens)] == tokens), key=len, default=[])
        return [*known[len(tokens) :], *[0] * count][:count]


class Rig:
    def __init__(self, engine, plain):
        self.engine, self.plain = engine, plain
        self._own_drafter = engine.drafter

    def tune(self, drafts, mode=0, prefill=512, every=8192):
        """`drafts` is options for the engine's own drafter, or a window's rows and where its drafts are wrong."""
        if isinstance(drafts, DraftOptions):
            own = self._own_drafter
            drafter = Drafter(own.model, drafts, own.head, own.stage, own.loaded_layer)
        else:
            drafter = ScriptedDrafter(max(drafts[0] - 1, 0), drafts[1], self.plain.foresee)
        self.engine.reconfigure(DecodingOptions(mode, checkpoint_every=every), drafter)
        with self.engine._exclusive() as scheduler:
            scheduler.batcher.prefill, scheduler.batcher.speculation = prefill, Reckless()

    def empty_prefix_cache(self):
        with self.engine._exclusive() as scheduler:
            scheduler.interrupt()
            scheduler.kv_cache.lose([stage.info for stage in self.engine.pipeline.stages], keeps_checkpoints=False)

    def check(self, asked, generation=None):
        expected, expected_end = self.plain.outcome(asked)
        tokens, end = outcome(generation or self.engine.submit(asked))
        if end.reason == "cancelled":
            assert tokens == expected[: len(tokens)]
        else:
            assert (tokens, end.reason, end.state_hash) == (expected, expected_end.reason, expected_end.state_hash)
            assert len(tokens) == 1 + end.windows + end.accepted
        return end

    def bets(self, asked):
        """How many bets the request made, and how many it won."""
        before = self.engine.status().totals
        self.check(asked)
        after = self.engine.status().totals
        return after.bets - before.bets, after.bets_won - before.bets_won


class Reckless(Speculation):
    def accepts(self, chance, stage_s):
        return chance > 0


def open_engine(drafting, num_slots=1, max_context=MAX_CONTEXT, model=MODEL, **placement):
    stage = StageOptions(max_context=max_context, num_slots=num_slots, cache_tokens=0)
    return Engine(open_model(model), Placement(DEVICE, stage=stage, **placement), drafting=drafting)


@pytest.fixture(scope="module")
def plain():
    with open_engine(DraftOptions(spec=0), num_local_workers=0) as engine:
        yield Plain(engine)


@pytest.fixture(scope="module", params=CHAINS, ids="{}-stages".format)
def rig(request, plain):
    placement, num_slots = CHAINS[request.param]
    with open_engine(DraftOptions(mtp=True), num_slots, **placement) as engine:
        assert len(engine.status().stages) == request.param
        yield Rig(engine, plain)
        assert engine.status().totals.recoveries == 0


def is_split(rig):
    return len(rig.engine.pipeline.stages) > 1


@pytest.mark.parametrize("seed", range(NUM_SEEDS))
def test_a_random_mix(rig, seed):
    check_a_random_mix(rig, seed)


@pytest.mark.parametrize("seed", range(max(NUM_SEEDS // 3, 1)))
def test_a_random_mix_on_a_gpu_with_an_expert_cache(plain, seed, monkeypatch):
    """The sizes are 15, 5 and none of each layer's 24 experts. The draft layer gets a quarter of its own."""
    keep_few_widths(monkeypatch)
    if DEVICE == "cpu":
        guard_buffers(monkeypatch)
    mib = (3, 1, 0)[seed % 3]
    stage = StageOptions(MAX_CONTEXT, 3, 61, cache_tokens=0, expert_cache_mib=mib)
    placement, drafting = Placement(GPU_FORM, None, 0, stage=stage), DraftOptions(mtp=True, cached_share=0.25)
    with Engine(open_model(MODEL), placement, drafting=drafting) as engine:
        check_a_random_mix(Rig(engine, plain), seed)
        totals, sample = engine.status().totals, Metrics(engine.status).registry.get_sample_value
        assert sample("strata_expert_misses_total") >= totals.expert_misses > 0
        assert sample("strata_expert_hit_ratio") == pytest.approx(totals.expert_hit_rate, abs=0.02)
    assert totals.expert_bytes and 0 <= totals.expert_hit_rate < 1 and bool(totals.expert_hits) == bool(mib)


def check_a_random_mix(rig, seed):
    rng, spec = random.Random(seed), seed % 9
    asked, texts = [], [text(12, seed) * 4]
    for _ in range(5):
        earlier = rng.choice(texts)
        prompt = earlier[: rng.choice([None, rng.randint(1, len(earlier))])] + text(
            rng.choice([0, 5, 70]), rng.random()
        )
        sampling = rng.choice([GREEDY, replace(SAMPLED, seed=rng.randrange(99))])
        options = {"stop_ids": text(3, rng.random()), "boundaries": [rng.randrange(len(prompt))]}
        asked.append(request(prompt[: MAX_CONTEXT - 5], rng.randint(1, 24), sampling, **options))
        texts.append([*asked[-1].prompt, *rig.plain.ids(asked[-1])])

    # Each chain meets the same requests with other settings.
    turn = seed + len(rig.engine.pipeline.stages)
    rng.seed(turn)
    drafts = [
        (spec, lambda position: hash((seed, position)) % 5 == 0),
        DraftOptions(spec, suffix_draft=1),
        DraftOptions(spec, spec_min_p=0, mtp=True, suffix_draft=0),
        DraftOptions(spec, mtp=True, suffix_draft=2),
    ][turn % 4]
    rig.tune(drafts, turn % 3, rng.choice([5, 16, 61, 512]), rng.choice([32, 8192]))
    while asked:
        count = rng.randint(1, 4)
        together, asked = [(each, rig.engine.submit(each)) for each in asked[:count]], asked[count:]
        with rig.engine.submit(request(rng.choice(texts)[:200], 100)) as abandoned:
            for _ in zip(range(rng.choice([0, 2, 12])), abandoned, strict=False):
                pass
        for each, generation in together:
            rig.check(each, generation)


@pytest.mark.parametrize("seed", range(max(NUM_SEEDS // 4, 1)))
def test_requests_that_outgrow_the_pool_are_preempted_and_resume(rig, seed):
    rng, before = random.Random(seed), rig.engine.status()
    asked = [request(text(rng.randint(90, 105), rng.random()), 110, reuse=seed % 2 == 0) for _ in range(3)]
    for each in asked:
        rig.plain.outcome(each)
    rig.tune(DraftOptions(4, mtp=True, spec_min_p=0), seed % 3, rng.choice([16, 512]), 32)
    with rig.engine._exclusive():  # So they start together.
        generations = [*map(rig.engine.submit, asked)]
    for each, generation in zip(asked, generations, strict=True):
        rig.check(each, generation)
    assert rig.engine.status().totals.preemptions > before.totals.preemptions


@pytest.mark.parametrize("rows", [1, 2, 8])
@pytest.mark.parametrize("is_wrong", [False, True], ids=["won", "lost"])
def test_bets_all_won_or_all_lost(rig, rows, is_wrong):
    rig.tune((max(rows, 2), lambda position: is_wrong), mode=2)
    if rows == 1:
        drafter, draft = rig.engine.drafter, rig.engine.drafter.draft
        drafter.draft = lambda asks: draft([ask._replace(limit=int(ask.is_ahead)) for ask in asks])
    num_bets, num_won = rig.bets(request(text(30), 26))
    assert (num_bets >= 3) == is_split(rig) and num_won == (0 if is_wrong else num_bets)


@pytest.mark.parametrize("mode", [0, 2])
@pytest.mark.parametrize("reason", ["stop", "length"])
def test_an_end_inside_an_accepted_draft_and_another_turn(rig, mode, reason):
    prompt = text(21, f"{mode} {reason}")
    ids = rig.plain.ids(request(prompt))
    count = next(count for count in (11, 12, 13) if ids[count - 1] not in ids[: count - 1])
    rig.tune((8, lambda position: False), mode)
    first = request(prompt, 20, stop_ids=[ids[count - 1]]) if reason == "stop" else request(prompt, count)
    end = rig.check(first)
    assert (end.reason, end.num_generated, end.windows) == (reason, count, 2)
    assert rig.check(request([*prompt, *ids[:count], *text(6)], 10)).num_cached == len(prompt) + count - 1


def test_prompts_that_part_between_checkpoints(rig):
    rig.tune(DraftOptions(4, spec_min_p=0, mtp=True), every=50)
    rig.empty_prefix_cache()
    shared = text(123, "shared")
    assert rig.check(request(shared + text(40, "b"), 6)).num_cached == 0
    end = rig.check(request(shared + text(40, "c"), 6))
    assert end.num_cached == 100 and end.drafted >= end.windows


def test_the_last_position_and_then_a_short_request_in_the_same_slot(rig):
    for is_wrong in (False, True):
        rig.tune((8, lambda position, is_wrong=is_wrong: is_wrong), mode=2)
        assert rig.check(request(text(MAX_CONTEXT - 13), 99)).num_generated == 13
    assert rig.check(request(text(MAX_CONTEXT - 1), 99)).num_generated == 1
    assert rig.check(request(text(2, "short"), 6)).num_cached == 0


@pytest.mark.parametrize("mode", [0, 2])
def test_a_rejection_that_reopens_a_finished_indexer_block(rig, mode):
    rig.tune((8, lambda position: position % INDEXER_BLOCK == INDEXER_BLOCK - 1), mode)
    end = rig.check(request(text(200), 25))
    assert end.accepted < end.drafted - 2 * INDEXER_BLOCK and end.accepted > 10


class Alternating:
    """Allows even and odd tokens by turns."""

    def __init__(self):
        self.parity = 0

    def allowed(self):
        return np.arange(open_model(MODEL).geometry.vocab_size) % 2 == self.parity

    def advance(self, token):
        assert token % 2 == self.parity
        self.parity ^= 1


def test_a_constraint_holds_with_drafts_and_bets(rig):
    asked = request(text(9), 12, constraint=Alternating())
    assert [token % 2 for token in rig.plain.ids(asked)] == [0, 1] * 6
    rig.tune((4, lambda position: position % 7 == 0), mode=2)
    assert rig.check(asked).accepted > 3


def test_logits_that_are_not_finite_fail_one_request_and_drop_its_state(rig, monkeypatch):
    healthy, sick = request(text(20, "healthy"), 60), request([*text(70, "sick"), 101, *text(9)])
    rig.plain.outcome(healthy), rig.plain.outcome(sick)
    rig.tune(DraftOptions(4, spec_min_p=0, mtp=True))
    embed = inputs.embed
    with monkeypatch.context() as patch:

        def poisoned(model, tokens, out):
            rows = embed(model, tokens, out)
            rows[[n for n in range(2, len(tokens)) if tuple(tokens[n - 2 : n + 1]) == sick.prompt[68:71]]] = np.nan
            return rows

        patch.setattr(inputs, "embed", poisoned)
        running, failing = rig.engine.submit(healthy), rig.engine.submit(sick)
        with pytest.raises(GenerationFailed, match="not finite"):
            list(failing)
        rig.check(healthy, running)
    assert rig.check(sick).num_cached == 0


def test_the_second_turn_of_a_long_conversation_reads_only_its_new_tokens():
    with open_engine(
        DraftOptions(mtp=True), max_context=8400, model=f"{MODEL},context=8400", num_local_workers=1
    ) as engine:
        prompt = text(8192)
        tokens, _ = outcome(engine.submit(request(prompt, 8, boundaries=[0, 8189])))
        outcome(engine.submit(request(text(150, "unrelated"), 8)))
        before = engine.status().totals.prompt_tokens
        first, *_, end = engine.submit(request([*prompt, *(token.id for token in tokens), *text(30)], 8))
        # The first answer's last token had been picked but not read.
        assert first == Reading(8199, 8199, 8230) and isinstance(end, Finished) and end.num_cached == 8199
        assert engine.status().totals.prompt_tokens - before == 31


def test_a_trained_draft_layer_gives_the_same_counts_on_any_split():
    model, sidecar = (
        fixture_path(f"qwen4exp-trained/{n}.gguf") for n in ("qwen4exp-trained-Q4_K_M", "mtp-qwen4exp-trained-Q8_0")
    )
    prompts = json.loads(fixture_path("qwen4exp-trained/prompts.json").read_text())
    results = []
    for placement in ({"num_local_workers": 0}, {"num_local_workers": 1, "layer_split": (3,)}):
        with open_engine(DraftOptions(4, mtp=sidecar), 1, 1024, str(model), **placement) as engine:
            stop_ids = Tokenizer(engine.model.file.metadata).stop_ids
            outcomes = [outcome(engine.submit(request(p["tokens"], 128, GREEDY, stop_ids=stop_ids))) for p in prompts]
        results.append([(tokens, end.state_hash, end.windows, end.drafted, end.accepted) for tokens, end in outcomes])
    assert results[0] == results[1]
    tokens_per_window = sum(end.num_generated - 1 for _, end in outcomes) / sum(end.windows for _, end in outcomes)
    print(f"{tokens_per_window:.2f} tokens a window")
    assert tokens_per_window >= 3.2

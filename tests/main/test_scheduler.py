import random
from collections import Counter

import pytest

from strata.main.decoding import DecodingOptions
from strata.main.request import Scored
from strata.main.scheduling.picking import BadLogits
from strata.main.scheduling.speculation import Speculation
from tests.support.paper_model import (
    POISON,
    VOCAB_SIZE,
    PaperEngine,
    ScriptedDrafter,
    checksum,
    continuation,
    tokens_of,
)

pytestmark = pytest.mark.quick

BETTING = DecodingOptions(pipeline_windows=2)


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def expected(answer):
    request = answer.request
    tokens = continuation(request.prompt, answer.max_length - len(request.prompt))
    return tokens[: next((n + 1 for n, token in enumerate(tokens) if token in request.stop_ids), None)]


def mixed_run(seed):
    rng = random.Random(seed)
    miss = rng.choice([0, 0.1, 0.5, 1])
    engine = PaperEngine(
        rng.randint(1, 4),
        ScriptedDrafter(rng.randint(0, 7), lambda position: rng.random() < miss),
        DecodingOptions(rng.choice([0, 1, 2, 2]), checkpoint_every=rng.choice([16, 100, 8192])),
        max_context=rng.choice([70, 256, 256]),
        num_slots=rng.choice([1, 2, 2, 5]),
        prefill=rng.choice([1, 7, 64, 512]),
        num_checkpoints=rng.choice([0, 1, 2, 8]),
        cache_tokens=rng.choice([0, 0, 200]),
    )
    answers = []
    for _ in range(12):
        earlier = rng.choice(answers).tokens if answers and rng.random() < 0.7 else []
        prompt = earlier[: rng.choice([None, rng.randint(0, len(earlier))])]
        prompt += [POISON] * (rng.random() < 0.03) + text(rng.choice([0, 3, 40, 150]) or not prompt, rng.random())
        prompt = prompt[: engine.options.max_context - rng.choice([1, 9, 30])]
        options = {name: rng.random() < 0.8 for name in ("reuse", "draft", "hash_state")}
        options |= {"stop_ids": text(rng.randint(0, 2), rng.random()), "boundaries": rng.sample(range(200), 3)}
        answers.append(engine.submit(prompt, rng.choice([rng.randint(1, 40), 120]), **options))
        for _ in range(rng.choice([0, 3, 15, 60])):
            engine.tick()
            if rng.random() < 0.02:
                rng.choice(answers[-3:]).generation.cancel()
            if rng.random() < 0.01:
                engine.lose(keeps_checkpoints=rng.random() < 0.5)
    engine.finish()
    return engine, answers


def test_any_mix_of_work_and_losses_gives_the_plain_answers():
    seen = Counter()
    for seed in range(150):
        engine, answers = mixed_run(seed)
        assert sorted(map(id, engine.scheduler.ended)) == sorted(map(id, answers)), seed
        assert engine.slots.checkpoints == {held.id: held.length for held in engine.scheduler.kv_cache.prefix_cache}, (
            seed
        )
        for answer in answers:
            tokens = tokens_of(answer.outputs)
            seen[answer.end if isinstance(answer.end, str) else "failed"] += 1
            if answer.end == "cancelled":
                assert tokens == expected(answer)[: len(tokens)], seed
            elif POISON in answer.request.prompt:
                assert isinstance(answer.end, BadLogits), seed
            else:
                assert tokens == expected(answer), seed
                assert len(tokens) == 1 + answer.num_windows + answer.num_accepted, seed
                assert answer.state_hash == (checksum(answer.tokens[:-1]) if answer.request.hash_state else None), seed
        totals = engine.scheduler.totals
        seen.update(hits=totals.cache_hits, won=totals.bets_won, lost=totals.bets - totals.bets_won)
        seen.update(preempted=totals.preemptions)
    kinds = "stop", "length", "cancelled", "failed", "hits", "won", "lost", "preempted"
    assert min(seen[kind] for kind in kinds) > 25, seen


def test_one_request_may_fill_the_pool_while_the_others_wait_in_order():
    engine = PaperEngine(num_slots=4, max_context=4096, cache_tokens=0)
    answers = [engine.submit(text(length, length), 96) for length in (4000, 3000, 10)]
    while not answers[0].end:
        assert not (answers[1].num_sent or answers[2].num_sent)
        engine.tick()
    engine.finish()
    assert [tokens_of(answer.outputs) for answer in answers] == [*map(expected, answers)]
    assert len(answers[0].tokens) == 4096 and engine.scheduler.totals.preemptions == 0


def test_requests_that_share_a_prefix_count_its_pages_once():
    engine, system = PaperEngine(num_slots=4, max_context=4096, cache_tokens=0), text(3000)
    answers = [engine.submit(system + text(20, seed), 50, boundaries=[3000]) for seed in range(4)]
    engine.finish()
    assert [answer.num_cached for answer in answers] == [0, 3000, 3000, 3000]
    assert max(len(step.items) for step in engine.steps if step.kind == "decode") == 4


def test_the_youngest_request_is_preempted_and_resumes_from_its_checkpoint():
    engine = PaperEngine(num_slots=2, max_context=1024, cache_tokens=0)
    older, younger = engine.submit(text(400), 250), engine.submit(text(400, 1), 250)
    engine.finish()
    assert engine.scheduler.ended == [older, younger] and engine.scheduler.totals.preemptions == 1
    assert sum(len(item.tokens) for step in engine.steps if step.kind == "prefill" for item in step.items) == 801
    assert tokens_of(younger.outputs) == expected(younger)


def test_a_commit_rides_on_the_next_window():
    engine = PaperEngine(drafter=ScriptedDrafter(3, lambda position: position == 13))
    engine.ask(text(10), 9, reuse=False)
    spans = [item.span for step in engine.steps for item in step.items]
    commits = [(s.position, s.num_rows, s.num_certain, s.num_accepted, s.num_dropped) for s in spans]
    assert commits == [(0, 10, 10, 0, 0), (10, 4, 1, 0, 0), (13, 4, 1, 2, 1), (17, 1, 1, 3, 0), (18, 0, 0, 0, 0)]


@pytest.mark.parametrize(("num_stages", "group_size"), [(1, 6), (2, 3), (3, 2)])
def test_slots_travel_in_a_group_for_each_stage(num_stages, group_size):
    engine = PaperEngine(num_stages, num_slots=6)
    for seed in range(6):
        engine.submit(text(5 + 30 * seed, seed), 100)
        engine.tick()
    engine.finish()
    sizes = Counter(len(step.items) for step in engine.steps if step.kind == "decode")
    assert sizes[group_size] > 0.85 * sizes.total() and engine.most_in_flight >= num_stages


@pytest.mark.parametrize("num_stages", [1, 3])
def test_a_long_prompt_takes_turns_with_windows_and_lets_a_short_one_by(num_stages):
    engine = PaperEngine(num_stages, num_slots=3, prefill=100)
    talking = engine.submit(text(5), 500)
    while not talking.num_generated:
        engine.tick()
    long = engine.submit(text(3000, 1), 1)
    for _ in range(10):
        engine.tick()
    short = engine.submit(text(20, 2), 1)
    while not short.end:
        engine.tick()
    assert long.num_sent < 2000
    while not long.end:
        engine.tick()
    assert 10 <= talking.num_generated <= 35


@pytest.mark.parametrize(("mode", "length", "num_chunks"), [(0, 200, 1), (1, 200, 4), (0, 2000, 4)])
def test_chunks_overlap_in_the_stages(mode, length, num_chunks):
    engine = PaperEngine(2, decoding=DecodingOptions(mode))
    engine.ask(text(length), 1, reuse=False)
    assert [step.kind for step in engine.steps] == ["prefill"] * num_chunks + ["commit"]
    assert engine.most_in_flight == min(num_chunks, 3)


def test_a_stream_of_shorter_prompts_does_not_starve_a_long_one():
    engine = PaperEngine(num_slots=4, prefill=100)
    long = engine.submit(text(1000), 1, reuse=False)
    others = [engine.submit(text(200, seed), 1, reuse=False) for seed in range(50)]
    while not long.end:
        engine.tick()
    assert 10 <= sum(bool(other.end) for other in others) <= 15


def chunk_sizes(engine):
    return [sum(len(item.tokens) for item in step.items) for step in engine.steps if step.kind == "prefill"]


@pytest.mark.parametrize(
    ("num_stages", "streams_experts", "length", "sizes"),
    [
        (1, False, 2048, [2048]),
        (1, False, 6000, [4096, 1904]),
        (1, True, 6000, [4096, 1904]),
        (2, False, 6000, [2048, 2048, 1904]),
        (2, True, 6000, [4096, 1904]),
    ],
)
def test_long_chunks_keep_no_stage_waiting_unless_experts_are_streamed(num_stages, streams_experts, length, sizes):
    engine = PaperEngine(num_stages, streams_experts=streams_experts, max_context=8192, prefill=4096)
    engine.depth = 2 * num_stages
    engine.ask(text(length), 1, reuse=False)
    assert chunk_sizes(engine) == sizes


@pytest.mark.parametrize(("streams_experts", "most"), [(False, 2048), (True, 4096)])
def test_chunks_are_shorter_while_another_slot_decodes(streams_experts, most):
    engine = PaperEngine(streams_experts=streams_experts, max_context=8192, num_slots=2, prefill=4096)
    talking = engine.submit(text(5), 50)
    engine.tick()
    engine.ask(text(6000, 1), 1, reuse=False)
    assert max(chunk_sizes(engine)) == most and tokens_of(talking.outputs) == expected(talking)


def test_bets_follow_each_other_while_they_win_and_grow_rare_while_they_lose():
    engine = PaperEngine(2, ScriptedDrafter(3, lambda position: False), BETTING)
    engine.ask(text(5), 401)
    assert Counter(step.kind for step in engine.steps)["decode"] == 1 and engine.scheduler.totals.bets_won == 99
    engine = PaperEngine(2, ScriptedDrafter(3, lambda position: True), BETTING)
    engine.ask(text(5), 401)
    assert engine.scheduler.totals.bets_won == 0 < engine.scheduler.totals.bets < 60


def test_a_bet_needs_better_odds_where_one_stage_is_much_slower():
    assert Speculation().accepts(0.3, [1, 1]) and not Speculation().accepts(0.15, [1, 1])
    assert Speculation().accepts(0.95, [1, 9]) and not Speculation().accepts(0.8, [1, 9])


def test_a_conversation_outlasts_many_side_requests():
    engine = PaperEngine(max_context=9000, num_checkpoints=4, cache_tokens=1000)
    prompt = text(8000)
    for turn in range(5):
        main = engine.ask(prompt, 20, boundaries=[len(prompt) - 3])
        # Its reply is worth less than a side request, so it resumes at the last boundary.
        assert main.num_cached == (len(prompt) - 53 if turn else 0)
        for seed in range(20):
            engine.ask(text(200, f"{turn} {seed}"))
        prompt = main.tokens + text(30, turn)


def test_a_conversation_that_has_been_left_makes_room_in_the_end():
    engine = PaperEngine(num_checkpoints=4)
    left = engine.ask(text(1000))
    for seed in range(1, 30):
        engine.ask(text(200, seed))
    assert engine.ask(left.tokens).num_cached == 0


def test_several_conversations_take_turns_though_their_replies_come_back_rewritten():
    engine, prompts = PaperEngine(num_checkpoints=8), [text(length, length) for length in (1500, 300, 700)]
    for turn in range(8):
        for index, prompt in enumerate(prompts):
            answer = engine.ask(prompt, 10, boundaries=[len(prompt) - 3])
            assert answer.num_cached == (len(prompt) - 43 if turn else 0)
            prompts[index] = prompt[:-3] + text(43, turn)


def test_prompts_that_share_an_opening_share_its_checkpoint():
    engine, system = PaperEngine(), text(300)
    cached = [engine.ask(system + text(50, seed), boundaries=[0, 300, 347]).num_cached for seed in range(1, 30)]
    assert cached == [0] + [300] * 28
    # With no turns given, the second prompt shows where they part.
    engine = PaperEngine()
    assert [engine.ask([*system, n, *text(50, n)]).num_cached for n in range(3)] == [0, 0, 300]


def test_an_abandoned_prompt_resumes_where_it_stopped():
    engine = PaperEngine(prefill=100)
    first = engine.submit(text(1000), 1)
    for _ in range(4):
        engine.tick()
    first.generation.cancel()
    assert engine.ask(text(1000)).num_cached == 400 and first.end == "cancelled"


@pytest.mark.parametrize(("keeps_checkpoints", "num_read_again"), [(True, 11), (False, 510)])
def test_a_rebuild_starts_from_a_checkpoint_that_survived(keeps_checkpoints, num_read_again):
    engine = PaperEngine()
    answer = engine.submit(text(500), 20)
    while answer.num_generated < 10:
        engine.tick()
    engine.lose(keeps_checkpoints)
    engine.steps.clear()
    engine.finish()
    assert sum(len(p.tokens) for step in engine.steps if step.kind == "prefill" for p in step.items) == num_read_again
    assert tokens_of(answer.outputs) == expected(answer)


@pytest.mark.parametrize("length", [1, 2, 33, 200])
@pytest.mark.parametrize("lost_at", range(6))
def test_each_token_of_a_prompt_is_scored_once_whenever_a_stage_is_lost(length, lost_at):
    def scored(sequence):
        return [token for event in sequence.outputs if isinstance(event, Scored) for token in event.tokens]

    prompt, asked = text(length), {"num_logprobs": 1, "score_prompt": True}
    engine = PaperEngine(2, max_context=256, num_slots=2, prefill=50)
    engine.submit(text(20, 1), 30)
    answer = engine.submit(prompt, 2, **asked)
    for _ in range(lost_at):
        engine.tick()
    engine.lose(keeps_checkpoints=False)
    tokens = scored(engine.finish(answer))
    assert tokens == scored(PaperEngine(max_context=256, num_slots=1, prefill=1).ask(prompt, 2, **asked))
    assert [token.id for token in tokens] == prompt
    assert [token.top[0][0] for token in tokens[1:]] == [continuation(prompt[:n], 1)[0] for n in range(1, length)]


@pytest.mark.parametrize(("others", "most"), [(0, 512), (1, 64)])
def test_prompts_that_are_scored_take_small_steps_beside_other_requests(others, most):
    engine = PaperEngine(max_context=1024, num_slots=4, prefill=2048)
    for _ in range(others):
        engine.submit(text(5), 1000)
    for seed in range(3):
        engine.submit(text(400, seed), 1, score_prompt=True)
    engine.finish()
    scored = [
        [item for item in step.items if item.sequence and item.sequence.request.score_prompt] for step in engine.steps
    ]
    assert max(sum(item.span.num_rows for item in items) for items in scored) == most

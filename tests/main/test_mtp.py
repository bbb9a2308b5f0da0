"""The draft layer's arithmetic, and what it remembers of slots and checkpoints."""

from contextlib import closing

import numpy as np
import pytest

from strata.device.choice import open_device
from strata.link.batch import Batch, Span
from strata.main.drafting.chains import Chain
from strata.main.drafting.vocabulary import NUM_COMMON, NUM_RECENT
from strata.main.head import Head
from strata.main.sampler import SamplingOptions, pick
from strata.model.blocks.race import PENALTY
from strata.model.files.gguf_reader import open_gguf
from strata.model.files.tensor_types import decode_rows
from strata.model.model import Model
from strata.model.synth.presets import synthetic_model
from strata.model.synth.random_weights import random_tensor
from strata.worker.options import StageConfig
from strata.worker.stage import DeviceStage
from tests.support.drafts import changed, draft_layer, logits_after
from tests.support.forms import DEVICE, FORMS, batch_of, opened, same_bits
from tests.support.gguf_bytes import fixture_path

MODEL = Model(synthetic_model("flash-tiny,mtp=1"))
TOKENS = np.random.default_rng(0).integers(512, size=(3, 700)).tolist()
ROWS = np.random.default_rng(1).standard_normal((3, 700, 1024), np.float32)


@pytest.fixture(scope="module")
def layer():
    with draft_layer(MODEL, num_slots=3, num_checkpoints=2, cache_tokens=0) as layer:
        yield layer


def afresh(layer, tokens, rows, given=()):
    layer.restore(2, 0)
    return logits_after(layer, 2, tokens, rows, given=given)


def test_logits_match_llama_cpp():
    model = Model(open_gguf(fixture_path("qwen4exp-tiny/qwen4exp-tiny-F16.gguf")))
    golden = np.load(fixture_path("qwen4exp-tiny/golden.npz"))
    tokens, rows = golden["tokens"].tolist(), golden["hidden"][7].reshape(200, -1)
    with draft_layer(model, kv_type="f32") as layer:
        logits = [logits_after(layer, 0, tokens, rows[: j + 1], j) for j in range(199)]
        np.testing.assert_allclose(logits, golden["mtp_logits"], atol=1e-3, rtol=0)

        # A further draft is the entry that the layer's own row would make.
        further = logits_after(layer, 0, tokens, rows[:199], 199, given=[77])
        layer.restore(0, 0)
        own_row = golden["mtp_hidden"][198].reshape(1, -1)
        expected = logits_after(layer, 0, [*tokens, 77], np.vstack([rows[:199], own_row]))
        np.testing.assert_allclose(further, expected, atol=1e-3, rtol=0)


def test_first_drafts_of_the_trained_layer_are_the_models_choice():
    model = Model(open_gguf(fixture_path("qwen4exp-trained/qwen4exp-trained-Q4_K_M.gguf")))
    recorded, hits = np.load(fixture_path("qwen4exp-trained/eval.npz")), []
    stage = DeviceStage(model, open_device(DEVICE), StageConfig(max_context=1024), 0, 8)
    texts, top_ids = recorded["tokens"].tolist(), recorded["top_ids"]
    with closing(stage), draft_layer(model, num_slots=2) as layer:
        rows = [stage.run(batch_of(model, [tokens], Span(0, 0, 512, 512, 512, reset=True))) for tokens in texts]
        for j in range(511):
            for slot in (0, 1):
                layer.feed(slot, texts[slot], j, rows[slot][j : j + 1])
            found = layer.run([Chain(slot, texts[slot][: j + 2]) for slot in (0, 1)])
            hits.append([guess.token for (guess,) in found] == top_ids[:, j + 1, 0])
    assert np.mean(hits) >= 0.73


@pytest.mark.parametrize(("name", "has_own_ends"), [("qwen35", False), ("qwen35moe", True)])
def test_qwen35_follows_the_formulas(name, has_own_ends):
    """The draft layer is a copy of layer 3, which a stage can run for the reference."""
    file = open_gguf(fixture_path(f"other-architectures/{name}-F32.gguf"))
    added = {n.replace("blk.3.", "blk.4."): t for n, t in file.tensors.items() if n.startswith("blk.3.")}
    shapes = {"enorm": (64,), "hnorm": (64,), "eh_proj": (64, 128)}
    if has_own_ends:
        shapes |= {"shared_head_norm": (64,), "embed_tokens": (512, 64), "shared_head_head": (512, 64)}
    for part, shape in shapes.items():
        added[f"blk.4.nextn.{part}.weight"] = random_tensor(part, "F32", shape, 0, 0.2, mean=len(shape) == 1)
    model = Model(changed(file, {f"{name}.block_count": 5, f"{name}.nextn_predict_layers": 1}, added))

    def values(*names):
        tensor = next(model.file.tensors[f"{n}.weight"] for n in names if f"{n}.weight" in model.file.tensors)
        return decode_rows(tensor, 0, tensor.num_rows)

    def rms(x, *names):
        return x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + model.geometry.epsilon) * values(*names)

    def entries(stage, position, normed, tokens, grids=()):
        e = rms(values("blk.4.nextn.embed_tokens", "token_embd")[tokens], "blk.4.nextn.enorm")
        x = np.hstack([e, rms(normed, "blk.4.nextn.hnorm")]) @ values("blk.4.nextn.eh_proj").T
        rows = stage.run(Batch((Span(0, position, len(x), len(x), 1, reset=not position),), x, grids={0: grids}))
        normed = rms(rows, "blk.4.nextn.shared_head_norm", "output_norm")
        return normed, values("blk.4.nextn.shared_head_head", "output", "token_embd") @ normed[0]

    rows, stage = ROWS[0, :20, :64] * 1e-3, DeviceStage(model, open_device(DEVICE), StageConfig(kv_type="f32"), 3, 4)
    with closing(stage), draft_layer(model, kv_type="f32") as layer:
        normed, expected = entries(stage, 0, rms(rows, "output_norm"), TOKENS[0][1:21])
        np.testing.assert_allclose(logits_after(layer, 0, TOKENS[0], rows), expected, atol=1e-3, rtol=0)
        further = logits_after(layer, 0, TOKENS[0], rows, 20, given=[5])
        np.testing.assert_allclose(further, entries(stage, 20, normed, [5])[1], atol=1e-3, rtol=0)

        # With an image, in a window that begins at position 5.
        layer.restore(0, 0)
        layer.feed(0, TOKENS[0], 5, rows[5:], [(7, 3, 4)])
        _, expected = entries(stage, 0, rms(rows[5:], "output_norm"), TOKENS[0][6:21], [(2, 3, 4)])
        np.testing.assert_allclose(logits_after(layer, 0, TOKENS[0], rows, 20), expected, atol=1e-3, rtol=0)


def test_drafts_do_not_depend_on_chunks_windows_dropped_drafts_or_other_slots(layer):
    generator, ends = np.random.default_rng(2), [0, 0]
    for slot in (0, 1):
        layer.restore(slot, 0)
    for count in [300, *generator.choice([1, 2, 3, 8, 9, 70], 12)]:
        for slot in (0, 1):
            # Some rows come a second time.
            start, ends[slot] = max(ends[slot] - slot, 0), ends[slot] + count - (slot and count > 1)
            layer.feed(slot, TOKENS[slot], start, ROWS[slot, start : ends[slot]])
        for _ in range(generator.integers(1, 3)):
            chains = [Chain(slot, TOKENS[slot][: ends[slot] + 1]) for slot in (0, 1)]
            layer.run(chains)
            first = layer.logits(0)
            layer.run([chains[0]._replace(given=[3]), chains[1]._replace(given=[4, 5])])
        third = layer.logits(1)
        assert same_bits(first, afresh(layer, TOKENS[0], ROWS[0, : ends[0]]))
        assert same_bits(third, afresh(layer, TOKENS[1], ROWS[1, : ends[1]], [4, 5]))


def started(layer, **rules):
    """A chain for each slot, whose first steps have different numbers of rows."""
    for slot in range(3):
        layer.restore(slot, 0)
        layer.feed(slot, TOKENS[slot], 0, ROWS[slot, : 3 + slot])
    return [Chain(slot, TOKENS[slot][: 4 + slot], **rules) for slot in range(3)]


def test_a_chain_draws_each_token_as_the_host_would_from_the_step_before(layer):
    sampling = SamplingOptions(temperature=2, seed=5)
    chains = [chain._replace(limit=(2, 8, 5)[chain.slot]) for chain in started(layer, sampling=sampling)]
    chains[2] = chains[2]._replace(given=[9, 300])
    found = [[guess.token for guess in guesses] for guesses in layer.run(chains)]
    assert [*map(len, found)] == [2, 8, 5]
    for chain, tokens in zip(chains, found, strict=True):
        for n, token in enumerate(tokens):
            given = [*chain.given, *tokens[:n]]
            logits = afresh(layer, chain.tokens, ROWS[chain.slot, : 3 + chain.slot], given)
            assert token == pick(sampling, np.arange(512), logits, None, len(chain.tokens) + len(given))


def test_a_chain_ends_by_its_rules_however_many_steps_are_queued(layer):
    whole = layer.run(started(layer, limit=6))
    kept = layer.recent_steps
    for num_queued in (1, 6):
        layer.recent_steps = [num_queued]
        first, second, third = started(layer, limit=6)
        chains = [first._replace(chances=[0.5] * 6, min_reach=0.2), second._replace(expected=whole[1][0].token)]
        assert layer.run([*chains, third._replace(min_p=1.5)]) == [whole[0][:3], whole[1][:1], []]
        layer.recent_steps = kept
        found = logits_after(layer, 0, TOKENS[0], ROWS[0, :5], 3)
        assert same_bits(found, afresh(layer, TOKENS[0], ROWS[0, :5]))


@pytest.mark.parametrize("stop", [50, 94])
def test_a_resting_slot_stores_nothing_and_goes_on_from_what_it_had_in_one_replay(layer, monkeypatch, stop):
    layer.restore(0, 0)
    logits_after(layer, 0, TOKENS[0], ROWS[0, :30])
    layer.rest(0, TOKENS[0][:31])
    widths, replay = [], layer._plans.replay
    monkeypatch.setattr(layer._plans, "replay", lambda num_rows: widths.append(num_rows) or replay(num_rows))
    for position in range(30, stop):
        layer.feed(0, TOKENS[0], position, ROWS[0, position : position + 1])
    found = logits_after(layer, 0, TOKENS[0], ROWS[0, :stop], stop)
    assert widths == [7]
    rows = np.vstack([ROWS[0, :30], ROWS[0, stop - 7 : stop]])
    assert same_bits(found, afresh(layer, TOKENS[0][:31] + TOKENS[0][stop - 6 :], rows))


def test_a_resting_slots_tokens_are_admitted_a_few_at_a_time(layer, monkeypatch):
    pieces = []
    monkeypatch.setattr(layer._layout.vocabulary, "admit", lambda device, tokens: pieces.append(tokens))
    layer.admit()
    pieces.clear()
    layer.restore(0, 0)
    for length in range(40, 65):
        layer.rest(0, TOKENS[0][:length])
        layer.admit()
    assert pieces == [TOKENS[0][start : start + 16] for start in range(0, 64, 16)]


def test_a_checkpoint_goes_on_in_any_slot_with_any_token(layer):
    layer.restore(0, 0)
    logits_after(layer, 0, TOKENS[0], ROWS[0, :100], given=[9])
    layer.feed(0, TOKENS[0], 100, ROWS[0, 100:102])
    layer.save(0, 41)
    logits_after(layer, 0, TOKENS[0], ROWS[0, :150], 102)
    tokens, rows = TOKENS[0][:102] + TOKENS[1], np.vstack([ROWS[0, :102], ROWS[1, :5]])
    for slot, length in ((1, 107), (0, 102)):
        layer.restore(slot, 41)
        assert same_bits(logits_after(layer, slot, tokens, rows[:length], 102), afresh(layer, tokens, rows[:length]))
    layer.forget([41])
    layer.restore(0, 41)
    assert not layer.can_begin(0, tokens[:103])


def test_checkpoints_beyond_the_layers_room_push_out_the_oldest(layer):
    for checkpoint in (1, 2, 3):
        layer.restore(0, 0)
        layer.feed(0, TOKENS[0], 0, ROWS[0, :10])
        layer.save(0, checkpoint)
    kept = []
    for checkpoint in (1, 2, 3):
        layer.restore(1, checkpoint)
        kept.append(layer.can_begin(1, TOKENS[0][:11]))
    assert kept == [False, True, True]


def test_after_rows_that_never_came_the_layer_starts_afresh(layer):
    layer.restore(0, 0)
    logits_after(layer, 0, TOKENS[0], ROWS[0, :30])
    found = logits_after(layer, 0, TOKENS[0], ROWS[0, :600], 501)
    assert same_bits(found, afresh(layer, TOKENS[0][501:], ROWS[0, 501:600]))


def test_the_layer_sees_its_window_and_nothing_before():
    with draft_layer(MODEL, window=44) as layer:
        results = []
        for num_changed in (0, 156, 160):
            layer.restore(0, 0)
            rows = np.vstack([ROWS[1, :num_changed], ROWS[0, num_changed:200]])
            results.append(logits_after(layer, 0, TOKENS[0], rows))
    assert same_bits(results[0], results[1]) and not same_bits(results[0], results[2])


def test_a_rare_token_becomes_draftable_by_occurring():
    size = NUM_COMMON + 3 * NUM_RECENT
    file = synthetic_model(f"flash-tiny,mtp=1,layers=1,vocab={size}")
    # With the head's own way of reading a row, the draft layer's logits must be among the head's for the layer's row.
    reading = {f"blk.1.nextn.hc_head_{n[10:]}": tensor for n, tensor in file.tensors.items() if "output_hc_" in n}
    model = Model(changed(file, tensors=reading))
    rare = np.random.default_rng(0).permutation(np.arange(NUM_COMMON, size - NUM_RECENT))[:40].tolist()
    with draft_layer(model) as layer, opened(FORMS[0]) as device:
        layer.feed(0, rare, 38, ROWS[0, :1])
        ((best,),) = layer.run([Chain(0, rare)])
        logits, row = layer.logits(0), layer._layout.work.download(layer._device, 0, 1)
        whole = Head(model, device).score(row).logits(0)
        # Made to guess a token of the ring, a chain goes on from that token's embedding.
        favourite = NUM_COMMON + int(logits[NUM_COMMON:].argmax())
        layer.restore(0, 0)
        layer.feed(0, rare, 38, ROWS[0, :1])
        ((first, _),) = layer.run([Chain(0, rare, 2, penalties=np.array([(favourite, 1, 99)], PENALTY))])
        assert first.token == favourite
        assert same_bits(layer.logits(0), logits_after(layer, 0, rare, np.empty((39, 1024)), 39, [favourite]))
    (draftable,) = np.isfinite(logits).nonzero()
    assert {*range(NUM_COMMON), *rare, size - 1} <= set(draftable) and len(draftable) == NUM_COMMON + NUM_RECENT
    assert same_bits(logits[draftable], whole[draftable])
    assert best.token == logits.argmax()

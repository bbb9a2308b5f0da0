"""Images through the engine: against transformers, and with the same bits however they are run."""

import os
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest

import strata
from strata.main.request import GenerationFailed
from strata.measure.reference.forward import Reference
from strata.measure.reference.weights import Weights
from strata.model.files.gguf_reader import open_gguf
from strata.model.model import Model
from strata.model.synth.random_weights import random_tensor
from strata.model.vision.formulas import tower_rows
from strata.model.vision.mmproj import Tower
from strata.model.vision.runner import TowerRunner
from tests.support.command_line import children
from tests.support.forms import DEVICE, same_bits
from tests.support.gguf_bytes import fixture_path
from tests.support.pictures import FOLDER, MODEL, PAD, PICTURES, noise, saved, write_tower

GOLDEN = np.load(FOLDER / "golden.npz")
PROMPT = GOLDEN["tokens"][: GOLDEN["num_prompt"]].tolist()
# As the template renders it, with one pad for each picture.
RENDERED = [token for place, token in enumerate(PROMPT) if not token == PAD == PROMPT[place - 1]]
SAMPLING = strata.SamplingOptions(temperature=0.8, seed=1)


def engine_with(tower, model=None, workers=0, prefill=64, drafting=None, **decoding):
    stage = strata.StageOptions(max_context=1024, num_slots=2, prefill=prefill, kv_type="f32")
    placement = strata.Placement(DEVICE, None, workers, stage=stage, vision=strata.VisionOptions(tower, 8, 64))
    return strata.Engine(
        model or strata.open_model(str(MODEL)), placement, strata.DecodingOptions(**decoding), drafting
    )


def request_of(engine, pictures=PICTURES, rendered=RENDERED, max_tokens=12, **options):
    prompt, images = engine.images.expand(rendered, [*map(engine.images.read, pictures)])
    return strata.Request(prompt, max_tokens, SAMPLING, num_logprobs=3, hash_state=True, images=images, **options)


def answer(engine, request):
    """What must not vary, and the last event."""
    *events, end = engine.submit(request)
    return ([event for event in events if isinstance(event, strata.Token)], end.state_hash), end


def plainest(engine, request):
    return answer(engine, replace(request, reuse=False, draft=False))[0]


@pytest.fixture(scope="module")
def tower(tmp_path_factory):
    return write_tower(tmp_path_factory.mktemp("tower") / "mmproj.gguf")


@pytest.fixture(scope="module")
def engine(tower):
    with engine_with(tower) as engine:
        yield engine


def test_two_workers_match_transformers_at_every_position():
    with engine_with(fixture_path("qwen4exp-vision/mmproj-BF16.gguf"), workers=2) as engine:
        request = request_of(engine)
        assert list(request.prompt) == PROMPT
        logits = list(engine.logits(GOLDEN["tokens"][:-1].tolist(), images=request.images))
    np.testing.assert_allclose(logits, GOLDEN["logits"], atol=1e-3, rtol=0)


def test_a_quantized_tower_gives_the_logits_of_its_weights_in_float64(monkeypatch):
    path, tokens = fixture_path("qwen4exp-vision/towers/mmproj-Q8_0.gguf"), GOLDEN["tokens"][:-1].tolist()

    def logits():
        with engine_with(path) as engine:
            return [*engine.logits(tokens, images=request_of(engine).images)]

    found, tower = logits(), Tower(open_gguf(path))
    monkeypatch.setattr("strata.main.vision.encoder.check_tower", lambda tower, device: None)
    monkeypatch.setattr(TowerRunner, "encode", lambda self, pixels, check: tower_rows(tower, pixels))
    np.testing.assert_allclose(found, logits(), atol=1e-3, rtol=0)


def test_any_split_and_chunk_gives_the_same_bits_even_if_a_worker_is_lost_inside_an_image(engine, tower):
    request = request_of(engine)
    with engine_with(tower, workers=2, prefill=7) as split:
        assert same_bits(*(np.array([*each.logits(request.prompt, 0, request.images)]) for each in (engine, split)))
        assert answer(split, request)[0] == plainest(engine, request)

        stage, other = split.pipeline.stages[1], request_of(engine, [saved(noise(n)) for n in range(3)], reuse=False)
        send, victims = stage.send, children(os.getpid(), b"--owned")[-1:]

        def strike(batch):
            if victims and any(span.position > min(other.images) + 4 for span in batch.spans):
                os.kill(victims.pop(), signal.SIGKILL)
            send(batch)

        stage.send = strike
        assert answer(split, other)[0] == plainest(engine, other)
        totals = split.status().totals
        assert (totals.recoveries, totals.images) == (1, 6)


def test_a_checkpoint_is_shared_only_as_far_as_the_pictures_are_the_same(tower):
    first, second = saved(noise(0)), saved(noise(1))
    rendered, text = [7] * 9 + [260, PAD, 261, 8, 9], 10
    # Checkpoints also fall on an image's first tokens, whose keys alone tell too little.
    with engine_with(tower, checkpoint_every=3) as engine:
        one, other = (request_of(engine, [picture], rendered, 2) for picture in (first, second))
        assert one.prompt == other.prompt
        expected = plainest(engine, one), plainest(engine, other)
        assert expected[0] != expected[1]
        assert answer(engine, one)[0] == expected[0]
        found, end = answer(engine, other)
        assert found == expected[1] and 0 < end.num_cached <= text
        found, end = answer(engine, other)
        assert found == expected[1] and end.num_cached == len(other.prompt) - 1

        # A later turn brings the first picture back.
        later = request_of(engine, [second, first], [*rendered, 260, PAD, 261], 2)
        found, end = answer(engine, later)
        assert found == plainest(engine, later) and end.num_cached >= len(other.prompt) - 1
        assert engine.status().totals.images == 2


def test_keys_tell_pictures_sizes_and_towers_apart(engine, tmp_path):
    def key(engine, picture):
        request = request_of(engine, [picture], [260, PAD, 261])
        images = engine._loop.prompt_images(request.images)
        assert [length for length in range(len(request.prompt)) if not images.can_key(length)] == [2, 3, 4]
        keys = np.frombuffer(images.keyed(np.array(request.prompt, np.intc).tobytes()), np.intc)
        assert (keys[0], keys[-1]) == (260, 261) and (keys[1:-1] < 0).all()
        return tuple(keys[1:5])

    pixels, nearly = noise(0), noise(0)
    nearly[-1, -1, -1] ^= 1
    with engine_with(write_tower(tmp_path / "mmproj.gguf", seed=1)) as other:
        keys = [key(engine, saved(p)) for p in (pixels, pixels, nearly, pixels.reshape(128, 96, 3))]
        assert keys[0] == keys[1] and len({*keys, key(other, saved(pixels))}) == 4


def seeing(architecture):
    """A recorded model's file, given the pad and the tower's name."""
    file = open_gguf(fixture_path(f"other-architectures/{architecture}-F32.gguf"))
    tokens = ["<|image_pad|>" if n == PAD else t for n, t in enumerate(file.metadata["tokenizer.ggml.tokens"])]
    return replace(file, metadata={**file.metadata, "tokenizer.ggml.tokens": tokens, "general.name": "qwen4exp-vision"})


def test_a_qwen35moe_sees_as_the_formulas_say(tower):
    file, positions = seeing("qwen35moe"), GOLDEN["positions"][: len(PROMPT)]
    with engine_with(tower, Model(file)) as engine:
        images = request_of(engine).images
        found = [*engine.logits(PROMPT, images=images)]

    class Seeing(Reference):
        def _layer(self, index, rows, tokens):
            for start, image in images.items() if index == 0 else ():
                rows[start : start + image.num_tokens] = tower_rows(Tower(open_gguf(tower)), image.pixels())
            return super()._layer(index, rows, tokens)

        def _rotated(self, x, _):
            half, sections = self._setting("rope.dimension_count") // 2, self._setting("rope.dimension_sections")
            axes = [j % 3 if j < 3 * sections[j % 3] else 0 for j in range(half)]
            assert {*axes} == {0, 1, 2}
            choices = [Reference._rotated(self, x, along) for along in positions.T]
            return np.choose([*axes, *axes, *[0] * (x.shape[-1] - 2 * half)], choices)

    np.testing.assert_allclose(found, Seeing(Weights(file)).logits(PROMPT), atol=1e-3, rtol=0)


def test_a_qwen35_with_a_draft_layer_gives_the_same_bits(tower):
    file = seeing("qwen35")
    added = {n.replace("blk.3.", "blk.4."): t for n, t in file.tensors.items() if n.startswith("blk.3.")}
    for part, shape in {"enorm": (64,), "hnorm": (64,), "eh_proj": (64, 128)}.items():
        added[f"blk.4.nextn.{part}.weight"] = random_tensor(part, "F32", shape, 0, 0.2, mean=len(shape) == 1)
    settings = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    model = Model(replace(file, metadata={**file.metadata, **settings}, tensors={**file.tensors, **added}))
    # The layer's window begins inside the second picture.
    drafting = strata.DraftOptions(spec=4, spec_min_p=0, mtp=True, mtp_window=len(PROMPT) - 50)
    with engine_with(tower, model, drafting=drafting) as engine:
        request = request_of(engine)
        for _ in ("afresh", "from the cache"):
            found, end = answer(engine, request)
            assert found == plainest(engine, request) and end.drafted


def test_others_go_on_while_an_image_is_encoded_and_a_cancelled_one_is_given_up(engine, monkeypatch):
    has_begun, is_given_up = threading.Event(), threading.Event()

    def endless(self, pixels, check):
        has_begun.set()
        try:
            while not is_given_up.wait(0.01):
                check()
        finally:
            is_given_up.set()

    monkeypatch.setattr(TowerRunner, "encode", endless)
    with engine.submit(request_of(engine, [saved(noise(7))], [5, PAD, 6])):
        assert has_begun.wait(60)
        assert len([*engine.generate([1, 2, 3], 20, SAMPLING)]) == 20 and not is_given_up.is_set()
    assert is_given_up.wait(60)


def test_a_broken_picture_fails_its_request_alone(engine):
    with pytest.raises(GenerationFailed, match="is broken"):
        answer(engine, request_of(engine, [saved(noise(8))[:-2000]], [5, PAD, 6]))
    assert answer(engine, request_of(engine))[1].reason == "length"


def test_images_must_lie_on_their_pads(engine):
    request = request_of(engine)
    with pytest.raises(strata.StrataError, match="does not suit the prompt"):
        engine.submit(replace(request, prompt=request.prompt[1:]))

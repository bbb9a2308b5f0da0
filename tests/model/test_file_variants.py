"""Other ways in which published files store a model, and RoPE scaling, against outside results."""

import numpy as np
import pytest

from strata.errors import StrataError
from strata.model.draft_file import open_draft_file
from strata.model.files.gguf_reader import open_gguf
from strata.model.files.tensor import Tensor
from strata.model.model import Model
from strata.model.synth.presets import synthetic_model
from strata.model.synth.random_weights import random_tensor
from tests.model.test_architectures import logits_of, other
from tests.support.drafts import changed
from tests.support.forms import same_bits
from tests.support.gguf_bytes import fixture_path
from tests.support.llama_reference import reference_logits

QKV = "attn_q.", "attn_k.", "attn_v."
YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 256}
SCALINGS = {
    "llama-linear": {"type": "linear", "factor": 4.0},
    "llama-yarn": YARN,
    "qwen3-untyped": {"factor": 2.5},
    "qwen3-yarn": YARN,
    "qwen35-yarn": YARN,
    "qwen35-attn_factor": {"attn_factor": 1.5},
    "qwen35moe-both": YARN | {"attn_factor": 0.8},
}


def scaled(file, settings):
    prefix = f"{file.metadata['general.architecture']}.rope.scaling."
    return changed(file, {prefix + key: value for key, value in settings.items()})


def stacked(parts, shape):
    rows = np.concatenate([t.read_rows(0, t.num_rows).ravel() for t in parts]).reshape(*shape[:-1] or (1,), -1)
    return Tensor("", parts[0].type, shape, lambda start, stop: rows[start:stop])


def fused(file, suffix):
    tensors = {}
    for prefix in (name.removesuffix(f"q.{suffix}") for name in file.tensors if name.endswith(f"attn_q.{suffix}")):
        parts = [file.tensors[f"{prefix}{name}.{suffix}"] for name in "qkv"]
        shape = sum(t.shape[0] for t in parts), *parts[0].shape[1:]
        tensors |= {t.name: None for t in parts} | {f"{prefix}qkv.{suffix}": stacked(parts, shape)}
    assert tensors
    return changed(file, tensors=tensors)


@pytest.mark.parametrize("case", SCALINGS)
def test_scaled_rope_matches_llama_cpp(case):
    name, golden = case.partition("-")[0], np.load(fixture_path("other-architectures/golden.npz"))
    recorded = np.load(fixture_path("other-architectures/rope-scaling.npz"))[case]
    found = logits_of(scaled(other(name), SCALINGS[case]), golden["tokens"])
    np.testing.assert_allclose(found[:, :16], recorded, atol=1e-3, rtol=0)
    assert np.abs(golden[name][:, :16] - recorded).max() > 0.01


def test_yarn_also_reaches_flash_nexts_indexer():
    tokens = np.load(fixture_path("qwen4exp-vision/golden.npz"))["plain_tokens"]
    file = scaled(open_gguf(fixture_path("qwen4exp-vision/model-F32.gguf")), YARN | {"attn_factor": 1.5})
    np.testing.assert_allclose(logits_of(file, tokens), reference_logits(file, tokens), atol=1e-3, rtol=0)


@pytest.mark.quick
@pytest.mark.parametrize("settings", [{"type": "linear"}, {"factor": 0.0}, {"type": "none", "factor": 4.0}])
def test_settings_that_scale_nothing(settings):
    assert Model(scaled(other("llama"), settings)).geometry == Model(other("llama")).geometry


@pytest.mark.quick
@pytest.mark.parametrize("settings", [{"factor": -1.0}, {"factor": "two"}, {"attn_factor": float("nan")}])
def test_a_senseless_scaling_is_refused_by_name(settings):
    with pytest.raises(StrataError, match=f"rope.scaling.{next(iter(settings))} is"):
        Model(scaled(other("llama"), settings))


@pytest.mark.quick
def test_a_damaged_count_of_heads_is_refused_before_memory_is_taken_for_them():
    for file in (other("qwen3"), fused(other("qwen3"), "weight")):
        with pytest.raises(StrataError, match=r"attn_q.* has shape"):
            Model(changed(file, {"qwen3.attention.head_count": 1 << 40}))


@pytest.mark.parametrize("name", ["qwen3", "qwen35"])
def test_fused_qkv_matches_transformers(name):
    golden = np.load(fixture_path("other-architectures/golden.npz"))
    found = logits_of(fused(other(name), "weight"), golden["tokens"])
    np.testing.assert_allclose(found, golden[name], atol=1e-3, rtol=0)


def test_fused_qkv_takes_biases_fused_or_apart():
    file = other("llama")
    sizes = {t.name.replace("weight", "bias"): t.num_rows for t in file.tensors.values() if t.name[6:13] in QKV}
    file = changed(file, tensors={name: random_tensor(name, "F32", (size,), 0, 0.5) for name, size in sizes.items()})
    expected, joined = logits_of(file, range(20)), fused(file, "weight")
    assert same_bits(logits_of(joined, range(20)), expected)
    assert same_bits(logits_of(fused(joined, "bias"), range(20)), expected)


def with_a_row_for_each_stream(file):
    g = Model(file).geometry
    norms = [t for t in file.tensors.values() if "norm" in t.name and t.shape == (g.row_width,)]
    assert {"output_hc_norm.weight", "blk.0.hc_ffn_norm.weight"} <= {t.name for t in norms}
    return changed(file, tensors={t.name: stacked([t], (g.num_streams, g.width)) for t in norms})


def test_stream_norms_in_two_dimensions_match_transformers():
    golden = np.load(fixture_path("qwen4exp-vision/golden.npz"))
    file = with_a_row_for_each_stream(open_gguf(fixture_path("qwen4exp-vision/model-F32.gguf")))
    np.testing.assert_allclose(logits_of(file, golden["plain_tokens"]), golden["plain_logits"], atol=1e-3, rtol=0)
    draft = open_draft_file(Model(with_a_row_for_each_stream(synthetic_model("flash-tiny,mtp=1"))), None)
    assert draft.tensors["blk.4.nextn.hnorm.weight"].shape == (4, 256)


def as_ollama_stores_it(file, is_reordered=True):
    prefix = f"{file.metadata['general.architecture']}."
    settings = {
        "attention.head_count_kv": np.array([0, 0, 0, file.metadata[f"{prefix}attention.head_count_kv"]], np.uint32),
        "rope.dimension_sections": file.metadata[f"{prefix}rope.dimension_sections"][:3],
        "ssm.v_head_reordered": is_reordered,
        "vision.block_count": 1,
    }
    tensors = {name: random_tensor(name, "F32", (8, 8), 0, 1) for name in ("v.blk.0.attn_q.weight", "mtp.fc.weight")}
    for name in (name for name in file.tensors if name.endswith("ssm_dt.bias")):
        tensors |= {name: None, name.removesuffix(".bias"): file.tensors[name]}
    return changed(file, {prefix + key: value for key, value in settings.items()}, tensors)


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_ollamas_qwen35_matches_transformers(name):
    golden = np.load(fixture_path("other-architectures/golden.npz"))
    found = logits_of(as_ollama_stores_it(other(name)), golden["tokens"])
    np.testing.assert_allclose(found, golden[name], atol=1e-3, rtol=0)
    with pytest.raises(StrataError, match="value heads"):
        Model(as_ollama_stores_it(other(name), is_reordered=False))

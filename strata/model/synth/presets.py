"""Seeded random models of a named geometry, such as `synth:llama-1b` or `synth:llama-tiny,type=Q6_K,seed=3`."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from strata.errors import StrataError
from strata.model.files.tensor import ModelFile, Tensor
from strata.model.files.tensor_types import TENSOR_TYPES
from strata.model.synth import llama, qwen4exp
from strata.model.synth.random_weights import RANDOM_TYPES, random_tensor
from strata.model.synth.recipe import Recipe
from strata.model.synth.routing import ROUTINGS, routed_embedding
from strata.model.synth.vocabulary import MIN_VOCAB_SIZE, tokenizer_metadata
from strata.options import Parse, one_of, whole

SYNTH_PREFIX = "synth:"
MIXED = "mixed"


PRESETS = {
    "llama-tiny": Recipe(width=256, heads=4, kv_heads=2, ffn=512, layers=4, vocab=512, context=8192, type="Q8_0"),
    "llama-135m": Recipe(
        width=576, heads=9, kv_heads=3, ffn=1536, layers=30, vocab=49152, context=8192, type="Q8_0",
        tied=True, rope_base=1e5,
    ),
    "llama-1b": Recipe(width=2560, heads=20, kv_heads=4, ffn=6912, layers=14, vocab=32000, context=8192, type="Q4_K"),
    "llama-8b": Recipe(
        width=4096, heads=32, kv_heads=8, ffn=14336, layers=32, vocab=128256, context=8192, type="Q4_K",
        rope_base=5e5,
    ),
    "flash-next": Recipe(
        width=2560, heads=24, kv_heads=2, head_size=256, ffn=640, layers=48, vocab=248320, context=262144,
        type="IQ3_XXS-MIX", rope_base=1e7, architecture="qwen4exp", experts=512, table_rows=320001536,
    ),
    "flash-tiny": Recipe(
        width=256, heads=4, kv_heads=2, head_size=64, ffn=64, layers=4, vocab=512, context=8192,
        type="Q8_0", rope_base=1e7, architecture="qwen4exp", experts=24, table_rows=4096,
    ),
}  # fmt: skip

# How each setting of a spec is read.
_SETTINGS: dict[str, Parse] = {
    "type": one_of((*RANDOM_TYPES, MIXED, *qwen4exp.MIXES)),
    "routing": one_of(ROUTINGS),
    "seed": whole(0, 2**64 - 1),
    "layers": whole(1, 512),
    "width": whole(1, 2**16),
    "heads": whole(1, 2**10),
    "kv_heads": whole(1, 2**10),
    "head_size": whole(2, 2**10),
    "ffn": whole(1, 2**18),
    "vocab": whole(MIN_VOCAB_SIZE, 2**20),
    "context": whole(1, 2**24),
    "tied": whole(0, 1),
    "mtp": whole(0, 1),
    "top_k": whole(4, 2**20),
    "experts": whole(10, 2**12),
    "table_rows": whole(16, 2**32),
}

_ARCHITECTURES = {"llama": llama, "qwen4exp": qwen4exp}


def _parse_override(key: str, text: str) -> int | str:
    if key not in _SETTINGS:
        raise StrataError(f"a synthetic model has no setting {key!r}; use one of {', '.join(_SETTINGS)}")
    try:
        value = _SETTINGS[key](text)
    except ValueError as wanted:
        raise StrataError(f"a synthetic model cannot have {key}={text}; use {wanted}") from None
    return bool(value) if key in ("tied", "mtp") else value


def _parse_spec(spec: str) -> Recipe:
    name, *settings = (part.strip() for part in spec.removeprefix(SYNTH_PREFIX).split(","))
    if name not in PRESETS:
        raise StrataError(f"there is no synthetic model named {name!r}; use one of {', '.join(PRESETS)}")
    overrides: dict[str, Any] = {}
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals:
            raise StrataError(f"{setting!r} in {spec} is not a setting; write key=value, as in {name},layers=2")
        if key in overrides:
            raise StrataError(f"{spec} sets {key} twice; keep one")
        overrides[key] = _parse_override(key, text)
    recipe = dataclasses.replace(PRESETS[name], **overrides)
    is_hybrid = recipe.experts or recipe.table_rows or recipe.top_k or recipe.mtp or recipe.routing
    if recipe.architecture == "llama" and (is_hybrid or recipe.type in qwen4exp.MIXES):
        raise StrataError(
            f"{name} has no experts, table, indexer, draft layer or published mix of types; use flash-next"
        )
    if recipe.architecture == "qwen4exp" and (recipe.width % 256 or recipe.tied):
        raise StrataError(f"{name} needs a width that is a multiple of 256, and tied=0; change {spec}")
    if recipe.heads % recipe.kv_heads:
        raise StrataError(
            f"in {spec}, heads={recipe.heads} is not a multiple of kv_heads={recipe.kv_heads}; change one"
        )
    if not recipe.head_size and recipe.width % recipe.heads:
        raise StrataError(
            f"in {spec}, width={recipe.width} is not a multiple of heads={recipe.heads}; change one, or set head_size"
        )
    head_size = recipe.head_size or recipe.width // recipe.heads
    if head_size % 2:
        raise StrataError(f"in {spec}, a head has {head_size} values, but RoPE turns pairs; set an even head_size")
    return dataclasses.replace(recipe, head_size=head_size)


def _metadata(recipe: Recipe, name: str) -> dict[str, Any]:
    geometry = {
        "block_count": recipe.layers,
        "context_length": recipe.context,
        "embedding_length": recipe.width,
        "attention.head_count": recipe.heads,
        "attention.head_count_kv": recipe.kv_heads,
        "attention.key_length": recipe.head_size,
        "attention.value_length": recipe.head_size,
        # Rounded as a file stores it, so that the spec and its file give the same bits.
        "attention.layer_norm_rms_epsilon": float(np.float32(1e-5)),
        "rope.dimension_count": recipe.head_size,
        "rope.freq_base": recipe.rope_base,
        **_ARCHITECTURES[recipe.architecture].settings(recipe),
    }
    return {
        "general.architecture": recipe.architecture,
        "general.name": name,
        "general.quantization_version": 2,
        **{f"{recipe.architecture}.{key}": value for key, value in geometry.items()},
        **tokenizer_metadata(recipe.vocab),
    }


def _tensors(recipe: Recipe) -> Iterator[Tensor]:
    rotation = itertools.cycle(RANDOM_TYPES)
    for name, shape, std, mean, own_type in _ARCHITECTURES[recipe.architecture].weights(recipe):
        if own_type:
            type_name = own_type
        elif recipe.type == MIXED:
            type_name = next(each for each in rotation if shape[-1] % TENSOR_TYPES[each].block_values == 0)
        else:
            type_name = recipe.type
        yield random_tensor(name, type_name, shape, recipe.seed, std, mean)


def synthetic_model(spec: str) -> ModelFile:
    """The model `[synth:]NAME[,key=value...]`. No weight exists until its rows are read."""
    recipe = _parse_spec(spec)
    source = SYNTH_PREFIX + spec.removeprefix(SYNTH_PREFIX)
    tensors, name = {tensor.name: tensor for tensor in _tensors(recipe)}, "token_embd.weight"
    if recipe.routing:
        tensors[name] = routed_embedding(name, tensors["output.weight"], recipe.routing, recipe.seed)
    return ModelFile(source, _metadata(recipe, source), tensors)

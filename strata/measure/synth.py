"""Seeded random models of a named geometry, such as `synth:llama-1b` or `synth:llama-tiny,type=Q6_K,seed=3`."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import gguf
import numpy as np

from strata.errors import StrataError
from strata.measure.atomic_file import replacing
from strata.measure.random_weights import RANDOM_TYPES, random_tensor
from strata.measure.synth_vocabulary import MIN_VOCAB_SIZE, tokenizer_metadata
from strata.model.file import ModelFile, Tensor
from strata.model.tensor_types import TENSOR_TYPES
from strata.progress import progress_bar

SYNTH_PREFIX = "synth:"
MIXED = "mixed"


@dataclass(frozen=True)
class Recipe:
    """All that decides a synthetic model's bytes. `head_size` 0 stands for width / heads."""

    width: int
    heads: int
    kv_heads: int
    ffn: int
    layers: int
    vocab: int
    context: int
    type: str
    head_size: int = 0
    tied: bool = False
    seed: int = 0
    rope_base: float = 10000.0
    architecture: str = "llama"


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
}  # fmt: skip

# The least and the greatest value of each whole-number override.
_LIMITS = {
    "seed": (0, 2**64 - 1),
    "layers": (1, 512),
    "width": (1, 2**16),
    "heads": (1, 2**10),
    "kv_heads": (1, 2**10),
    "head_size": (2, 2**10),
    "ffn": (1, 2**18),
    "vocab": (MIN_VOCAB_SIZE, 2**20),
    "context": (1, 2**24),
    "tied": (0, 1),
}


class _Weight(NamedTuple):
    """A tensor to be drawn. A vector is stored as F32, and a matrix in the recipe's type."""

    name: str
    shape: tuple[int, ...]
    std: float
    mean: float = 0


def _matrix(name: str, num_rows: int, row_length: int, gain: float = 1) -> _Weight:
    """A matrix that multiplies the size of its input's entries by about `gain`."""
    return _Weight(name, (num_rows, row_length), gain / math.sqrt(row_length))


def _norm(name: str, width: int) -> _Weight:
    return _Weight(name, (width,), std=0.1, mean=1)


def _llama_weights(recipe: Recipe) -> Iterator[_Weight]:
    """Each layer adds less than the embedding holds, so that rounding errors are not blown up with depth."""
    width, logit_std = recipe.width, 1.5
    query_width, kv_width = recipe.heads * recipe.head_size, recipe.kv_heads * recipe.head_size
    yield _Weight("token_embd.weight", (recipe.vocab, width), std=1)
    for layer in range(recipe.layers):
        yield _norm(f"blk.{layer}.attn_norm.weight", width)
        # Flatter scores would average a long context away.
        yield _matrix(f"blk.{layer}.attn_q.weight", query_width, width, gain=2)
        yield _matrix(f"blk.{layer}.attn_k.weight", kv_width, width)
        yield _matrix(f"blk.{layer}.attn_v.weight", kv_width, width)
        yield _matrix(f"blk.{layer}.attn_output.weight", width, query_width, gain=0.25)
        yield _norm(f"blk.{layer}.ffn_norm.weight", width)
        yield _matrix(f"blk.{layer}.ffn_gate.weight", recipe.ffn, width)
        yield _matrix(f"blk.{layer}.ffn_up.weight", recipe.ffn, width)
        yield _matrix(f"blk.{layer}.ffn_down.weight", width, recipe.ffn, gain=0.25)
    if recipe.tied:
        # Weights of both signs, or the head would find the input's own embedding and always repeat it.
        yield _Weight("output_norm.weight", (width,), std=logit_std / math.sqrt(width))
    else:
        yield _norm("output_norm.weight", width)
        yield _matrix("output.weight", recipe.vocab, width, gain=logit_std)


_ARCHITECTURES: dict[str, Callable[[Recipe], Iterator[_Weight]]] = {"llama": _llama_weights}


def _parse_override(key: str, text: str) -> int | str:
    if key == "type":
        for name in (*RANDOM_TYPES, MIXED):
            if name.lower() == text.lower():
                return name
        raise StrataError(f"a synthetic model cannot have type={text}; use one of {', '.join(RANDOM_TYPES)}, {MIXED}")
    if key not in _LIMITS:
        raise StrataError(f"a synthetic model has no setting {key!r}; use one of type, {', '.join(_LIMITS)}")
    least, greatest = _LIMITS[key]
    if not (text.isdecimal() and len(text) <= len(str(2**64)) and least <= int(text) <= greatest):
        raise StrataError(f"a synthetic model cannot have {key}={text}; use a whole number from {least} to {greatest}")
    return bool(int(text)) if key == "tied" else int(text)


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
        "feed_forward_length": recipe.ffn,
        "vocab_size": recipe.vocab,
        "attention.head_count": recipe.heads,
        "attention.head_count_kv": recipe.kv_heads,
        "attention.key_length": recipe.head_size,
        "attention.value_length": recipe.head_size,
        # Rounded as a file stores it, so that the spec and its file give the same bits.
        "attention.layer_norm_rms_epsilon": float(np.float32(1e-5)),
        "rope.dimension_count": recipe.head_size,
        "rope.freq_base": recipe.rope_base,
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
    for name, shape, std, mean in _ARCHITECTURES[recipe.architecture](recipe):
        if len(shape) == 1:
            type_name = "F32"
        elif recipe.type == MIXED:
            type_name = next(each for each in rotation if shape[-1] % TENSOR_TYPES[each].block_values == 0)
        else:
            type_name = recipe.type
        yield random_tensor(name, type_name, shape, recipe.seed, std, mean)


def synthetic_model(spec: str) -> ModelFile:
    """The model `[synth:]NAME[,key=value...]`. No weight exists until its rows are read."""
    recipe = _parse_spec(spec)
    source = SYNTH_PREFIX + spec.removeprefix(SYNTH_PREFIX)
    return ModelFile(source, _metadata(recipe, source), {tensor.name: tensor for tensor in _tensors(recipe)})


def _pieces(tensor: Tensor) -> Iterator[np.ndarray]:
    step = max(1, (4 << 20) // tensor.row_bytes)
    for start in range(0, tensor.num_rows, step):
        yield tensor.read_rows(start, min(start + step, tensor.num_rows))


def _add_metadata(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, np.ndarray):
        writer.add_array(key, value.tolist())
    elif type(value) is int:
        # The package would choose a signed type, which llama.cpp refuses for a count.
        writer.add_uint32(key, value)
    else:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def write_gguf(model: ModelFile, out: Path) -> None:
    """Writes a synthetic model as one GGUF file, a few megabytes at a time. A failure leaves `out` as it was."""
    total_bytes = sum(tensor.num_bytes for tensor in model.tensors.values())
    try:
        with (
            replacing(out) as path,
            closing(gguf.GGUFWriter(path, model.metadata["general.architecture"])) as writer,
            progress_bar(f"Writing {out.name}", total_bytes, "B") as bar,
        ):
            for key, value in model.metadata.items():
                if key != "general.architecture":
                    _add_metadata(writer, key, value)
            for tensor in model.tensors.values():
                # The package has no name for Q2_0. Unless the values are said to be bytes, it just writes the id.
                type_id = cast(gguf.GGMLQuantizationType, tensor.type.id)
                writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.num_bytes, type_id)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            # The package's own routine for the data wants each tensor whole in memory.
            assert writer.fout is not None
            (file,) = writer.fout
            writer.write_padding(file, file.tell())
            for tensor in model.tensors.values():
                for piece in _pieces(tensor):
                    bar.update(file.write(piece.data))
                writer.write_padding(file, tensor.num_bytes)
    except OSError as error:
        raise StrataError(
            f"cannot write {out} ({total_bytes / 1e6:,.0f} MB): {error.strerror}; choose another path"
        ) from error

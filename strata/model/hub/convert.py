"""Converts a Hugging Face `llama` folder to one GGUF file."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from strata.atomic_file import explaining_write_errors, replacing
from strata.errors import StrataError
from strata.model.files.preview import blank_tensor
from strata.model.files.tensor import ModelFile, Tensor, TensorType
from strata.model.files.tensor_types import TENSOR_TYPES, decode_rows
from strata.model.hub.convert_tokenizer import add_tokenizer
from strata.model.hub.hf_folder import folder_title, open_weights
from strata.model.hub.llama_config import LlamaConfig, read_llama_config
from strata.progress import progress_bar

FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "Q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
}
_VALUES_PER_STEP = 1 << 20


@dataclass(frozen=True)
class _Output:
    """A tensor to write. If `head_dim` is set, its outputs are reordered for RoPE within heads of that width."""

    name: str
    source: Tensor
    type: TensorType
    head_dim: int | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        *outer, row_length = self.source.shape
        return (*outer, row_length // self.type.block_values * self.type.block_bytes)


def convert(folder: Path, out: Path, type_name: str = "Q8_0", remedy: str = "choose another path") -> None:
    """Write the model in `folder` to `out`, with matrices of type `type_name`.

    `out` appears whole or not at all. It may replace a GGUF file, but no other. `remedy` ends a write error.
    """
    if type_name not in FILE_TYPES:
        raise StrataError(f"cannot convert to type {type_name!r}; choose one of {', '.join(FILE_TYPES)}")
    config = read_llama_config(folder)
    outputs = _plan_outputs(folder, config, TENSOR_TYPES[type_name])
    writer = _writer_with_metadata(folder, config, type_name)
    with explaining_write_errors(out, remedy):
        _check_replaceable(out)
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as partial:
            _write(writer, partial, outputs)


def preview_conversion(folder: Path, type_name: str = "Q8_0") -> ModelFile:
    """What the file will be, apart from any biases. It needs the folder's settings, and none of its weights."""
    config = read_llama_config(folder)
    keys = {key: item.value for key, item in _writer_with_metadata(folder, config, type_name).kv_data[0].items()}
    numbers = {key: np.array(v) for key, v in keys.items() if isinstance(v, list) and v and isinstance(v[0], int)}
    shapes = {f"{name}.weight": shape for _, name, shape in _modules(config)}
    tensors = {name: blank_tensor(name, _type_for(s, TENSOR_TYPES[type_name]), s) for name, s in shapes.items()}
    return ModelFile(str(folder), keys | numbers, tensors, is_preview=True)


def _writer_with_metadata(folder: Path, config: LlamaConfig, type_name: str) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_name(folder_title(folder))
    writer.add_file_type(FILE_TYPES[type_name])
    _add_geometry(writer, config)
    add_tokenizer(writer, folder, config.vocab_size)
    return writer


def _type_for(shape: tuple[int, ...], matrix_type: TensorType) -> TensorType:
    if len(shape) == 1:
        return TENSOR_TYPES["F32"]
    return TENSOR_TYPES["F16"] if shape[-1] % matrix_type.block_values else matrix_type


def _check_replaceable(out: Path) -> None:
    """No input of a conversion is a GGUF file, so this also protects the inputs, under any name."""
    if out.is_file():
        with out.open("rb") as file:
            if file.read(4) in (b"GGUF", b""):
                return
    if out.exists():
        raise StrataError(f"{out} exists and is not a GGUF file, so it is left alone; name another output file")


def _add_geometry(writer: gguf.GGUFWriter, config: LlamaConfig) -> None:
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _modules(config: LlamaConfig) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each module's Hugging Face name, its name in GGUF, and the shape of its weight."""
    width, ffn_width = config.hidden_size, config.intermediate_size
    q_width, kv_width = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    yield "model.embed_tokens", "token_embd", (config.vocab_size, width)
    for layer in range(config.num_hidden_layers):
        for theirs, ours, shape in (
            ("input_layernorm", "attn_norm", (width,)),
            ("self_attn.q_proj", "attn_q", (q_width, width)),
            ("self_attn.k_proj", "attn_k", (kv_width, width)),
            ("self_attn.v_proj", "attn_v", (kv_width, width)),
            ("self_attn.o_proj", "attn_output", (width, q_width)),
            ("post_attention_layernorm", "ffn_norm", (width,)),
            ("mlp.gate_proj", "ffn_gate", (ffn_width, width)),
            ("mlp.up_proj", "ffn_up", (ffn_width, width)),
            ("mlp.down_proj", "ffn_down", (width, ffn_width)),
        ):
            yield f"model.layers.{layer}.{theirs}", f"blk.{layer}.{ours}", shape
    yield "model.norm", "output_norm", (width,)
    if not config.tie_word_embeddings:
        yield "lm_head", "output", (config.vocab_size, width)


def _plan_outputs(folder: Path, config: LlamaConfig, matrix_type: TensorType) -> list[_Output]:
    """Match the folder's tensors with those that `config` calls for, leaving none out on either side."""
    remaining = open_weights(folder)
    float32 = TENSOR_TYPES["F32"]

    def take(name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = remaining.pop(name, None)
        if tensor is None or tensor.shape != shape:
            found = "is missing" if tensor is None else f"has shape {tensor.shape}"
            raise StrataError(
                f"{folder}: tensor {name} {found}, and config.json calls for {shape}; use the files of one model"
            )
        return tensor

    outputs = []
    if config.rope_divisors is not None:
        row = config.rope_divisors.view(np.uint8)[None]
        divisors = Tensor("rope_freqs", float32, config.rope_divisors.shape, lambda start, stop: row[start:stop])
        outputs.append(_Output("rope_freqs.weight", divisors, float32))
    for theirs, ours, shape in _modules(config):
        head_dim = config.head_dim if ours.endswith(("attn_q", "attn_k")) else None
        kind = _type_for(shape, matrix_type)
        outputs.append(_Output(f"{ours}.weight", take(f"{theirs}.weight", shape), kind, head_dim))
        if theirs.endswith("_proj") and f"{theirs}.bias" in remaining:
            outputs.append(_Output(f"{ours}.bias", take(f"{theirs}.bias", shape[:1]), float32, head_dim))

    # Some folders also save a tied head, or RoPE's angles; both follow from the rest.
    unknown = [name for name in remaining if name != "lm_head.weight" and not name.endswith("rotary_emb.inv_freq")]
    if unknown:
        raise StrataError(f"{folder}: tensor {min(unknown)} has no place in this llama model; use plain llama weights")
    return outputs


def _write(writer: gguf.GGUFWriter, path: Path, outputs: list[_Output]) -> None:
    for output in outputs:
        shape, kind = output.stored_shape, gguf.GGMLQuantizationType(output.type.id)
        writer.add_tensor_info(output.name, shape, np.dtype(np.uint8), output.source.num_rows * shape[-1], kind)
    total_bytes = sum(output.source.num_bytes for output in outputs)
    with closing(writer), progress_bar("Converting", total_bytes, "B") as bar:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        # The package's own routine for the data does not say why a write failed.
        assert writer.fout is not None
        (file,) = writer.fout
        writer.write_padding(file, file.tell())
        for output in outputs:
            writer.write_padding(file, file.write(_encode(output).data))
            bar.update(output.source.num_bytes)


def _encode(output: _Output) -> np.ndarray:
    """The tensor's bytes in the file. Only a few rows exist as float32 at a time."""
    source, kind = output.source, gguf.GGMLQuantizationType(output.type.id)
    stored = np.empty((source.num_rows, output.stored_shape[-1]), np.uint8)
    step = max(1, _VALUES_PER_STEP // source.shape[-1])
    for start in range(0, source.num_rows, step):
        stop = min(start + step, source.num_rows)
        stored[start:stop] = gguf.quants.quantize(decode_rows(source, start, stop), kind).view(np.uint8)
    if output.head_dim is None:
        return stored
    # Hugging Face's RoPE pairs output j of a head with j + head_dim/2, and GGUF's pairs 2j with 2j + 1.
    halves = stored.reshape(source.shape[0] // output.head_dim, 2, output.head_dim // 2, -1)
    return np.ascontiguousarray(halves.swapaxes(1, 2))

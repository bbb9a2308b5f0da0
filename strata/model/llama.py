"""The `llama` architecture: which tensors it has, and which blocks they make."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from strata.device.plan import Launch
from strata.device.target import Target
from strata.model.attention import Attention, Pages, Rotation, padded_head_size
from strata.model.blocks import FeedForward, NormedProjection
from strata.model.file import ModelFile, Tensor
from strata.model.geometry import Geometry, read_geometry, unusable
from strata.model.layout import PaddedRows, check_matrix_type
from strata.model.projection import Projection
from strata.model.tensor_types import decode_rows
from strata.model.workspace import Workspace


@dataclass(frozen=True)
class Layer:
    attention: Attention
    feed_forward: FeedForward

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        yield from self.attention.launches(work, width)
        yield from self.feed_forward.launches(work, width)


class Llama:
    """A checked file. Nothing is read or allocated until a device loads the blocks' buffers."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self._refuse_variants()
        self.geometry = read_geometry(file)
        self._check_tensors()
        self.embedding = file.tensors["token_embd.weight"]

    def layers(self, target: Target, begin: int, end: int, pages: Pages) -> list[Layer]:
        """Layers [begin, end), in order."""
        divisors = self._vector("rope_freqs.weight") if "rope_freqs.weight" in self.file.tensors else 1.0
        rotation = Rotation.of(self.geometry, divisors)
        layers = []
        for prefix in (f"blk.{layer}." for layer in range(begin, end)):
            qkv = self._normed(target, prefix, "attn_norm", "attn_q", "attn_k", "attn_v")
            gate_up = self._normed(target, prefix, "ffn_norm", "ffn_gate", "ffn_up")
            attention = Attention(self.geometry, pages, rotation, qkv, self._stack(target, prefix, "attn_output"))
            layers.append(Layer(attention, FeedForward(gate_up, self._stack(target, prefix, "ffn_down"))))
        return layers

    def head(self, target: Target) -> NormedProjection:
        return self._normed(
            target, "", "output_norm", "output" if "output.weight" in self.file.tensors else "token_embd"
        )

    def _normed(self, target: Target, prefix: str, norm: str, *names: str) -> NormedProjection:
        gain = self._vector(f"{prefix}{norm}.weight")
        return NormedProjection(gain, self.geometry.epsilon, self._stack(target, prefix, *names))

    def _stack(self, target: Target, prefix: str, *names: str) -> Projection:
        tensors = [self.file.tensors[f"{prefix}{name}.weight"] for name in names]
        if names[0] == "attn_q":
            parts = [PaddedRows(tensor, self.geometry.head_size, padded_head_size(self.geometry)) for tensor in tensors]
        else:
            parts = [PaddedRows.whole(tensor) for tensor in tensors]
        biases = [f"{prefix}{name}.bias" for name in names]
        return Projection(target, parts, [self._vector(name) if name in self.file.tensors else None for name in biases])

    def _vector(self, name: str) -> np.ndarray:
        return decode_rows(self.file.tensors[name], 0, 1)[0]

    def _refuse_variants(self) -> None:
        metadata = self.file.metadata
        if np.any(metadata.get("llama.expert_count", 0)):
            raise unusable(self.file, "Strata does not run `llama` models with experts (llama.expert_count)")
        # A factor with no type means linear scaling.
        factor = metadata.get("llama.rope.scaling.factor", metadata.get("llama.rope.scale_linear", 1))
        scaling = str(metadata.get("llama.rope.scaling.type", "none" if np.isin(factor, (0, 1)).all() else "linear"))
        if scaling != "none":
            raise unusable(self.file, f"Strata does not implement RoPE scaling of type {scaling!r}")

    def _check_tensors(self) -> None:
        unknown: dict[str, Tensor] = dict(self.file.tensors)
        for name, shape, is_required in _tensor_shapes(self.geometry):
            tensor = unknown.pop(name, None)
            if tensor is None:
                if is_required:
                    raise unusable(self.file, f"the tensor {name} is missing")
            elif tensor.shape != shape:
                raise unusable(self.file, f"the tensor {name} has shape {tensor.shape}, and the metadata says {shape}")
            elif len(shape) == 2 and (name != "token_embd.weight" or "output.weight" not in self.file.tensors):
                check_matrix_type(tensor)
        if unknown:
            raise unusable(self.file, f"the `llama` architecture has no tensor {next(iter(unknown))!r}")


def _tensor_shapes(g: Geometry) -> Iterator[tuple[str, tuple[int, ...], bool]]:
    """Each tensor's name and shape, and whether a file must have it."""
    yield "token_embd.weight", (g.vocab_size, g.width), True
    yield "output_norm.weight", (g.width,), True
    yield "output.weight", (g.vocab_size, g.width), False
    yield "rope_freqs.weight", (g.rope_size // 2,), False
    queries, keys = g.num_heads * g.head_size, g.num_kv_heads * g.head_size
    matrices = {
        "attn_q": (queries, g.width),
        "attn_k": (keys, g.width),
        "attn_v": (keys, g.width),
        "attn_output": (g.width, queries),
        "ffn_gate": (g.ffn_width, g.width),
        "ffn_up": (g.ffn_width, g.width),
        "ffn_down": (g.width, g.ffn_width),
    }
    for layer in range(g.num_layers):
        for name in ("attn_norm", "ffn_norm"):
            yield f"blk.{layer}.{name}.weight", (g.width,), True
        for name, shape in matrices.items():
            yield f"blk.{layer}.{name}.weight", shape, True
            yield f"blk.{layer}.{name}.bias", shape[:1], False

"""Blocks from a file's tensors. An architecture is a choice among these, layer by layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from strata.device.plan import Launch
from strata.device.target import Target
from strata.kernels.sizes import LANES
from strata.model.attention import Attention, Pages, Rotation, padded_head_size
from strata.model.blocks import FeedForward, NormedProjection
from strata.model.delta_net import MAX_STATE_SIZE, MAX_TAPS, DeltaNet, DeltaSizes, DeltaVectors
from strata.model.experts import Experts
from strata.model.file import ModelFile, Tensor
from strata.model.geometry import Geometry, positive, unusable
from strata.model.layout import PaddedRows
from strata.model.projection import Projection
from strata.model.tensors import Tensors, with_rows
from strata.model.workspace import Workspace


@dataclass(frozen=True)
class Layer:
    mixer: Attention | DeltaNet
    feed_forward: FeedForward | Experts

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        yield from self.mixer.launches(work, width)
        yield from self.feed_forward.launches(work, width)


class Builder:
    """Blocks for one target and one stage's pages. Matrices are not read until a device loads the blocks' buffers.

    `prefix` is a layer's, such as "blk.3.", and `norm` names the gain before a block.
    """

    def __init__(self, file: ModelFile, geometry: Geometry, target: Target, pages: Pages) -> None:
        self.file, self.geometry, self.tensors = file, geometry, Tensors(file)
        self._target, self._pages = target, pages

    def head(self) -> NormedProjection:
        name = "output.weight" if "output.weight" in self.tensors else "token_embd.weight"
        matrix = self.tensors.matrix(name, self.geometry.vocab_size, self.geometry.width)
        return self._normed(self._gain("output_norm"), self._projection(matrix))

    def attention(self, prefix: str, norm: str, *, far_pairs: bool, head_norms: bool, gated: bool) -> Attention:
        """With `far_pairs`, RoPE turns values j and j + rope_size / 2 together, which are made neighbours here."""
        g, gain = self.geometry, self._gain(prefix + norm)
        size, padded, num_queries = g.head_size, padded_head_size(g), g.num_heads * g.head_size
        q = self.tensors.matrix(f"{prefix}attn_q.weight", num_queries * (1 + gated), g.width)
        k, v = (self.tensors.matrix(f"{prefix}attn_{n}.weight", g.num_kv_heads * size, g.width) for n in "kv")
        order = np.arange(size)
        if far_pairs:
            order[: g.rope_size] = order[: g.rope_size].reshape(2, -1).T.ravel()
        # A gated head's rows are [query ; gate].
        q_rows = np.arange(q.num_rows).reshape(g.num_heads, 1 + gated, size)
        picks = [(q, q_rows[:, 0, order]), (k, np.arange(k.num_rows).reshape(-1, size)[:, order])]
        picks += [(v, np.arange(v.num_rows))] + [(q, q_rows[:, -1])] * gated
        tensors = [with_rows(tensor, rows.ravel()) for tensor, rows in picks]
        parts = [PaddedRows(tensor, size, padded) for tensor in tensors[:3]] + [*map(PaddedRows.whole, tensors[3:])]
        biases = [None if (bias := self._bias(tensor)) is None else bias[rows.ravel()] for tensor, rows in picks]
        gains = None
        if head_norms:
            gains = np.array([self.tensors.values(f"{prefix}attn_{n}_norm.weight", size)[order] for n in "qk"])
            gains = np.pad(gains, ((0, 0), (0, padded - size)))
        qkv = self._normed(gain, Projection(self._target, parts, biases))
        output = self._biased(self.tensors.matrix(f"{prefix}attn_output.weight", g.width, num_queries))
        return Attention(g, self._pages, self._rotation, qkv, output, gains)

    def delta_net(self, prefix: str, norm: str) -> DeltaNet:
        keys = "group_count", "time_step_rank", "state_size", "conv_kernel"
        s = DeltaSizes(*(positive(self.file, f"ssm.{key}") for key in keys))
        if s.head_size % LANES or s.head_size > MAX_STATE_SIZE or s.num_taps > MAX_TAPS:
            raise unusable(
                self.file,
                f"ssm.state_size is {s.head_size} and ssm.conv_kernel {s.num_taps}; Strata takes a multiple of "
                f"{LANES} up to {MAX_STATE_SIZE}, and at most {MAX_TAPS}",
            )
        gain, width, values = self._gain(prefix + norm), self.geometry.width, self.tensors.values
        front = self._projection(
            *self.tensors.pair(prefix, ("attn_qkv", "attn_gate"), (s.num_channels, s.num_values), width),
            *self.tensors.pair(prefix, ("ssm_beta", "ssm_alpha"), (s.num_value_heads, s.num_value_heads), width),
        )
        vectors = DeltaVectors(
            taps=values(f"{prefix}ssm_conv1d.weight", s.num_channels, s.num_taps),
            rates=np.array([values(prefix + name, s.num_value_heads) for name in ("ssm_a", "ssm_dt.bias")]),
            gain=values(f"{prefix}ssm_norm.weight", s.head_size),
        )
        output = self._projection(self.tensors.matrix(f"{prefix}ssm_out.weight", width, s.num_values))
        return DeltaNet(s, vectors, self._normed(gain, front), output, self.geometry.epsilon, self._pages.num_slots)

    def feed_forward(self, prefix: str, norm: str) -> FeedForward:
        gain = self._gain(prefix + norm)
        *gate_up, down = self._gate_up_down(prefix, "", positive(self.file, "feed_forward_length"))
        return FeedForward(self._normed(gain, self._biased(*gate_up)), self._biased(down))

    def experts(self, prefix: str, norm: str, *, width_key: str, shared: bool) -> Experts:
        """`width_key` is the setting that gives an expert's width."""
        count, num_used = positive(self.file, "expert_count"), positive(self.file, "expert_used_count")
        if num_used > count:
            raise unusable(self.file, f"it asks for {num_used} of its {count} experts")
        gain, width, inner = self._gain(prefix + norm), self.geometry.width, positive(self.file, width_key)
        front, shared_down = [self.tensors.matrix(f"{prefix}ffn_gate_inp.weight", count, width)], None
        if shared:
            shared_width = positive(self.file, "expert_shared_feed_forward_length")
            *shared_gate_up, down = self._gate_up_down(prefix, "_shexp", shared_width)
            front += [self.tensors.matrix(f"{prefix}ffn_gate_inp_shexp.weight", 1, width), *shared_gate_up]
            shared_down = self._projection(down)
        gate_up = self.tensors.pair(prefix, ("ffn_gate_exps", "ffn_up_exps"), (inner, inner), count, width)
        down = self.tensors.matrix(f"{prefix}ffn_down_exps.weight", count, width, inner)
        normed = self._normed(gain, self._projection(*front))
        return Experts(normed, self._projection(*gate_up), self._projection(down), shared_down, count, num_used)

    @cached_property
    def _rotation(self) -> Rotation:
        name, count = "rope_freqs.weight", self.geometry.rope_size // 2
        return Rotation.of(self.geometry, self.tensors.values(name, count) if name in self.tensors else 1.0)

    def _gate_up_down(self, prefix: str, suffix: str, inner: int) -> Sequence[Tensor]:
        width = self.geometry.width
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return [self.tensors.matrix(f"{prefix}ffn_{name}{suffix}.weight", *shape) for name, shape in shapes.items()]

    def _gain(self, name: str) -> np.ndarray:
        return self.tensors.values(f"{name}.weight", self.geometry.width)

    def _bias(self, matrix: Tensor) -> np.ndarray | None:
        name = matrix.name.removesuffix("weight") + "bias"
        return self.tensors.values(name, matrix.num_rows) if name in self.tensors else None

    def _normed(self, gain: np.ndarray, projection: Projection) -> NormedProjection:
        return NormedProjection(gain, self.geometry.epsilon, projection)

    def _projection(self, *matrices: Tensor) -> Projection:
        return Projection(self._target, [PaddedRows.whole(matrix) for matrix in matrices])

    def _biased(self, *matrices: Tensor) -> Projection:
        """A projection with the biases that the file has for these matrices."""
        return Projection(self._target, [*map(PaddedRows.whole, matrices)], [*map(self._bias, matrices)])

"""`qwen35` and `qwen35moe` (Qwen3.5 and 3.6): gated delta nets, with gated attention every few layers."""

import numpy as np

from strata.model.attention import Attention
from strata.model.builder import Builder, Layer
from strata.model.delta_net import DeltaNet
from strata.model.geometry import positive, setting, unusable

# Despite its name, this norm comes before the feed-forward block and does not touch attention's output.
_SECOND_NORM = "post_attention_norm"


def dense_layer(build: Builder, index: int) -> Layer:
    return Layer(_mixer(build, index), build.feed_forward(f"blk.{index}.", _SECOND_NORM))


def experts_layer(build: Builder, index: int) -> Layer:
    mixer = _mixer(build, index)
    return Layer(
        mixer, build.experts(f"blk.{index}.", _SECOND_NORM, width_key="expert_feed_forward_length", shared=True)
    )


def _mixer(build: Builder, index: int) -> Attention | DeltaNet:
    if _is_recurrent(build, index):
        return build.delta_net(f"blk.{index}.", "attn_norm")
    return build.attention(f"blk.{index}.", "attn_norm", far_pairs=True, head_norms=True, gated=True)


def _is_recurrent(build: Builder, index: int) -> bool:
    listed = setting(build.file, "attention.recurrent_layers")
    if listed is None:
        return (index + 1) % positive(build.file, "full_attention_interval", default=4) != 0
    if not isinstance(listed, np.ndarray) or len(listed) < build.geometry.num_layers:
        raise unusable(build.file, "attention.recurrent_layers does not have an entry for each layer")
    return bool(listed[index])

"""`qwen3` and `qwen3moe`: attention with a norm on each query and key."""

from strata.model.attention import Attention
from strata.model.builder import Builder, Layer


def dense_layer(build: Builder, index: int) -> Layer:
    return Layer(_attention(build, index), build.feed_forward(f"blk.{index}.", "ffn_norm"))


def experts_layer(build: Builder, index: int) -> Layer:
    attention = _attention(build, index)
    return Layer(
        attention, build.experts(f"blk.{index}.", "ffn_norm", width_key="expert_feed_forward_length", shared=False)
    )


def _attention(build: Builder, index: int) -> Attention:
    return build.attention(f"blk.{index}.", "attn_norm", far_pairs=True, head_norms=True, gated=False)

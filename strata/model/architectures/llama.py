"""`llama`: plain attention, and a dense feed-forward block or (as in Mixtral) experts."""

import numpy as np

from strata.model.builder import Builder, Layer
from strata.model.geometry import setting


def layer(build: Builder, index: int) -> Layer:
    prefix = f"blk.{index}."
    attention = build.attention(prefix, "attn_norm", far_pairs=False, head_norms=False, gated=False)
    if np.any(setting(build.file, "expert_count")):
        return Layer(attention, build.experts(prefix, "ffn_norm", width_key="feed_forward_length", shared=False))
    return Layer(attention, build.feed_forward(prefix, "ffn_norm"))

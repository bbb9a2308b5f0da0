"""Tiny models whose layers, between them, run every kind of block. Their sizes are deliberately uneven."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Case:
    """`layers` says what each layer has in it. `tolerance` bounds a row's error, relative to what the layer adds."""

    architecture: str
    settings: Mapping[str, Any]
    layers: tuple[str, ...]
    kv_type: str = "f32"
    kv_resident: int = 0
    expert_type: str = "F16"
    tolerance: float = 1e-4


VOCAB_SIZE, BOUNDARY = 300, 7
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "context_length": 4096,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.head_count": 6,
    "attention.head_count_kv": 2,
    "attention.key_length": 64,
    "attention.value_length": 64,
}
_LLAMA = _COMMON | {"block_count": 1, "embedding_length": 256, "feed_forward_length": 256}
_HYBRID = _COMMON | {
    "embedding_length": 160,
    "rope.dimension_count": 16,
    "rope.freq_base": 1e7,
    "ssm.conv_kernel": 3,
    "ssm.state_size": 32,
    "ssm.group_count": 3,
    "ssm.time_step_rank": 6,
    "expert_count": 11,
    "expert_used_count": 3,
    "expert_feed_forward_length": 96,
    "expert_shared_feed_forward_length": 32,
}
_TABLE_SIZES = np.array([53, 59, 61, 67, 71, 73], np.uint64)
_FLASH = _HYBRID | {
    "block_count": 3,
    "attention.recurrent_layers": np.array([True, False, True]),
    "attention.compress_ratios": np.array([0, 8, 0]),
    "attention.indexer.head_count": 5,
    "attention.indexer.key_length": 32,
    "attention.indexer.top_k": 24,
    "hyper_connection.count": 3,
    "hyper_connection.low_rank": 48,
    "ple.layers": np.array([2]),
    "ple.ngram_size": 4,
    "ple.heads_per_ngram": 2,
    "ple.conv_kernel": 3,
    "ple.eos_token_id": BOUNDARY,
    "embedding_length_per_layer_input": 32,
    "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071, 9999999999971], np.uint64),
    "ple.head_vocab_sizes": _TABLE_SIZES,
    "ple.head_offsets": np.cumsum(_TABLE_SIZES) - _TABLE_SIZES,
}

# The reference keeps keys and values exact, so the tolerances of fp16 and int8 are those of their rounding.
BLOCK_CASES = (
    Case("llama", _LLAMA, ("attention on fp16 K/V, feed-forward",), kv_type="fp16", tolerance=2e-3),
    Case("llama", _LLAMA, ("attention on int8 K/V, partly in host memory",), "int8", kv_resident=64, tolerance=2e-2),
    Case("qwen35moe", _HYBRID | {"block_count": 2, "full_attention_interval": 2}, ("delta net", "gated attention")),
    Case("qwen4exp", _FLASH, ("hyper-connections, delta net, experts", "sparse attention", "n-gram injection")),
)


def experts_case(type_name: str) -> Case:
    """A value that rounds to int8 the other way in float32 moves a row by about 1e-3."""
    settings = _LLAMA | {"expert_count": 5, "expert_used_count": 2}
    return Case("llama", settings, (f"{type_name} experts",), expert_type=type_name, tolerance=1e-2)

"""The `llama` forward pass in plain float64 NumPy, for tests to compare the engine with."""

import numpy as np

from strata.model.tensor_types import decode_rows


def _values(model, name):
    tensor = model.tensors[name]
    return decode_rows(tensor, 0, tensor.num_rows).astype(np.float64).reshape(tensor.shape)


def _linear(model, name, x):
    bias = _values(model, f"{name}.bias") if f"{name}.bias" in model.tensors else 0
    return x @ _values(model, f"{name}.weight").T + bias


def _rms_norm(model, name, x):
    epsilon = model.metadata["llama.attention.layer_norm_rms_epsilon"]
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * _values(model, f"{name}.weight")


def _rope(model, x):
    """Turns neighbouring pairs at the front of each head of x, (positions, heads, head_size)."""
    turned = model.metadata.get("llama.rope.dimension_count", x.shape[-1])
    frequencies = float(model.metadata.get("llama.rope.freq_base", 10000)) ** (-np.arange(0, turned, 2) / turned)
    if "rope_freqs.weight" in model.tensors:
        frequencies = frequencies / _values(model, "rope_freqs.weight")
    angles = np.arange(len(x))[:, None, None] * frequencies
    pairs = (x[..., 0:turned:2] + 1j * x[..., 1:turned:2]) * np.exp(1j * angles)
    result = x.copy()
    result[..., 0:turned:2], result[..., 1:turned:2] = pairs.real, pairs.imag
    return result


def _attention(model, block, x):
    num_heads = model.metadata["llama.attention.head_count"]
    num_kv_heads = model.metadata.get("llama.attention.head_count_kv", num_heads)
    q = _rope(model, _linear(model, f"{block}.attn_q", x).reshape(len(x), num_heads, -1))
    k = _rope(model, _linear(model, f"{block}.attn_k", x).reshape(len(x), num_kv_heads, -1))
    v = _linear(model, f"{block}.attn_v", x).reshape(len(x), num_kv_heads, -1)
    visible = np.tri(len(x), dtype=bool)
    heads = []
    for head in range(num_heads):
        kv_head = head // (num_heads // num_kv_heads)
        scores = np.where(visible, q[:, head] @ k[:, kv_head].T / np.sqrt(q.shape[-1]), -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        heads.append(weights / weights.sum(axis=-1, keepdims=True) @ v[:, kv_head])
    return _linear(model, f"{block}.attn_output", np.concatenate(heads, axis=-1))


def _ffn(model, block, x):
    gate = _linear(model, f"{block}.ffn_gate", x)
    silu = gate * (1 + np.tanh(gate / 2)) / 2
    return _linear(model, f"{block}.ffn_down", silu * _linear(model, f"{block}.ffn_up", x))


def reference_logits(model, tokens):
    """The logits after each of `tokens`, which start at position 0: float64, (len(tokens), vocab)."""
    h = _values(model, "token_embd.weight")[np.asarray(tokens)]
    for layer in range(model.metadata["llama.block_count"]):
        block = f"blk.{layer}"
        h = h + _attention(model, block, _rms_norm(model, f"{block}.attn_norm", h))
        h = h + _ffn(model, block, _rms_norm(model, f"{block}.ffn_norm", h))
    head = "output" if "output.weight" in model.tensors else "token_embd"
    return _linear(model, head, _rms_norm(model, "output_norm", h))

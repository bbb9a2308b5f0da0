"""What each kernel computes, in float64."""

import numpy as np


def rms_norm(x, gain, epsilon):
    return x / np.sqrt(np.mean(x.astype(np.float64) ** 2, axis=-1, keepdims=True) + epsilon) * gain


def rounded_to_int8(x):
    """`x` after rounding to 255 levels in blocks of 32."""
    blocks = x.reshape(len(x), -1, 32).astype(np.float64)
    step = np.abs(blocks).max(axis=-1, keepdims=True) / 127
    return (np.round(blocks / np.where(step > 0, step, 1)) * step).reshape(x.shape)


def swiglu(gate, up):
    return gate / (1 + np.exp(-gate.astype(np.float64))) * up


def rotated(x, positions, rope_size, base):
    """RoPE on neighbouring pairs of (positions, heads, head size)."""
    angles = np.asarray(positions, np.float64)[:, None, None] * base ** (-np.arange(0, rope_size, 2) / rope_size)
    pairs = (x[..., 0:rope_size:2] + 1j * x[..., 1:rope_size:2].astype(np.float64)) * np.exp(1j * angles)
    out = x.astype(np.float64)
    out[..., 0:rope_size:2], out[..., 1:rope_size:2] = pairs.real, pairs.imag
    return out


def attention(query, keys, values):
    """One position's heads, (heads, size), over (positions, K/V heads, size)."""
    shared_by = len(query) // keys.shape[1]
    scores = np.einsum("hd,thd->ht", query, keys.repeat(shared_by, axis=1)) / np.sqrt(query.shape[-1])
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.einsum("ht,thd->hd", weights / weights.sum(axis=1, keepdims=True), values.repeat(shared_by, axis=1))

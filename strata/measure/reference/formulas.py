"""The formulas of the blocks, over whole sequences that start at position 0."""

from collections.abc import Sequence

import numpy as np


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x.astype(np.float64) / 2)) / 2


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


def swiglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    return silu(gate) * up


def softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def rms_norm(x: np.ndarray, gain: np.ndarray, epsilon: float) -> np.ndarray:
    return x / np.sqrt(np.mean(x.astype(np.float64) ** 2, axis=-1, keepdims=True) + epsilon) * gain


def rounded_to_int8(x: np.ndarray) -> np.ndarray:
    """`x` after rounding to 255 levels in blocks of 32."""
    blocks = x.reshape(-1, 32).astype(np.float64)
    step = np.abs(blocks).max(axis=-1, keepdims=True) / 127
    return (np.round(blocks / np.where(step > 0, step, 1)) * step).reshape(x.shape)


def rotated(
    x: np.ndarray,
    positions: Sequence[int] | np.ndarray,
    rope_size: int,
    base: float,
    far_pairs: bool = False,
    divisors: np.ndarray | float = 1.0,
) -> np.ndarray:
    """RoPE on (positions, heads, head size). A pair is two neighbours, or two values `rope_size` / 2 apart."""
    half = np.arange(rope_size // 2)
    first, second = (half, half + len(half)) if far_pairs else (2 * half, 2 * half + 1)
    angles = np.asarray(positions, np.float64)[:, None, None] * base ** (-2 * half / rope_size) / divisors
    out = x.astype(np.float64)
    pairs = (out[..., first] + 1j * out[..., second]) * np.exp(1j * angles)
    out[..., first], out[..., second] = pairs.real, pairs.imag
    return out


def attention(query: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """One position's heads, (heads, size), over (positions, K/V heads, size)."""
    grouped = query.astype(np.float64).reshape(keys.shape[1], -1, query.shape[-1])
    weights = softmax(grouped @ keys.transpose(1, 2, 0) / np.sqrt(query.shape[-1]))
    return (weights @ values.swapaxes(0, 1)).reshape(query.shape)


def selected(position: int, query: np.ndarray, block_keys: np.ndarray, block_size: int, num_blocks: int) -> np.ndarray:
    """The positions that sparse attention sees: the best whole blocks, the earlier on a tie, and what follows them."""
    num_whole = (position + 1) // block_size
    scores = np.maximum(query @ block_keys[:num_whole].T, 0).sum(axis=0)
    best = np.sort(np.argsort(-scores, kind="stable")[:num_blocks])
    inside = best[:, None] * block_size + np.arange(block_size)
    return np.concatenate([inside.ravel(), np.arange(num_whole * block_size, position + 1)])


def convolved(x: np.ndarray, taps: np.ndarray, dilation: int = 1) -> np.ndarray:
    """Each channel of (positions, channels) with its own causal taps, (channels, taps), the last for the present."""
    padded = np.pad(x, (((taps.shape[1] - 1) * dilation, 0), (0, 0)))
    return np.sum([tap * padded[n * dilation :][: len(x)] for n, tap in enumerate(taps.T)], axis=0)


def delta_rule(q: np.ndarray, k: np.ndarray, v: np.ndarray, decay: np.ndarray, beta: np.ndarray) -> np.ndarray:
    """`q`, `k` and `v` are (positions, heads, size), and the other two (positions, heads)."""
    state, out = np.zeros((v.shape[1], k.shape[2], v.shape[2])), np.empty(v.shape)
    for t in range(len(v)):
        state *= decay[t, :, None, None]
        surprise = beta[t, :, None] * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
        state += k[t, :, :, None] * surprise[:, None, :]
        out[t] = np.einsum("hkv,hk->hv", state, q[t])
    return out


def ngram_hashes(tokens: Sequence[int], position: int, multipliers: Sequence[int], boundary: int) -> list[int]:
    """Of the n-grams of 2 tokens and more that end at `position`. Python's integers are exact."""
    hashes, is_cut = [tokens[position] * multipliers[0]], False
    for back, multiplier in enumerate(multipliers[1:], start=1):
        is_cut = is_cut or back > position or tokens[position - back] == boundary
        hashes.append(hashes[-1] ^ (boundary if is_cut else tokens[position - back]) * multiplier)
    return hashes[1:]

"""The ggml storage types, and their decoding on the host."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import gguf
import numpy as np

from strata import host
from strata.errors import StrataError
from strata.model.files.mapped import RowSource
from strata.model.files.tensor import Tensor, TensorType

TENSOR_TYPES: dict[str, TensorType] = {
    kind.name: TensorType(kind.name, int(kind), block_values, block_bytes)
    for kind, (block_values, block_bytes) in gguf.GGML_QUANT_SIZES.items()
}
# The `gguf` package has neither this type nor its decoder.
TENSOR_TYPES["Q2_0"] = TensorType("Q2_0", 42, 64, 18)

# What two IQ4_NL codes stand for, by the 16 bits that hold them in a byte each. Both floats are one word.
_IQ4_VALUES = np.array(gguf.quants.IQ4_NL.kvalues, np.float32)
_IQ4_PAIRS = np.stack([np.tile(_IQ4_VALUES, 256), _IQ4_VALUES.repeat(256)], axis=1).view(np.uint64).ravel()
_LOW_HALVES, _HALF_BITS = np.uint64(0x0F0F0F0F0F0F0F0F), np.uint64(4)
# For each word of eight Q6_K codes: the word with its low bits and their shift, and then the same for its high bits.
_half, _quarter, _word = np.indices((2, 4, 4)).reshape(3, -1)
_Q6_WORDS = np.concatenate([8 * _half + _quarter % 2 * 4 + _word, 16 + 4 * _half + _word])
_Q6_SHIFTS = np.concatenate([_quarter // 2 * 4, _quarter * 2]).astype(np.uint64)
_Q6_MASKS = np.array([0x0F0F0F0F0F0F0F0F, 0x0303030303030303], np.uint64).repeat(32)
# A decoder's temporary arrays stay in the processor's cache.
_PIECE_VALUES = 1 << 18
# A GPU waits while a prompt's first chunk is decoded. More threads than these would queue for the GIL.
_MANY_PIECES, _MOST_THREADS = 4, 6


def decode_rows(tensor: Tensor, start: int, stop: int) -> np.ndarray:
    """Rows [start, stop) of `tensor` as a new float32 array, (stop - start, row length)."""
    return _decode(tensor, tensor.read_rows(start, stop))


def decode_picked_rows(tensor: Tensor, rows: Sequence[int] | np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """The same for scattered rows, such as an embedding's. Each row of `out` takes one of them, or several in turn."""
    return _decode(tensor, pick_rows(tensor, rows), out)


def pick_rows(tensor: Tensor, rows: Sequence[int] | np.ndarray) -> np.ndarray:
    """Scattered rows as they are stored."""
    if isinstance(tensor.read_rows, RowSource):
        return tensor.read_rows.pick(np.asarray(rows, np.int64))
    return np.concatenate([tensor.read_rows(0, 0), *(tensor.read_rows(row, row + 1) for row in rows)])


def _decode(tensor: Tensor, stored: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    values = np.empty((len(stored), tensor.shape[-1]), np.float32) if out is None else out
    decode_blocks, length = _decoder(tensor.type.name), values.shape[1]
    if decode_blocks is None:
        raise StrataError(
            f"tensor {tensor.name} has type {tensor.type.name}, which Strata cannot decode; "
            "use another quantization of this model"
        )
    step, per_row = max(_PIECE_VALUES // length, 1), length // tensor.shape[-1]

    def decode_piece(start: int) -> None:
        blocks = stored[start * per_row : (start + step) * per_row].reshape(-1, tensor.type.block_bytes)
        values[start : start + step] = decode_blocks(blocks).reshape(-1, length)

    starts = range(0, len(values), step)
    if len(starts) < _MANY_PIECES:
        list(map(decode_piece, starts))
    else:
        with ThreadPoolExecutor(min(host.num_cores(), _MOST_THREADS)) as pool:
            list(pool.map(decode_piece, starts))
    return values


@cache
def _decoder(type_name: str) -> Callable[[np.ndarray], np.ndarray] | None:
    """From blocks, (count, block bytes), to their values in order."""
    own = {
        "F32": lambda blocks: blocks.view(np.float32),
        "F16": lambda blocks: blocks.view(np.float16),
        "Q2_0": _decode_q2_0,
        "IQ4_NL": _decode_iq4_nl,
        "Q6_K": _decode_q6_k,
    }
    if type_name in own:
        return own[type_name]
    if reference := getattr(gguf.quants, type_name, None):
        reference.init_grid()
        return reference.dequantize_blocks
    return None


def _scales(blocks: np.ndarray) -> np.ndarray:
    return blocks[:, :2].view(np.float16).astype(np.float32)


def _decode_q2_0(blocks: np.ndarray) -> np.ndarray:
    """A block is a float16 scale and 64 two-bit codes, lowest bits first. A value is scale * (code - 1)."""
    codes = (blocks[:, 2:, None] >> np.array([0, 2, 4, 6], np.uint8)) & 3
    return _scales(blocks) * (codes.reshape(-1, 64).astype(np.float32) - 1)


def _decode_iq4_nl(blocks: np.ndarray) -> np.ndarray:
    """Every token reads rows of this type from the n-gram table, and the package's decoder is several times slower."""
    # NumPy is slow along short rows, so 16 bytes move as one item and are masked as two words.
    packed, codes = blocks[:, 2:].view("V16").copy().view(np.uint64), np.empty((len(blocks), 2), "V16")
    codes[:, :1], codes[:, 1:] = (packed & _LOW_HALVES).view("V16"), (packed >> _HALF_BITS & _LOW_HALVES).view("V16")
    values = _IQ4_PAIRS.take(codes.view(np.uint16).astype(np.intp), mode="wrap").view(np.float32)
    values *= _scales(blocks)
    return values


def _decode_q6_k(blocks: np.ndarray) -> np.ndarray:
    """Flash-Next's embedding has this type, and the package's decoder is several times slower here too."""
    bits = blocks[:, :192].copy().view(np.uint64).take(_Q6_WORDS, axis=1)
    bits >>= _Q6_SHIFTS
    bits &= _Q6_MASKS
    codes = (bits[:, :32] | bits[:, 32:] << _HALF_BITS).view(np.int8) - np.int8(32)
    values = codes.astype(np.float32).reshape(-1, 16)
    values *= (_scales(blocks[:, 208:]) * blocks[:, 192:208].view(np.int8)).reshape(-1, 1)
    return values

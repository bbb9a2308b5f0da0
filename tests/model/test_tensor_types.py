import gguf
import numpy as np
import pytest

from strata.errors import StrataError
from strata.model.files.tensor import Tensor
from strata.model.files.tensor_types import TENSOR_TYPES, decode_rows
from strata.model.synth.random_weights import random_tensor
from tests.support.gguf_bytes import fixture_path

pytestmark = pytest.mark.quick


def tensor_of(type_name, stored):
    kind = TENSOR_TYPES[type_name]
    shape = (len(stored), stored.shape[1] // kind.block_bytes * kind.block_values)
    return Tensor("t", kind, shape, lambda start, stop: stored[start:stop])


def test_q2_0_has_four_levels_lowest_bits_first():
    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b11100100] * 16), np.uint8)
    assert decode_rows(tensor_of("Q2_0", block[None]), 0, 1).tolist() == [[-0.5, 0, 0.5, 1] * 16]


def test_float_rows_come_as_a_float32_copy():
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    forms = {"F32": values, "F16": values.astype(np.float16), "BF16": values.view(np.uint16)[:, 1::2].copy()}
    for type_name, stored in forms.items():
        tensor = tensor_of(type_name, stored.view(np.uint8))
        rows = decode_rows(tensor, 1, 3)
        assert rows.dtype == np.float32 and np.array_equal(rows, values[1:])
        assert not np.shares_memory(rows, stored)
        assert decode_rows(tensor, 2, 2).shape == (0, 4)


def test_a_type_without_a_decoder_is_named():
    with pytest.raises(StrataError, match="type I32"):
        decode_rows(tensor_of("I32", np.zeros((1, 4), np.uint8)), 0, 1)


def test_decoding_equals_ggml():
    blocks = np.load(fixture_path("qwen4exp-tiny/quant-blocks.npz"))
    for type_name in {name.rpartition("_")[0] for name in blocks.files}:
        rows = decode_rows(tensor_of(type_name, blocks[f"{type_name}_bytes"].reshape(4, -1)), 0, 4)
        assert np.array_equal(rows.ravel(), blocks[f"{type_name}_values"].ravel()), type_name


@pytest.mark.parametrize("type_name", ["Q6_K", "IQ4_NL"])
@pytest.mark.parametrize("num_rows", [1, 3001])
def test_our_own_decoders_give_the_packages_bits_in_one_thread_or_several(type_name, num_rows):
    tensor = random_tensor("rows", type_name, (num_rows, 512), seed=0, std=1)
    expected = gguf.dequantize(tensor.read_rows(0, num_rows), gguf.GGMLQuantizationType[type_name])
    assert decode_rows(tensor, 0, num_rows).tobytes() == expected.tobytes()

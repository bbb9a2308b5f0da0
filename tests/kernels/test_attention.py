"""The attention block, between identity matrices that let its own arithmetic show."""

from functools import cache

import numpy as np
import pytest

from strata.kernels.sizes import PAGE, RUN, STRANDS
from strata.model.attention import Attention, padded_head_size
from strata.model.blocks import NormedProjection
from strata.model.geometry import Geometry
from strata.model.layout import PaddedRows
from strata.model.pages import Pages
from strata.model.projection import Projection
from strata.model.rotation import Rotation
from strata.model.workspace import Workspace
from tests import kernel_reference as reference
from tests.forms import FORMS, float_tensor, loaded, opened, places, relative_error, same_bits

CHUNK = 96
# Heads, K/V heads, head size, values that turn, K/V type, and positions. The first wraps round the strands.
CASES = {
    "long": (6, 2, 32, 32, "fp16", RUN * STRANDS + 70),
    "odd head": (3, 3, 22, 12, "f32", 150),
}


def geometry_of(case):
    heads, kv_heads, size, rope_size, *_ = CASES[case]
    return Geometry("llama", 1, (heads + 2 * kv_heads) * size, heads, kv_heads, size, rope_size, 1e4, 0.0, 0, 0)


def inputs(case, length):
    """Rows [q ; k ; v]. Large queries make sharp weights, whose peak moves from run to run."""
    g = geometry_of(case)
    rows = np.random.default_rng(1).standard_normal((length, g.width), np.float32)
    rows[:, : g.num_heads * g.head_size] *= 6
    return rows


class Block:
    """Its output matrix adds the heads onto the queries' part of the hidden row."""

    def __init__(self, device, case, max_context):
        g, target = geometry_of(case), device.target
        identity, ends = np.eye(g.width), np.cumsum([g.num_heads, g.num_kv_heads]) * g.head_size
        parts = [PaddedRows(float_tensor(m), g.head_size, padded_head_size(g)) for m in np.split(identity, ends)]
        qkv = NormedProjection(np.ones(g.width, np.float32), 0.0, Projection(target, parts))
        output = Projection(target, [PaddedRows.whole(float_tensor(identity[:, : ends[0]]))])
        self.device, self.pages = device, Pages(CASES[case][4], 2, max_context)
        self.attention, self.work = (
            Attention(g, self.pages, Rotation.of(g), qkv, output),
            Workspace(target, g.width, CHUNK),
        )
        plans = {width: list(self.attention.launches(self.work, width)) for width in (1, CHUNK)}
        self.plans = loaded(device, plans)
        self.table = np.random.default_rng(2).permutation(self.pages.num_pages).astype(np.int32).reshape(2, -1)
        device.write(self.pages.table, self.table)
        # No cell may be read before it is written.
        for cells in (self.attention.keys, self.attention.values):
            device.write(cells, np.full(cells.num_bytes, 255, np.uint8))

    def run(self, rows, slot, start, step):
        results = []
        for first in range(0, len(rows), step):
            piece = rows[first : first + step]
            self.work.upload(self.device, piece, places(slot, start + first, len(piece)))
            self.plans[1 if step == 1 else CHUNK]()
            results.append(self.work.download(self.device, 0, len(piece)))
        return np.concatenate(results)


@cache
def outputs(form, case):
    """The rows in chunks; the last 80 again one by one, in another slot; and both slots' digests."""
    length = CASES[case][5]
    rows = inputs(case, length)
    with opened(form) as device:
        block = Block(device, case, length)
        chunked = block.run(rows, 0, 0, CHUNK)
        block.run(rows[:-80], 1, 0, 37)
        single = block.run(rows[-80:], 1, length - 80, 1)
        return chunked, single, [list(block.attention.cells(device, pages, length)) for pages in block.table.tolist()]


def expected_heads(case, rows, positions):
    g = geometry_of(case)
    normed = reference.rms_norm(rows, 1, 0).reshape(len(rows), -1, g.head_size)
    turned = reference.rotated(normed[:, : -g.num_kv_heads], range(len(rows)), g.rope_size, g.rope_base)
    q, k, v = turned[:, : g.num_heads], turned[:, g.num_heads :], normed[:, -g.num_kv_heads :]
    if CASES[case][4] == "fp16":
        k, v = (cells.astype(np.float16).astype(np.float64) for cells in (k, v))
    return np.array([reference.attention(q[t], k[: t + 1], v[: t + 1]).ravel() for t in positions])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("form", FORMS)
def test_attention_matches_its_formula(form, case):
    length = CASES[case][5]
    rows, positions = inputs(case, length), [*range(2 * PAGE + 2), *range(length - 80, length)]
    expected = expected_heads(case, rows, positions)
    found = (outputs(form, case)[0].astype(np.float64) - rows)[positions, : expected.shape[1]]
    # A cell on the edge between two fp16 values may round the other way in the reference.
    assert relative_error(found, expected) < (1e-5 if CASES[case][4] == "f32" else 5e-4)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("form", FORMS)
def test_bits_depend_on_neither_the_width_nor_the_pages_nor_the_form(form, case):
    chunked, single, digests = outputs(form, case)
    assert same_bits(single, chunked[-80:])
    assert same_bits(chunked, outputs(FORMS[0], case)[0])
    assert digests == [outputs(FORMS[0], case)[2][0]] * 2


def test_rotation_is_accurate_at_the_end_of_a_long_context():
    g, position = geometry_of("odd head"), 262143
    row = inputs("odd head", 1)
    with opened(FORMS[0]) as device:
        block = Block(device, "odd head", position + 1)
        block.run(row, 0, position, 1)
        page = np.empty((g.num_kv_heads, PAGE // 16, padded_head_size(g), 16), np.float32)
        device.read(block.attention.keys.at(int(block.table[0, -1]) * page.nbytes), page)
    keys = reference.rms_norm(row, 1, 0).reshape(1, -1, g.head_size)[:, g.num_heads : -g.num_kv_heads]
    expected = reference.rotated(keys, [position], g.rope_size, g.rope_base)[0]
    assert relative_error(page[:, -1, : g.head_size, -1], expected) < 1e-6

"""The kernels that a GPU keeps for chunks give the bits of its windows.

The CPU that stands in for a GPU runs the staged ones too, with plain copies. Only the matrix unit's need a card.
"""

from contextlib import closing
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from strata.device.choice import open_device
from strata.link.batch import Span
from strata.measure.synth import synthetic_model
from strata.model.architectures import Model
from strata.worker.stage import DeviceStage, StageOptions
from tests.forms import FORMS, batch_of, same_bits

MODEL = Model(synthetic_model("flash-tiny"))
TOKENS = np.random.default_rng(0).integers(512, size=(3, 200)).tolist()
# Slots out of order, rows that are replayed, rows that stay uncertain, and ragged panels and batches.
BATCHES = (
    (Span(2, 0, 7, 2, 7), Span(0, 0, 70, 70, 70)),
    (Span(1, 0, 35, 35, 35), Span(2, 6, 9, 0, 9, num_accepted=1, num_dropped=1), Span(0, 70, 5, 1, 5)),
    (Span(0, 74, 67, 67, 67, num_accepted=3, num_dropped=1), Span(2, 15, 18, 18, 18, num_accepted=12)),
)


def outputs(form, prefill, staged=False):
    device = open_device(form)
    device.target = replace(device.target, copies_ahead=staged or device.target.copies_ahead)
    options = StageOptions(max_context=200, num_slots=3, prefill=prefill)
    with closing(DeviceStage(MODEL, device, options, 0, MODEL.geometry.num_layers)) as stage:
        rows = np.concatenate([stage.run(batch_of(MODEL, TOKENS, *spans)) for spans in BATCHES])
        names = {launch.kernel.name for launch in stage.plans.launches(prefill)}
        return rows, list(chain(*map(stage.digests, range(3)))), names


@pytest.mark.parametrize("form", [form for form in FORMS if form in ("cpu:intel-gpu", "cuda:0")])
def test_staged_chunks_have_the_bits_and_state_of_windows(form):
    (rows, digests, names), (expected_rows, expected_digests, _) = outputs(form, 96, staged=True), outputs(FORMS[0], 8)
    assert {"float_tiles.product", "delta_chunks.recur", "hyper.blend"} <= names
    assert np.isfinite(rows).all() and same_bits(rows, expected_rows)
    assert digests == expected_digests

import numpy as np
import pytest

from strata.device.plan import Buffer, Kernel, Launch
from strata.kernels.sizes import LANES, SHORTLIST_CLASSES, SHORTLIST_FIELDS
from strata.model.peaks import Peaks
from strata.model.workspace import Workspace
from tests.forms import FORMS, loaded, opened


def shortlist(form, logits):
    padded = np.pad(logits, (0, -len(logits) % 32))
    out = Buffer(4 * SHORTLIST_FIELDS * SHORTLIST_CLASSES)
    arguments = Buffer.holding(np.ones(1, np.int32)), Buffer.holding(padded), out, len(logits), len(padded)
    with opened(form) as device:
        loaded(device, {1: [Launch(Kernel.of("head.shortlist"), SHORTLIST_CLASSES // LANES, 1, arguments)]})[1]()
        fields = device.read(out, np.empty((SHORTLIST_FIELDS, SHORTLIST_CLASSES), np.float32))
    return fields[:2].view(np.int32), fields[2:]


@pytest.mark.parametrize("vocab_size", [300, 248320 - 7])
@pytest.mark.parametrize("form", FORMS)
def test_shortlist_has_the_best_of_each_class_with_ties_to_the_lower_id(form, vocab_size):
    # All are negative, so that padding would win if it counted.
    logits = np.random.default_rng(0).integers(-400, -1, vocab_size).astype(np.float32)
    ids, best = shortlist(form, logits)
    classes = np.pad(logits, (0, 256 * SHORTLIST_CLASSES - vocab_size), constant_values=-np.inf).reshape(256, -1)
    order = np.argsort(-classes, axis=0, kind="stable")[:3]
    np.testing.assert_array_equal(best, np.take_along_axis(classes, order, axis=0))
    exists = np.isfinite(best[:2])
    np.testing.assert_array_equal(ids[exists], (order[:2] * SHORTLIST_CLASSES + np.arange(SHORTLIST_CLASSES))[exists])


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("form", FORMS)
def test_a_logit_that_is_not_finite_marks_its_class(form, fault):
    logits = np.zeros(5000, np.float32)
    logits[2 * SHORTLIST_CLASSES + 9] = fault
    assert np.flatnonzero(np.isnan(shortlist(form, logits)[1][2])).tolist() == [9]


def peaks(form, *parts):
    """Of rows whose logits come in those parts."""
    padded = [np.pad(part, ((0, 0), (0, -part.shape[1] % 32))) for part in parts]
    places = [(Buffer.holding(a).at(0), part.shape[1], a.shape[1]) for a, part in zip(padded, parts, strict=True)]
    num_rows = len(parts[0])
    with opened(form) as device:
        work, block = Workspace(device.target, 32, num_rows + 1), Peaks(places, num_rows + 1)
        plans = loaded(device, {1: list(block.launches(work, num_rows + 1))})
        work.upload(device, np.zeros((num_rows, 32), np.float32))
        plans[1]()
        return block.read(device, num_rows)


@pytest.mark.parametrize("counts", [[300], [248320 - 7], [2048 + 5, 70]])
@pytest.mark.parametrize("form", FORMS)
def test_peaks_give_the_best_with_ties_to_the_lower_id_and_the_log_of_the_total(form, counts):
    logits = np.random.default_rng(0).integers(-400, -1, (3, sum(counts))).astype(np.float32) / 8
    logits[1, -1] = -0.125
    found = peaks(form, *np.hsplit(logits, np.cumsum(counts)[:-1]))
    assert [found.best(row) for row in range(3)] == [(row.argmax(), row.max()) for row in logits]
    expected = np.logaddexp.reduce(logits.astype(np.float64), axis=1)
    np.testing.assert_allclose([found.log_total(row) for row in range(3)], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("form", FORMS)
def test_a_logit_that_is_not_finite_spoils_its_rows_peak_alone(form, fault):
    logits = np.zeros((2, 5000), np.float32)
    logits[1, 3001] = fault
    found = peaks(form, logits)
    assert [np.isnan(found.best(row)[1]) for row in range(2)] == [False, True]

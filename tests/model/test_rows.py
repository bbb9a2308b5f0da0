"""Rows of a model's file, and what becomes of them when the file changes."""

import itertools
import mmap
import os
import shutil
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from strata.errors import ModelChanged
from strata.model.files import recent_rows
from strata.model.files.gguf_reader import open_gguf
from strata.model.files.gguf_writer import write_gguf
from strata.model.files.mapped import FileRows
from strata.model.files.open_file import OpenFile
from strata.model.files.tensor_types import decode_rows, pick_rows
from strata.model.synth.presets import synthetic_model
from tests.support.systems import needs_linux

pytestmark = pytest.mark.quick

MODEL, OTHER = (synthetic_model(f"llama-tiny,layers=1,seed={seed}") for seed in (0, 1))
EXPECTED = MODEL.tensors["token_embd.weight"].read_rows(0, 512)


def overwrite_keeping_times(live, other):
    status = live.stat()
    shutil.copyfile(other, live)
    os.utime(live, ns=(status.st_atime_ns, status.st_mtime_ns))


def edit_through_a_mapping(live, other):
    np.memmap(live, np.uint8, "r+")[-1] ^= 1


HARMFUL = {
    "overwritten": lambda live, other: shutil.copyfile(other, live),
    "overwritten with the old times": overwrite_keeping_times,
    "edited": edit_through_a_mapping,
    "truncated": lambda live, other: os.truncate(live, 4096),
    "emptied": lambda live, other: os.truncate(live, 0),
}
# Windows itself refuses these while the file is open.
REFUSED = {*HARMFUL, "replaced"} - {"edited"}
HARMLESS = {
    "replaced": lambda live, other: other.replace(live),
    "deleted": lambda live, other: live.unlink(),
    "renamed": lambda live, other: live.replace(other),
    "linked": lambda live, other: os.link(live, live.with_name("link")),
    "made read-only": lambda live, other: live.chmod(0o400),
}


def cases(changes):
    return [pytest.param(name, marks=[needs_linux("changes to open files")] * (name in REFUSED)) for name in changes]


def opened_before(change, folder):
    live, other = folder / "live.gguf", folder / "other.gguf"
    write_gguf(MODEL, live)
    write_gguf(OTHER, other)
    file = open_gguf(live)
    time.sleep(0.02)  # A file's times advance with the kernel's tick.
    change(live, other)
    assert list(file.metadata["tokenizer.ggml.tokens"]) == list(MODEL.metadata["tokenizer.ggml.tokens"])
    assert np.array_equal(file.metadata["tokenizer.ggml.token_type"], MODEL.metadata["tokenizer.ggml.token_type"])
    return file, file.tensors["token_embd.weight"]


@pytest.mark.parametrize("change", cases(HARMFUL))
def test_a_file_that_is_written_to_is_named_by_every_read(tmp_path, change):
    file, embedding = opened_before(HARMFUL[change], tmp_path)
    for read in (lambda: embedding.read_rows(3, 500), lambda: pick_rows(embedding, [511, 0]), file.check_not_replaced):
        with pytest.raises(ModelChanged, match=r"live\.gguf has been modified"):
            read()


@pytest.mark.parametrize("change", cases(HARMLESS))
def test_a_file_whose_bytes_stay_gives_the_same_rows(tmp_path, change):
    file, embedding = opened_before(HARMLESS[change], tmp_path)
    assert np.array_equal(embedding.read_rows(3, 500), EXPECTED[3:500])
    for rows in ([], [7], [511, 0, 7, 0], [row * 7 % 512 for row in range(2500)]):
        assert np.array_equal(pick_rows(embedding, rows), EXPECTED[rows])
    if change == "replaced":
        with pytest.raises(ModelChanged, match=r"live\.gguf has been replaced"):
            file.check_not_replaced()
    else:
        file.check_not_replaced()


@needs_linux("madvise")
@pytest.mark.parametrize("is_on_disk", [False, True])
def test_pages_are_asked_for_ahead_only_while_copies_wait_for_the_disk(tmp_path, monkeypatch, is_on_disk):
    advice, waits = [], itertools.count(step=is_on_disk)

    class Watched(mmap.mmap):
        def madvise(self, option, *extent):
            advice.append(option)
            super().madvise(option, *extent)

    table = np.random.default_rng(0).integers(256, size=(5000, 90), dtype=np.uint8)
    table.tofile(tmp_path / "table")
    monkeypatch.setattr(mmap, "mmap", Watched)
    monkeypatch.setattr("strata.host.linux.files._num_disk_waits", lambda: next(waits))
    rows = FileRows(OpenFile(tmp_path / "table"), 0, *table.shape)
    counts = [16, 1, 40000, 16, 3000]
    for count in counts:
        wanted = np.random.default_rng(count).integers(len(table), size=count)
        assert np.array_equal(rows.pick(wanted), table[wanted])
    assert advice.count(mmap.MADV_WILLNEED) == (sum(counts) - 16 if is_on_disk else 0)
    assert advice[0] == mmap.MADV_RANDOM not in advice[1:]


def test_recent_rows_are_decoded_once_and_stay_right_when_there_are_too_many(monkeypatch):
    embedding, decoded = MODEL.tensors["token_embd.weight"], []
    expected = decode_rows(embedding, 0, 512)
    counted = replace(
        embedding, read_rows=lambda start, stop: decoded.extend(range(start, stop)) or EXPECTED[start:stop]
    )
    recent = recent_rows.RecentRows(counted)
    for numbers in ([7, 3, 7], [3, 9]):
        assert np.array_equal(recent.get(numbers), expected[numbers])
    assert sorted(decoded) == [3, 7, 9]
    monkeypatch.setattr(recent_rows, "_MAX_ROWS", 2)
    assert np.array_equal(recent.get([9, 1, 2, 4]), expected[[9, 1, 2, 4]]) and len(decoded) == 7


@needs_linux("/proc")
def test_a_model_that_is_dropped_leaves_no_file_open(tmp_path):
    write_gguf(MODEL, tmp_path / "model.gguf")
    for _ in range(5):
        open_gguf(tmp_path / "model.gguf")
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path.resolve()))]

import mmap
import re
from pathlib import Path

import numpy as np

from strata.model.rows import MappedRows


def mapped_mib():
    status = Path("/proc/self/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:File|Shmem):\s+(\d+)", status))) / 1024


def test_reading_a_file_through_does_not_leave_it_in_the_process(tmp_path):
    stored = np.random.default_rng(0).integers(256, size=(64, 1 << 20), dtype=np.uint8)
    (tmp_path / "weights").write_bytes(b"header" + stored.tobytes())
    with (tmp_path / "weights").open("rb") as file:
        rows = MappedRows(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 6, *stored.shape)
    before = mapped_mib()
    assert all(np.array_equal(rows(n, n + 1), stored[n : n + 1]) for n in range(len(stored)))
    assert mapped_mib() - before < 16

"""Whether the disks have room for what is about to be downloaded, and for what will be made of it."""

import os
import shutil
from collections import Counter
from pathlib import Path

from strata.errors import StrataError
from strata.model.files.tensor import DiskNeed

OUT_REMEDY = "give --out another path"


def check_room(what: str, *needs: DiskNeed) -> None:
    """Raise StrataError unless each folder's disk has room for so many bytes."""
    totals: Counter[int] = Counter()
    for folder, num_bytes, remedy in needs:
        totals[disk := volume_of(folder)] += num_bytes
        if totals[disk] > (free_bytes := shutil.disk_usage(_nearest(folder)).free):
            raise StrataError(
                f"{what} needs {totals[disk] / 1e9:,.2f} GB on the disk of {folder}, which has "
                f"{free_bytes / 1e9:,.2f} GB free; free some space, or {remedy}"
            )


def volume_of(folder: Path) -> int:
    """Equal for the folders of one file system, whether they exist yet or not."""
    return _nearest(folder).stat().st_dev


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))

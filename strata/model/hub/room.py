"""Whether the disks have room for what is about to be downloaded, and for what will be made of it."""

import os
import shutil
from collections import Counter
from pathlib import Path

from strata.errors import StrataError

OUT_REMEDY = "give --out another path"


def check_room(what: str, *needs: tuple[Path, int, str]) -> None:
    """Raise StrataError unless each folder's disk has room for so many bytes. The last item is the remedy."""
    totals: Counter[int] = Counter()
    for folder, num_bytes, remedy in needs:
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
        totals[disk := nearest.stat().st_dev] += num_bytes
        if totals[disk] > (free_bytes := shutil.disk_usage(nearest).free):
            raise StrataError(
                f"{what} needs {totals[disk] / 1e9:,.2f} GB on the disk of {folder}, which has "
                f"{free_bytes / 1e9:,.2f} GB free; free some space, or {remedy}"
            )

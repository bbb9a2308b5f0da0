"""Where Strata keeps what it can make again."""

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """The folder `name` under `STRATA_CACHE`, or under the user's cache folder. It may not exist yet."""
    return Path(os.environ.get("STRATA_CACHE") or platformdirs.user_cache_dir("strata")) / name

"""A model as the rest of Strata sees it: metadata and named tensors, wherever their bytes come from."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from strata.errors import printable
from strata.model.files.open_file import OpenFile

# The metadata that marks a slice, and gives its half-open range of layers.
SLICE_KEYS = "strata.slice.begin", "strata.slice.end"


@dataclass(frozen=True)
class TensorType:
    """A ggml storage type, such as Q4_K: rows are cut into blocks of `block_values`, each `block_bytes` long."""

    name: str
    id: int
    block_values: int
    block_bytes: int


@dataclass(frozen=True)
class Tensor:
    """One tensor. `shape` is in NumPy order, so its last entry is the length of a row.

    `read_rows(start, stop)` gives those rows as stored: uint8, (stop - start, row_bytes), not to be written to.
    """

    name: str
    type: TensorType
    shape: tuple[int, ...]
    read_rows: Callable[[int, int], np.ndarray]

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block_values * self.type.block_bytes

    @property
    def num_bytes(self) -> int:
        return self.num_rows * self.row_bytes

    def first_rows(self, count: int) -> "Tensor":
        """A matrix of at most `count` of its rows."""
        return replace(self, shape=(min(self.num_rows, count), self.shape[-1]))


class DiskNeed(NamedTuple):
    """Bytes that are yet to be written to a folder, and what a user can do if they do not fit."""

    folder: Path
    num_bytes: int
    remedy: str


@dataclass(frozen=True)
class ModelFile:
    """A model, across its shards. `source` is what another process passes as MODEL to open the same one.

    A worker's may be a `slice` of the layers, or lack the shards whose paths are in `missing_shards`.
    `companions` are the hub names of the files that come with it, such as its draft layer. One that `is_preview` is
    for planning only: its weights may be blanks, and nothing is downloaded for it. Its `disk_needs` are those
    of the download.
    """

    source: str
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    slice: tuple[int, int] | None = None
    missing_shards: tuple[str, ...] = ()
    open_files: tuple[OpenFile, ...] = ()
    companions: tuple[str, ...] = ()
    is_preview: bool = False
    disk_needs: tuple[DiskNeed, ...] = ()

    @property
    def name(self) -> str:
        """What it calls itself, fit for messages and the handshake: a file may give a name of any length."""
        return printable(str(self.metadata.get("general.name", Path(self.source).name))[:200])

    @property
    def homes(self) -> tuple[Path, ...]:
        """The folders that may hold its companions. In a hub snapshot the link has them; else its target does."""
        source = Path(self.source)
        return (Path(os.path.abspath(source)).parent, source.resolve().parent) if os.path.exists(source) else ()

    @property
    def is_whole(self) -> bool:
        return not (self.slice or self.missing_shards)

    def check_not_replaced(self) -> None:
        """Raise ModelChanged if another process that opens `source` may get other weights than these."""
        for file in self.open_files:
            file.check_not_replaced()

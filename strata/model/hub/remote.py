"""A GGUF model that is still on the hub, opened from its headers alone."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from strata.atomic_file import write_atomically
from strata.folders import cache_folder
from strata.model.files.gguf_reader import read_gguf
from strata.model.files.open_file import FileBytes, OpenFile
from strata.model.files.tensor import ModelFile
from strata.model.hub.transfer import HubFile, held_bytes


def header_path(file: HubFile) -> Path:
    """Where the file's first bytes are kept from a look at it, until a download goes on from them."""
    return cache_folder("models") / "headers" / file.digest


class RemoteFile:
    """Implements `FileBytes`. Its `path` is its name on the hub."""

    def __init__(self, file: HubFile) -> None:
        self.file, self.path, self.size = file, Path(file.repo, file.name), file.size
        self._start = b""
        with suppress(OSError):
            self._start = header_path(file).read_bytes()

    def read(self, start: int, num_bytes: int) -> np.ndarray:
        stop = start + num_bytes
        if start > len(self._start):
            return np.frombuffer(b"".join(self.file.stream(start, stop)), np.uint8)
        self._start += b"".join(self.file.stream(len(self._start), stop))
        return np.frombuffer(self._start, np.uint8)[start:stop]

    def gather(self, starts: np.ndarray, num_bytes: int) -> np.ndarray:
        return np.array([self.read(start, num_bytes) for start in starts.tolist()], np.uint8).reshape(-1, num_bytes)

    def keep_start(self) -> None:
        if len(self._start) > held_bytes(header_path(self.file)):
            # It only saves requests, so a cache that cannot be written is no reason to stop.
            with suppress(OSError):
                write_atomically(header_path(self.file), self._start)


def open_remote(shards: Sequence[HubFile | Path]) -> ModelFile:
    """The model of those shards, of which any may be here already. Each read of rows on the hub is a request."""
    files = [RemoteFile(shard) if isinstance(shard, HubFile) else OpenFile(shard) for shard in shards]
    by_name: dict[str, FileBytes] = {file.path.name: file for file in files}
    model = read_gguf(files[0].path, lambda path: by_name[path.name], lambda path: path.name in by_name)
    for file in files:
        if isinstance(file, RemoteFile):
            file.keep_start()
    return model

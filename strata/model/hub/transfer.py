"""Ranges of a file on the hub, and their appending to a local file from wherever an earlier attempt stopped.

The hub client's own download cannot serve: it starts an interrupted file anew, and over HTTP checks only its size.
"""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors, utils

from strata.errors import StrataError, printable

log = logging.getLogger(__name__)

# The first is the base class of the HTTP library's errors, under the name that the hub client gives it.
TRANSFER_ERRORS = (errors.HTTPError, OSError)
# The hub sends no more than 50 GB for one request.
_REQUEST_BYTES = 1 << 32
_MAX_FRUITLESS_REQUESTS = 3


@dataclass(frozen=True)
class HubFile:
    """A file at one commit. `digest` is the hub's: SHA-256 for a large file, and Git's blob id for a small one."""

    repo: str
    commit: str
    name: str
    size: int
    digest: str

    @classmethod
    def of(cls, repo: str, commit: str, name: str) -> "HubFile":
        with _explaining(repo, name):
            found = huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repo, name, revision=commit))
            # The digest becomes a file's name.
            if found.size is None or not re.fullmatch(r"\w[\w-]{0,127}", found.etag or "", re.ASCII):
                raise ValueError("the hub gave no size or digest")
        return cls(repo, commit, name, found.size, str(found.etag))

    def stream(self, start: int, stop: int) -> Iterator[bytes]:
        """Those bytes, as they arrive. After a lost connection it asks for the rest."""
        num_fruitless = 0
        with _explaining(self.repo, self.name):
            while start < stop:
                num_fruitless += 1
                try:
                    for piece in self._request(start, stop):
                        start, num_fruitless = start + len(piece), 0
                        yield piece
                except _Interrupted as error:
                    log.warning("%s: %s; asking for the rest", printable(self.name), error)
                if num_fruitless == _MAX_FRUITLESS_REQUESTS:
                    raise ValueError(f"the hub sends nothing past byte {start:,}")

    def _request(self, start: int, stop: int) -> Iterator[bytes]:
        """The client retries until an answer begins, and waits as long as the hub's rate limit asks."""
        url = huggingface_hub.hf_hub_url(self.repo, self.name, revision=self.commit)
        wanted = {"Range": f"bytes={start}-{min(stop, start + _REQUEST_BYTES) - 1}", "Accept-Encoding": "identity"}
        headers, timeout_s = utils.build_hf_headers() | wanted, constants.HF_HUB_DOWNLOAD_TIMEOUT
        with utils.http_stream_backoff("GET", url, headers=headers, timeout=timeout_s) as response:
            huggingface_hub.hf_raise_for_status(response)
            # A mirror may ignore the range, and send the whole file.
            sent = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            position = int(sent[1]) if sent else 0
            if position > start:
                raise ValueError(f"the hub sent bytes from {position:,} on, not from {start:,}")
            try:
                for piece in response.iter_bytes():
                    if part := piece[max(start - position, 0) : stop - position]:
                        yield part
                    position += len(piece)
                    if position > stop or (position == stop and not sent):
                        return
            except errors.HTTPError as error:
                raise _Interrupted(first_line(error)) from None


class Span(NamedTuple):
    file: HubFile
    start: int
    stop: int


def append_spans(path: Path, spans: Sequence[Span]) -> Iterator[bytes]:
    """Make `path` the spans' bytes in turn, and yield each new piece. What it holds is taken as their beginning."""
    with path.open("ab") as out:
        num_held = out.tell()
        for file, start, stop in spans:
            for piece in file.stream(start + num_held, stop):
                out.write(piece)
                out.flush()
                yield piece
            num_held = max(num_held - (stop - start), 0)
        os.fsync(out.fileno())


def held_bytes(path: Path) -> int:
    """The file's size, or 0 if there is none."""
    try:
        return path.stat().st_size
    except OSError:
        return 0


def first_line(error: Exception) -> str:
    return printable(str(error).strip().partition("\n")[0]) or type(error).__name__


class _Interrupted(Exception):
    """An answer broke off."""


@contextmanager
def _explaining(repo: str, name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise StrataError(f"{repo} is gated; accept its terms on the hub and set HF_TOKEN") from None
    except (*TRANSFER_ERRORS, ValueError) as error:
        raise StrataError(
            f"cannot download {repo}/{name} ({first_line(error)}); check the connection and try again, "
            "which goes on from what has arrived"
        ) from None

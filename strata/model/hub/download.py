"""Downloads whole files into the Hugging Face cache, in its layout and under its locks, for any program to use."""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from strata.atomic_file import explaining_write_errors
from strata.errors import StrataError, printable
from strata.model.files.tensor import DiskNeed
from strata.model.hub.locking import taking_turns
from strata.model.hub.remote import header_path
from strata.model.hub.revision import Revision
from strata.model.hub.room import check_room
from strata.model.hub.transfer import HubFile, Span, append_spans, held_bytes
from strata.progress import progress_bar

log = logging.getLogger(__name__)

_REMEDY = "set HF_HOME to another folder"
_KEPT_S = 30 * 86400
_READ_BYTES = 1 << 20


def download(revision: Revision, names: Sequence[str], *other_needs: DiskNeed) -> list[Path]:
    """Those files, each checked against the hub's digest. The disks must also have room for `other_needs`."""
    files, need = _absent(revision, names), download_need(revision, names)
    _remove_abandoned(revision, files)
    check_room(revision.repo, need, *other_needs)
    if need.num_bytes >= 1e7:
        log.info("downloading %.2f GB of %s to %s", need.num_bytes / 1e9, revision.repo, revision.home)
    for file in files:
        with explaining_write_errors(revision.home, _REMEDY), taking_turns(_lock(revision, file.digest), file.name):
            _store(revision, file)
    return [revision.path(name) for name in names]


def download_need(revision: Revision, names: Sequence[str]) -> DiskNeed:
    """What is left to fetch of those files."""
    files = (file for file in _absent(revision, names) if not held_bytes(_blob(revision, file)))
    return DiskNeed(revision.home, sum(file.size - held_bytes(_partial(revision, file)) for file in files), _REMEDY)


def _absent(revision: Revision, names: Sequence[str]) -> list[HubFile]:
    return [revision.file(name) for name in names if not os.path.exists(revision.path(name))]


def _store(revision: Revision, file: HubFile) -> None:
    path, blob, partial = revision.path(file.name), _blob(revision, file), _partial(revision, file)
    if path.exists():  # Another process had the lock.
        return
    for folder in (path.parent, blob.parent):
        folder.mkdir(parents=True, exist_ok=True)
    if not blob.exists():
        if held_bytes(partial) < held_bytes(header_path(file)):
            shutil.copyfile(header_path(file), partial)
        # After a power cut, what was kept may be at fault. If all is new and wrong, the hub is.
        was_begun = held_bytes(partial) > 0
        if not (_complete(file, partial) or (was_begun and _complete(file, partial))):
            raise StrataError(
                f"{file.repo}/{file.name} arrived damaged: it does not have the digest that the hub gives; "
                "check any proxy or mirror, and try again"
            )
        partial.replace(blob)
    path.unlink(missing_ok=True)
    try:
        path.symlink_to(os.path.relpath(blob, path.parent))
    except OSError:  # Where there are no links, the cache keeps the file itself there.
        blob.replace(path)
    header_path(file).unlink(missing_ok=True)


def _complete(file: HubFile, partial: Path) -> bool:
    """Fetch the rest of it. Unless it then has the hub's size and digest, remove it and return False."""
    digest = hashlib.sha1(b"blob %d\0" % file.size) if len(file.digest) == 40 else hashlib.sha256()
    partial.touch()
    with partial.open("rb") as held, progress_bar("Checking", held_bytes(partial), "B") as bar:
        while piece := held.read(_READ_BYTES):
            digest.update(piece)
            bar.update(len(piece))
    with progress_bar(printable(Path(file.name).name), file.size, "B", held_bytes(partial)) as bar:
        for piece in append_spans(partial, [Span(file, 0, file.size)]):
            digest.update(piece)
            bar.update(len(piece))
    # A mirror may give a tag of its own, which is no digest.
    is_digest = len(file.digest) in (40, 64)
    if held_bytes(partial) == file.size and (digest.hexdigest() == file.digest or not is_digest):
        return True
    log.warning("%s does not match the hub's digest, and is discarded", printable(file.name))
    partial.unlink()
    header_path(file).unlink(missing_ok=True)
    return False


def _blob(revision: Revision, file: HubFile) -> Path:
    return revision.home / "blobs" / file.digest


def _partial(revision: Revision, file: HubFile) -> Path:
    """Its second part is the same for every version of the file."""
    mark = hashlib.sha256(file.name.encode()).hexdigest()[:8]
    return revision.home / "blobs" / f"{file.digest}.strata-{mark}.incomplete"


def _lock(revision: Revision, digest: str) -> FileLock:
    path = revision.home.parent / ".locks" / revision.home.name / f"{digest}.lock"
    return FileLock(path, mode=0o664)


def _remove_abandoned(revision: Revision, wanted: Sequence[HubFile]) -> None:
    """Delete the partial files that nothing will resume: the hub client's, those of older versions, and stale ones."""
    resumed = {_partial(revision, file) for file in wanted}
    marks = {path.suffixes[0] for path in resumed}
    for partial in {*(revision.home / "blobs").glob("*.*.incomplete")} - resumed:
        digest, mark = partial.name.partition(".")[0], partial.suffixes[0]
        # A running download holds the lock of its blob. Failing to get one raises an OSError too.
        with suppress(OSError), _lock(revision, digest).acquire(blocking=False):
            is_stale = partial.stat().st_mtime < time.time() - _KEPT_S or partial.with_name(digest).exists()
            if is_stale or mark in marks or not mark.startswith(".strata-"):
                partial.unlink()

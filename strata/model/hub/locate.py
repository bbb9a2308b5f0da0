"""Turns MODEL, a path or a name on the Hugging Face hub, into a file on this machine.

Downloading and converting are imported where they are needed: a model that is already here opens without them.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from strata.atomic_file import explaining_write_errors, write_atomically
from strata.errors import StrataError
from strata.folders import CACHE_REMEDY, cache_folder
from strata.model.files.gguf_reader import open_gguf
from strata.model.files.tensor import ModelFile
from strata.model.hub.hf_folder import SETTINGS_FILES, folder_title, weight_file_names
from strata.model.hub.names import Companion, HubName, choose_gguf, has_safetensors, parse_hub_name

if TYPE_CHECKING:
    from strata.model.hub.choice import Choice

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Raise this when conversion starts to write something else, so that cached files are made again.
_CONVERSION_VERSION = 1

Check = Callable[[ModelFile], object]
"""Raises StrataError if what a preview shows is not worth downloading."""


def locate_model(name: str, check: Check | None = None, kind: Companion | None = None) -> Path:
    """The GGUF file to open for `name`, downloaded and converted first if it has to be.

    With `kind`, a hub name means that companion of a model. `check` is called only before a download.
    """
    if not (path := _find(name, kind)):
        choice = _choose(name, kind)
        if check and not choice.is_downloaded:
            check(choice.preview())
        path = _download(name, choice, kind)
    if not path.is_dir():
        return path
    files = _list_files(path)
    if has_safetensors(files):
        return _converted(path)
    return path / choose_gguf(str(path), files)[0]


def locate_folder(name: str, out: Path | None = None, type_name: str = "Q8_0") -> Path:
    """The Hugging Face folder for `name`, downloaded first if it has to be. It is to be converted to `out`."""
    path = _find(name) or _download(name, _choose(name, weights_only=True), out=out, type_name=type_name)
    if not path.is_dir():
        raise StrataError(f"{name} names a file; conversion takes a Hugging Face folder, or a name with safetensors")
    return path


def open_named(name: str, whole: bool = True, check: Check | None = None) -> ModelFile:
    """The file that `locate_model` gives, with the names of any companions on the hub."""
    file = open_gguf(locate_model(name, check), whole)
    return replace(file, companions=tuple(_recall(name).get("companions", ()))) if hub_name_of(name) else file


def preview_named(name: str, kind: Companion | None = None) -> ModelFile:
    """A preview, for which no weights are downloaded."""
    if pending_name(name, kind):
        return _choose(name, kind).preview()
    return replace(open_gguf(locate_model(name, kind=kind)) if kind else open_named(name), is_preview=True)


def companions_of(model: ModelFile, kind: Companion) -> list[Path]:
    """Hub names, in the form that `open_companion` takes."""
    return [Path(name) for name in model.companions if kind.matches(name)]


def open_companion(model: ModelFile, path: Path, kind: Companion, check: Check) -> ModelFile:
    """The GGUF file at `path`, which may be a hub name. For a preview of a model, that gives a preview."""
    name = path.as_posix()
    if not hub_name_of(name):
        return open_gguf(path)
    return preview_named(name, kind) if model.is_preview else open_gguf(locate_model(name, check, kind))


def hub_name_of(name: str) -> HubName | None:
    """None if `name` is a local path, or far more likely a mistyped one: it starts in a folder that is here."""
    if os.path.lexists(os.path.expanduser(name)) or (hub_name := parse_hub_name(name)) is None:
        return None
    return None if os.path.isdir(name.partition("/")[0]) and not _recall(name) else hub_name


def pending_name(name: str, kind: Companion | None = None) -> HubName | None:
    """None unless `name` is a hub name that has not been downloaded yet."""
    return None if _recall(name, kind) else hub_name_of(name)


def record_path(name: str, kind: Companion | None = None) -> Path:
    return cache_folder("models") / "names" / f"{short_digest([name, kind.title] if kind else name)}.json"


def short_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def _list_files(folder: Path) -> list[str]:
    try:
        return [entry.name for entry in folder.iterdir()]
    except OSError as error:
        raise StrataError(f"cannot read {folder}: {error.strerror}; check its permissions") from None


def _find(name: str, kind: Companion | None = None) -> Path | None:
    """The local path that `name` is, or that it was downloaded to."""
    path = Path(os.path.expanduser(name))
    if name and os.path.lexists(path):
        return path.absolute()
    return Path(record["path"]) if (record := _recall(name, kind)) else None


def _choose(name: str, kind: Companion | None = None, weights_only: bool = False) -> "Choice":
    if (hub_name := hub_name_of(name)) is None:
        raise StrataError(
            f"the model {name!r} does not exist; give a GGUF file, a Hugging Face folder, or a hub name (OWNER/REPO)"
        )

    from strata.model.hub.choice import choose

    return choose(hub_name, kind, weights_only=weights_only)


def _download(
    name: str, choice: "Choice", kind: Companion | None = None, out: Path | None = None, type_name: str = "Q8_0"
) -> Path:
    files = [str(file) for file in choice.download(out, type_name)]
    record = {"name": name, "path": str(choice.path), "files": files, "companions": choice.companions}
    with explaining_write_errors(cache_folder("models"), CACHE_REMEDY):
        write_atomically(record_path(name, kind), json.dumps(record).encode())
    return choice.path


def _recall(name: str, kind: Companion | None = None) -> dict[str, Any]:
    """The record of an earlier download of `name`. It is empty unless all its files are still there."""
    try:
        record = json.loads(record_path(name, kind).read_bytes())
    except (OSError, ValueError):
        return {}
    return record if all(map(os.path.exists, record["files"])) else {}


def _converted(folder: Path) -> Path:
    """The Q8_0 file of `folder`. Its name depends on the state of the inputs, so a stale one is never found."""
    inputs = [folder / name for name in (*SETTINGS_FILES, *weight_file_names(folder))]
    state = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in inputs if path.exists()]
    title = folder_title(folder)
    home = cache_folder("models").absolute() / f"{title}-{short_digest(str(folder.resolve()))}"
    out = home / short_digest([_CONVERSION_VERSION, state]) / f"{title}-Q8_0.gguf"
    if out.exists():
        return out

    from filelock import FileLock

    from strata.model.hub.convert import convert
    from strata.model.hub.locking import taking_turns

    with explaining_write_errors(cache_folder("models"), CACHE_REMEDY):
        home.mkdir(parents=True, exist_ok=True)
        with taking_turns(FileLock(home / "lock"), title):
            if not out.exists():
                # These are conversions of earlier states of the folder, and what a killed process left.
                for stale in filter(Path.is_dir, home.iterdir()):
                    shutil.rmtree(stale, ignore_errors=True)
                convert(folder, out, remedy=CACHE_REMEDY)
    return out

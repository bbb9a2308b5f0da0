"""The files that a command is given: prompts and texts to read, and paths to write."""

import json
import os
from pathlib import Path

from strata.errors import StrataError

_IDS_FORM = "give a JSON list of token ids, such as [1, 415, 28]"


def _unreadable(path: Path, error: OSError) -> StrataError:
    return StrataError(f"cannot read {path}: {error.strerror}; check the path")


def check_free(out: Path, force: bool) -> None:
    if not force and os.path.isfile(out) and out.stat().st_size:
        raise StrataError(f"{out} exists. Give --out another path, or pass --force to replace it.")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from None


def read_prompt_ids(path: Path) -> list[int]:
    """A JSON list of one or more token ids. Whether the model has those tokens is left to the caller."""
    try:
        ids = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise StrataError(f"{path} is not valid JSON ({error}); {_IDS_FORM}") from None
    if not isinstance(ids, list) or not ids:
        raise StrataError(f"{path} holds {json.dumps(ids):.40}; {_IDS_FORM}")
    for number, token in enumerate(ids, start=1):
        if type(token) is not int or token < 0:
            raise StrataError(f"entry {number} of {path} is {json.dumps(token):.40}, not a token id; {_IDS_FORM}")
    return ids


def read_text(path: Path) -> str:
    """UTF-8 text, without a byte order mark and with "\\n" for every line end."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise _unreadable(path, error) from None
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise StrataError(
            f"{path} is not UTF-8 text (byte 0x{error.object[error.start]:02x} on line {line_number}); save it as UTF-8"
        ) from None

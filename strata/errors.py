"""The error that a user can mend, and the wording of foreign text and sizes in it."""

_MAX_TEXT_LENGTH = 2000


class StrataError(Exception):
    """Bad input or a missing resource. The message names the cause and the remedy, and is shown as it is."""


def printable(text: str) -> str:
    """A file's or a peer's text, made unable to drive a terminal or to forge a line of the log."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:_MAX_TEXT_LENGTH])


def size(num_bytes: float) -> str:
    """For people to read. A negative one is given as 0."""
    num_bytes = max(num_bytes, 0)
    return f"{num_bytes / 2**30:,.2f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"


class ModelChanged(StrataError):
    """A model's file is no longer what was loaded. Only loading it anew helps."""


class DeviceLost(StrataError):
    """A card has been reset, with all that was on it. Its driver lets only a new process use it again."""


class StageLost(StrataError):
    """A worker cannot be reached, or the link to it has ended with the state of its slots. That may pass."""

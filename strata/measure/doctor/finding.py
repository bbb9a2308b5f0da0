"""The result of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """All but an "ok" come with a remedy."""

    level: Literal["ok", "warning", "failure"]
    text: str
    remedy: str = ""

    def __post_init__(self) -> None:
        assert bool(self.remedy) == (self.level != "ok")


def passed(text: str) -> Finding:
    return Finding("ok", text)


def warning(text: str, remedy: str) -> Finding:
    return Finding("warning", text, remedy)


def failure(text: str, remedy: str) -> Finding:
    return Finding("failure", text, remedy)

"""Ends a text at a stop string."""

from collections.abc import Sequence

from strata.main.api.cursor import undecided_from


class StopStrings:
    """Holds back what may be the beginning of a stop string. The string that is completed first is the one `found`."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = [string for string in strings if string]
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        """What can now be shown."""
        if self.found is not None:
            return ""
        text, self._held = self._held + text, ""
        if matches := [(at + len(stop), at, stop) for stop in self._strings if (at := text.find(stop)) >= 0]:
            _, at, self.found = min(matches)
            return text[:at]
        decided = undecided_from(text, 0, self._strings)
        self._held = text[decided:]
        return text[:decided]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text

"""Parts a model's text into thinking, answer and tool calls, as it is written."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from strata.main.api.calls import OPEN_CALL, OPEN_FUNCTION, CallReader
from strata.main.api.cursor import Cursor, Reader
from strata.main.api.query import Tool
from strata.main.api.reply import Arguments, CallEnd, CallStart, Piece, Text, Thought
from strata.main.api.stops import StopStrings

OPEN_THOUGHT, CLOSE_THOUGHT = "<think>", "</think>"

# The prompt has opened a thinking block, or the model may open one, or its text is all answer.
Thinking = Literal["open", "optional", "never"]


@dataclass(frozen=True)
class Expected:
    """What a reply may hold. Where a grammar governs the calls, those in the thinking block are only thought.

    A reply ends with its first call if `is_single`. If `is_forced` it ends when a call is repeated, since a model
    that may write nothing but calls can go round until its limit.
    """

    thinking: Thinking = "never"
    tools: Sequence[Tool] = ()
    is_single: bool = False
    is_forced: bool = False
    is_constrained: bool = False
    stop_strings: Sequence[str] = ()


class ReplyParser:
    """Stop strings apply to the answer's text alone. The white space that frames thinking and calls is dropped."""

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._cursor = Cursor()
        self._calls = CallReader(self._cursor, expected.tools)
        self._stops = StopStrings(expected.stop_strings)
        self._pieces: list[Piece] = []
        # White space that is shown only if more of the same kind of text follows.
        self._space = ""
        self._is_after_call = False
        self._is_full = False
        # The calls that a later one must not repeat.
        self._made: list[tuple[Piece, Any]] = []
        self.is_thinking = expected.thinking == "open"
        self.num_calls = 0
        self._reader = self._read()

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def is_done(self) -> bool:
        """Whether the reply is over, whatever the model would write next."""
        return self.stop_string is not None or self._is_full

    def push(self, text: str) -> list[Piece]:
        self._cursor.text += text
        next(self._reader, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, is_cut: bool) -> list[Piece]:
        """`is_cut` says that a limit ended the text, and not the model."""
        self._cursor.is_ended, self._cursor.is_cut = True, is_cut
        return self.push("")

    def _read(self) -> Reader[None]:
        cursor, expected = self._cursor, self._expected
        if expected.thinking == "open" or (expected.thinking == "optional" and (yield from cursor.peek(OPEN_THOUGHT))):
            for call in (yield from self._think()):
                self._emit_once(call)
        while tag := (yield from cursor.until((OPEN_CALL, OPEN_FUNCTION) if expected.tools else (), self._say)):
            start = cursor.at = cursor.at - len(tag)
            is_call = yield from self._call()
            if not is_call and not (tag == OPEN_CALL and cursor.is_cut and cursor.is_spent):
                cursor.at = start + len(tag)
                self._say(tag)
        if not self._is_after_call:
            self._show(self._stops.push(self._space))
        self._show(self._stops.flush())

    def _think(self) -> Reader[list[list[Piece]]]:
        """Read the thinking block, and return the calls that the model made in it."""
        cursor = self._cursor
        calls: list[list[Piece]] = []
        self.is_thinking = True
        yield from cursor.skip()
        yield from cursor.take(OPEN_THOUGHT)
        yield from cursor.skip()
        has_calls = self._expected.tools and not self._expected.is_constrained
        tags = (CLOSE_THOUGHT, OPEN_CALL) if has_calls else (CLOSE_THOUGHT,)
        while (yield from cursor.until(tags, self._muse)) == OPEN_CALL:
            start = cursor.at = cursor.at - len(OPEN_CALL)
            call: list[Piece] = []
            if (yield from self._calls.read(call.append)) and CLOSE_THOUGHT not in cursor.text[start : cursor.at]:
                calls.append(call)
            else:
                cursor.at = start + len(OPEN_CALL)
                self._muse(OPEN_CALL)
        self.is_thinking, self._space = False, ""
        yield from cursor.skip("\r\n")
        return calls

    def _call(self) -> Reader[bool]:
        """Whether a call starts here. It is passed on as it is written, unless it may turn out to be a repeat."""
        call: list[Piece] = []

        def emit(piece: Piece) -> None:
            call.append(piece)
            if not self._made:
                self._emit_all([piece])

        yield from self._calls.read(emit)
        if call and self._made:
            self._emit_once(call)
        elif call and self._expected.is_forced:
            self._made.append(_meaning(call))
        return bool(call)

    def _emit_once(self, call: list[Piece]) -> None:
        """A model that wrote a call while thinking, and writes it again, means it once."""
        if (meaning := _meaning(call)) in self._made:
            self._is_full |= self._expected.is_forced
        else:
            self._made.append(meaning)
            self._emit_all(call)

    def _emit_all(self, call: list[Piece]) -> None:
        for piece in call:
            if self.is_done:
                return
            if isinstance(piece, CallStart):
                self._show(self._stops.flush())
                self._space, self._is_after_call = "", True
            self._pieces.append(piece)
            if isinstance(piece, CallEnd):
                self.num_calls += 1
                self._is_full = self._expected.is_single

    def _without_last_space(self, text: str) -> str:
        kept = text.rstrip()
        if not kept:
            self._space += text
            return ""
        shown, self._space = self._space + kept, text[len(kept) :]
        return shown

    def _muse(self, text: str) -> None:
        if text := self._without_last_space(text):
            self._pieces.append(Thought(text))

    def _say(self, text: str) -> None:
        if self._is_after_call and self._cursor.is_cut and OPEN_CALL.startswith(text):
            return
        if self._expected.tools:
            text = self._without_last_space(text)
        if text and not self.is_done:
            self._show(self._stops.push(text.lstrip() if self._is_after_call else text))
            self._is_after_call = False

    def _show(self, text: str) -> None:
        if text:
            self._pieces.append(Text(text))


def _meaning(call: list[Piece]) -> tuple[Piece, Any]:
    text = "".join(piece.text for piece in call if isinstance(piece, Arguments))
    return call[0], json.loads(text) if call[-1] == CallEnd() else text

"""Reads one tool call, in Qwen's XML form or its JSON form.

    <tool_call>                     <tool_call>
    <function=NAME>                 {"name": "NAME", "arguments": {"KEY": VALUE}}
    <parameter=KEY>                 </tool_call>
    VALUE
    </parameter>
    </function>
    </tool_call>

Models drop tags and braces now and then, so any that can be done without are optional.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from strata.main.api.cursor import Cursor, Reader, Sink
from strata.main.api.parameters import from_text, from_value, parameter_kinds
from strata.main.api.query import Tool, to_json
from strata.main.api.reply import Arguments, CallEnd, CallStart, Piece

OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
OPEN_FUNCTION, CLOSE_FUNCTION = "<function=", "</function>"
OPEN_PARAMETER, CLOSE_PARAMETER = "<parameter=", "</parameter>"

Emit = Callable[[Piece], object]
_AFTER_PARAMETER = (OPEN_PARAMETER, CLOSE_FUNCTION, CLOSE_CALL)
_VALUE_ENDS = (f"\n{CLOSE_PARAMETER}", CLOSE_PARAMETER, f"\n{OPEN_PARAMETER}", f"\n{CLOSE_FUNCTION}")


class CallReader:
    def __init__(self, cursor: Cursor, tools: Sequence[Tool]) -> None:
        self._cursor = cursor
        self._schemas = {tool.name: tool.schema for tool in tools}

    def read(self, emit: Emit) -> Reader[bool]:
        """Emit the call that starts here, and say whether a closing tag or the model's stop ended it.

        Nothing is emitted for what is not a call of a declared tool. The cursor may then be anywhere.
        """
        cursor = self._cursor
        yield from cursor.take(OPEN_CALL)
        yield from cursor.skip()
        if (yield from cursor.peek("{")):
            return (yield from self._read_json(emit))
        if (yield from cursor.take(OPEN_FUNCTION)) and (name := (yield from self._read_name())) in self._schemas:
            return (yield from self._read_xml(name, emit))
        self._pass_stump(OPEN_FUNCTION)
        return False

    def _pass_stump(self, tag: str) -> None:
        """Pass what a limit has left of `tag` at the end of the text."""
        cursor = self._cursor
        if cursor.is_cut and tag.startswith(cursor.text[cursor.at :]):
            cursor.at = len(cursor.text)

    def _read_name(self) -> Reader[str]:
        parts: list[str] = []
        closed = yield from self._cursor.until((">", "\n"), parts.append)
        return "".join(parts).strip(" \"'") if closed else ""

    def _read_xml(self, name: str, emit: Emit) -> Reader[bool]:
        """A string is passed on as it is written, since it may be a whole file. Other values wait for their end."""
        cursor, kinds = self._cursor, parameter_kinds(self._schemas[name])
        unseen, separator = set(kinds), ""
        emit(CallStart(name))
        emit(Arguments("{"))
        while (tag := (yield from cursor.peek(*_AFTER_PARAMETER))) == OPEN_PARAMETER:
            yield from cursor.skip()
            yield from cursor.take(OPEN_PARAMETER)
            key = yield from self._read_name()
            if not key:
                continue
            unseen.discard(key)
            yield from cursor.take("\n")
            emit(Arguments(f"{separator}{to_json(key)}: "))
            separator = ", "
            if kinds.get(key) == {"string"}:
                emit(Arguments('"'))
                is_whole = yield from self._read_value(unseen, lambda text: emit(Arguments(to_json(text)[1:-1])))
                ending = '"'
            else:
                parts: list[str] = []
                is_whole = yield from self._read_value(unseen, parts.append)
                ending = to_json(from_text("".join(parts), kinds.get(key)))
            if not is_whole:
                return False
            emit(Arguments(ending))
        if tag is None and cursor.is_cut:
            # Left unclosed, the JSON cannot be mistaken for all that the model meant to pass.
            cursor.at = len(cursor.text)
            return False
        for closing in (CLOSE_FUNCTION, CLOSE_CALL):
            yield from cursor.skip()
            yield from cursor.take(closing)
        self._pass_stump(CLOSE_CALL)
        emit(Arguments("}"))
        emit(CallEnd())
        return tag is not None or cursor.is_spent

    def _read_value(self, unseen: set[str], sink: Sink) -> Reader[bool]:
        """A tag inside a value is text, unless what follows it continues the call. False if a limit cut the value."""
        cursor = self._cursor
        while tag := (yield from cursor.until(_VALUE_ENDS, sink)):
            after = cursor.at
            if tag.endswith(OPEN_PARAMETER):
                is_end = (yield from self._read_name()) in unseen
            else:
                follows = _AFTER_PARAMETER if tag.endswith(CLOSE_PARAMETER) else (CLOSE_CALL,)
                yield from cursor.skip()
                is_end = (yield from cursor.take(*follows)) is not None or cursor.is_spent
            if is_end:
                cursor.at = after if tag.endswith(CLOSE_PARAMETER) else after - len(tag)
                return True
            cursor.at = after
            sink(tag)
        return not cursor.is_cut

    def _read_json(self, emit: Emit) -> Reader[bool]:
        parts: list[str] = []
        while True:
            tag = yield from self._cursor.until((CLOSE_CALL,), parts.append)
            try:
                # The brace stands in for the last, which models forget. Whatever follows the object is passed over.
                call, _ = json.JSONDecoder(strict=False).raw_decode("".join(parts) + "}" * (not self._is_cut(tag)))
                pieces = self._json_pieces(call)
            except json.JSONDecodeError as error:
                if tag and error.msg.startswith("Unterminated string"):
                    parts.append(tag)
                    continue
                return False
            except (ValueError, RecursionError):
                return False
            for piece in pieces:
                emit(piece)
            return True

    def _is_cut(self, tag: str | None) -> bool:
        return tag is None and self._cursor.is_cut

    def _json_pieces(self, call: dict[str, Any]) -> list[Piece]:
        """Raises ValueError for an object that is no call, or that JSON in UTF-8 cannot carry."""
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments, strict=False)
        if not isinstance(name, str) or name not in self._schemas or not isinstance(arguments, dict):
            raise ValueError(name)
        kinds = parameter_kinds(self._schemas[name])
        text = to_json({key: from_value(value, kinds.get(key)) for key, value in arguments.items()})
        return [CallStart(name), Arguments(text.encode().decode()), CallEnd()]

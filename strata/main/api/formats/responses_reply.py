"""The reply of OpenAI's `/v1/responses`: a list of items, each opened, filled and closed by events."""

import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from strata.main.api.errors import OVERFLOW, ApiError
from strata.main.api.formats.tools import BUILT_IN, ClientTool, custom_input, fits
from strata.main.api.formats.writer import Event, logprob_entry, new_id
from strata.main.api.query import Json, read_arguments
from strata.main.api.reply.parts import Arguments, CallEnd, CallStart, Delta, End, Score, Text, Thought, Usage


class _TextKind(NamedTuple):
    """The names that the protocol has for an item of one part of text."""

    item: str
    id_prefix: str
    list_key: str
    part: str
    part_events: str
    text_events: str


_ANSWER = _TextKind("message", "msg_", "content", "output_text", "content_part", "output_text")
_REASONING = _TextKind("reasoning", "rs_", "content", "reasoning_text", "content_part", "reasoning_text")
_SUMMARY = _TextKind("reasoning", "rs_", "summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text")


class ResponsesWriter:
    """Writes a reply as output items.

    A client that asks for a summary of the reasoning shows nothing else of it, so it gets all of it as that.
    """

    def __init__(
        self, settings: Json, targets: Mapping[str, ClientTool], wants_summary: bool, is_warming: bool
    ) -> None:
        self._is_warming = is_warming
        self._targets, self._thought_kind = targets, _SUMMARY if wants_summary else _REASONING
        self._items: list[Json] = []
        self._response = settings | {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        self._response |= {"status": "in_progress", "output": self._items, "store": False}
        self._response |= dict.fromkeys(("error", "incomplete_details", "usage"))
        self._numbers = itertools.count()
        # The kind of the open item, if that is of text; the tool and the arguments so far, of the latest call.
        self._text_kind: _TextKind | None = None
        self._target, self._arguments = ClientTool(""), ""
        self._unsent_logprobs: list[Json] = []

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        if self._text_kind:
            place[f"{self._text_kind.list_key}_index"] = 0
        return self._event(name, **place, **fields)

    def open(self, usage: Usage) -> Iterator[Event]:
        yield self._event("created", response=self._response)
        yield self.keep_alive()

    def keep_alive(self) -> Event:
        return self._event("in_progress", response=self._response)

    def write(self, delta: Delta) -> Iterator[Event]:
        if isinstance(delta, Score):
            self._unsent_logprobs.append(logprob_entry(delta))
            return
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        match delta:
            case Thought(text):
                yield from self._extend(self._thought_kind, text)
            case Text(text):
                yield from self._extend(_ANSWER, text, logprobs=logprobs)
            case CallStart(name):
                self._target, self._arguments = self._targets.get(name, ClientTool(name)), ""
                if self._target.kind == "function":
                    yield from self._begin_call()
            case Arguments(text):
                self._arguments += text
                if self._target.kind == "function":
                    yield self._item_event("function_call_arguments.delta", delta=text)
            case CallEnd():
                # Only a function's arguments show that they were cut off, so any other call waits until it is whole.
                if self._target.kind != "function":
                    yield from self._begin_call()
                yield from self._end_item("completed")
            case End(reason, _, usage):
                is_cut = reason in ("length", "context") and not self._is_warming
                status = "incomplete" if is_cut else "completed"
                yield from self._end_item(status)
                details = {"reason": "max_output_tokens"} if is_cut else None
                self._response |= {"status": status, "incomplete_details": details, "usage": _usage(usage)}
                yield self._event(status, response=self._response)

    def _begin_item(self, item: Json) -> Iterator[Event]:
        yield from self._end_item("completed")
        self._items.append(item | {"status": "in_progress"})
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _extend(self, kind: _TextKind, text: str, **more: list[Json]) -> Iterator[Event]:
        if self._text_kind != kind:
            item: Json = {"id": new_id(kind.id_prefix), "type": kind.item, kind.list_key: []}
            if kind is _ANSWER:
                item["role"] = "assistant"
            else:
                item["summary"] = []
            yield from self._begin_item(item)
            self._text_kind = kind
            part: Json = {"type": kind.part, "text": ""}
            part |= {"annotations": [], "logprobs": []} if kind is _ANSWER else {}
            self._items[-1][kind.list_key].append(part)
            yield self._item_event(f"{kind.part_events}.added", part=part)
        (part,) = self._items[-1][kind.list_key]
        for key, addition in ({"text": text} | more).items():
            part[key] += addition
        yield self._item_event(f"{kind.text_events}.delta", delta=text, **more)

    def _begin_call(self) -> Iterator[Event]:
        target = self._target
        item: Json
        if target.kind == "custom":
            item = {"id": new_id("ctc_"), "type": "custom_tool_call", "input": ""}
        elif target.kind != "function" and (fields := _built_in_call(target.kind, read_arguments(self._arguments))):
            item = {"id": new_id("call_"), "type": f"{target.kind}_call", "call_id": new_id("call_")}
            yield from self._begin_item(item | fields)
            return
        else:
            item = {"id": new_id("fc_"), "type": "function_call", "arguments": ""}
        item |= {"call_id": new_id("call_"), "name": target.name}
        yield from self._begin_item(item | ({"namespace": target.namespace} if target.namespace else {}))

    def _end_item(self, status: str) -> Iterator[Event]:
        if kind := self._text_kind:
            (part,) = self._items[-1][kind.list_key]
            more = {"logprobs": part["logprobs"]} if kind is _ANSWER else {}
            yield self._item_event(f"{kind.text_events}.done", text=part["text"], **more)
            yield self._item_event(f"{kind.part_events}.done", part=part)
        elif self._items and self._items[-1]["status"] == "in_progress":
            yield from self._end_call(self._items[-1], self._arguments)
        else:
            return
        self._text_kind = None
        self._items[-1]["status"] = status
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _end_call(self, item: Json, arguments: str) -> Iterator[Event]:
        if item["type"] == "function_call":
            item["arguments"] = arguments
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=arguments)
        elif item["type"] == "custom_tool_call":
            item["input"] = custom_input(arguments)
            yield self._item_event("custom_tool_call_input.delta", delta=item["input"])
            yield self._item_event("custom_tool_call_input.done", input=item["input"])

    def fail(self, error: ApiError) -> Event:
        code = OVERFLOW if error.code == OVERFLOW else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", response=self._response)

    def whole(self) -> Json:
        return self._response


def _built_in_call(kind: str, arguments: Json) -> Json | None:
    """The fields of such a call's item. Arguments that do not fit go out as a function's, for the client to correct."""
    if kind == "tool_search":
        return {"arguments": arguments, "execution": "client"}
    # A key that the item has no place for, such as another name for the working directory, must not just go.
    arguments = {key: value for key, value in arguments.items() if value is not None}
    if not fits(arguments, BUILT_IN[kind][1]):
        return None
    if kind == "apply_patch":
        return {"operation": arguments} if "diff" in arguments or arguments["type"] == "delete_file" else None
    return {
        "action": arguments if kind == "shell" else {"type": "exec"} | arguments | {"env": arguments.get("env", {})}
    }


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.num_prompt,
        "input_tokens_details": {"cached_tokens": usage.num_cached, "cache_write_tokens": 0},
        "output_tokens": usage.num_generated,
        "output_tokens_details": {"reasoning_tokens": usage.num_thought},
        "total_tokens": usage.num_prompt + usage.num_generated,
    }

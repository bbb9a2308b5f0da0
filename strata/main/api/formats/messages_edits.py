"""The `context_management` of Anthropic's `/v1/messages`: edits that clear old thinking and old results of tools."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from strata.main.api.errors import ApiError
from strata.main.api.formats.fields import Fields, Whole
from strata.main.api.query import Message, Query, Shortening

_CLEARED = "[This result has been cleared to save room.]"


class _Amount(Fields):
    type: Literal["all", "thinking_turns", "tool_uses", "input_tokens"]
    value: Whole = Field(0, ge=0)


def _as_amount(given: Any) -> Any:
    return {"type": given} if isinstance(given, str) else given


class _Edit(Fields):
    """The defaults are Anthropic's."""

    type: str
    keep: Annotated[_Amount | None, BeforeValidator(_as_amount)] = None
    trigger: _Amount = _Amount(type="input_tokens", value=100_000)
    clear_at_least: _Amount = _Amount(type="input_tokens", value=0)
    exclude_tools: set[str] = set()
    clear_tool_inputs: bool | set[str] = False

    def applied(self, query: Query) -> Query:
        if not self.type.startswith(("clear_thinking_", "clear_tool_uses_")):
            remedy = "This server only clears thinking and tool uses. Ask the model for a summary instead"
            raise ApiError(
                400, f"An edit of type {self.type!r:.60} is not supported. {remedy}.", param="context_management"
            )
        if self.keep and self.keep.type == "all":
            return query
        if self.type.startswith("clear_thinking_"):
            return replace(query, messages=_without_thinking(query.messages, self.keep.value if self.keep else 1))
        is_by_tokens = self.trigger.type == "input_tokens"
        if not is_by_tokens and sum(len(message.calls) for message in query.messages) <= self.trigger.value:
            return query
        shorter = self._without_uses(query.messages, self.keep.value if self.keep else 3)
        return replace(
            query, shortening=Shortening(shorter, self.trigger.value * is_by_tokens, self.clear_at_least.value)
        )

    def _without_uses(self, messages: Sequence[Message], num_kept: int) -> list[Message]:
        calls = [call for message in messages for call in message.calls if call.name not in self.exclude_tools]
        old, inputs = {call.id: call.name for call in calls[: max(len(calls) - num_kept, 0)]}, self.clear_tool_inputs
        emptied = {id for id, name in old.items() if (name in inputs if isinstance(inputs, set) else inputs)}
        return [
            replace(
                message,
                text=_CLEARED if message.role == "tool" and message.call_id in old else message.text,
                calls=tuple(replace(call, arguments={}) if call.id in emptied else call for call in message.calls),
            )
            for message in messages
        ]


def _without_thinking(messages: Sequence[Message], num_kept: int) -> list[Message]:
    """A turn here is all that the assistant does for one question."""
    turns = list(accumulate(int(message.role == "user" and not message.is_aside) for message in messages))
    pairs = list(zip(turns, messages, strict=True))
    kept = set(sorted({turn for turn, message in pairs if message.reasoning}, reverse=True)[:num_kept])
    return [message if turn in kept else replace(message, reasoning="") for turn, message in pairs]


class ContextManagement(Fields):
    edits: list[_Edit] = []

    def applied(self, query: Query) -> Query:
        # Thinking is cleared first, as at Anthropic.
        for edit in sorted(self.edits, key=lambda edit: edit.type):
            query = edit.applied(query)
        return query

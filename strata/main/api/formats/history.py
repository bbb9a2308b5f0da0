"""A conversation as it is read in order: its turns, and the tools and settings that change along the way."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from strata.main.api.errors import ApiError
from strata.main.api.formats.tools import ClientTool, ToolOffer
from strata.main.api.query import SCHEMA_INSTRUCTIONS, Effort, Json, Message, Preamble, Tool, ToolChoice, to_json

HIDDEN_THINKING = "[Thinking was here, encrypted for another model.]"
_OPAQUE = ("id", "call_id", "tool_use_id", "cache_control", "fingerprint", "signature")


def record(item: Json) -> str:
    """What the model reads of something that another server did, such as a web search and its results.

    That is other people's text in the assistant's turn, where a tag would be read as the model's own token.
    """

    def legible(value: Any) -> Any:
        if isinstance(value, list):
            return [legible(each) for each in value]
        if not isinstance(value, dict):
            return "(data)" if isinstance(value, str) and value.startswith("data:") else value
        blob = {"base64": "data", "image_generation_call": "result"}.get(str(value.get("type")))
        return {
            key: legible(each)
            for key, each in value.items()
            if not (each is None or key in (*_OPAQUE, blob) or key.startswith("encrypted_"))
        }

    return f"[For the record: {to_json(legible(item))}]".replace("<", "\\u003c")


class History:
    """The turns so far, and the tools, effort and schema that hold after them.

    A template writes those three at the prompt's head, so a change there would have every turn read again. Once a turn
    has been taken, a change is therefore told in words where it is made. `left_out` names the kinds of tool that the
    API's maker would have run.
    """

    def __init__(self, effort: Effort | None, schema: Json | None) -> None:
        self.messages: list[Message] = []
        self.left_out: set[str] = set()
        self._has_begun = False
        self._effort, self._schema = self._first_effort, self._first_schema = effort, schema
        self._offers: dict[str, ToolOffer] = {}
        self._active: dict[str, Tool] = {}
        self._listed: dict[str, Tool] = {}  # At the head.
        self._shown: dict[str, Tool] = {}  # There or later.

    @property
    def targets(self) -> dict[str, ClientTool]:
        return {name: offer.target for name, offer in self._offers.items()}

    def append(self, message: Message) -> None:
        self.messages.append(message)
        self._has_begun |= message.role != "system"

    def tell(self, text: str) -> None:
        if text:
            self.append(Message("system", text))

    def start_over(self) -> None:
        """Forget the turns so far, which a summary replaces."""
        self.messages = self.messages[: next((i for i, m in enumerate(self.messages) if m.role != "system"), None)]
        self._listed, self._shown = dict(self._active), dict(self._active)

    def declare(self, offers: Iterable[ToolOffer]) -> str:
        """Take in tools, and load those that are not deferred. Like the next two, it returns what to tell the model."""
        offers = list(offers)
        named = {offer.tool.name: offer for offer in offers}
        if len(named) < len(offers):
            raise ApiError(400, "Two tools have the same name. Give each its own.", param="tools")
        self._offers |= named
        # A server's own search cannot be run here, so all that it could have found is shown.
        defers = not any(kind.startswith("tool_search") for kind in self.left_out)
        return self.load([name for name, offer in named.items() if not (offer.is_deferred and defers)])

    def load(self, names: Sequence[str]) -> str:
        tools = {name: self._offers[name].tool for name in names if name in self._offers}
        self._active |= tools
        # A template explains the form of a call only if it has a tool to list.
        if not (self._has_begun and self._listed):
            self._listed |= tools
            self._shown |= tools
        if not self._has_begun:
            return ""
        new = {name: tool for name, tool in tools.items() if self._shown.get(name) != tool}
        self._shown |= new
        lines = [f"The tool {name} is available." for name in names if name not in new]
        if new:
            declarations = (to_json({"type": "function", "function": tool.declaration}) for tool in new.values())
            lines += ["These functions can now be called too:", "<tools>", *declarations, "</tools>"]
        return "\n".join(lines)

    def remove(self, names: Iterable[str]) -> str:
        removed = [name for name in names if self._active.pop(name, None)]
        if self._has_begun:
            return "\n".join(f"The tool {name} is no longer available." for name in removed)
        self._listed, self._shown = dict(self._active), dict(self._active)
        return ""

    def set_effort(self, effort: Effort) -> None:
        if not self._has_begun or self._first_effort == "none":
            self._first_effort = effort
        elif effort != self._effort:
            self.tell(f"The reasoning effort is now {effort}.")
        self._effort = effort

    def set_schema(self, schema: Json | None) -> None:
        if not self._has_begun:
            self._first_schema = schema
        elif schema != self._schema:
            self.tell("Answer in plain text." if schema is None else SCHEMA_INSTRUCTIONS.format(schema=to_json(schema)))
        self._schema = schema

    def fields(self, choice: ToolChoice) -> dict[str, Any]:
        """Those of the query. A deferred tool that `choice` names is loaded for it."""
        self.tell(self.load([name for name in choice.names or () if name in self._offers.keys() - self._shown.keys()]))
        if choice.names is not None:
            choice = replace(choice, names=tuple(dict.fromkeys(choice.names)))
        return {
            "messages": self.messages,
            "tools": list(self._active.values()),
            "tool_choice": choice,
            "effort": self._effort,
            "schema": self._schema,
            "first_preamble": Preamble(list(self._listed.values()), self._first_effort, self._first_schema),
            "left_out": sorted(self.left_out),
        }

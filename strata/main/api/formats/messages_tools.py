"""The tools of Anthropic's `/v1/messages`, and the choice among them."""

import re
from collections.abc import Sequence
from typing import Literal

from strata.main.api.errors import ApiError
from strata.main.api.formats.fields import Fields, ToolName
from strata.main.api.formats.history import History
from strata.main.api.formats.tools import BUILT_IN, ClientTool, ToolOffer, check_callers, described, refuse_tool
from strata.main.api.query import Json, ToolChoice, declare, to_json

_VERSION = re.compile(r"_\d{8}$")
_HOSTED = (
    *("web_search", "web_fetch", "code_execution", "advisor", "mcp_toolset"),
    *("tool_search_tool_bm25", "tool_search_tool_regex"),
)
_BUILT_IN = ("bash", "text_editor", "memory", "wait")


class MessagesTool(Fields):
    type: str = "custom"
    name: ToolName = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] = []
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: list[str] = []
    max_wait_seconds: int | None = None

    @property
    def kind(self) -> str:
        return _VERSION.sub("", self.type)

    def offer(self) -> ToolOffer:
        description, schema = self.description, self.input_schema
        if self.kind in _BUILT_IN:
            # The editor's first versions have another name, and other commands.
            description, schema = BUILT_IN[self.name if self.name == "str_replace_editor" else self.kind]
        elif self.type != "custom":
            refuse_tool(self.type)
        if not self.name:
            raise ApiError(400, "A tool has no name. Give it one.", param="tools")
        check_callers(self.name, self.allowed_callers)
        description = described(
            description,
            f"A wait lasts up to {self.max_wait_seconds} seconds." if self.max_wait_seconds else None,
            *(f"Example: {to_json(example)}" for example in self.input_examples),
        )
        return ToolOffer(
            declare(self.name, description, schema, self.strict), ClientTool(self.name), self.defer_loading
        )


def offers_of(tools: Sequence[MessagesTool], history: History) -> list[ToolOffer]:
    """Those that Anthropic's servers would run are left out."""
    history.left_out |= {tool.kind for tool in tools if tool.kind in _HOSTED}
    return [tool.offer() for tool in tools if tool.kind not in _HOSTED]


class MessagesChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_choice(self, history: History) -> ToolChoice:
        if self.type == "tool" and self.name in history.left_out - history.targets.keys():
            refuse_tool(self.name)
        mode = "required" if self.type == "any" or self.type == "tool" else self.type
        return ToolChoice(mode, (self.name,) if self.type == "tool" else None, not self.disable_parallel_tool_use)

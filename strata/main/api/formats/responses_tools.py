"""The tools of OpenAI's `/v1/responses`, and the choice among them."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, cast

from strata.main.api.errors import ApiError
from strata.main.api.formats.fields import Fields, ToolName
from strata.main.api.formats.history import History
from strata.main.api.formats.tools import (
    BUILT_IN,
    ClientTool,
    Kind,
    ToolOffer,
    check_callers,
    custom_tool,
    described,
    refuse_tool,
)
from strata.main.api.query import Json, ToolChoice, declare, to_json

_HOSTED = re.compile(
    r"(web_search|web_search_preview|file_search|code_interpreter|image_generation|mcp|programmatic_tool_calling|clock)"
    r"(_\d{4}_\d\d_\d\d)?"
)
_BUILT_IN = ("tool_search", "local_shell", "shell", "apply_patch")


def full_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class _Environment(Fields):
    type: str = "local"
    skills: list[Json] = []


class ResponsesTool(Fields):
    type: str
    name: ToolName = ""
    description: str | None = None
    parameters: Json | None = None
    output_schema: Json | None = None
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: list[str] = []
    format: Json = {}
    execution: Literal["server", "client"] = "server"
    environment: str | _Environment = _Environment()
    tools: list["ResponsesTool"] = []

    def offers(self, left_out: set[str], group: "ResponsesTool | None" = None) -> Iterator[ToolOffer]:
        """The kind of a tool that OpenAI's servers would run goes into `left_out` instead."""
        namespace, place = group.name if group else "", self.environment
        is_local = isinstance(place, _Environment) and place.type == "local"
        if hosted := _HOSTED.fullmatch(self.type):
            left_out.add(hosted[1])
            return
        if (self.type, self.execution) == ("tool_search", "server") or (self.type == "shell" and not is_local):
            left_out.add(self.type)
            return
        if self.type not in ("function", "custom", "namespace", *_BUILT_IN):
            refuse_tool(self.type)
        if not (self.name or self.type in _BUILT_IN):
            raise ApiError(400, f"A tool of type {self.type} has no name. Give it one, beside its type.", param="tools")
        check_callers(self.name or self.type, self.allowed_callers)
        name, description = full_name(namespace, self.name), self.description
        if self.type == "namespace":
            for index, member in enumerate(self.tools):
                # The group's description is said once, since it can be long.
                first = {"description": described(description, member.description)} if index == 0 else {}
                yield from member.model_copy(update=first).offers(left_out, self)
            return
        if self.type == "function":
            returns = self.output_schema and f"It returns JSON of this schema: {to_json(self.output_schema)}"
            tool = declare(name, described(description, returns or None), self.parameters, self.strict)
        elif self.type == "custom":
            tool = custom_tool(name, description, self.format.get("definition"))
        else:
            usual, schema = BUILT_IN[self.type]
            skills = to_json(place.skills) if isinstance(place, _Environment) and place.skills else None
            description = described(description or usual, skills and f"Read a skill's files to use it: {skills}")
            tool = declare(self.type, description, self.parameters or schema)
        target = ClientTool(self.name or self.type, namespace, cast(Kind, self.type))
        yield ToolOffer(tool, target, self.defer_loading or bool(group and group.defer_loading))


def offers_of(tools: Sequence[ResponsesTool], history: History) -> list[ToolOffer]:
    return [offer for tool in tools for offer in tool.offers(history.left_out)]


class Reference(Fields):
    """Names a tool, or all those of a namespace."""

    type: str = "function"
    name: str = ""
    namespace: str = ""

    def names(self, history: History) -> list[str]:
        """None are returned for a tool that OpenAI's servers would run."""
        if self.type == "namespace":
            return [name for name, target in history.targets.items() if target.namespace == self.name]
        if self.type in ("function", "custom"):
            return [full_name(self.namespace, self.name)]
        if _HOSTED.fullmatch(self.type) or self.type in history.left_out:
            return []
        return [self.type] if self.type in _BUILT_IN else refuse_tool(self.type)


class ResponsesChoice(Reference):
    type: str = "allowed_tools"
    mode: Literal["auto", "none", "required"] = "auto"
    tools: list[Reference] | None = None

    def as_choice(self, history: History, is_parallel: bool) -> ToolChoice:
        if self.type != "allowed_tools":
            return ToolChoice("required", tuple(self.names(history) or refuse_tool(self.type)), is_parallel)
        names = None if self.tools is None else tuple(name for tool in self.tools for name in tool.names(history))
        return ToolChoice(self.mode, names, is_parallel)

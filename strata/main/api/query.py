"""What a client asks for, whichever API it speaks."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import pydantic_core

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
SCHEMA_INSTRUCTIONS = "Answer in JSON that follows this schema:\n{schema}"


@dataclass(frozen=True)
class Call:
    """A tool call in the conversation's history."""

    id: str
    name: str
    arguments: Json


@dataclass(frozen=True)
class Message:
    """One turn. An assistant's may have `reasoning` and `calls`. A tool's names the call that it answers.

    A user's that `is_aside` comes in the middle of the assistant's work, and so asks no new question.
    """

    role: Role
    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    is_aside: bool = False
    name: str = ""


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. It is shown `declaration`: a name, maybe a description and `parameters`."""

    declaration: Json
    is_strict: bool = False

    @property
    def name(self) -> str:
        return self.declaration["name"]

    @property
    def schema(self) -> Json:
        return self.declaration.get("parameters") or {"type": "object", "properties": {}}


@dataclass(frozen=True)
class ToolChoice:
    """Whether tools may or must be called. `names` narrows them; None allows all."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None
    is_parallel: bool = True

    @property
    def is_single(self) -> bool:
        """To force one tool by its name is to ask for one call of it."""
        return not self.is_parallel or (self.mode == "required" and len(self.names or ()) == 1)


@dataclass(frozen=True)
class Preamble:
    """What a prompt says ahead of its turns."""

    tools: Sequence[Tool]
    effort: Effort | None
    schema: Json | None


@dataclass(frozen=True)
class Shortening:
    """The messages for a prompt that would otherwise be over `trigger_tokens`, if they save `least_tokens`."""

    messages: Sequence[Message]
    trigger_tokens: int
    least_tokens: int


@dataclass(frozen=True)
class Query:
    """A request for one choice: `messages`, which go through the chat template, or a `prompt` that is read as it is.

    None leaves a choice to the model: its template's for `thinking` and `effort`, its context's for `max_tokens`.
    `sampling` holds the fields of `SamplingOptions` that the client set. With `may_continue`, an assistant's message
    at the end is the opening of the reply, and with `may_truncate` the oldest turns go if the context is short.

    `tools`, `effort` and `schema` are those that hold for the reply. Where `messages` tell of changes to them,
    `first_preamble` has them as they were. `left_out` names the kinds of tool that the API's maker would have run.
    """

    messages: Sequence[Message] = ()
    prompt: str | Sequence[int] | None = None
    may_continue: bool = False
    may_truncate: bool = False
    shortening: Shortening | None = None
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    schema: Json | None = None
    thinking: bool | None = None
    effort: Effort | None = None
    thinking_budget: int | None = None  # -1 for no limit.
    first_preamble: Preamble | None = None
    left_out: Sequence[str] = ()
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    max_tokens: int | None = None
    stop_strings: Sequence[str] = ()
    ignore_eos: bool = False
    num_logprobs: int | None = None
    reuse: bool = True
    echo: bool = False

    @property
    def preamble(self) -> Preamble:
        return self.first_preamble or Preamble(self.tools, self.effort, self.schema)

    @property
    def callable_tools(self) -> list[Tool]:
        choice = self.tool_choice
        if choice.mode == "none":
            return []
        return [tool for tool in self.tools if choice.names is None or tool.name in choice.names]


def declare(name: str, description: str | None, schema: Json | None, is_strict: bool = False) -> Tool:
    fields = {"name": name, "description": description, "parameters": schema}
    return Tool({key: value for key, value in fields.items() if value is not None}, is_strict)


def read_arguments(text: str) -> Json:
    """A call's arguments, as far as they go.

    A call that was cut off comes back in every later request of its conversation, so it must not be an error.
    """
    try:
        arguments = pydantic_core.from_json(text.strip() or "{}", allow_partial=True, allow_inf_nan=False)
        to_json(arguments)  # A number such as 1e999 has become infinite.
    except ValueError:
        arguments = text
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def joined(separator: str, *texts: str | None) -> str:
    """Those of the texts that say something."""
    return separator.join(filter(None, texts))


def to_json(value: Any) -> str:
    """JSON as models write it."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)

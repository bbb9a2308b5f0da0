"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, BeforeValidator, Field, model_validator

from strata.main.api.errors import ApiError
from strata.main.api.formats.choices import ChoicesBody, ChoicesWriter
from strata.main.api.formats.fields import (
    CallArguments,
    Fields,
    Parts,
    ToolName,
    TopLogprobs,
    media_note,
    text_of,
    variations,
)
from strata.main.api.formats.tools import custom_input, custom_tool, refuse_tool
from strata.main.api.formats.writer import Event, logprob_entry, new_id
from strata.main.api.query import Call, Json, Message, Query, Role, Tool, ToolChoice
from strata.main.api.reply.parts import Arguments, CallEnd, CallStart, Delta, End, Score, Text, Thought, Usage

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class _CalledFunction(Fields):
    name: str
    arguments: CallArguments = {}


class _CalledCustom(Fields):
    name: str
    input: str = ""


class _Call(Fields):
    type: Literal["function", "custom"] = "function"
    id: str = ""
    function: _CalledFunction | None = None
    custom: _CalledCustom | None = None

    def as_call(self) -> Call:
        if self.function:
            return Call(self.id, self.function.name, self.function.arguments)
        if self.custom:
            return Call(self.id, self.custom.name, {"input": self.custom.input})
        raise ApiError(400, f"A tool call has no {self.type}. Give its name and arguments there.", param="messages")


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    name: str = ""
    content: Parts = []
    refusal: str = ""
    audio: Any = None
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[_Call] = []
    function_call: _CalledFunction | None = None
    tool_call_id: str = ""

    def as_message(self) -> Message:
        given = self.tool_calls or ([_Call(function=self.function_call)] if self.function_call else [])
        calls = tuple(call.as_call() for call in given)
        # Qwen's templates put nothing between parts.
        text = text_of(self.content, "") + self.refusal + (media_note("audio") if self.audio else "")
        return Message(_ROLES[self.role], text, self.reasoning_content, calls, self.tool_call_id, name=self.name)


class _Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class _Custom(Fields):
    name: ToolName
    description: str | None = None
    grammar: Any = Field(None, validation_alias=AliasPath("format", "grammar", "definition"))


class _Tool(Fields):
    type: str = "function"
    function: _Function | None = None
    declaration: Json = Field({}, validation_alias="function")
    custom: _Custom | None = None

    def as_tool(self) -> Tool:
        if self.type == "function" and self.function:
            return Tool({key: each for key, each in self.declaration.items() if each is not None}, self.function.strict)
        if self.type == "custom" and self.custom:
            return custom_tool(self.custom.name, self.custom.description, self.custom.grammar)
        if self.type not in ("function", "custom"):
            refuse_tool(self.type)
        raise ApiError(400, f"A tool has no {self.type}. Give its name and the rest in that field.", param="tools")


class _Name(Fields):
    name: str


class _NamedTool(Fields):
    function: _Name = Field(validation_alias=AliasChoices("function", "custom"))


class _Choice(Fields):
    mode: Literal["auto", "none", "required"] = "auto"
    tools: list[_NamedTool] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_any_form(cls, choice: Any) -> Any:
        if isinstance(choice, dict):
            named = {"function": choice} if "name" in choice else choice
            return choice.get("allowed_tools") or {"mode": "required", "tools": [named]}
        return {"mode": choice}


class ChatBody(ChoicesBody):
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] = []
    functions: list[Annotated[_Tool, BeforeValidator(lambda function: {"function": function})]] = []
    tool_choice: _Choice = Field(
        _Choice.model_validate("auto"), validation_alias=AliasChoices("tool_choice", "function_call")
    )
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: list[str] = []
    web_search_options: Any = None

    @property
    def is_legacy(self) -> bool:
        """Whether the reply has the one `function_call` that came before `tool_calls`."""
        return bool(self.functions and not self.tools)

    def queries(self) -> list[Query]:
        if other := [kind for kind in self.modalities if kind != "text"]:
            raise ApiError(400, f"The modality {other[0]!r:.60} is not supported. Ask for text.", param="modalities")
        choice = self.tool_choice
        names = None if choice.tools is None else tuple(tool.function.name for tool in choice.tools)
        query = self.query(
            messages=[message.as_message() for message in self.messages],
            may_continue=True,
            tools=[tool.as_tool() for tool in (*self.tools, *self.functions)],
            tool_choice=ToolChoice(choice.mode, names, self.parallel_tool_calls and not self.is_legacy),
            left_out=() if self.web_search_options is None else ("web_search",),
            schema=self.answer_schema(),
            max_tokens=self.max_tokens,
            num_logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )
        return variations(query, self.n)

    def writer(self, model: str) -> "ChatWriter":
        return ChatWriter(self, model)


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str) -> None:
        super().__init__(body, model, body.n)
        self._customs = {tool.custom.name for tool in body.tools if tool.custom}
        self._is_legacy = body.is_legacy
        self.calls_reason = "function_call" if body.is_legacy else "tool_calls"

    def open(self, usage: Usage) -> Iterator[Event]:
        self._message: Json = {"role": "assistant", "content": ""}
        self._name = self._arguments = ""  # Of the latest call, unless text has followed it.
        self._unsent_logprobs: list[Json] = []
        self.choices.append({"index": self.index, "message": self._message, "logprobs": None, "finish_reason": None})
        yield self.chunk(delta={"role": "assistant", "content": ""})

    def keep_alive(self) -> Event:
        return self.chunk(delta={})

    def write(self, delta: Delta) -> Iterator[Event]:
        message = self._message
        match delta:
            case Score():
                self._unsent_logprobs.append(logprob_entry(delta))
            case Thought(text) | Text(text):
                key = "content" if isinstance(delta, Text) else "reasoning_content"
                if key == "content":
                    # A message has one text, in which the words on the two sides of a call must not run together.
                    text, self._name = "\n\n" * bool(self._name and message[key]) + text, ""
                message[key] = message.get(key, "") + text
                yield self.chunk(**self._delta({key: text}))
            case CallStart(name):
                self._name, self._arguments = name, ""
                if name not in self._customs:
                    self._function = {"name": name, "arguments": ""}
                    yield self._begin_call("function", self._function)
            case Arguments(text) if self._name in self._customs:
                self._arguments += text
            case Arguments(text):
                self._function["arguments"] += text
                yield self._call_chunk({"function": {"arguments": text}})
            # Free text cannot show that it was cut off, so a custom tool's call waits until it is whole.
            case CallEnd() if self._name in self._customs:
                yield self._begin_call("custom", {"name": self._name, "input": custom_input(self._arguments)})
            case End():
                if self.calls_reason in message and not message["content"]:
                    message["content"] = None
                yield from self.finish(delta, **self._delta({}))

    def _begin_call(self, kind: str, fields: Json) -> Json:
        call = {"id": new_id("call_"), "type": kind, kind: fields}
        if self._is_legacy:
            self._message["function_call"] = fields
        else:
            self._message.setdefault("tool_calls", []).append(call)
        return self._call_chunk(call)

    def _call_chunk(self, call: Json) -> Json:
        if self._is_legacy:
            return self.chunk(**self._delta({"function_call": call["function"]}))
        return self.chunk(**self._delta({"tool_calls": [{"index": len(self._message["tool_calls"]) - 1} | call]}))

    def _delta(self, delta: Json) -> Json:
        """A chunk's fields. It carries the log-probabilities of the tokens since the last chunk."""
        entries, self._unsent_logprobs = self._unsent_logprobs, []
        if not entries:
            return {"delta": delta}
        choice = self.choices[-1]
        choice["logprobs"] = choice["logprobs"] or {"content": []}
        choice["logprobs"]["content"] += entries
        return {"delta": delta, "logprobs": {"content": entries}}

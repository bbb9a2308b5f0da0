"""The input items of OpenAI's `/v1/responses`. Each kind adds itself to the history."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, PlainValidator, model_validator

from strata.main.api.errors import ApiError
from strata.main.api.formats.fields import CallArguments, Fields, Format, Parts, Reasoning, text_of
from strata.main.api.formats.history import HIDDEN_THINKING, History, record
from strata.main.api.formats.responses_tools import Reference, ResponsesTool, full_name, offers_of
from strata.main.api.query import Call, Json, Message, joined

SEND_ALL = "This server stores no responses. Send the whole conversation in input"
NO_COMPACTION = "Ask the model for a summary, and send that as a message"


class _Item(Fields):
    type: str = "message"

    @abstractmethod
    def add_to(self, history: History) -> None: ...


def _reply(history: History, part: Message) -> None:
    """The items of one reply, which are its reasoning, text and calls, make one turn."""
    if not (history.messages and (last := history.messages[-1]).role == "assistant"):
        history.append(part)
        return
    text, reasoning = joined("\n\n", last.text, part.text), joined("\n\n", last.reasoning, part.reasoning)
    history.messages[-1] = replace(last, text=text, reasoning=reasoning, calls=last.calls + part.calls)


class _Message(_Item):
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: Parts = []

    def add_to(self, history: History) -> None:
        if self.role == "assistant":
            _reply(history, Message("assistant", text_of(self.content)))
        else:
            history.append(Message("user" if self.role == "user" else "system", text_of(self.content)))


class _AgentMessage(_Item):
    author: str = ""
    recipient: str = ""
    content: Parts = []

    def add_to(self, history: History) -> None:
        text = f"Message from the agent {self.author} to {self.recipient}:\n{text_of(self.content)}"
        history.append(Message("user", text, is_aside=True))


class _Reasoning(_Item):
    content: Parts = []
    summary: Parts = []
    encrypted_content: str = ""

    def add_to(self, history: History) -> None:
        text = text_of(self.content or self.summary) or HIDDEN_THINKING * bool(self.encrypted_content)
        _reply(history, Message("assistant", reasoning=text))


class _Call(_Item):
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: CallArguments = Field({}, validation_alias=AliasChoices("arguments", "action", "operation"))
    input: str = ""

    def add_to(self, history: History) -> None:
        name, arguments = full_name(self.namespace, self.name), self.arguments
        if self.type == "custom_tool_call":
            arguments = {"input": self.input}
        elif self.type != "function_call":
            # As the model wrote it, without what the item's form has added.
            added: tuple[Any, ...] = (("type", "exec"), ("env", {}))
            name = self.type.removesuffix("_call")
            arguments = {key: value for key, value in arguments.items() if not (value is None or (key, value) in added)}
        _reply(history, Message("assistant", calls=(Call(self.call_id, name, arguments),)))


class _Output(_Item):
    call_id: str = Field("", validation_alias=AliasChoices("call_id", "id"))
    output: Parts = []
    status: str = ""

    def add_to(self, history: History) -> None:
        text = "Error: " * (self.status == "failed") + text_of(self.output)
        if self.type == "apply_patch_call_output":
            text = text or "Done."
        history.append(Message("tool", text, call_id=self.call_id))


class _Run(Fields):
    stdout: str = ""
    stderr: str = ""
    outcome: Json = {}

    def as_text(self) -> str:
        end = "Timed out." if self.outcome.get("type") == "timeout" else f"Exit code: {self.outcome.get('exit_code')}"
        return joined("\n", self.stdout, self.stderr and f"Standard error:\n{self.stderr}", end)


class _ShellOutput(_Item):
    call_id: str = ""
    output: list[_Run] = []

    def add_to(self, history: History) -> None:
        history.append(Message("tool", "\n\n".join(run.as_text() for run in self.output), call_id=self.call_id))


class _Tools(_Item):
    call_id: str = ""
    tools: list[ResponsesTool] = []

    def add_to(self, history: History) -> None:
        offers = offers_of(self.tools, history)
        if self.type == "additional_tools":
            history.tell(history.declare(offers))
        else:
            found = history.declare(replace(offer, is_deferred=False) for offer in offers)
            history.append(Message("tool", found or "No tools were found.", call_id=self.call_id))


class _Entry(Fields):
    definition: ResponsesTool | None = None
    reference: Reference | None = None


class _ToolUpdate(Fields):
    add: list[_Entry] = []
    remove: list[Reference] = []
    replace: list[_Entry] | None = None


class _TextUpdate(Fields):
    format: Format | None = None


class _Update(_Item):
    reasoning: Reasoning = Reasoning()
    text: _TextUpdate = _TextUpdate()
    tools: _ToolUpdate = _ToolUpdate()

    def add_to(self, history: History) -> None:
        update, entries = self.tools, self.tools.replace or self.tools.add
        offers = offers_of([entry.definition for entry in entries if entry.definition], history)
        restored = [name for entry in entries if entry.reference for name in entry.reference.names(history)]
        removed = [name for reference in update.remove for name in reference.names(history)]
        if update.replace is not None:
            kept = {*restored, *(offer.tool.name for offer in offers)}
            removed = [name for name in history.targets if name not in kept]
        history.tell(joined("\n", history.remove(removed), history.declare(offers), history.load(restored)))
        if self.reasoning.effort:
            history.set_effort(self.reasoning.effort)
        if self.text.format:
            history.set_schema(self.text.format.as_schema())


class _Time(_Item):
    time: str = Field(validation_alias=AliasChoices("current_time", "deadline"))

    def add_to(self, history: History) -> None:
        history.tell(f"The {'deadline' if self.type == 'reasoning_deadline' else 'time'} is {self.time}.")


class _Record(_Item):
    """What a tool of OpenAI's servers did."""

    item: Json

    @model_validator(mode="before")
    @classmethod
    def _whole(cls, item: Any) -> Any:
        return {"type": item["type"], "item": item}

    def add_to(self, history: History) -> None:
        if self.type == "mcp_approval_response":
            history.append(Message("user", record(self.item), is_aside=True))
        else:
            _reply(history, Message("assistant", record(self.item)))


class _Refused(_Item):
    type: str = "item_reference"

    def add_to(self, history: History) -> None:
        remedy = "Send messages, reasoning, calls and their outputs"
        if self.type == "item_reference":
            remedy = SEND_ALL
        elif self.type.startswith("compaction"):
            remedy = NO_COMPACTION
        message = f"An input item of type {self.type!r:.60} is not supported. {remedy}."
        raise ApiError(400, message, "unsupported_item", "input")


_TYPES: dict[type[_Item], str] = {
    _Message: "message",
    _AgentMessage: "agent_message",
    _Reasoning: "reasoning",
    _Call: "function_call custom_tool_call tool_search_call local_shell_call shell_call apply_patch_call",
    _Output: "function_call_output custom_tool_call_output local_shell_call_output apply_patch_call_output",
    _ShellOutput: "shell_call_output",
    _Tools: "additional_tools tool_search_output",
    _Update: "configuration_update",
    _Time: "current_time_reminder reasoning_deadline",
    _Record: "web_search_call file_search_call code_interpreter_call image_generation_call program program_output "
    "mcp_list_tools mcp_call mcp_approval_request mcp_approval_response clock_call clock_call_output "
    "multi_agent_call multi_agent_call_output",
}
_KINDS = {name: kind for kind, names in _TYPES.items() for name in names.split()}


def _of_its_kind(item: Any) -> _Item:
    if not isinstance(item, dict):
        raise ValueError("Input should be an object")
    # Both a message and a reference may leave out their type.
    if not (kind := item.get("type")):
        kind = "item_reference" if item.keys().isdisjoint(("role", "content")) else "message"
        if kind == "item_reference" and "id" not in item:
            raise ValueError("An item that is no message needs a type")
    return _KINDS.get(str(kind), _Refused).model_validate(item)


Item = Annotated[_Item, PlainValidator(_of_its_kind)]

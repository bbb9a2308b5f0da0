"""The request of Anthropic's `/v1/messages`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from strata.main.api.errors import ApiError
from strata.main.api.formats.fields import (
    IMAGE_PARTS,
    Body,
    Fields,
    Format,
    Parts,
    TokenCount,
    as_parts,
    check_typed,
    image_text,
    media_note,
    text_of,
)
from strata.main.api.formats.history import HIDDEN_THINKING, History, record
from strata.main.api.formats.messages_edits import ContextManagement
from strata.main.api.formats.messages_reply import MessagesWriter, omitted_thinking
from strata.main.api.formats.messages_tools import MessagesChoice, MessagesTool, offers_of
from strata.main.api.prompt.inline_images import joined_parts
from strata.main.api.query import Call, Effort, Json, Message, Query, joined

_THOUGHTS = ("thinking", "redacted_thinking")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
# What the tools of Anthropic's servers did, and the state of a browser.
_RECORDS = (
    *("server_tool_use", "mcp_tool_use", "mcp_tool_listing", "browser_state"),
    *(f"{tool}_tool_result" for tool in ("web_search", "web_fetch", "advisor", "mcp", "tool_search")),
    *(f"{tool}code_execution_tool_result" for tool in ("", "bash_", "text_editor_")),
)

_Blocks = Annotated[list["_Block"], BeforeValidator(as_parts)]


class _Source(Fields):
    type: str = ""
    data: str = ""
    content: _Blocks = []


class _ChangedTool(Fields):
    type: str = "tool_reference"
    name: str = ""
    definition: MessagesTool | None = None


class _Block(Fields):
    type: str = "text"
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    tool_name: str = ""
    is_error: bool = False
    status: str = ""
    title: str = ""
    context: str = ""
    content: _Blocks = []
    source: Any = None
    image_url: Any = None
    text_source: _Source | None = None
    tool: _ChangedTool = _ChangedTool()
    tool_changes: _Blocks = []

    @model_validator(mode="before")
    @classmethod
    def _by_type(cls, block: Any) -> Any:
        if not isinstance(block, dict):
            return block
        check_typed(block)
        if block.get("type") in _RECORDS:
            return {"text": record(block)}
        source = block.get("source") if block.get("type") == "document" else None
        is_text = isinstance(source, dict) and source.get("type") in ("text", "content")
        return {key: value for key, value in block.items() if value is not None} | (
            {"text_source": source} if is_text else {}
        )

    def as_text(self, history: History) -> str:
        """What the model reads. A block that changes the tools does so here."""
        match self.type:
            case "text":
                return self.text
            case "fallback":  # It only marks where Anthropic changed models.
                return ""
            case "tool_reference":
                return history.load([self.tool_name])
            case "tool_addition" | "tool_removal":
                return self._change_tools(history)
            case "search_result":
                return joined("\n", self.title, str(self.source or ""), _text_of(self.content, history))
            case "document":
                source = self.text_source
                text = (source.data or _text_of(source.content, history)) if source else media_note(self.type)
                return joined("\n", self.title, self.context, text)
            case "thinking" | "redacted_thinking" | "tool_use" | "tool_result" | "compaction":
                raise ApiError(
                    400, f"A block of type {self.type!r} is out of place. Send it in its own role's message."
                )
        return image_text(self.source or self.image_url) if self.type in IMAGE_PARTS else media_note(self.type)

    def as_thought(self) -> str:
        if self.thinking or (self.type == "thinking" and not self.signature):
            return self.thinking
        return HIDDEN_THINKING if (omitted := omitted_thinking(self.signature)) is None else omitted

    def as_result(self, history: History) -> Message:
        state = (
            "Error: " if self.is_error or self.status == "failed" else "Still running: " * (self.status == "running")
        )
        return Message("tool", state + _text_of(self.content, history), call_id=self.tool_use_id)

    def _change_tools(self, history: History) -> str:
        tool = self.tool
        if tool.definition:
            return history.declare(offers_of([tool.definition], history))
        if tool.type != "tool_reference":
            history.left_out.add("mcp_toolset")
            return ""
        return history.load([tool.name]) if self.type == "tool_addition" else history.remove([tool.name])


def _text_of(blocks: list[_Block], history: History) -> str:
    return joined_parts((block.as_text(history) for block in blocks), "\n\n")


class _Output(Fields):
    effort: Effort | None = None
    format: Format | None = None


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: _Blocks = []
    output_config: _Output = _Output()
    clear_at: Literal["never", "next_user_message"] = "never"

    @model_validator(mode="after")
    def _has_content(self) -> "_Message":
        if not self.model_fields_set & {"content", "output_config"}:
            raise ValueError("A message needs content")
        return self

    def add_to(self, history: History, is_past: bool) -> None:
        """`is_past` says that a user's message follows. Each result of a tool is a message of its own, ahead of
        whatever else the user says."""
        results: list[Message] = []
        thoughts: list[str] = []
        calls: list[Call] = []
        said: list[_Block] = []
        for block in self.content:
            if block.type == "compaction":
                if block.content:
                    history.start_over()
                    history.append(Message("user", f"The conversation so far:\n{_text_of(block.content, history)}"))
                    history.tell(_text_of(block.tool_changes, history))
                    results, thoughts, calls, said = [], [], [], []
            elif block.type == "tool_result":
                results.append(block.as_result(history))
            elif block.type in _THOUGHTS and self.role == "assistant":
                thoughts.append(block.as_thought())
            elif block.type == "tool_use" and self.role == "assistant":
                calls.append(Call(block.id, block.name, block.input))
            elif block.type in _TOOL_CHANGES or not (is_past and self.clear_at == "next_user_message"):
                said.append(block)
        for result in results:
            history.append(result)
        text, is_summary = _text_of(said, history), any(block.type == "compaction" for block in self.content)
        if self.role == "system":
            history.tell(text)
        elif text or thoughts or calls or not (results or is_summary):
            history.append(Message(self.role, text, "\n\n".join(thoughts), tuple(calls), is_aside=bool(results)))
        if self.output_config.effort:
            history.set_effort(self.output_config.effort)


class MessagesBody(Body):
    messages: list[_Message] = Field(min_length=1)
    system: Parts = []
    max_tokens: TokenCount = None
    tools: list[MessagesTool] = []
    tool_choice: MessagesChoice = MessagesChoice()
    output_config: _Output = _Output()
    output_format: Format = Format()
    mcp_servers: list[Any] = []
    context_management: ContextManagement = ContextManagement()
    thread: Any = None
    compaction: Any = None

    def queries(self) -> list[Query]:
        if self.thread:
            raise ApiError(400, "thread is not supported, since nothing is stored. Send the whole conversation.")
        if self.compaction:
            raise ApiError(400, "compaction is not supported. Ask the model for a summary, and send that as a message.")
        shared, schema = self.query(), (self.output_config.format or self.output_format).as_schema()
        history = History(self.output_config.effort or shared.effort, schema)
        history.left_out |= {"mcp_toolset"} if self.mcp_servers else set()
        history.append(Message("system", text_of(self.system)))
        history.declare(offers_of(self.tools, history))
        last_user = max((place for place, message in enumerate(self.messages) if message.role == "user"), default=0)
        for place, message in enumerate(self.messages):
            message.add_to(history, place < last_user)
        query = self.query(
            **history.fields(self.tool_choice.as_choice(history)),
            may_continue=True,
            # In this API a model thinks only when it is asked to.
            thinking=False if shared.thinking is None and shared.effort is None else None,
            max_tokens=self.max_tokens,
        )
        return [self.context_management.applied(query)]

    def writer(self, model: str) -> MessagesWriter:
        return MessagesWriter(model, self.thinking.display == "omitted", is_warming=self.max_tokens == 0)

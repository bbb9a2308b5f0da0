"""The request of OpenAI's `/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from strata.main.api.errors import ApiError
from strata.main.api.formats.fields import Body, Fields, Format, TokenLimit, TopLogprobs, refused
from strata.main.api.formats.history import History
from strata.main.api.formats.responses_items import NO_COMPACTION, SEND_ALL, Item
from strata.main.api.formats.responses_reply import ResponsesWriter
from strata.main.api.formats.responses_tools import ResponsesChoice, ResponsesTool, offers_of
from strata.main.api.query import Json, Message, Query


class _Text(Fields):
    format: Format = Format()


class _CacheOptions(Fields):
    prewarm: bool = False


class ResponsesBody(Body):
    # Codex compacts on a stream that fails with this error's code. It takes a 400 for any other bad request.
    streams_overflow = True

    input: Annotated[
        list[Item], BeforeValidator(lambda given: [{"content": given}] if isinstance(given, str) else given)
    ] = []
    instructions: str | None = None
    max_output_tokens: TokenLimit = None
    tools: list[ResponsesTool] = []
    tool_choice: Annotated[
        ResponsesChoice, BeforeValidator(lambda given: {"mode": given} if isinstance(given, str) else given)
    ] = ResponsesChoice()
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    include: list[str] = []
    top_logprobs: TopLogprobs = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: _CacheOptions = _CacheOptions()
    metadata: Json = {}
    context_management: Annotated[None, refused(f"compaction is not supported. {NO_COMPACTION}")] = None
    multi_agent: Json = {}
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    given_tools: list[Json] = Field([], validation_alias="tools")
    given_choice: Any = Field("auto", validation_alias="tool_choice")

    def queries(self) -> list[Query]:
        for name in ("previous_response_id", "conversation", "background"):
            if getattr(self, name):
                raise ApiError(400, f"{name} is not supported. {SEND_ALL}.", param=name)
        if isinstance(self.prompt, dict):
            raise ApiError(400, "prompt is not supported, since none is stored. Send instructions.", param="prompt")
        if not (self.input or self.instructions):
            raise ApiError(400, "input: Give a string, or at least one item.", param="input")
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        query = self.query(
            **self._history.fields(self.tool_choice.as_choice(self._history, self.parallel_tool_calls)),
            max_tokens=0 if self.prompt_cache_options.prewarm else self.max_output_tokens,
            num_logprobs=self.top_logprobs if has_logprobs else None,
            may_truncate=self.truncation == "auto",
        )
        return [query]

    @cached_property
    def _history(self) -> History:
        history = History(self.query().effort, self.text.format.as_schema())
        history.left_out |= {"multi_agent"} if self.multi_agent.get("enabled") else set()
        history.append(Message("system", self.instructions or ""))
        history.declare(offers_of(self.tools, history))
        for item in self.input:
            item.add_to(history)
        return history

    def writer(self, model: str) -> ResponsesWriter:
        settings = {
            "model": model,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tools": self.given_tools,
            "tool_choice": self.given_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "truncation": self.truncation,
            "metadata": self.metadata,
        }
        wants_summary = self.reasoning.summary not in (None, "none")
        return ResponsesWriter(settings, self._history.targets, wants_summary, self.prompt_cache_options.prewarm)

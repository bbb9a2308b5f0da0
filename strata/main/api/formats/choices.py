"""What OpenAI's two kinds of completion share: a reply is a list of choices, and so is each chunk of its stream."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from pydantic import AliasChoices, Field

from strata.main.api.errors import ApiError
from strata.main.api.formats.fields import MAX_CHOICES, Body, Fields, Format, TokenLimit
from strata.main.api.formats.writer import Event, new_id
from strata.main.api.query import Json
from strata.main.api.reply.parts import End, Usage

MAX_TOKENS_NAMES = AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
_FINISH_REASONS = {"stop": "stop", "stop_string": "stop", "length": "length", "context": "length"}


class _StreamOptions(Fields):
    include_usage: bool = False


class ChoicesBody(Body):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: TokenLimit = Field(None, validation_alias=MAX_TOKENS_NAMES)
    stream_options: _StreamOptions = _StreamOptions()
    response_format: Format = Format()
    given_schema: Json | None = Field(None, alias="json_schema")

    def answer_schema(self) -> Json | None:
        return self.response_format.as_schema() if self.given_schema is None else self.given_schema


class ChoicesWriter(ABC):
    """Writes a reply as a list of choices. `choices` holds those begun so far, in the form of the whole reply."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    calls_reason = "tool_calls"

    def __init__(self, body: ChoicesBody, model: str, num_choices: int) -> None:
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._include_usage = body.stream_options.include_usage
        self._choices_per_prompt, self._num_choices = body.n, num_choices
        self._usages: list[Usage] = []
        self.choices: list[Json] = []

    @property
    def index(self) -> int:
        return len(self._usages)

    @abstractmethod
    def open(self, usage: Usage) -> Iterator[Event]:
        """Begin the next choice."""

    def chunk(self, **fields: object) -> Json:
        choice = {"index": self.index, "logprobs": None, "finish_reason": None} | fields
        usage = {"usage": None} if self._include_usage else {}
        return self._head | {"object": self.chunk_object, "choices": [choice]} | usage

    def finish(self, end: End, **fields: object) -> Iterator[Event]:
        """End the current choice with a chunk of `fields`, and then begin the next or end the stream."""
        reason = self.calls_reason if end.reason == "calls" else _FINISH_REASONS[end.reason]
        self.choices[-1]["finish_reason"] = reason
        last = self.chunk(finish_reason=reason, **fields)
        self._usages.append(end.usage)
        if self.index < self._num_choices:
            yield last
            yield from self.open(end.usage)
            return
        if self._include_usage:
            yield last
            yield last | {"choices": [], "usage": self._usage(), "timings": self._timings()}
        else:
            yield last | {"timings": self._timings()}
        yield "[DONE]"

    def fail(self, error: ApiError) -> Event:
        return error.for_openai()

    def whole(self) -> Json:
        rest = {"choices": self.choices, "usage": self._usage(), "timings": self._timings()}
        return self._head | {"object": self.whole_object} | rest

    def _usage(self) -> Json:
        prompts = self._usages[:: self._choices_per_prompt]
        num_prompt = sum(usage.num_prompt for usage in prompts)
        num_generated = sum(usage.num_generated for usage in self._usages)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_generated,
            "total_tokens": num_prompt + num_generated,
            "prompt_tokens_details": {"cached_tokens": sum(usage.num_cached for usage in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(usage.num_thought for usage in self._usages)},
        }

    def _timings(self) -> Json:
        """The first choice's, under llama-server's names, which chat apps know how to show."""
        usage = self._usages[0]
        return {
            "cache_n": usage.num_cached,
            "prompt_n": usage.num_prompt - usage.num_cached,
            "prompt_ms": usage.prompt_s * 1e3,
            "prompt_per_second": usage.prompt_tok_s,
            "predicted_n": usage.num_generated,
            "predicted_ms": usage.decode_s * 1e3,
            "predicted_per_second": usage.decode_tok_s,
            "draft_n": usage.num_drafted,
            "draft_n_accepted": usage.num_accepted,
        }

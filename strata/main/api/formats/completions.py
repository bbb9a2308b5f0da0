"""OpenAI's `/v1/completions`: a prompt that is read as it is, control tokens included."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field, field_validator

from strata.main.api.errors import ApiError
from strata.main.api.formats.choices import MAX_TOKENS_NAMES, ChoicesBody, ChoicesWriter
from strata.main.api.formats.fields import TokenCount, TopLogprobs, Whole, variations
from strata.main.api.formats.writer import Event
from strata.main.api.query import Json, Query
from strata.main.api.reply.parts import Delta, Echo, End, Score, Text, Usage, num_characters

_LOGPROB_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_MAX_BATCH = 256


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))


class CompletionBody(ChoicesBody):
    prompts: list[Any] = Field(alias="prompt")
    max_tokens: TokenCount = Field(None, validation_alias=MAX_TOKENS_NAMES)
    logprobs: TopLogprobs | None = None
    echo: bool = False
    suffix: str = ""
    best_of: Whole = 1

    @field_validator("prompts", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        if _is_prompt(given):
            return [given]
        if isinstance(given, list) and all(map(_is_prompt, given)):
            return given
        raise ValueError("Input should be a string, a list of token ids, or a list of either")

    def queries(self) -> list[Query]:
        if self.suffix:
            raise ApiError(400, "suffix is not supported. Write the model's fill-in-the-middle tokens in the prompt.")
        if self.best_of > self.n:
            raise ApiError(400, "best_of is not supported. Ask for n choices with logprobs, and pick among them.")
        if len(self.prompts) * self.n > _MAX_BATCH:
            raise ApiError(400, f"That makes over {_MAX_BATCH} choices. Send fewer prompts, or lower n.")
        shared = {"schema": self.answer_schema(), "max_tokens": self.max_tokens, "num_logprobs": self.logprobs}
        queries = [self.query(prompt=prompt, echo=self.echo, **shared) for prompt in self.prompts]
        return [choice for query in queries for choice in variations(query, self.n)]

    def writer(self, model: str) -> "CompletionWriter":
        return CompletionWriter(self, model, len(self.prompts) * self.n)


class CompletionWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def open(self, usage: Usage) -> Iterator[Event]:
        self._unsent_scores: list[Score] = []
        self._offset = 0
        self.choices.append({"index": self.index, "text": "", "logprobs": None, "finish_reason": None})
        return iter(())

    def keep_alive(self) -> Event:
        return self.chunk(text="")

    def write(self, delta: Delta) -> Iterator[Event]:
        match delta:
            case Echo(text, num_added):
                self._offset = -num_added
                yield self.chunk(**self._more(text))
            case Score():
                self._unsent_scores.append(delta)
            case Text(text):
                yield self.chunk(**self._more(text))
            case End():
                yield from self.finish(delta, **self._more(""))

    def _more(self, text: str) -> Json:
        """Add `text` and the tokens since the last chunk to the choice, and return them as a chunk's fields."""
        choice = self.choices[-1]
        choice["text"] += text
        rows = [self._row(score) for score in self._unsent_scores]
        self._unsent_scores = []
        if not rows:
            return {"text": text}
        columns = dict(zip(_LOGPROB_COLUMNS, map(list, zip(*rows, strict=True)), strict=True))
        choice["logprobs"] = choice["logprobs"] or {name: [] for name in _LOGPROB_COLUMNS}
        for name, column in columns.items():
            choice["logprobs"][name] += column
        return {"text": text, "logprobs": columns}

    def _row(self, score: Score) -> tuple[str, float | None, dict[str, float] | None, int]:
        top: dict[str, float] = {}
        for token, logprob in score.top:  # Of two that are spelled alike, the likelier stays.
            top.setdefault(_spelled(token), logprob)
        offset = max(self._offset, 0)
        self._offset += num_characters(score.token)
        return _spelled(score.token), score.logprob, None if score.logprob is None else top, offset


def _spelled(token: bytes) -> str:
    """Parts of characters are escaped, so that each token has a key of its own."""
    return token.decode(errors="backslashreplace")

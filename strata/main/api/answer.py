"""From the engine's events to the pieces of a reply."""

from dataclasses import replace

from strata.main.api.parser import ReplyParser
from strata.main.api.prompting import Job
from strata.main.api.reply import End, Piece, Score, Usage
from strata.main.request import Finished, Reading, Token
from strata.main.tokenizer import Tokenizer


class Answer:
    """Tokens are parsed one at a time, so that neither the reply nor its usage depends on how they were drafted."""

    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self._stop_ids = job.request.stop_ids
        self._tokenizer, self._stream = tokenizer, tokenizer.stream()
        self._parser = ReplyParser(job.expected)
        self._num_generated = self._num_thought = 0
        self.usage = Usage(len(job.request.prompt))
        self.end: End | None = None

    @property
    def has_begun(self) -> bool:
        return self._num_generated > 0

    @property
    def is_done(self) -> bool:
        """Whether further tokens are of no use."""
        return self._parser.is_done

    def take(self, event: Reading | Token | Finished) -> list[Piece]:
        if isinstance(event, Token):
            return [] if self.is_done else self._take_token(event)
        self.usage = replace(self.usage, num_cached=event.num_cached)
        return self._finish(event) if isinstance(event, Finished) else []

    def _take_token(self, token: Token) -> list[Piece]:
        self._num_generated += 1
        if token.id in self._stop_ids:
            return []
        was_thinking = self._parser.is_thinking
        pieces = self._parser.push(self._stream.push(token.id))
        self._num_thought += was_thinking or self._parser.is_thinking
        if token.logprob is None:
            return pieces
        to_bytes = self._tokenizer.token_bytes
        top = tuple((to_bytes(other), logprob) for other, logprob in token.top)
        return [Score(to_bytes(token.id), token.logprob, top), *pieces]

    def _finish(self, finished: Finished) -> list[Piece]:
        parser = self._parser
        is_cut = finished.reason != "stop" and not parser.is_done
        pieces = parser.push(self._stream.flush()) + parser.finish(is_cut)
        self.usage = replace(
            self.usage,
            num_generated=self._num_generated,
            num_thought=self._num_thought,
            num_drafted=finished.drafted,
            num_accepted=finished.accepted,
            prompt_s=finished.prompt_s,
            # The engine may have run on for a moment past a stop string.
            decode_s=finished.decode_s * max(self._num_generated - 1, 0) / max(finished.num_generated - 1, 1),
        )
        if is_cut and not parser.is_done:
            self.end = End("length", None, self.usage)
        elif parser.num_calls:
            self.end = End("calls", None, self.usage)
        else:
            self.end = End("stop" if parser.stop_string is None else "stop_string", parser.stop_string, self.usage)
        return [*pieces, self.end]

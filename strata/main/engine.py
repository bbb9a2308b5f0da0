"""One conversation through a chain of stages and the head: read a prompt, then decode or score."""

import hashlib
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from typing import Self

import numpy as np

from strata.errors import StrataError
from strata.link.batch import Batch, Span
from strata.main.decoding import DecodingOptions
from strata.main.generation import Generation
from strata.main.head import embed
from strata.main.pipeline import Pipeline
from strata.main.placement import Placement, open_parts
from strata.main.request import Finished, GenerationFailed, QueueFull, Reading, Request, Token, Unavailable
from strata.main.sampler import SamplingOptions, num_candidates, pick
from strata.main.status import StageStatus, Status, Totals
from strata.model.architectures import Model

_SLOT = 0


def check_tokens(model: Model, tokens: Sequence[int], max_context: int, answer_room: int) -> None:
    """Refuse tokens that the model lacks, or that leave less than `answer_room` of the context."""
    if not tokens:
        raise StrataError("The prompt has no tokens. Give some text.")
    if len(tokens) + answer_room > max_context:
        no_room = "leaves no room for an answer in" if len(tokens) <= max_context else "does not fit"
        raise StrataError(
            f"The prompt has {len(tokens)} tokens, which {no_room} a context of {max_context}. "
            "Raise --max-context, or shorten the prompt."
        )
    vocab_size = model.geometry.vocab_size
    for token in tokens:
        if not 0 <= token < vocab_size:
            raise StrataError(f"The model has no token {token}. Use ids from 0 to {vocab_size - 1}.")


class Engine:
    """A model, loaded as `placement` says. Use it in a `with` block, from one thread."""

    def __init__(self, model: Model, placement: Placement, decoding: DecodingOptions = DecodingOptions()) -> None:
        self._decoding, self._totals, self._is_draining = decoding, Totals(), False
        self._thread = ThreadPoolExecutor(1)
        self._open: set[Future[None]] = set()
        self.model = model
        self.max_context, self._prefill = placement.stage.max_context, placement.stage.prefill
        with ExitStack() as cleanup:
            stages, self._head = open_parts(model, placement, cleanup)
            self.pipeline = Pipeline(stages)
            cleanup.callback(self.pipeline.close)
            self._cleanup = cleanup.pop_all()
        # The tokens that every stage is known to hold. Empty while that is in doubt, which makes the next read reset.
        self._held: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_draining = True
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._cleanup.close()

    def drain(self, timeout_s: float | None = None) -> bool:
        self._is_draining = True
        return not wait(self._open.copy(), timeout_s).not_done

    def submit(self, request: Request) -> Generation:
        check_tokens(self.model, request.prompt, self.max_context, answer_room=1)
        if self._is_draining:
            raise Unavailable("The engine is shutting down.")
        if len(self._open) > self._decoding.max_queue:
            raise QueueFull("The queue is full. Try again later, or raise --max-queue.")
        generation = Generation(request)
        future = self._thread.submit(self._answer, generation)
        self._open.add(future)
        future.add_done_callback(self._open.discard)
        return generation

    def status(self) -> Status:
        infos, num_open = [stage.info for stage in self.pipeline.stages], len(self._open)
        stages = tuple(StageStatus(i.begin, i.end, None, i.device, i.memory_bytes) for i in infos)
        counts = max(num_open - 1, 0), self._decoding.max_queue, 1, min(num_open, 1), 0, 0
        return Status("draining" if self._is_draining else "ready", None, 0, 0, *counts, replace(self._totals), stages)

    def _answer(self, generation: Generation) -> None:
        request, history, start = generation.request, list(generation.request.prompt), time.perf_counter()
        end = Finished("length", len(history))
        generation.deliver([Reading(0, 0, len(history))])
        try:
            while len(history) < min(end.num_prompt + request.max_tokens, self.max_context):
                if generation.is_cancelled:
                    end = replace(end, reason="cancelled")
                    break
                (logits,) = self._head.logits(self._last_row(history)[None])
                allowed = request.constraint.allowed() if request.constraint else None
                ids = np.arange(len(logits)) if allowed is None else np.flatnonzero(allowed)
                history.append(token := pick(request.sampling, ids, logits[ids], history, len(history)))
                event = Token(token)
                if request.num_logprobs is not None:
                    scores = logits - np.logaddexp.reduce(logits.astype(np.float64))
                    top = np.argsort(-scores, kind="stable")[: request.num_logprobs].tolist()
                    event = Token(token, float(scores[token]), tuple((n, float(scores[n])) for n in top))
                generation.deliver([event])
                if token in request.stop_ids:
                    end = replace(end, reason="stop")
                    break
                if request.constraint:
                    request.constraint.advance(token)
            count = len(history) - end.num_prompt
            generation.deliver([replace(end, num_generated=count, decode_s=time.perf_counter() - start)])
        except Exception as error:
            generation.deliver([GenerationFailed(str(error))])

    def generate(
        self, prompt: Sequence[int], max_tokens: int, sampling: SamplingOptions, stop_ids: Collection[int] = ()
    ) -> Iterator[int]:
        """Tokens up to and including a stop token, or until `max_tokens` or the end of the context.

        If the prompt continues what the stages hold, as the next turn of a chat does, only the rest is read.
        """
        check_tokens(self.model, prompt, self.max_context, answer_room=1)
        history = list(prompt)
        for _ in range(min(max_tokens, self.max_context - len(prompt))):
            ids, logits = self._head.best(self._last_row(history), num_candidates(sampling, history))
            history.append(pick(sampling, ids, logits, history, len(history)))
            yield history[-1]
            if history[-1] in stop_ids:
                return

    def logits(self, tokens: Sequence[int], start: int = 0) -> Iterator[np.ndarray]:
        """The logits at each position from `start` on. Earlier positions are read first, in chunks of their own."""
        check_tokens(self.model, tokens, self.max_context, answer_room=0)
        self._held = []
        start = min(start, len(tokens))
        spans = [*self._chunks(0, start, first_wanted=start), *self._chunks(start, len(tokens), first_wanted=start)]
        for rows in self.pipeline.stream(self._batch(tokens, span) for span in spans):
            yield from self._head.logits(rows)
        self._held = list(tokens)

    def state_hash(self) -> str:
        """A digest of what the stages hold, which does not depend on how the layers are split."""
        digests = (digest for stage in self.pipeline.stages for digest in stage.digests(_SLOT))
        return hashlib.sha256(b"".join(digests)).hexdigest()[:16]

    def _last_row(self, tokens: list[int]) -> np.ndarray:
        """Bring the stages up to `tokens`, and return the last one's row."""
        held, self._held = self._held, []
        start = len(held) if len(held) < len(tokens) and tokens[: len(held)] == held else 0
        spans = self._chunks(start, len(tokens), first_wanted=len(tokens) - 1)
        if len(spans) == 1:
            rows = self.pipeline.run(self._batch(tokens, spans[0]))
        else:
            *_, rows = self.pipeline.stream(self._batch(tokens, span) for span in spans)
        self._held = tokens.copy()
        return rows[0]

    def _chunks(self, start: int, stop: int, first_wanted: int) -> list[Span]:
        """Certain rows for positions [start, stop), of which those from `first_wanted` on come back."""
        spans = []
        for position in range(start, stop, self._prefill):
            count = min(self._prefill, stop - position)
            num_returned = min(max(position + count - first_wanted, 0), count)
            spans.append(Span(_SLOT, position, count, count, num_returned, reset=position == 0))
        return spans

    def _batch(self, tokens: Sequence[int], span: Span) -> Batch:
        start, stop, table = span.position, span.position + span.num_rows, self.model.table
        return Batch((span,), embed(self.model, tokens[start:stop]), table.rows(tokens, start, stop) if table else None)

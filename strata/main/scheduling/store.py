"""The main process's picture of what the stages hold: whose slot is whose, the checkpoints, and the room left."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from strata.link.batch import Span, StageInfo
from strata.main.scheduling.answer import Answer
from strata.main.scheduling.checkpoints import Checkpoint, Checkpoints, packed
from strata.main.scheduling.step import Piece
from strata.worker.slots import Slots
from strata.worker.stage import StageOptions

# A checkpoint cuts a chunk in two, which costs a pass. One that is a guess must save at least this much reading.
_LEAST_GAIN = 64


class Store:
    """`slots` mirrors the stages as they will be once every batch sent so far has run. Calls between two of `seal`
    concern one batch."""

    def __init__(self, infos: Sequence[StageInfo], own: StageOptions) -> None:
        # A worker may have more room than the head and the drafter were given.
        limits = {name: getattr(own, name) for name in ("num_slots", "max_context", "num_checkpoints", "cache_tokens")}
        self._own_info = replace(infos[0], **limits)
        self._start_empty(infos)
        self.active: dict[int, Answer] = {}  # By slot, oldest first.
        self._forget: list[int] = []
        self._pinned: set[Checkpoint] = set()  # A stage forgets before it restores and saves.

    def free_slot(self) -> int | None:
        if len(self.active) == self.slots.num_slots:
            return None
        return next(slot for slot in range(self.slots.num_slots) if slot not in self.active)

    def begin(self, answer: Answer, every: int) -> int:
        """Start the answer's slot from the longest checkpoint that leaves it a row to read. Returns that length.

        Also chooses where its reading will take checkpoints, which is at least `every` so many tokens.
        """
        answer.has_begun, answer.origin = True, 0
        if not (answer.request.reuse and self.checkpoints.capacity):
            return 0
        text, stop = packed(answer.tokens), len(answer.tokens)
        if checkpoint := self.checkpoints.longest_prefix(text, stop - 1):
            checkpoint.is_fork |= not checkpoint.tip_of
            self._hold(answer, checkpoint, is_tip=checkpoint.length >= _last_boundary(answer))
            self._pinned.add(checkpoint)
            answer.origin = checkpoint.id
            answer.num_sent = answer.num_certain = checkpoint.length
        start = answer.num_sent
        # Other conversations may share the opening turn, or whatever this one shares with another.
        opening = min((place for place in answer.request.boundaries if place >= _LEAST_GAIN), default=0)
        guesses = [place for place in (opening, self.checkpoints.shared_length(text)) if place - start >= _LEAST_GAIN]
        marks = {*guesses, _last_boundary(answer), *range(every, stop, every)}
        answer.marks = deque(sorted(mark for mark in marks if start < mark < stop))
        return start

    def save(self, answer: Answer, length: int, is_end: bool = False) -> Checkpoint | None:
        """The checkpoint that this batch must store of the answer's first `length` tokens, if they need and get one."""
        if not (answer.request.reuse and self.checkpoints.capacity and length):
            return None
        text, is_tip = packed(answer.tokens[:length]), is_end or length == _last_boundary(answer)
        if (same := self.checkpoints.longest_prefix(text)) and same.length == length:
            self._hold(answer, same, is_tip)
            return None
        if len(self._pinned) == self.checkpoints.capacity:
            return None
        if len(self.checkpoints) == self.checkpoints.capacity:
            self._evict(for_pages=False)
        checkpoint = self.checkpoints.add(text)
        self._hold(answer, checkpoint, is_tip)
        self._pinned.add(checkpoint)
        return checkpoint

    def distrust(self, answer: Answer) -> None:
        """Drop every checkpoint that the answer's state came from or went into."""
        text = packed(answer.tokens)
        for checkpoint in self.checkpoints:
            if text.startswith(checkpoint.text):
                self.checkpoints.remove(checkpoint)
                self._forget.append(checkpoint.id)

    def seal(self, pieces: Sequence[Piece]) -> tuple[tuple[Piece, ...], tuple[int, ...]]:
        """The batch's pieces and the checkpoints that it forgets, with room made for it and the mirror updated."""
        spans = [piece.span for piece in pieces]
        # A window takes at most one more page, so decoding seldom has to ask.
        is_sure = len(spans) <= self.slots.num_free_pages and all(piece.window for piece in pieces)
        if not (is_sure or self.slots.fits(spans, self._forget)):
            busy = {*self.active, *(span.slot for span in spans)}
            idle = [slot for slot in range(self.slots.num_slots) if slot not in busy and self.slots.length(slot)]
            pieces = [*pieces, *map(emptying, idle)]
            spans = [piece.span for piece in pieces]
            while not self.slots.fits(spans, self._forget):
                self._evict(for_pages=True)
        forget, self._forget = tuple(self._forget), []
        self._pinned.clear()
        self.slots.apply(spans, forget)
        return tuple(pieces), forget

    def lose(self, infos: Sequence[StageInfo], keeps_checkpoints: bool) -> None:
        """The batches in flight are lost, and the stages are now these. The next batch must empty every slot."""
        for checkpoint in self.checkpoints:
            if not (keeps_checkpoints and checkpoint.is_stored):
                self.checkpoints.remove(checkpoint)
        # Also those whose forgetting was in flight.
        self._forget = sorted({*range(1, self.checkpoints.capacity + 1)} - {kept.id for kept in self.checkpoints})
        self._pinned.clear()
        if not keeps_checkpoints:
            self._start_empty(infos)

    def _start_empty(self, infos: Sequence[StageInfo]) -> None:
        self.slots = Slots.mirror([self._own_info, *infos])
        self.checkpoints = Checkpoints(self.slots.num_checkpoints)

    def _hold(self, answer: Answer, checkpoint: Checkpoint, is_tip: bool) -> None:
        self.checkpoints.use(checkpoint, answer.number if is_tip else 0)
        answer.checkpoint = checkpoint

    def _evict(self, for_pages: bool) -> None:
        spared = {answer.checkpoint for answer in self.active.values() if answer.checkpoint}
        self._forget.append(self.checkpoints.evict(self._pinned, spared, for_pages).id)


def emptying(slot: int) -> Piece:
    return Piece(Span(slot, 0, 0, 0, 0, reset=True))


def _last_boundary(answer: Answer) -> int:
    """Where the reply's turn starts: a template may render the reply differently in the next prompt, but not what
    came before. With no turns known, the furthest point from which the same prompt can be answered again."""
    stop = len(answer.request.prompt)
    return max((place for place in answer.request.boundaries if 0 < place < stop), default=stop - 1)

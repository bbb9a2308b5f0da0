"""Chooses the next batch: endings, then windows for a group of slots, or a chunk of the prompts, or a bet.

Batches come back in the order that they were planned, and several may be in flight. Serial decoding is simply the
case in which there is never anything to plan before the last batch is back.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

from strata.errors import StrataError
from strata.link.batch import StageInfo
from strata.main.decoding import DecodingOptions
from strata.main.drafting import Ask, Draft, Drafter
from strata.main.scheduling.answer import Answer, Window
from strata.main.scheduling.bets import Bets
from strata.main.scheduling.step import Kind, Piece, Step
from strata.main.scheduling.store import Store, emptying
from strata.main.status import Totals
from strata.worker.stage import StageOptions

# After a chunk, the other slots decode for this share of the time that it took.
_DECODE_SHARE = 0.5
# A prompt with no more than this left to read does not wait for that.
_SHORT_READ = 64
_LEAST_PIPELINED_CHUNK = 16


class Scheduler:
    """`stage_s` is each stage's latest time for a window, and is kept up to date by its owner.

    An answer moves from `waiting` to a slot in `store.active`, and from there to `ended`, which the caller empties.
    One whose state is to be hashed stops in `unhashed` on the way, and nothing is planned meanwhile.
    """

    def __init__(
        self,
        infos: Sequence[StageInfo],
        own: StageOptions,
        stage_s: Sequence[float],
        drafter: Drafter,
        options: DecodingOptions,
    ) -> None:
        self.store = Store(infos, own)
        self.drafter, self.options, self.bets, self.totals = drafter, options, Bets(), Totals()
        self.propose: Callable[[Sequence[Ask]], list[Draft]] = drafter.draft  # A benchmark may script it.
        self.waiting: deque[Answer] = deque()
        self.unhashed: list[Answer] = []
        self.ended: list[Answer] = []
        self.is_admitting = True
        self.latest_slot = 0  # That of the answer which ended last.
        self.prefill, self._stage_s, self._num_stages = own.prefill, stage_s, len(stage_s)
        self._in_flight: Counter[str] = Counter()
        self._num_admitted = self._num_turns = 0
        self._owed_s = 0.0
        self._may_bet = self._must_empty = False

    def plan(self) -> Step | None:
        """The next step, which the caller must run, or None if there is none until a step or a request arrives."""
        store = self.store
        if self._must_empty:
            self._must_empty = False
            return self._step("commit", [emptying(slot) for slot in range(store.slots.num_slots)])
        if self.unhashed:
            return None
        ending = [answer for answer in store.active.values() if self._is_over(answer)]
        pieces = [self._ending(answer) for answer in ending]
        self._admit()
        for answer in store.active.values():
            # What this batch saves, only the next can restore.
            if not (answer.has_begun or ending):
                self._begin(answer)
        live = [answer for answer in store.active.values() if answer.has_begun and answer not in ending]
        kind: Kind
        if group := self._group(live):
            kind, rows = "window", self._windows(group)
        elif readers := self._readers(live):
            kind, rows = "chunk", self._chunks(readers)
        else:
            kind, rows = "bet", self._bet(live)
        # A checkpoint is restored at once, before anything can evict it.
        pieces += rows + [Piece(a.span(a.num_sent, 0, 0), a) for a in live if a.origin is not None]
        step = self._step(kind if rows else "commit", pieces) if pieces else None
        for answer in ending:
            if answer.wants_hash:
                self.unhashed.append(answer)
            else:
                self.release(answer)
        return step

    def has_more(self) -> bool:
        """Whether `plan` may have another step before any comes back."""
        live = list(self.store.active.values())
        return (
            self._may_bet
            or bool(self.waiting and self.store.free_slot() is not None)
            or any(answer.num_unread or (answer.is_decoding and not answer.windows) for answer in live)
        )

    def landed(self, step: Step, seconds: float) -> None:
        """A step is back, after keeping the caller waiting for `seconds`."""
        self._in_flight[step.kind] -= 1
        if step.kind == "chunk":
            self.totals.prompt_s += seconds
            self._owed_s += _DECODE_SHARE * seconds
        elif step.kind != "commit":
            self.totals.decode_s += seconds
            self._owed_s = max(self._owed_s - seconds, 0)

    def sweep(self) -> None:
        """Take note of cancellations."""
        for answer in (*self.waiting, *self.store.active.values()):
            if answer.generation.is_cancelled and not answer.end:
                answer.end = "cancelled"
        self.ended += [answer for answer in self.waiting if answer.end]
        self.waiting = deque(answer for answer in self.waiting if not answer.end)

    def release(self, answer: Answer) -> None:
        del self.store.active[answer.slot]
        self.latest_slot = answer.slot
        self.ended.append(answer)

    def interrupt(self) -> None:
        """Nothing in flight will come back, and no slot can be trusted. Answers that need no more work end."""
        self._in_flight.clear()
        self.unhashed.clear()
        self._must_empty, self._may_bet, self._owed_s = True, False, 0.0
        for answer in list(self.store.active.values()):
            answer.lose_slot_state()
            if answer.end and not answer.wants_hash:
                self.release(answer)

    def fail(self, error: StrataError, also_waiting: bool) -> None:
        for answer in (*self.store.active.values(), *(self.waiting if also_waiting else ())):
            if not answer.end or answer.wants_hash:
                answer.end = error
        self.sweep()
        self.interrupt()

    def _step(self, kind: Kind, pieces: list[Piece]) -> Step:
        self._in_flight[kind] += 1
        return Step(kind, *self.store.seal(pieces))

    def _is_over(self, answer: Answer) -> bool:
        """A window in flight is waited for, since its first row is already certain and the drafter needs it."""
        return bool(answer.end) and not (answer.windows or answer.num_unread)

    def _ending(self, answer: Answer) -> Piece:
        """The last commit. The slot keeps every token but the last, and that state becomes a checkpoint."""
        if isinstance(answer.end, StrataError) or not answer.has_begun:
            return emptying(answer.slot)
        length = max(answer.num_certain, min(answer.num_sent, len(answer.tokens) - 1))
        saved = self.store.save(answer, length, is_end=True)
        return Piece(answer.span(length, 0, 0, saved.id if saved else 0), answer, saved=saved)

    def _admit(self) -> None:
        while self.waiting and self.is_admitting and (slot := self.store.free_slot()) is not None:
            self._num_admitted += 1
            self.store.active[slot] = answer = self.waiting.popleft()
            answer.admit(self._num_admitted, slot)

    def _begin(self, answer: Answer) -> None:
        start, stop = self.store.begin(answer, self.options.checkpoint_every), len(answer.tokens)
        answer.first_wanted = self.drafter.first_wanted(stop) if answer.request.draft else stop - 1
        answer.chunk_rows = self.prefill
        if self.options.pipeline_windows and self._num_stages > 1:
            share = -(-(stop - start) // (2 * self._num_stages))
            answer.chunk_rows = min(max(share, _LEAST_PIPELINED_CHUNK), self.prefill)
        if not answer.num_done:
            answer.num_cached = start
            answer.note_read(start)
            self.totals.cached_tokens += start
            self.totals.cache_hits += bool(start)

    def _group(self, live: list[Answer]) -> list[Answer]:
        """Slots travel in as many groups as there are stages, so that each stage can be at work on one."""
        decoding = [answer for answer in live if answer.is_decoding and not answer.end]
        if not decoding:
            self._owed_s = 0.0
        if self._in_flight["window"] >= self._num_stages:
            return []
        ready = sorted((answer for answer in decoding if not answer.windows), key=lambda answer: answer.last_turn)
        # A prompt whose turn it is goes first, or a lone stage in this process would never get to it.
        return [] if ready and self._readers(live) else ready[: -(-len(decoding) // self._num_stages)]

    def _windows(self, group: list[Answer]) -> list[Piece]:
        asks = [
            Ask(answer.slot, answer.tokens, answer.max_length - len(answer.tokens) - 1, choose=answer.picker.guess)
            for answer in group
            if self._drafts(answer)
        ]
        drafts = dict(zip((ask.slot for ask in asks), self._draft(asks), strict=True))
        self._num_turns += 1
        pieces = []
        for answer in group:
            guesses = drafts[answer.slot].tokens if answer.slot in drafts else ()
            answer.last_turn = self._num_turns
            pieces.append(self._window(answer, Window(len(answer.tokens) - 1, (answer.tokens[-1], *guesses))))
        self.invite_bet()
        return pieces

    def invite_bet(self) -> None:
        """Each window that is known to be needed gives one chance to bet on the next."""
        self._may_bet = (
            self.options.pipeline_windows == 2
            and self._num_stages > 1
            and len(self.store.active) == 1
            and all(map(self._drafts, self.store.active.values()))
            and not self.bets.is_resting()
        )

    def _bet(self, live: list[Answer]) -> list[Piece]:
        may_bet, self._may_bet = self._may_bet, False
        if not (may_bet and len(live) == 1 and len(live[0].windows) == 1 and not live[0].end):
            return []
        (answer,) = live
        lead, limit = answer.windows[0].tokens[1:], answer.max_length - answer.num_sent - 1
        if limit < 1:
            return []
        (draft,) = self._draft([Ask(answer.slot, answer.tokens, limit, lead, bet=True, choose=answer.picker.guess)])
        if not self.bets.accepts(draft.chance if draft.tokens else 0.0, self._stage_s):
            return []
        self.totals.bets += 1
        return [self._window(answer, Window(answer.num_sent, tuple(draft.tokens), draft.chance), lead)]

    def _window(self, answer: Answer, window: Window, lead: tuple[int, ...] = ()) -> Piece:
        answer.windows.append(window)
        count = len(window.tokens)
        return Piece(answer.span(window.position, count, count), answer, answer.tokens, window.tokens, window, lead)

    def _drafts(self, answer: Answer) -> bool:
        return answer.request.draft and self.drafter.max_drafts > 0

    def _draft(self, asks: list[Ask]) -> list[Draft]:
        if not asks:
            return []
        start = time.perf_counter()
        drafts = self.propose(asks)
        self.totals.draft_s += time.perf_counter() - start
        return drafts

    def _readers(self, live: list[Answer]) -> list[Answer]:
        """The prompts that may be read now, shortest first. While others decode, long ones take turns with them."""
        readers = sorted((answer for answer in live if answer.num_unread), key=lambda answer: answer.num_unread)
        has_had_turn = self._owed_s > 0 or self._in_flight["chunk"] >= self._num_stages
        if readers and has_had_turn and any(answer.is_decoding for answer in live):
            return [answer for answer in readers if answer.num_unread <= _SHORT_READ]
        return readers

    def _chunks(self, readers: list[Answer]) -> list[Piece]:
        pieces, room = [], self.prefill
        for answer in readers:
            start = answer.num_sent
            stop = start + min(room, answer.chunk_rows, answer.num_unread)
            saved = None
            if answer.marks and answer.marks[0] <= stop:
                stop = answer.marks.popleft()
                saved = self.store.save(answer, stop)
            num_returned = max(stop - max(start, answer.first_wanted), 0)
            span = answer.span(start, stop - start, num_returned, saved.id if saved else 0)
            pieces.append(Piece(span, answer, answer.tokens, tuple(answer.tokens[start:stop]), saved=saved))
            room -= stop - start
            if not room:
                break
        return pieces

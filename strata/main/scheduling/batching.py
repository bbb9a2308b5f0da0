"""Continuous batching: each step decodes a group of sequences, prefills a chunk, or speculates on a window."""

import time
from collections import Counter, abc
from functools import partial
from itertools import takewhile
from operator import ne

from strata.main.drafting import Ask, Draft, Drafter
from strata.main.scheduling.kv_cache import KVCache
from strata.main.scheduling.sequence import Sequence, Window
from strata.main.scheduling.speculation import Speculation
from strata.main.scheduling.step import Kind, ScheduledSpan
from strata.main.status import Totals

# After a chunk, the other slots decode for this share of the time that it took.
_DECODE_SHARE = 0.5
# A prompt with no more than this left to prefill does not wait for that.
_SHORT_PREFILL = 64
# Shorter prompts go before the oldest one for at most so many chunks in a row.
_MOST_OVERTAKING = 3
_LEAST_PIPELINED_CHUNK = 16
# Longer chunks gain resident experts a few percent, which is not worth any wait of another slot or stage.
_LONG_CHUNK = 2048
# The head sees every row of a prompt that is scored. A step holds so many such rows, and fewer beside other requests.
_MOST_SCORED, _MOST_SCORED_BESIDE = 512, 64


def _ask(sequence: Sequence, limit: int, assumed: tuple[int, ...] = (), is_ahead: bool = False) -> Ask:
    sampling, penalties = sequence.request.sampling, sequence.picker.penalties
    return Ask(sequence.slot, sequence.tokens, limit, assumed, is_ahead, sampling, penalties)


class Batcher:
    """Chooses the rows of each step among the running sequences, and keeps the turns of prefill and decode.

    `mode` is that of --pipeline-windows, `prefill` the most rows in a chunk, and `stage_s` each stage's latest time for
    a window, which its owner keeps up to date. If a stage `streams_experts`, each chunk pays for bringing all the
    absent ones over, so chunks stay long.
    """

    def __init__(
        self,
        kv_cache: KVCache,
        drafter: Drafter,
        totals: Totals,
        mode: int,
        prefill: int,
        stage_s: abc.Sequence[float],
        streams_experts: bool,
    ) -> None:
        self._is_resident = not streams_experts or prefill <= _LONG_CHUNK
        self._kv_cache, self._drafter, self._totals, self._mode = kv_cache, drafter, totals, mode
        self._stage_s, self._num_stages = stage_s, len(stage_s)
        self.prefill, self.speculation = prefill, Speculation()
        self._in_flight: Counter[Kind] = Counter()
        self._num_turns, self._num_overtaking, self._owed_s, self._may_speculate = 0, 0, 0.0, False

    def set_up_prefill(self, sequence: Sequence) -> None:
        start, stop = sequence.num_sent, len(sequence.tokens)
        sequence.first_wanted = self._drafter.first_wanted(stop) if sequence.request.draft else stop - 1
        sequence.chunk_rows = self.prefill
        if self._num_stages > 1 and (self._mode or self._is_resident):
            share = -(-(stop - start) // (2 * self._num_stages))
            least = (_LEAST_PIPELINED_CHUNK if self._mode else _LONG_CHUNK) if self._is_resident else self.prefill // 2
            sequence.chunk_rows = min(max(share, least), self.prefill)
        if sequence.is_scoring:
            sequence.first_wanted = sequence.num_scored

    def next_rows(self, live: list[Sequence]) -> tuple[Kind, list[ScheduledSpan]]:
        """The spans with rows that the next step must hold, if any."""
        kind: Kind
        if group := self._group(live):
            kind, items = "decode", self._windows(group)
        elif prefilling := self._prefilling(live):
            kind, items = "prefill", self._chunks(self._in_turn(prefilling))
        else:
            kind, items = "speculate", self._speculate(live)
        self._in_flight[kind] += bool(items)
        return kind if items else "commit", items

    def has_more(self) -> bool:
        return self._may_speculate or any(
            each.num_ready or (each.is_decoding and not each.windows) for each in self._kv_cache.running
        )

    def landed(self, kind: Kind, seconds: float) -> None:
        if kind != "commit":
            self._in_flight[kind] -= 1
            self._owed_s = max(self._owed_s + (_DECODE_SHARE * seconds if kind == "prefill" else -seconds), 0)

    def settle_speculation(self, sequence: Sequence) -> None:
        """The window ahead of the sequence's speculative one has been verified. Keep that one if it follows on."""
        (ahead,) = sequence.windows
        follows = (ahead.position, ahead.tokens[0]) == (len(sequence.tokens) - 1, sequence.tokens[-1])
        is_hit = follows and not sequence.end
        self.speculation.note(ahead.chance, is_hit)
        self._totals.bets_won += is_hit
        if is_hit:
            self._invite_speculation()
        else:
            sequence.windows.clear()

    def interrupt(self) -> None:
        self._in_flight.clear()
        self._owed_s, self._may_speculate = 0.0, False

    def _group(self, live: list[Sequence]) -> list[Sequence]:
        """Slots travel in as many groups as there are stages, so that each stage can be at work on one."""
        decoding = [sequence for sequence in live if sequence.is_decoding and not sequence.end]
        if not decoding:
            self._owed_s = 0.0
        if self._in_flight["decode"] >= self._num_stages:
            return []
        ready = sorted((each for each in decoding if not each.windows), key=lambda each: each.last_turn)
        # A prompt whose turn it is goes first, or a lone stage in this process would never get to it.
        return [] if ready and self._prefilling(live) else ready[: -(-len(decoding) // self._num_stages)]

    def _windows(self, group: list[Sequence]) -> list[ScheduledSpan]:
        asks = [_ask(each, each.max_length - len(each.tokens) - 1) for each in filter(self._drafts, group)]
        drafts = dict(zip((ask.slot for ask in asks), self._draft(asks), strict=True))
        self._num_turns += 1
        items = []
        for sequence in group:
            guesses = drafts[sequence.slot].tokens if sequence.slot in drafts else ()
            if sequence.images:  # A lookup may run on into an image's pads, which no model writes.
                guesses = tuple(takewhile(partial(ne, sequence.tokens[sequence.images.grids[0].start]), guesses))
            sequence.last_turn = self._num_turns
            items.append(self._window(sequence, Window(len(sequence.tokens) - 1, (sequence.tokens[-1], *guesses))))
        self._invite_speculation()
        return items

    def _invite_speculation(self) -> None:
        """Each window that is known to be needed gives one chance to speculate on the next."""
        self._may_speculate = (
            self._mode == 2
            and self._num_stages > 1
            and len(self._kv_cache.active) == 1
            and all(map(self._drafts, self._kv_cache.active.values()))
            and not self.speculation.is_resting()
        )

    def _speculate(self, live: list[Sequence]) -> list[ScheduledSpan]:
        may_speculate, self._may_speculate = self._may_speculate, False
        if not (may_speculate and len(live) == 1 and len(live[0].windows) == 1 and not live[0].end):
            return []
        (sequence,) = live
        lead, limit = sequence.windows[0].tokens[1:], sequence.max_length - sequence.num_sent - 1
        if limit < 1:
            return []
        (draft,) = self._draft([_ask(sequence, limit, lead, is_ahead=True)])
        if not self.speculation.accepts(draft.chance if draft.tokens else 0.0, self._stage_s):
            return []
        self._totals.bets += 1
        return [self._window(sequence, Window(sequence.num_sent, tuple(draft.tokens), draft.chance), lead)]

    def _window(self, sequence: Sequence, window: Window, lead: tuple[int, ...] = ()) -> ScheduledSpan:
        sequence.windows.append(window)
        count = len(window.tokens)
        return ScheduledSpan(
            sequence.span(window.position, count, count), sequence, sequence.tokens, window.tokens, window, lead
        )

    def _drafts(self, sequence: Sequence) -> bool:
        return sequence.request.draft and self._drafter.max_drafts > 0

    def _draft(self, asks: list[Ask]) -> list[Draft]:
        if not asks:
            return []
        start = time.perf_counter()
        drafts = self._drafter.draft(asks)
        self._totals.draft_s += time.perf_counter() - start
        return drafts

    def _prefilling(self, live: list[Sequence]) -> list[Sequence]:
        """Those that may prefill now, shortest first. While others decode, long prompts take turns with them."""
        prefilling = sorted((each for each in live if each.num_ready), key=lambda each: each.num_to_prefill)
        has_had_turn = self._owed_s > 0 or self._in_flight["prefill"] >= self._num_stages
        if prefilling and has_had_turn and any(sequence.is_decoding for sequence in live):
            return [sequence for sequence in prefilling if sequence.num_to_prefill <= _SHORT_PREFILL]
        return prefilling

    def _in_turn(self, prefilling: list[Sequence]) -> list[Sequence]:
        """Their order in the next chunk. A stream of shorter prompts must not starve a long one."""
        oldest = min(prefilling, key=lambda each: each.number)
        if oldest is not prefilling[0] and self._num_overtaking < _MOST_OVERTAKING:
            self._num_overtaking += 1
            return prefilling
        self._num_overtaking = 0
        return sorted(prefilling, key=lambda each: each is not oldest)

    def _room(self) -> int:
        """The most rows in the next chunk: fewer while a slot decodes, or is about to."""
        is_awaited = any(each.num_to_prefill <= _SHORT_PREFILL and not each.end for each in self._kv_cache.running)
        return min(self.prefill, _LONG_CHUNK) if self._is_resident and is_awaited else self.prefill

    def _chunks(self, prefilling: list[Sequence]) -> list[ScheduledSpan]:
        items, room = list[ScheduledSpan](), self._room()
        is_shared = not all(each.is_scoring for each in self._kv_cache.active.values() if not each.end)
        scored_room = _MOST_SCORED_BESIDE if is_shared else _MOST_SCORED
        for sequence in prefilling:
            if sequence.load:
                if not any(item.disk for item in items):
                    items.append(ScheduledSpan(sequence.loading_span(), sequence, disk=sequence.load.order))
                continue
            start = sequence.num_sent
            stop = start + min(room, sequence.chunk_rows, sequence.num_ready)
            if sequence.is_scoring:
                if not scored_room:
                    continue
                stop = min(stop, start + scored_room)
                scored_room -= stop - start
            saved = None
            if sequence.checkpoint_at and sequence.checkpoint_at[0] <= stop:
                stop = sequence.checkpoint_at.popleft()
                saved = self._kv_cache.save(sequence, stop)
            num_returned = max(stop - max(start, sequence.first_wanted), 0)
            span = sequence.span(start, stop - start, num_returned, saved.id if saved else 0)
            tokens = tuple(sequence.tokens[start:stop])
            items.append(ScheduledSpan(span, sequence, sequence.tokens, tokens, saved=saved))
            room -= stop - start
            if not room:
                break
        return items

"""A model without a device, for testing decisions: a row is a checksum of every token up to its own."""

import zlib
from collections import deque
from dataclasses import replace

import numpy as np

from strata.link.batch import StageInfo
from strata.main.decoding import DecodingOptions
from strata.main.drafting import Draft
from strata.main.generation import Generation
from strata.main.request import Request, Token
from strata.main.sampler import SamplingOptions
from strata.main.scheduling.scheduler import Scheduler
from strata.worker.options import StageConfig
from strata.worker.slots import Slots

VOCAB_SIZE = 50
POISON = VOCAB_SIZE
GREEDY = SamplingOptions(temperature=0)


class RowScores:
    """The head's interface over known logits. With `rng` it lists a row's best among some others, in any order."""

    def __init__(self, logits, rng=None):
        self._logits, self._rng, self.was_read_whole = logits, rng, False

    def drawn(self, row):
        return None

    def best(self, row, count):
        logits = self._logits[row]
        ids = np.arange(len(logits))
        if self._rng and count and count < len(ids):
            ranked = np.argsort(-logits, kind="stable")
            ids = self._rng.permutation(ranked[(ids < count) | (self._rng.random(len(ids)) < 0.1)])
        else:
            self.was_read_whole = True
        return ids, logits[ids]

    def logit(self, row, token):
        return float(self._logits[row, token])

    def log_total(self, row):
        return float(np.logaddexp.reduce(self._logits[row].astype(np.float64)))


def checksum(tokens):
    return np.nan if POISON in tokens else zlib.crc32(bytes(tokens))


def continuation(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(0 if POISON in tokens else checksum(tokens) % VOCAB_SIZE)
    return tokens[len(tokens) - count :]


def score(rows, draws):
    return RowScores(-np.abs(np.arange(VOCAB_SIZE) - rows % VOCAB_SIZE).astype(np.float32))


class ScriptedDrafter:
    """Drafts the truth, `foresee(tokens, count)`, except where `is_wrong(position)`. It checks what it is told."""

    def __init__(self, max_drafts, is_wrong, foresee=continuation):
        self.max_drafts, self._is_wrong, self._foresee = max_drafts, is_wrong, foresee
        self._fed, self._saved = {}, {}

    def first_wanted(self, length):
        return 0

    def reset(self, slot):
        self._fed[slot] = 0

    def restore(self, slot, checkpoint):
        self._fed[slot] = self._saved.get(checkpoint)

    def feed(self, slot, tokens, position, rows, grids):
        assert self._fed[slot] in (position, None) and position + len(rows) <= len(tokens)
        self._fed[slot] = position + len(rows)

    def save(self, slot, checkpoint):
        self._saved[checkpoint] = self._fed[slot]

    def write(self, checkpoint, name):
        assert checkpoint in self._saved

    def load(self, slot, name):
        self._fed[slot] = None

    def forget(self, checkpoints):
        for checkpoint in checkpoints:
            self._saved.pop(checkpoint, None)

    def overlap(self):
        pass

    def timed(self, num_slots, num_rows, seconds, wait_s):
        assert 0 < num_slots <= num_rows

    def draft(self, asks):
        drafts = []
        for ask in asks:
            assert self._fed[ask.slot] == len(ask.tokens) - 1
            start, count = len(ask.assumed), min(ask.limit, self.max_drafts + ask.is_ahead)
            truth = enumerate(self._foresee(ask.tokens, start + count), len(ask.tokens))
            drafts.append(Draft(tuple(token ^ self._is_wrong(position) for position, token in truth)[start:], 1.0))
        return drafts


class PaperEngine:
    """A scheduler, and one stage that stands for `num_stages`. Each `tick` lands one step, in a second."""

    def __init__(self, num_stages=1, drafter=None, decoding=None, disk=None, streams_experts=False, **stage):
        self.options = options = StageConfig(**{"num_checkpoints": 8, "cache_tokens": 8192} | stage)
        limits = {name: getattr(options, name) for name in ("num_checkpoints", "cache_tokens")}
        info = StageInfo("paper", "", "", 1, 1, 0, 1, options.max_context, options.num_slots, "", "", 1)
        self.infos, self.depth = [replace(info, **limits, has_disk=bool(disk))], 2 * num_stages - 1
        drafter = drafter or ScriptedDrafter(0, None)
        self.scheduler = Scheduler(
            self.infos, options, [1.0] * num_stages, drafter, decoding or DecodingOptions(), disk, streams_experts
        )
        self.flights, self.steps, self.most_in_flight = deque(), [], 0
        self.stored = {}  # The texts on the stage's disk, by name.
        self._empty()

    def submit(self, prompt, max_tokens, **options):
        generation = Generation(Request(prompt, max_tokens, GREEDY, **options), self.scheduler.sweep)
        return self.scheduler.add(generation, VOCAB_SIZE)

    def tick(self):
        """Returns whether anything is left to do."""
        scheduler = self.scheduler
        while len(self.flights) < self.depth and (step := scheduler.plan()):
            self.flights.append((step, self._run(step), self._use_disk(step)))
            self.steps.append(step)
            self.most_in_flight = max(self.most_in_flight, len(self.flights))
        if self.flights:
            step, rows, missed = self.flights.popleft()
            scheduler.settle(step, rows, score, missed)
            scheduler.landed(step, 1.0)
        elif scheduler.unhashed:
            answer = scheduler.unhashed.pop()
            assert self.slots.num_certain(answer.slot) == self.slots.length(answer.slot)
            answer.state_hash = checksum(self._texts[answer.slot])
            scheduler.release(answer)
        else:
            assert not (scheduler.active or scheduler.waiting)
            return False
        return True

    def finish(self, answer=None):
        while self.tick():
            pass
        return answer

    def ask(self, prompt, max_tokens=4, **options):
        return self.finish(self.submit(prompt, max_tokens, **options))

    def lose(self, keeps_checkpoints):
        self.flights.clear()
        self.scheduler.restart(self.infos, keeps_checkpoints)
        if not keeps_checkpoints:
            self._empty()

    def _empty(self):
        self.slots, self._texts, self._saved = Slots.mirror(self.infos), {}, {}

    def _use_disk(self, step):
        """A slot holds poison until its load is complete."""
        missed = []
        for span, order in ((item.span, item.disk) for item in step.items if item.disk):
            if order.action == "write":
                self.stored[order.name] = self._saved[span.save]
            elif order.action == "erase":
                self.stored = {name: text for name, text in self.stored.items() if name not in order.outdated}
            else:
                end, text = span.position + span.num_loaded, self.stored.get(order.name)
                self._texts[span.slot] = text if text and end == order.length else [POISON] * end
                missed += [] if text else [span.slot]
        return missed

    def _run(self, step):
        self.slots.apply([item.span for item in step.items], step.forget)
        rows = []
        for item in step.items:
            span = item.span
            held = self._saved[span.restore] if span.restore else [] if span.reset else self._texts[span.slot]
            self._texts[span.slot] = text = [*held[: span.position], *item.tokens]
            if item.tokens:
                assert [*item.history[: span.position - len(item.lead)], *item.lead, *item.tokens] == text
            rows += [checksum(text[: end + 1]) for end in range(len(text) - span.num_returned, len(text))]
        self._saved |= {item.span.save: self._texts[item.span.slot] for item in step.items if item.span.save}
        return np.array(rows, np.float64).reshape(-1, 1)


def tokens_of(events):
    return [event.id for event in events if isinstance(event, Token)]

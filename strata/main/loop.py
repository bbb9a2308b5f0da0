"""The engine's thread: take requests, send what is planned, settle what comes back, and outlast lost stages."""

import hashlib
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from strata.errors import DeviceLost, ModelChanged, StageLost, StrataError
from strata.main.generation import Generation
from strata.main.head import Head
from strata.main.recovery import Outage, Rebuild
from strata.main.request import Finished, GenerationFailed, Unavailable
from strata.main.scheduling.inputs import batch_of
from strata.main.scheduling.prompt_images import PromptImages
from strata.main.scheduling.scheduler import Scheduler
from strata.main.scheduling.sequence import Sequence
from strata.main.scheduling.step import Step
from strata.main.stages.pipeline import Pipeline
from strata.main.stages.profile import Profile
from strata.main.vision.encoder import Encoder
from strata.main.vision.images import Image
from strata.model.model import Model

log = logging.getLogger(__name__)

# How often an idle engine looks whether its links are still up.
_WATCH_S = 0.25
# Work that has brought a stage down this often, with no token gained, is given up.
_MAX_FRUITLESS_LOSSES = 8


@dataclass
class ExclusiveAccess:
    """A request for the stages themselves, which is granted once the open sequences have ended.

    The borrower returns them with None, or with the error that leaves their state in doubt.
    """

    granted: Future[None] = field(default_factory=Future)
    returned: queue.SimpleQueue[StrataError | None] = field(default_factory=queue.SimpleQueue)


class Loop:
    """Drives the scheduler and the pipeline.

    Other threads reach it through `inbox`, where None only wakes it, and may read its public fields.
    """

    def __init__(
        self, model: Model, pipeline: Pipeline, head: Head, scheduler: Scheduler, encoder: Encoder | None
    ) -> None:
        self.inbox: queue.SimpleQueue[Generation | ExclusiveAccess | None] = queue.SimpleQueue()
        self.num_open = 0  # Accepted, and not yet told of their end.
        self.changed = threading.Condition()  # Guards `num_open` and `end`.
        self.end: Unavailable | None = None
        self.outage: Outage | None = None
        self.rebuild: Rebuild | None = None
        self.lost_device: DeviceLost | None = None
        self._model, self._pipeline, self._head, self._scheduler = model, pipeline, head, scheduler
        self._profile = Profile(pipeline, scheduler.totals) if scheduler.options.log_profile else None
        # Each step in flight, and when it was sent if no other kind was there to hold it up.
        self._flights: deque[tuple[Step, float | None]] = deque()
        self._accesses: deque[ExclusiveAccess] = deque()
        self._at_work: list[Sequence] = []  # Those whom an error from a stage would concern.
        self._counted_until = 0.0
        self._num_fruitless = self._progress_at_loss = 0
        self._encoder = encoder
        if encoder:
            encoder.wake = self._wake

    def run(self) -> None:
        """Until `end` is set. Whatever is open then fails with it."""
        try:
            while not self.end:
                try:
                    self._turn()
                except (DeviceLost, ModelChanged):
                    raise
                except StrataError as error:
                    self._recover(error)
        except DeviceLost as error:
            with self.changed:
                self.lost_device, self.end = error, Unavailable(str(error))
        except ModelChanged as error:
            log.error("%s", error)
            with self.changed:
                self.end = Unavailable(str(error))
        except Exception as error:
            log.exception("the engine has stopped")
            with self.changed:
                self.end = Unavailable(f"The engine has stopped ({error!r}). See its log, and restart it.")
        self._take(0)
        self._give_up(self.end)

    def state_hash(self, slot: int) -> str:
        digests = (digest for stage in self._pipeline.stages for digest in stage.digests(slot))
        return hashlib.sha256(b"".join(digests)).hexdigest()[:16]

    def prompt_images(self, images: Mapping[int, Image]) -> PromptImages | None:
        return PromptImages(images, self._encoder) if images and self._encoder else None

    def _turn(self) -> None:
        scheduler = self._scheduler
        if not self.inbox.empty():
            self._take(0)
        if self._encoder and self._encoder.lost_device:
            raise self._encoder.lost_device
        while len(self._flights) < self._pipeline.depth and (step := scheduler.plan()):
            with self._working_for(step.sequences):
                if self._send(step):
                    break
        # Only now, so that readers wake while the stages work and not before they start.
        self._tell()
        if self._flights:
            scheduler.drafter.overlap()
            step, sent_at = self._flights.popleft()
            with self._working_for(step.sequences):
                self._settle(step, sent_at, self._pipeline.collect())
        elif scheduler.unhashed:
            with self._working_for(scheduler.unhashed[:1]):
                scheduler.unhashed[0].state_hash = self.state_hash(scheduler.unhashed[0].slot)
            scheduler.release(scheduler.unhashed.pop(0))
        elif not scheduler.active:
            self._idle()
        elif scheduler.awaits_image():
            self._take(_WATCH_S)

    @contextmanager
    def _working_for(self, sequences: list[Sequence]) -> Iterator[None]:
        """An error leaves `_at_work` as it is, for `_recover` to find."""
        self._at_work = sequences
        yield
        self._at_work = []

    def _send(self, step: Step) -> bool:
        """Returns whether the step travels alone."""
        is_alone, is_window = not (self._flights or self._scheduler.has_more()), step.kind in ("decode", "speculate")
        if is_alone and is_window:
            self._pipeline.alert()
        batch, now = batch_of(self._model, step.items, step.forget), time.perf_counter()
        if (
            self._profile
            and step.kind == "decode"
            and not (self._flights or batch.disk)
            and self._profile.is_sample_due()
        ):
            rows, kernels = self._pipeline.run_timed(batch)
            self._profile.add_sample(kernels, time.perf_counter() - now)
            self._settle(step, None, rows)
            return False
        self._pipeline.submit(batch, is_alone, is_window)
        is_clear = step.kind == "decode" and all(earlier.kind == "decode" for earlier, _ in self._flights)
        self._flights.append((step, now if is_clear else None))
        return is_alone

    def _settle(self, step: Step, sent_at: float | None, rows: np.ndarray) -> None:
        scheduler = self._scheduler
        scheduler.settle(step, rows, self._head.score, self._pipeline.missed)
        now = time.perf_counter()
        scheduler.landed(step, now - self._counted_until)
        self._counted_until = now
        if sent_at is not None:
            num_slots = sum(item.window is not None for item in step.items)
            scheduler.drafter.timed(num_slots, len(rows), now - sent_at, self._pipeline.expert_wait_s)
        if self.rebuild and self.rebuild.is_done():
            self.rebuild = None

    def _idle(self) -> None:
        for stage in self._pipeline.stages:
            if stage.lost:
                raise StageLost(stage.lost)
        if not self._accesses:
            self._take(_WATCH_S)
        else:
            access = self._accesses.popleft()
            self._scheduler.is_admitting = not self._accesses
            if access.granted.set_running_or_notify_cancel():
                access.granted.set_result(None)
                if error := self._await_return(access):
                    raise error
        self._counted_until = time.perf_counter()

    def _await_return(self, access: ExclusiveAccess) -> StrataError | None:
        while not self.end:
            try:
                return access.returned.get(timeout=_WATCH_S)
            except queue.Empty:
                pass
        return None

    def _take(self, timeout_s: float) -> None:
        """Empty the inbox, after waiting up to `timeout_s` for its first message."""
        try:
            messages = [self.inbox.get(timeout=timeout_s)]
        except queue.Empty:
            return
        messages += [self.inbox.get() for _ in range(self.inbox.qsize())]
        for message in messages:
            if isinstance(message, Generation):
                images = self.prompt_images(message.request.images)
                self._scheduler.add(message, self._model.geometry.vocab_size, images)
            elif message:
                self._accesses.append(message)
                self._scheduler.is_admitting = False
        if None in messages:
            self._scheduler.sweep()

    def _tell(self) -> None:
        scheduler = self._scheduler
        for sequence in scheduler.active.values():
            if sequence.outputs:
                outputs, sequence.outputs = sequence.outputs, []
                sequence.generation.deliver(outputs)
        while scheduler.ended:
            sequence = scheduler.ended.pop(0)
            last = sequence.last_event()
            self._report(sequence, last)
            with self.changed:
                self.num_open -= 1
                sequence.generation.deliver([*sequence.outputs, last])
                self.changed.notify_all()

    def _report(self, sequence: Sequence, last: Finished | StrataError) -> None:
        totals = self._scheduler.totals
        totals.failed += isinstance(last, StrataError)
        totals.cancelled += sequence.end == "cancelled"
        if sequence.state_hash and self._scheduler.options.log_state_hash:
            log.info("STATE_HASH L=%d %s", len(sequence.tokens) - 1, sequence.state_hash)
        if self._profile and (lines := self._profile.report()):
            log.info("%s", "\n".join(lines))

    def _recover(self, error: StrataError) -> None:
        """Wait for the stages to come back. The scheduler then empties them, and every open sequence prefills again."""
        scheduler, totals = self._scheduler, self._scheduler.totals
        if self.end:
            return
        self._flights.clear()
        is_lost, progress = isinstance(error, StageLost), totals.prompt_tokens + totals.generated_tokens
        is_fruitless = progress == self._progress_at_loss and bool(scheduler.active)
        self._num_fruitless, self._progress_at_loss = self._num_fruitless + 1 if is_fruitless else 0, progress
        log.warning("%s%s", error, f" Requests wait up to {scheduler.options.recovery_s:g} s for it." * is_lost)
        # A batch fails only its own requests. If it has none that is still open, any request may be the cause.
        culprits = [each for each in self._at_work if not each.end or each.wants_hash] or [*scheduler.active.values()]
        self._at_work = []
        if not is_lost:
            scheduler.fail(GenerationFailed(str(error)), culprits)
        elif self._num_fruitless >= _MAX_FRUITLESS_LOSSES:
            self._num_fruitless = 0
            scheduler.fail(Unavailable(f"A stage is lost again and again: {error}"), culprits)
        self.outage = outage = Outage(self._pipeline, str(error), scheduler.options.recovery_s, self._wake)
        self.rebuild = None
        while outage.have_survived is None and not self.end:
            scheduler.interrupt()
            if outage.remaining_s <= 0:
                self._give_up(outage.refusal())
            self._tell()
            self._take(min(outage.remaining_s, _WATCH_S) if outage.remaining_s > 0 else _WATCH_S)
        outage.stop()
        scheduler.restart([stage.info for stage in self._pipeline.stages], bool(outage.have_survived) and is_lost)
        self.rebuild, self.outage = Rebuild(scheduler.active.values()), None
        self._counted_until = time.perf_counter()

    def _give_up(self, error: Unavailable) -> None:
        self._scheduler.fail(error, [*self._scheduler.active.values(), *self._scheduler.waiting])
        while self._accesses:
            if (granted := self._accesses.popleft().granted).set_running_or_notify_cancel():
                granted.set_exception(error)
        self._scheduler.is_admitting = True
        self._tell()

    def _wake(self) -> None:
        self.inbox.put(None)

"""A loaded model that answers requests: what the command line, the server and other programs call."""

import logging
import math
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Self

import numpy as np

from strata import host
from strata.errors import DeviceLost, StageLost, StrataError
from strata.link.batch import Batch, Span
from strata.main.decoding import DecodingOptions
from strata.main.drafting import Drafter, DraftOptions
from strata.main.generation import Generation
from strata.main.loop import ExclusiveAccess, Loop
from strata.main.placement import Placement, open_parts, plan_placement
from strata.main.planner.report import plan_lines, size_lines
from strata.main.request import QueueFull, Request, Token, Unavailable
from strata.main.sampler import SamplingOptions
from strata.main.scheduling.disk_index import DiskIndex, state_root
from strata.main.scheduling.inputs import batch_of, check_ids, check_tokens
from strata.main.scheduling.scheduler import Scheduler
from strata.main.stages.pipeline import Pipeline
from strata.main.status import StageStatus, State, Status
from strata.main.vision.encoder import Encoder
from strata.main.vision.images import NO_TOWER, Image
from strata.model.files.digests import identity
from strata.model.model import Model
from strata.worker.disk.folder import Folder
from strata.worker.disk.options import DiskOptions

log = logging.getLogger(__name__)

# How long closing waits for requests to end, and then for the last batches, so that what they save reaches the disk.
_LAST_REQUESTS_S, _LAST_BATCHES_S = 1.0, 5.0


class Engine:
    """A model, loaded as `placement` says. Use it in a `with` block. Any thread may call any method.

    `images` prepares pictures for its requests, and is None if it has no vision tower.
    """

    def __init__(
        self,
        model: Model,
        placement: Placement,
        decoding: DecodingOptions | None = None,
        drafting: DraftOptions | None = None,
        disk: DiskOptions | None = None,
    ) -> None:
        if disk and disk.folder and placement.stage.num_checkpoints == 0:
            raise StrataError("--prompt-cache-dir needs checkpoints to write. Raise --prompt-cache, or leave it out.")
        folder = Folder(disk) if disk and disk.folder else None
        self.model, self._is_draining = model, False
        self.plan = plan = plan_placement(model, placement, drafting or DraftOptions())
        options, drafting = replace(plan.config, reserve_mib=0), plan.drafting
        self.max_context, self._prefill = options.max_context, options.prefill
        self.images = plan.vision.reader if plan.vision else None
        with ExitStack() as cleanup:
            stages, self._head = open_parts(plan, placement.link, folder, cleanup)
            for line in plan_lines(plan) if plan.speed else size_lines(plan):
                log.info("%s", line)
            self.pipeline = Pipeline(stages, self._head.device)
            cleanup.callback(self.pipeline.close)
            drafter = Drafter(model, drafting, self._head, options)
            index = None
            if folder:
                index = DiskIndex(folder, state_root(identity(model.file), stages, placement.link.row_type))
                cleanup.callback(index.close)
                if drafter.loaded_layer:
                    cleanup.callback(drafter.loaded_layer.use_disk(folder).close)
            self._scheduler = Scheduler(
                [stage.info for stage in stages],
                options,
                self.pipeline.recent_compute_s,
                drafter,
                decoding or DecodingOptions(),
                index,
                streams_experts=any(stage.memory.cached_experts >= 0 for stage in plan.stages),
            )
            encoder = None
            if plan.vision:
                encoder = Encoder(plan.vision, plan.head.name, self._scheduler.totals)
                cleanup.callback(encoder.close)
            self._loop = Loop(model, self.pipeline, self._head, self._scheduler, encoder)
            self._thread = threading.Thread(target=self._loop.run, name="engine", daemon=True)
            self._thread.start()
            cleanup.callback(self._stop)
            if folder:
                cleanup.callback(self._finish_writes)
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Fail the open requests with `Unavailable`, and release the workers and devices."""
        self._cleanup.close()

    def submit(self, request: Request) -> Generation:
        """Accept a request, without waiting. Raises QueueFull, Unavailable, or StrataError for a bad request."""
        check_tokens(self.model, request.prompt, self.max_context, answer_room=1)
        check_ids(self.model, list(request.logit_bias))
        self._check_images(request.prompt, request.images)
        loop, scheduler = self._loop, self._scheduler
        if scheduler.options.log_state_hash:
            request = replace(request, hash_state=True)
        generation = Generation(request, on_cancel=lambda: loop.inbox.put(None))
        with loop.changed:
            self._check_available()
            if self._is_draining:
                raise Unavailable("The engine is shutting down.")
            if loop.num_open >= scheduler.num_slots + scheduler.options.max_queue:
                raise QueueFull(
                    f"Every slot is busy and {scheduler.options.max_queue} requests are waiting. "
                    "Try again later, or raise --batch or --max-queue."
                )
            loop.num_open += 1
            scheduler.totals.requests += 1
            loop.inbox.put(generation)
        return generation

    def drain(self, timeout_s: float | None = None) -> bool:
        """Refuse new requests from now on, and wait for the accepted ones. Returns whether they have all ended."""
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        with self._loop.changed:
            self._is_draining = True
            while self._loop.num_open and (left_s := deadline - time.monotonic()) > 0:
                self._loop.changed.wait(min(left_s, host.WAKE_S))
            return not self._loop.num_open

    def status(self) -> Status:
        """It never waits for a stage. The engine runs on meanwhile, so figures may be a batch apart."""
        loop, scheduler, pipeline = self._loop, self._scheduler, self.pipeline
        outage, rebuild, num_active = loop.outage, loop.rebuild, len(scheduler.active)
        state: State = "draining" if self._is_draining else "rebuilding" if rebuild else "ready"
        if outage or loop.end:
            state = "waiting" if outage and outage.remaining_s > 0 and not loop.end else "unavailable"
        stages = tuple(
            StageStatus(
                *(stage.info.begin, stage.info.end, str(stage.address) if stage.address else None, stage.info.device),
                *(stage.info.memory_bytes, times.batches, times.compute_s, times.link_s),
                window_compute_s=pipeline.recent_compute_s[index],
                window_link_s=pipeline.recent_link_s[index],
                lost=stage.lost,
            )
            for index, (stage, times) in enumerate(zip(pipeline.stages, pipeline.totals, strict=True))
        )
        hits, misses, num_bytes, _ = map(sum, zip(*(times.traffic for times in pipeline.totals), strict=True))
        return Status(
            state=state,
            lost_stage=outage.cause if outage else str(loop.end) if loop.end else None,
            rebuilt_tokens=rebuild.num_rebuilt if rebuild else 0,
            rebuild_tokens=rebuild.num_tokens if rebuild else 0,
            num_queued=max(loop.num_open - num_active, 0),
            max_queue=self._scheduler.options.max_queue,
            num_slots=scheduler.num_slots,
            num_active=num_active,
            num_checkpoints=scheduler.num_checkpoints,
            max_checkpoints=scheduler.max_checkpoints,
            totals=replace(self._scheduler.totals, expert_hits=hits, expert_misses=misses, expert_bytes=num_bytes),
            stages=stages,
        )

    def generate(
        self, prompt: Sequence[int], max_tokens: int, sampling: SamplingOptions, stop_ids: Collection[int] = ()
    ) -> Iterator[int]:
        """The ids of the plainest run, with no drafts and no checkpoints. Every other run gives the same."""
        with self.submit(Request(prompt, max_tokens, sampling, stop_ids, reuse=False, draft=False)) as generation:
            yield from (event.id for event in generation if isinstance(event, Token))

    def logits(
        self, tokens: Sequence[int], start: int = 0, images: Mapping[int, Image] | None = None
    ) -> Iterator[np.ndarray]:
        """The logits at each position from `start` on. Earlier positions are read first, in chunks of their own.

        It has the stages to itself: other requests wait until the iterator is exhausted or closed.
        """
        check_tokens(self.model, tokens, self.max_context, answer_room=0)
        self._check_images(tokens, images or {})
        start, seen = min(start, len(tokens)), self._loop.prompt_images(images or {})
        cuts = [*range(0, start, self._prefill), *range(start, len(tokens), self._prefill), len(tokens)]
        scheduler = self._scheduler

        def chunk(position: int, stop: int) -> Batch:
            count = stop - position
            span = Span(0, position, count, count, count if position >= start else 0, reset=position == 0)
            if seen:
                seen.advance(position)
            return batch_of(self.model, *scheduler.plan_scoring(span, tokens, seen))

        with self._exclusive():
            try:
                for rows in self.pipeline.stream(map(chunk, cuts, cuts[1:])):
                    yield from self._head.logits(rows)
            except GeneratorExit:
                if not self._loop.end:
                    list(self.pipeline.stream(()))

    def state_hash(self) -> str:
        """A digest of the state that the latest request or scoring left, which is the same however it was run."""
        with self._exclusive():
            return self._loop.state_hash(self._scheduler.latest_slot)

    @property
    def lost_device(self) -> DeviceLost | None:
        """The error, once a card that this process uses has been reset. Only a new process can go on."""
        return self._loop.lost_device

    @property
    def decoding(self) -> DecodingOptions:
        return self._scheduler.options

    @property
    def drafter(self) -> Drafter:
        return self._scheduler.drafter

    def reconfigure(self, decoding: DecodingOptions, drafter: Drafter | None = None) -> None:
        """Go on with other options, or another drafter, once the requests in the slots have ended."""
        with self._exclusive() as scheduler:
            scheduler.reconfigure(decoding, drafter or scheduler.drafter)

    @contextmanager
    def _exclusive(self, timeout_s: float | None = None) -> Iterator[Scheduler]:
        """Exclusive access to the stages and the scheduler, once the requests in the slots have ended."""
        access, error = ExclusiveAccess(), None
        with self._loop.changed:
            self._check_available()
            self._loop.inbox.put(access)
        try:
            access.granted.result(timeout_s)
            yield self._scheduler
        except BaseException as cause:
            doubt = StrataError(f"the stages were left in doubt: {cause!r}")
            error = cause if isinstance(cause, StageLost | DeviceLost) else doubt
            raise
        finally:
            access.granted.cancel()
            access.returned.put(error)

    def _check_images(self, prompt: Sequence[int], images: Mapping[int, Image]) -> None:
        if self.images:
            self.images.check_places(prompt, images)
        elif images:
            raise StrataError(NO_TOWER)

    def _check_available(self) -> None:
        if end := self._loop.end:
            raise Unavailable(str(end))
        if (outage := self._loop.outage) and outage.remaining_s <= 0:
            raise outage.refusal()

    def _finish_writes(self) -> None:
        """A stage writes a checkpoint before it forgets it. A loopback worker would have no time for that later."""
        if self.drain(_LAST_REQUESTS_S) and not self._loop.outage:
            with suppress(StrataError, TimeoutError), self._exclusive(_LAST_BATCHES_S) as scheduler:
                list(self.pipeline.stream([batch_of(self.model, (), tuple(range(1, scheduler.max_checkpoints + 1)))]))

    def _stop(self) -> None:
        with self._loop.changed:
            self._loop.end = self._loop.end or Unavailable("The engine has been closed.")
        self._loop.inbox.put(None)
        self.pipeline.close_links()
        self._thread.join()

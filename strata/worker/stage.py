"""A layer range on a device in this process."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from strata.device.device import Device, device_bytes, room
from strata.device.plan import Launch, buffers_of
from strata.device.replay import Plans
from strata.device.target import Target
from strata.link.batch import Batch, ExpertTraffic, Span, StageInfo
from strata.model.blocks.cached_experts import MAX_FETCHING_ROWS
from strata.model.blocks.hyper import fused
from strata.model.model import Model
from strata.model.ops.tiling import plan_widths
from strata.model.ops.workspace import Workspace
from strata.worker.disk.folder import Folder
from strata.worker.disk.stored_states import StoredStates, check_orders
from strata.worker.expert_cache import ExpertCache, StreamingPlan
from strata.worker.fit import Fit
from strata.worker.footprint import kv_pages
from strata.worker.options import StageConfig, StageOptions
from strata.worker.states import SlotStates


def describe(model: Model, config: StageConfig, begin: int, end: int, device_name: str) -> StageInfo:
    geometry = model.geometry
    model.check_layers(begin, end)
    return StageInfo(
        model_name=model.name,
        architecture=geometry.architecture,
        model_fingerprint=model.fingerprint(begin, end),
        num_layers=geometry.num_layers,
        row_width=geometry.row_width,
        begin=begin,
        end=end,
        max_context=config.max_context,
        num_slots=config.num_slots,
        kv_type=config.kv_type,
        device=device_name,
        input_width=(geometry.row_width if begin else geometry.width) + model.table_width(begin, end),
        table_width=model.table_width(begin, end),
        num_checkpoints=config.num_checkpoints,
        cache_tokens=config.usable_cache_tokens,
        prefill=config.prefill,
    )


def config_for(wanted: StageInfo | None, own: StageOptions) -> StageConfig:
    """A worker's sizes: its own, and for the rest those that the main process has described."""
    names = "max_context", "num_slots", "prefill", "kv_type", "num_checkpoints", "cache_tokens"
    shared = {name: getattr(wanted, name) for name in names if wanted}
    return own.over(StageConfig(**shared, budget_bytes=wanted.memory_bytes if wanted else 0))


class StageLayout:
    """A stage's buffers and launches for a target, with no device involved.

    Unless `cached_experts` is negative, only so many of each layer's experts are on the device. Wide chunks then have a
    `streaming` plan, on a workspace of its own.
    """

    def __init__(
        self, model: Model, target: Target, config: StageConfig, begin: int, end: int, cached_experts: int = -1
    ) -> None:
        self.pages = kv_pages(config, target)
        self.layers = model.layers(target, begin, end, self.pages)
        self.cache = ExpertCache(self.layers, cached_experts) if cached_experts >= 0 else None
        max_rows = min(config.max_rows, MAX_FETCHING_ROWS) if self.cache else config.max_rows

        def plan(work: Workspace, width: int) -> list[Launch]:
            launches = fused(launch for layer in self.layers for launch in layer.launches(work, width))
            return [*work.arrival(width, model.geometry.width), *launches] if begin == 0 else launches

        self.work = self.streaming_work = Workspace(target, model.geometry.row_width, max_rows)
        self.launches = {width: plan(self.work, width) for width in plan_widths(max_rows)}
        self.streaming: list[Launch] = []
        if self.cache and config.max_rows > max_rows:
            self.streaming_work = work = Workspace(target, model.geometry.row_width, config.max_rows)
            self.streaming = self.cache.streaming_launches(work, partial(plan, work, config.max_rows))
        self.states = SlotStates(self.layers, self.pages, self.work)
        used = buffers_of(chain(*self.launches.values(), self.streaming))
        self.buffers = list(dict.fromkeys([*used, *self.states.buffers, *(self.cache.buffers if self.cache else ())]))


class DeviceStage:
    """Implements `strata.link.batch.Runner`. It owns `device`, and closes it, even if it fails to start."""

    def __init__(
        self, model: Model, device: Device, config: StageConfig, begin: int, end: int, folder: Folder | None = None
    ) -> None:
        self._device = device
        with ExitStack() as cleanup:
            cleanup.callback(device.close)
            assert not model.file.is_preview, "a preview has no weights to run"
            info = describe(model, config, begin, end, device.name)
            fit = Fit(model, device, config, begin, end)
            self._layout = layout = StageLayout(model, device.target, config, begin, end, fit.cached_experts())
            buffers = layout.buffers
            fit.settle(layout.layers, buffers)
            # The reserve was counted above, and free memory may have moved a little since.
            self.plans = Plans(device, layout.launches, reserve_mib=0)
            self._streaming = (
                layout.cache and layout.streaming and StreamingPlan(device, layout.cache, layout.streaming)
            )
            device.load(buffers)
            layout.states.note_untouched(device)
            if layout.cache:
                layout.cache.time_link(device)
            cleanup.pop_all()
        self.traffic, self._max_rows = ExpertTraffic(), config.max_rows
        self.host_bytes = sum(room(buffer) for buffer in buffers if buffer.in_host)
        self.info = replace(info, memory_bytes=device_bytes(buffers), has_disk=bool(folder))
        layers = {str(index): layer for index, layer in enumerate(layout.layers, begin)}
        self._stored = StoredStates(folder, device, layout.states, layers) if folder else None
        self.missed: tuple[int, ...] = ()
        self._timed_plans: dict[int, Callable[[], list[float]]] = {}

    @property
    def checkpoints(self) -> dict[int, int]:
        """Each checkpoint's length, by its id."""
        return self._layout.states.slots.checkpoints

    def wake(self) -> None:
        self._device.wake()

    def run(self, batch: Batch) -> np.ndarray:
        return self._run(batch, self.plans.replay, self._max_rows)

    def run_timed(self, batch: Batch) -> tuple[np.ndarray, dict[str, float]]:
        """`run`, and the seconds spent in each kernel, by its name. Timing slows the passes somewhat."""
        seconds: dict[str, float] = defaultdict(float)

        def replay(num_rows: int) -> None:
            width = min(width for width in self._layout.launches if width >= num_rows)
            launches = self._layout.launches[width]
            if width not in self._timed_plans:
                self._timed_plans[width] = self._device.prepare_timed(launches)
            for launch, taken in zip(launches, self._timed_plans[width](), strict=True):
                seconds[launch.kernel.name] += taken

        return self._run(batch, replay, self.plans.max_rows), dict(seconds)

    def digests(self, slot: int) -> list[bytes]:
        return self._layout.states.digests(self._device, slot)

    def close(self) -> None:
        if self._stored:
            self._stored.close()
        self._device.close()

    def _run(self, batch: Batch, replay: Callable[[int], None], max_rows: int) -> np.ndarray:
        assert batch.rows.shape == (sum(span.num_rows for span in batch.spans), self.info.input_width)
        results, start = [], 0
        self.traffic = ExpertTraffic()
        check_orders(batch, self.info.has_disk)
        if self._stored:
            self._stored.release([*batch.forget, *(span.save for span in batch.spans)])
        with self._layout.states.applied(self._device, batch.spans, batch.forget):
            self._layout.states.place_images(self._device, {s.slot: batch.grids.get(s.slot, ()) for s in batch.spans})
            for spans in _passes(batch.spans, max_rows):
                stop = start + sum(span.num_rows for span in spans)
                results.append(self._pass(spans, batch.rows[start:stop], replay))
                start = stop
        self.missed = self._stored.carry_out(batch) if self._stored and batch.disk else ()
        if len(results) == 1:
            return results[0]
        return np.concatenate([np.empty((0, self.info.row_width), np.float32), *results])

    def _pass(self, spans: list[Span], rows: np.ndarray, replay: Callable[[int], None]) -> np.ndarray:
        layout, streaming = self._layout, self._streaming
        if streaming and len(rows) > self.plans.max_rows:
            work = layout.streaming_work
            self.traffic = self.traffic.plus(ExpertTraffic(fetched_bytes=streaming.borrow()))
            work.upload(self._device, rows, layout.states.places(spans))
            streaming.replay()
        else:
            work = layout.work
            if streaming:
                streaming.repay()
            work.upload(self._device, rows, layout.states.places(spans))
            replay(len(rows))
        start, wanted = _returned(spans)
        returned = work.download(self._device, start, len(rows))[wanted]
        if layout.cache:
            self.traffic = self.traffic.plus(layout.cache.traffic(self._device, len(rows)))
        return returned


def _returned(spans: Sequence[Span]) -> tuple[int, slice | list[int]]:
    """The first row of a pass that is returned, and which of the rows from there on are. A slice saves a copy."""
    rows: list[int] = []
    stop = 0
    for span in spans:
        stop += span.num_rows
        rows += range(stop - span.num_returned, stop)
    start = rows[0] if rows else stop
    return start, slice(None) if len(rows) == stop - start else [row - start for row in rows]


def _passes(spans: Sequence[Span], max_rows: int) -> Iterator[list[Span]]:
    """The spans' rows, `max_rows` at a time. Only a piece's slot, position and numbers of rows mean anything."""
    pieces: list[Span] = []
    num_free = max_rows
    for span in spans:
        position, end = span.position, span.position + span.num_rows
        while position < end:
            count = min(num_free, end - position)
            num_returned = min(max(position + count - (end - span.num_returned), 0), count)
            pieces.append(Span(span.slot, position, count, 0, num_returned))
            position, num_free = position + count, num_free - count
            if not num_free:
                yield pieces
                pieces, num_free = [], max_rows
    if pieces:
        yield pieces

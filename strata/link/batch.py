"""The stage interface, and the batches that pass through it, for a stage in this process or another."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from strata.errors import StrataError
from strata.link.address import Address
from strata.options import MAX_CONTEXT, MAX_IMAGES

NAME_BYTES = 16


@dataclass(frozen=True)
class Span:
    """Consecutive rows of one slot, with the commit that settles the slot's earlier uncertain rows.

    A stage first empties the slot if `reset` is set, then makes its oldest `num_accepted` uncertain rows certain and
    forgets its newest `num_dropped`. The new rows follow what is left, and `position` must say so. The first
    `num_certain` of them are certain, and the last `num_returned` come back. A span with no rows only commits.

    Checkpoints are numbered from 1, and 0 is none. `restore` stands in for `reset`: the slot starts as that checkpoint.
    `save` stores the slot as it is after the span, when it may hold no uncertain row, in place of that checkpoint.

    In place of rows, the slot may gain `num_loaded` certain positions from the disk, as a `DiskOrder` says.
    """

    slot: int
    position: int
    num_rows: int
    num_certain: int
    num_returned: int
    num_accepted: int = 0
    num_dropped: int = 0
    reset: bool = False
    restore: int = 0
    save: int = 0
    num_loaded: int = 0


@dataclass(frozen=True)
class DiskOrder:
    """What a stage does with its disk after a slot's span, about a prefix of `length` tokens.

    It will "write" the checkpoint that the span saves, "load" the span's positions, or "erase" the prefix's pages.
    `names` has NAME_BYTES for the prefix up to each full page, and then for all of it. The prefixes that are named in
    `outdated` become the first to be evicted after a write, and are deleted by an erase.
    """

    action: str
    slot: int
    length: int
    names: bytes
    outdated: bytes = b""

    @property
    def name(self) -> bytes:
        return self.names[-NAME_BYTES:]


class Grid(NamedTuple):
    """An image in a sequence: the position of its first token, and its rows and columns of tokens."""

    start: int
    num_rows: int
    num_columns: int


@dataclass(frozen=True)
class Batch:
    """Spans of distinct slots, and their rows in the same order: float32, (sum of `num_rows`, input width).

    `grids` has all the images of each slot that has both images and rows here, in order. RoPE's positions follow them.

    The checkpoints in `forget` are dropped before any span is applied. With `polls`, cores are to spare: the main
    process may poll for the batch's result, and a worker for the next batch.
    """

    spans: tuple[Span, ...]
    rows: np.ndarray
    forget: tuple[int, ...] = ()
    polls: bool = False
    grids: Mapping[int, tuple[Grid, ...]] = field(default_factory=dict, kw_only=True)
    disk: tuple[DiskOrder, ...] = field(default=(), kw_only=True)

    @property
    def num_returned(self) -> int:
        return sum(span.num_returned for span in self.spans)


@dataclass(frozen=True)
class StageInfo:
    """A stage's model, its half-open layer range and its limits.

    It returns rows of `row_width` and takes rows of `input_width`: an embedding for layer 0, else a hidden row, and
    after that `table_width` values of the model's n-gram table if one of its layers reads them.

    It has room for `num_checkpoints`, and for `cache_tokens` of K/V beyond one full context. `memory_bytes` is what
    it has allocated, or in a request the most that it may unless that is 0. `prefill` is the most rows in one pass.

    `model_fingerprint` samples the layers, and is known at once. `layer_digests` cover every byte of them, and a worker
    has them once it has loaded the layers from `weights_path`.
    """

    model_name: str
    architecture: str
    model_fingerprint: str
    num_layers: int
    row_width: int
    begin: int
    end: int
    max_context: int
    num_slots: int
    kv_type: str
    device: str
    input_width: int
    table_width: int = 0
    num_checkpoints: int = 0
    cache_tokens: int = 0
    memory_bytes: int = 0
    prefill: int = 0
    layer_digests: bytes = b""
    weights_path: str = ""
    has_disk: bool = False


class ExpertTraffic(NamedTuple):
    """An expert cache's work. Each expert that a pass of windows uses is one hit or one miss in its layer.

    `fetched_bytes` came from host memory, for prompts too. `wait_s` estimates how long kernels waited for misses.
    """

    hits: int = 0
    misses: int = 0
    fetched_bytes: int = 0
    wait_s: float = 0.0

    def plus(self, other: "ExpertTraffic") -> "ExpertTraffic":
        return ExpertTraffic(*map(operator.add, self, other))


class Timing(NamedTuple):
    """What a batch took in a stage. `link_s` is the rest of the time for which it was the oldest unanswered one."""

    compute_s: float = 0.0
    link_s: float = 0.0
    # For a timed batch, the seconds spent in each kernel.
    kernels: Mapping[str, float] = {}
    traffic: ExpertTraffic = ExpertTraffic()
    # The slots whose loads from the disk missed. They must be reset or restored.
    missed: tuple[int, ...] = ()


class Stage(Protocol):
    """A layer range as the pipeline sees it. It answers batches in order. One thread may send while another receives.

    `depth` is the number of unanswered batches that keeps it busy, and `timing` that of the last one received.
    """

    info: StageInfo
    timing: Timing

    @property
    def depth(self) -> int: ...

    @property
    def address(self) -> Address | None:
        """Its worker's, or None in the main process."""

    @property
    def lost(self) -> str | None:
        """Why its link is down, if it is."""

    def alert(self) -> None:
        """A window will be sent in a moment. A worker that is polling calls `Runner.wake`."""

    def send(self, batch: Batch, timed: bool = False) -> None:
        """Start a batch without waiting. Its rows must not change until it has been received."""

    def receive(self) -> np.ndarray:
        """What `Runner.run` gives for the oldest unanswered batch. Raises StageLost if the link is down."""

    def digests(self, slot: int) -> list[bytes]:
        """See `Runner.digests`. No batch may be unanswered."""

    def drop(self, reason: str) -> None:
        """End the link, and any wait on it in another thread, until `relink`."""

    def relink(self, timeout_s: float) -> bool:
        """Start afresh with no batch unanswered. True if the checkpoints have survived; no slot can be relied on."""

    def close(self) -> None:
        """Release the stage's memory or connection."""


class Runner(Protocol):
    """What computes a stage: a layer range on a device, with the state of its slots. One thread uses it at a time."""

    @property
    def checkpoints(self) -> Collection[int]: ...

    @property
    def info(self) -> StageInfo: ...

    @property
    def traffic(self) -> ExpertTraffic:
        """That of the latest batch."""

    @property
    def missed(self) -> tuple[int, ...]:
        """The slots of the latest batch whose loads from the disk missed."""

    def wake(self) -> None:
        """Get the device ready for a batch that is about to come."""

    def run(self, batch: Batch) -> np.ndarray:
        """The returned rows of every span, in order: float32, (sum of `num_returned`, row width), the caller's own.

        Raises StrataError, with no slot changed, if the batch does not fit the slots or the limits.
        """

    def run_timed(self, batch: Batch) -> tuple[np.ndarray, dict[str, float]]:
        """As `run`, with the seconds spent in each kernel."""

    def digests(self, slot: int) -> list[bytes]:
        """For each layer, a digest of the slot's certain rows, wherever and in whatever batches they were computed."""

    def close(self) -> None:
        """Release the stage's memory."""


def check_grids(grids: Sequence[Grid]) -> None:
    """Raise StrataError unless these could be one sequence's images."""
    if len(grids) > MAX_IMAGES:
        raise StrataError(f"a sequence has {len(grids)} images, and the limit is {MAX_IMAGES}.")
    end = 0
    for grid in grids:
        count = grid.num_rows * grid.num_columns
        if min(grid.num_rows, grid.num_columns) < 1 or not end <= grid.start <= MAX_CONTEXT - count:
            raise StrataError(f"an image is empty, out of order or beyond any context: {grid}.")
        end = grid.start + count


def check_spans(spans: Sequence[Span]) -> None:
    """Raise StrataError if the spans make no sense, whatever the slots hold."""
    seen = set()
    for span in spans:
        if min(vars(span).values()) < 0:
            raise StrataError(f"a span holds a negative number: {span}.")
        if max(span.num_certain, span.num_returned) > span.num_rows:
            raise StrataError(
                f"a span of {span.num_rows} rows cannot have {span.num_certain} certain and "
                f"{span.num_returned} returned (slot {span.slot})."
            )
        if span.num_loaded and span.num_rows:
            raise StrataError(f"slot {span.slot} cannot both load and compute rows in one span. Send two batches.")
        if span.slot in seen:
            raise StrataError(f"slot {span.slot} appears twice in one batch. Join its spans, or send two batches.")
        seen.add(span.slot)

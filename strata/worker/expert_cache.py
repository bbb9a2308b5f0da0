"""The expert cache of some layers on a GPU, and the plan that streams a prompt's experts past it."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from strata.device.cache import compile_kernels
from strata.device.device import Device, arenas, room
from strata.device.plan import Buffer, Copy, Launch, Place, buffers_of, kernels_of
from strata.device.target import Target
from strata.kernels.sizes import LANES
from strata.link.batch import ExpertTraffic
from strata.model.blocks.cached_experts import CachedExperts
from strata.model.blocks.experts import Experts
from strata.model.blocks.layer import Layer
from strata.model.ops.tiling import MAX_NARROW
from strata.model.ops.workspace import Workspace
from strata.worker.speed import FETCH_SHARE, copy_s_per_byte

# An Arc of 8 GiB or more allocates this much at once, and none is given 4 GiB.
_ARC_ALLOCATION_BYTES = 3800 << 20


def expert_blocks(layers: Iterable[Layer]) -> list[Experts]:
    return [block for layer in layers for block in layer.blocks if isinstance(block, Experts)]


class ExpertCache:
    """Makes the layers keep `num_resident` experts each on the card. Build their plans afterwards. It needs no device.

    A streaming plan's scratch is gigabytes. It is a loan from the first layers' places, whose experts meanwhile lodge
    in host memory, and come back as they were.
    """

    def __init__(self, layers: Sequence[Layer], num_resident: int) -> None:
        blocks = expert_blocks(layers)
        self._counted = np.zeros((len(blocks), 2, LANES), np.uint32)
        self._counts = Buffer.holding(self._counted)
        self.layers = []
        for index, block in enumerate(blocks):
            counts = self._counts.at(self._counted[:index].nbytes)
            block.cache = CachedExperts((block.gate_up, block.down), block.num_experts, num_resident, counts)
            self.layers.append(block.cache)
        self._expert_bytes = np.array([layer.expert_bytes for layer in self.layers], np.int64)
        self._stack_bytes = max((room(matrix.weights) for block in blocks for matrix in block.matrices), default=0)
        self.loan: list[Copy] = []
        self.buffers: list[Buffer] = []
        self._wait_s_per_byte = 0.0

    def stream_in(self, work: Workspace) -> None:
        """Make the plan that is built on `work` a streaming one."""
        for layer in self.layers:
            layer.streaming_work = work

    def regions(self, target: Target, scratch: Mapping[str, Buffer]) -> list[list[Buffer]]:
        """A streaming plan's scratch, by the allocation that holds it. Less scratch never takes more regions.

        The places that lie under a region may make it longer by one matrix's.
        """
        buffers = [scratch[name] for name in sorted(scratch)]
        return arenas(buffers, _ARC_ALLOCATION_BYTES - self._stack_bytes) if target.backend == "intel" else [buffers]

    def streaming_launches(self, work: Workspace, build: Callable[[], list[Launch]]) -> list[Launch]:
        """What `build` gives on `work`, whose buffers then lie over the places that are lent."""
        self.stream_in(work)
        build()
        lendable = self._lent_stacks()
        for scratch in self.regions(work.target, dict(zip(work.sizes, work.buffers, strict=True))):
            region, lent_bytes = Buffer(0), 0
            scratch_bytes = _placed(scratch, region, 0)
            while lent_bytes < scratch_bytes and (stack := next(lendable, None)):
                lent_bytes = _placed([stack], region, lent_bytes)
            region.num_bytes = max(scratch_bytes, lent_bytes)
            self.buffers.append(region)
        self.buffers += [copy.destination.buffer for copy in self.loan]
        # The lenders now read all their experts from the staging buffers.
        return build()

    def time_link(self, device: Device) -> None:
        """Measure what misses cost, once the plans are loaded."""
        layer = self.layers[0]
        if layer.landing and (source := max(layer.absent.values(), key=room)).num_bytes:
            self._wait_s_per_byte = copy_s_per_byte(device, layer.landing, source) / FETCH_SHARE

    def traffic(self, device: Device, num_rows: int) -> ExpertTraffic:
        """That of the pass which has just run. Only windows count as hits and misses."""
        before, self._counted = self._counted, device.read(self._counts, np.empty_like(self._counted))
        used, absent = (self._counted - before).sum(axis=2, dtype=np.int64).T
        num_used, num_absent = (int(used.sum()), int(absent.sum())) if num_rows <= MAX_NARROW else (0, 0)
        num_bytes = int(absent @ self._expert_bytes)
        return ExpertTraffic(num_used - num_absent, num_absent, num_bytes, num_bytes * self._wait_s_per_byte)

    def _lent_stacks(self) -> Iterator[Buffer]:
        """The layers' places, a matrix at a time. A layer lends all of them as soon as its first is taken."""
        for layer in self.layers:
            if layer.num_resident:
                layer.lend()
                self.loan += [Copy(b.at(0), layer.resident[m].at(0), b.num_bytes) for m, b in layer.lodgings.items()]
                yield from layer.resident.values()


class StreamingPlan:
    """A plan for wide chunks, in which the copy engine brings each absent expert over once, ahead of its layer.

    It is queued whole. A staging buffer is refilled as soon as the launches that read it have ended.
    """

    def __init__(self, device: Device, cache: ExpertCache, launches: Sequence[Launch]) -> None:
        self._device, self._loan, self._is_lent = device, cache.loan, False
        # For each staging buffer, each layer's copies.
        self._refills: dict[Buffer, list[list[Copy]]] = defaultdict(list)
        for layer in cache.layers:
            for staging, copies in groupby(layer.streamed(), lambda copy: copy.destination.buffer):
                self._refills[staging].append([copy for copy in copies if copy.num_bytes])
        self._streamed_bytes = sum(copy.num_bytes for layer in cache.layers for copy in layer.streamed())
        compile_kernels(device.target, kernels_of(launches))
        device.build(kernels_of(launches))
        device.load([*cache.buffers, *buffers_of(launches)])
        self._pieces = [(staging, device.prepare([*run])) for staging, run in groupby(launches, self._staging_of)]

    def borrow(self) -> int:
        """Make the plan's scratch usable. Returns the bytes that the next replay and the loan bring over the link."""
        if self._is_lent:
            return self._streamed_bytes
        self._is_lent = True
        for lodging, places, num_bytes in self._loan:
            self._device.copy(lodging, places, num_bytes)
        return self._streamed_bytes + sum(copy.num_bytes for copy in self._loan)

    def repay(self) -> None:
        """Make the other plans usable."""
        for lodging, places, num_bytes in self._loan if self._is_lent else ():
            self._device.copy(places, lodging, num_bytes)
        self._is_lent = False

    def replay(self) -> None:
        assert self._is_lent
        waiting = {staging: deque(refills) for staging, refills in self._refills.items()}

        def refill(staging: Buffer) -> list[Callable[[], None]]:
            return [self._device.copy_aside(*copy) for copy in waiting[staging].popleft()] if waiting[staging] else []

        arriving = {staging: refill(staging) for staging in waiting}
        for staging, replay in self._pieces:
            for follow in arriving[staging] if staging else ():
                follow()
            replay()
            if staging:
                arriving[staging] = refill(staging)

    def _staging_of(self, launch: Launch) -> Buffer | None:
        """The staging buffer that a launch reads."""
        return next((buffer for buffer in buffers_of([launch]) if buffer in self._refills), None)


def _placed(buffers: Iterable[Buffer], region: Buffer, start: int) -> int:
    """Put the buffers side by side in the region. Returns where they end."""
    for buffer in buffers:
        buffer.within = Place(region, start)
        start += room(buffer)
    return start

"""One layer's experts on a GPU that holds only some of them: their buffers, and the launches that move them."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np

from strata.device.device import room
from strata.device.plan import Arguments, Buffer, Copy, Kernel, Launch, Place, bundled
from strata.kernels.sizes import LANES, MAX_TEAMS
from strata.model.ops.linear import Jobs, Matrix, Projection, Stacks
from strata.model.ops.tiling import MAX_WINDOW
from strata.model.ops.workspace import Workspace

# A pass of up to so many rows fetches the experts that it uses. A wider one uses nearly all, and streams them.
MAX_FETCHING_ROWS = 512
# The loads that a lane makes for one expert. Some 200 KB of Flash-Next's are then in flight, twice what fills a PCIe 5
# link. With more, a victim's way back starts later.
_TURNS = 8


class CachedExperts:
    """Each expert is in one place: one of the first `num_resident`, on the card, or a later one in host memory.

    A window first copies its misses to a landing area, so that rows which share one fetch it once. A short chunk reads
    them where they are. The plan that is built on `streaming_work` expects all absent experts in its staging buffers,
    and if the layer `lends` its places, the resident ones too.
    """

    def __init__(
        self, projections: tuple[Projection, Projection], num_experts: int, num_resident: int, counts: Place
    ) -> None:
        self._projections, self._num_experts, self.num_resident = projections, num_experts, num_resident
        self._matrices = [matrix for projection in projections for matrix in projection.matrices]
        self.expert_bytes = sum(matrix.matrix_bytes for matrix in self._matrices)
        self.resident = {matrix: matrix.stack(range(num_resident)) for matrix in self._matrices}
        self.absent = {matrix: matrix.stack(range(num_resident, num_experts)) for matrix in self._matrices}
        for buffer in self.absent.values():
            buffer.in_host = True
        self._num_vectors = -(-num_experts // LANES)
        self._places = Buffer.holding(np.arange(self._num_vectors * LANES, dtype=np.int32))
        self._heats, self._counts = Buffer.holding(np.zeros((self._num_vectors + 1, LANES), np.float32)), counts
        self.streaming_work: Workspace | None = None
        self.landing: Buffer | None = None
        # Where the resident experts wait in host memory while their places are lent.
        self.lodgings: dict[Matrix, Buffer] = {}

    @property
    def device_buffers(self) -> list[Buffer]:
        return [*self.resident.values(), self._places, self._heats]

    def lend(self) -> None:
        self.lodgings = {matrix: Buffer(stack.num_bytes, in_host=True) for matrix, stack in self.resident.items()}

    def stacks(self, work: Workspace, width: int, most_used: int) -> Mapping[Matrix, Stacks]:
        """Where the routed matmuls of that plan find the experts, of which a pass has up to `most_used`."""
        count = self.num_resident
        if work is not self.streaming_work:
            others = self._landing(work, width, most_used) or self.absent
            return {matrix: Stacks(self.resident[matrix], others[matrix], count) for matrix in self._matrices}
        return {
            matrix: Stacks(
                start if self.lodgings else self.resident[matrix], start.at(count * matrix.matrix_bytes), count
            )
            for matrix, start in self._staging(work).items()
        }

    def launches(self, work: Workspace, jobs: Jobs, routed: Arguments, most_used: int) -> Iterator[Launch]:
        """What comes between the routing and the matmuls. `routed` has the router's logits, experts and scores."""
        may_move, landing = work is not self.streaming_work, self._landing(work, jobs.width, most_used)
        moves = work.scratch("expert moves", 4 * (1 + 2 * self._num_experts))
        common: Arguments = dict(moves=moves, num_resident=self.num_resident)
        arguments = dict(common, **routed, rows=work.rows, jobs=jobs.table, num_used=jobs.num_used)
        arguments = dict(arguments, places=self._places, heats=self._heats, counts=self._counts)
        arguments = dict(arguments, may_move=may_move, may_land=bool(landing), num_experts=self._num_experts)
        admit = Kernel.of("expert_cache.admit", num_vectors=self._num_vectors)
        yield work.grouped(admit, 1, max_rows=jobs.width if may_move else MAX_FETCHING_ROWS, **arguments)

        def exchange(matrix: Matrix) -> Launch:
            num_words, remainder = divmod(matrix.matrix_bytes, 4)
            assert not remainder and num_words % LANES == 0
            num_groups = -(-num_words // (_TURNS * MAX_TEAMS * LANES))
            places = dict(resident=self.resident[matrix], in_host=self.absent[matrix], landing=landing.get(matrix))
            sizes = dict(num_words=num_words, num_units=num_groups * MAX_TEAMS)
            return work.grouped(Kernel.of("expert_cache.exchange"), num_groups, **common, **places, **sizes)

        if may_move:
            yield bundled([*map(exchange, self._matrices)])

    def streamed(self) -> Iterator[Copy]:
        """What fills the staging buffers for this layer."""
        assert self.streaming_work
        for matrix, start in self._staging(self.streaming_work).items():
            resident_bytes = self.num_resident * matrix.matrix_bytes
            if self.lodgings:
                yield Copy(start, self.lodgings[matrix].at(0), resident_bytes)
            absent_bytes = self._num_experts * matrix.matrix_bytes - resident_bytes
            yield Copy(start.at(resident_bytes), self.absent[matrix].at(0), absent_bytes)

    def _landing(self, work: Workspace, width: int, count: int) -> Mapping[Matrix, Place]:
        if width > MAX_WINDOW:
            return {}
        places = _side_by_side(work, "landed experts", self._matrices, count)
        self.landing = places[self._matrices[0]].buffer
        return places

    def _staging(self, work: Workspace) -> Mapping[Matrix, Place]:
        """A buffer for each projection, so that one is refilled while the other is read."""
        first, second = (
            _side_by_side(work, f"staged experts {index}", projection.matrices, self._num_experts)
            for index, projection in enumerate(self._projections)
        )
        return first | second


def _side_by_side(work: Workspace, name: str, matrices: list[Matrix], count: int) -> dict[Matrix, Place]:
    """Room for a stack of `count` of each matrix."""
    *starts, num_bytes = accumulate((room(matrix.stack(range(count))) for matrix in matrices), initial=0)
    buffer = work.scratch(name, num_bytes)
    return {matrix: buffer.at(start) for matrix, start in zip(matrices, starts, strict=True)}

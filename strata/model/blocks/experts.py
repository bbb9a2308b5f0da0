"""The mixture-of-experts block. Routing never leaves the device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from strata.device.plan import Arguments, Buffer, Kernel, Launch, in_role
from strata.kernels.sizes import JOB_SIZE, JOB_WORDS, LANES
from strata.model.blocks.cached_experts import CachedExperts
from strata.model.blocks.dense import Front
from strata.model.ops.linear import Jobs, Matrix, Projection
from strata.model.ops.variants import job_size
from strata.model.ops.workspace import Workspace

# The roles of launches.
ROUTED, COMBINE = "routed experts", "combine experts"
# A GPU sorts a chunk in parts of about this size.
_PART_ASSIGNMENTS = 1024


@dataclass
class Experts:
    """result = the softmax-weighted sum of a row's `num_used` best experts, + sigmoid(gate) * the shared one.

    `front` gives the router's logits. With a `shared_down`, it goes on: [logits ; gate ; shared gate ; shared up].
    Unless it is given a `cache`, every expert is resident. In a draft layer only the last row of each of
    `drafted_slots` needs a result. The others then share that row's experts, which costs no further reads.
    """

    front: Front
    gate_up: Projection
    down: Projection
    shared_down: Projection | None
    num_experts: int
    num_used: int
    cache: CachedExperts | None = None
    drafted_slots: int = 0

    @property
    def matrices(self) -> list[Matrix]:
        """Those with one for each expert."""
        return [*self.down.matrices, *self.gate_up.matrices]

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        front, count = self.front.projection, width * self.num_used
        yield from self.front.launches(work, width, self.gate_up)
        logits, stride, jobs = work.products(front, width), front.num_outputs, self._jobs(work, width)
        experts, scores = work.scratch("experts", 4 * (count + LANES)), work.scratch("scores", 4 * count)
        inner = work.products(self.gate_up, count, "expert inner")
        outputs, shared, gates = work.products(self.down, count, "expert out"), None, None

        num_vectors = -(-self.num_experts // LANES)
        route = Kernel.of("experts.route", num_vectors=num_vectors, by_last_row=self.drafted_slots > 0)
        routing: Arguments = dict(rows=work.rows, experts=experts, jobs=jobs.table, order=jobs.order)
        routing = dict(routing, num_experts=self.num_experts, num_used=self.num_used)
        first = [work.grouped(route, width, logits=logits, scores=scores, stride=stride, **routing)]
        second = [*work.encode("swiglu", count, inner, self.gate_up.num_outputs, self.down, rows=jobs.table)]
        # The shared expert's steps go beside the routed ones'.
        if down := self.shared_down:
            shared, gates = work.products(down, width, "shared out"), logits.at(4 * front.start_of(1))
            first += work.encode("swiglu", width, logits.at(4 * front.start_of(2)), stride, down, name="shared input")
            second += work.multiply_each(down, width, shared, "shared input")
        yield from work.together(width, first)
        if jobs.size > 1:
            yield from self._sort(work, jobs, experts)
        if self.cache:
            routed: Arguments = dict(logits=logits, experts=experts, scores=scores)
            yield from self.cache.launches(work, jobs, routed, self.most_used(width))
        yield from in_role(ROUTED, work.together(width, work.multiply_routed(self.gate_up, jobs, inner, by_row=True)))
        yield from work.together(width, second)
        yield from in_role(ROUTED, work.multiply_routed(self.down, jobs, outputs, by_row=False))

        result, length = self.front.result(work, width), self.down.num_outputs
        combine = Kernel.of("experts.combine", num_used=self.num_used, has_shared=self.shared_down is not None)
        arguments: Arguments = dict(outputs=outputs, scores=scores, shared_outputs=shared, shared_gates=gates)
        arguments = dict(arguments, gate_stride=stride, rows=work.rows, result=result, accumulate=result == work.hidden)
        launch = work.stepped(combine, width, length, hidden_size=length, step=work.step, **arguments)
        yield replace(launch, role=COMBINE)

    def most_used(self, width: int) -> int:
        """The most experts that a pass can use."""
        return min(min(width, self.drafted_slots or width) * self.num_used, self.num_experts)

    def _sort(self, work: Workspace, jobs: Jobs, experts: Buffer) -> Iterator[Launch]:
        num_parts = min(-(-jobs.width * self.num_used // _PART_ASSIGNMENTS), LANES) if work.target.is_gpu else 1
        counts, num_teams = work.scratch("expert counts", 8 * LANES * self.num_experts), self.num_experts * num_parts
        arguments: Arguments = dict(rows=work.rows, experts=experts, counts=counts, num_parts=num_parts)
        arguments = dict(arguments, num_experts=self.num_experts, num_used=self.num_used)
        yield work.independent(Kernel.of("experts.count"), num_teams, **arguments)
        arguments = dict(arguments, jobs=jobs.table, order=jobs.order, job_size=jobs.size)
        yield work.independent(Kernel.of("experts.sort"), num_teams, **arguments)

    def _jobs(self, work: Workspace, width: int) -> Jobs:
        count, size = width * self.num_used, job_size(work.target, self.gate_up.encodings + self.down.encodings, width)
        num_jobs = count // size + min(self.num_experts, count) if size > 1 else count
        table = work.scratch("jobs", 4 * (JOB_SIZE + JOB_WORDS * max(num_jobs, count)))
        order = work.scratch("job order", 4 * count)
        stacks = self.cache.stacks(work, width, self.most_used(width)) if self.cache else {}
        return Jobs(table, order, width, self.num_used, size, num_jobs, stacks)

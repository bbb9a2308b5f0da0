"""The mixture-of-experts block. Every expert is resident, and routing never leaves the device."""

from collections.abc import Iterator
from dataclasses import dataclass

from strata.device.plan import Kernel, Launch
from strata.kernels.sizes import BLOCK, JOB_WORDS, LANES
from strata.model.blocks import Front
from strata.model.projection import Jobs, Projection, job_size
from strata.model.workspace import Workspace


@dataclass(frozen=True)
class Experts:
    """result = the softmax-weighted sum of a row's `num_used` best experts, + sigmoid(gate) * the shared one.

    `front` gives the router's logits. With a `shared_down`, it goes on: [logits ; gate ; shared gate ; shared up].
    """

    front: Front
    gate_up: Projection
    down: Projection
    shared_down: Projection | None
    num_experts: int
    num_used: int

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        front, count = self.front.projection, width * self.num_used
        yield from self.front.launches(work, width, self.gate_up)
        logits, stride = work.products(front, width), front.num_outputs

        experts, scores = work.scratch("experts", 4 * count), work.scratch("scores", 4 * count)
        size = job_size(work.target, self.gate_up.encodings + self.down.encodings, width)
        jobs = Jobs(work.scratch("jobs", 4 * (1 + JOB_WORDS * count)), width, self.num_used, size)
        route, sort = Kernel.of("experts.route"), Kernel.of("experts.sort")
        yield work.independent(
            route, width, work.rows, logits, experts, scores, stride, self.num_experts, self.num_used
        )
        yield work.independent(sort, -(-self.num_experts // LANES), work.rows, experts, jobs.table, self.num_used, size)

        inner, outputs = (
            work.products(self.gate_up, count, "expert inner"),
            work.products(self.down, count, "expert out"),
        )
        yield from work.multiply_routed(self.gate_up, jobs, inner, by_row=True)
        yield from work.encode("swiglu", count, inner, self.gate_up.num_outputs, self.down, rows=jobs.table)
        yield from work.multiply_routed(self.down, jobs, outputs, by_row=False)

        shared = gates = logits
        if self.shared_down:
            shared, gates = work.products(self.shared_down, width, "shared out"), logits.at(4 * front.start_of(1))
            yield from work.encode("swiglu", width, logits.at(4 * front.start_of(2)), stride, self.shared_down)
            yield from work.multiply(self.shared_down, width, shared)
        result = self.front.result(work, width)
        yield work.stepped(
            Kernel.of("experts.combine", has_shared=self.shared_down is not None),
            *(width, self.down.num_outputs, work.rows, outputs, scores, shared, gates, result),
            *(stride, self.num_used, self.down.num_outputs // BLOCK, work.step, int(result == work.hidden)),
        )

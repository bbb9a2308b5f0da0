"""The mixture-of-experts block. Every expert is resident, and routing never leaves the device."""

from collections.abc import Iterator
from dataclasses import dataclass

from strata.device.plan import Kernel, Launch
from strata.kernels.sizes import BLOCK, JOB_WORDS, LANES
from strata.model.blocks import NormedProjection, swiglu
from strata.model.projection import Jobs, Projection, job_size
from strata.model.workspace import Workspace


@dataclass(frozen=True)
class Experts:
    """hidden += the softmax-weighted sum of a row's `num_used` best experts, + sigmoid(gate) * the shared one.

    `front` gives the router's logits. With a `shared_down`, it goes on: [logits ; gate ; shared gate ; shared up].
    """

    front: NormedProjection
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
        yield from swiglu(work, jobs.table, count, inner, self.gate_up.num_outputs, self.down)
        yield from work.multiply_routed(self.down, jobs, outputs, by_row=False)

        shared = gates = logits
        if self.shared_down:
            shared, gates = work.products(self.shared_down, width, "shared out"), logits.at(4 * front.start_of(1))
            yield from swiglu(work, work.rows, width, logits.at(4 * front.start_of(2)), stride, self.shared_down)
            yield from work.multiply(self.shared_down, width, shared)
        yield work.stepped(
            Kernel.of("experts.combine", has_shared=self.shared_down is not None),
            *(width, work.row_width, work.rows, outputs, scores, shared, gates, work.hidden),
            *(stride, self.num_used, -(-work.row_width // BLOCK), work.step),
        )

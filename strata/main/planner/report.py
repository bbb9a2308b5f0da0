"""A plan as lines of text, and as data."""

from dataclasses import asdict
from typing import Any

from strata.main.planner.plan import Plan, size

_TITLES = "Layers", "Where", "Device", "Memory", "Of", "Weights", "State", "Scratch", "Row", "Link"
_NUM_WORDS = 3


def plan_lines(plan: Plan) -> list[str]:
    cluster, speed = plan.cluster, plan.speed
    rows: list[tuple[str, ...]] = [_TITLES]
    for stage in plan.stages:
        site, memory = stage.site, stage.memory
        sizes = memory.device_bytes, site.free_bytes, memory.weights_bytes, memory.state_bytes, memory.scratch_bytes
        times = _time(stage.row_s), _time(stage.hop_s) if site.hop else ""
        rows.append((f"[{stage.begin}, {stage.end})", site.label, site.device, *map(size, sizes), *times))
    head = "head", "main process", cluster.head.device, size(cluster.head_bytes), size(cluster.head.free_bytes)
    rows.append((*head, "", "", "", _time(plan.head_s), ""))
    lines = _table(rows)
    lines += [
        f"Layers [{stage.begin}, {stage.end}) also keep {size(stage.memory.host_bytes)} in host memory."
        for stage in plan.stages
        if stage.memory.host_bytes
    ]
    if any(stage.site.need == "if short" for stage in plan.stages):
        lines.append("The other devices cannot hold every layer, so the CPU takes the first ones.")
    num_slots = cluster.head.options.num_slots
    batch = f", {speed.batch_tok_s:,.1f} for {num_slots} together" if num_slots > 1 else ""
    lines.append(
        f"Predicted tokens a second, without drafts: {speed.decode_tok_s:,.1f} for one stream{batch}, "
        f"{speed.prompt_tok_s:,.0f} for a prompt."
    )
    return lines


def plan_data(plan: Plan) -> dict[str, Any]:
    stages = [
        {
            "begin": stage.begin,
            "end": stage.end,
            "where": stage.site.label,
            "device": stage.site.device,
            "memory_bytes": stage.memory.device_bytes,
            "free_bytes": stage.site.free_bytes,
            **asdict(stage.memory),
            "row_s": stage.row_s,
            "link_s": stage.hop_s,
        }
        for stage in plan.stages
    ]
    head = {"device": plan.cluster.head.device, "memory_bytes": plan.cluster.head_bytes, "row_s": plan.head_s}
    return {"stages": stages, "head": head, **asdict(plan.speed)}


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    """Words keep to the left, and figures to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if index < _NUM_WORDS else '>'}{width}" for index, width in enumerate(widths)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]

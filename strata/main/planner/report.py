"""A plan as lines of text, and as data."""

from dataclasses import asdict
from typing import Any

from strata.errors import printable, size
from strata.main.planner.plan import Plan

_TITLES = "Layers", "Where", "Device", "Memory", "Of", "Weights", "State", "Scratch", "Row", "Link"
_NUM_WORDS = 3


def plan_lines(plan: Plan) -> list[str]:
    """A table of the stages, and the sizes and speeds."""
    rows: list[tuple[str, ...]] = [_TITLES]
    for stage in plan.stages:
        site, memory = stage.site, stage.memory
        sizes = memory.device_bytes, stage.room_bytes, memory.weights_bytes, memory.state_bytes, memory.scratch_bytes
        times = _time(stage.row_s), _time(stage.hop_s) if site.hop else ""
        rows.append((f"[{stage.begin}, {stage.end})", site.label, site.device, *map(size, sizes), *times))
    head = "head", "main process", plan.head.device, size(plan.head_bytes), size(plan.head.free_bytes)
    rows.append((*head, "", "", "", _time(plan.head_s), ""))
    lines = _table(rows) + size_lines(plan)
    if speed := plan.speed:
        batch = f", {speed.batch_tok_s:,.1f} for all slots together" if speed.num_streams > 1 else ""
        lines.append(
            f"Predicted tokens a second, without drafts: {speed.decode_tok_s:,.1f} for one stream{batch}, "
            f"{speed.prompt_tok_s:,.0f} for a prompt."
        )
    return lines


def size_lines(plan: Plan) -> list[str]:
    """What was chosen beside the split."""
    config, trained = plan.config, plan.model.geometry.context_length
    limit = "all that the model was trained for" if config.max_context == trained else f"of the model's {trained:,}"
    kinds = [f"the MTP layer in {printable(source)}"] if (source := _draft_source(plan)) else []
    kinds += ["lookups"] * bool(plan.drafting.max_lookup_drafts)
    lines = [
        f"context: {config.max_context:,} tokens, {limit}; prompts in chunks of {config.max_rows:,}",
        f"slots: {config.num_slots}, sharing {config.max_context + config.usable_cache_tokens:,} tokens of "
        f"{config.kv_type} KV cache with a prefix cache of {config.num_checkpoints} checkpoints",
        f"drafts: {' and '.join(kinds) or 'none'}",
    ]
    if vision := plan.vision:
        tokens = f"{vision.reader.min_tokens:,} to {vision.reader.max_tokens:,} tokens each"
        lines.append(f"images: {tokens}, through {printable(vision.tower.file.source)} ({size(vision.memory_bytes)})")
    for stage in plan.stages:
        if stage.memory.cached_experts >= 0:
            lines.append(
                f"expert cache: layers [{stage.begin}, {stage.end}) keep {stage.memory.cached_experts:,} experts each "
                f"on {stage.site.device}, for a predicted hit rate of {1 - stage.miss_rate:.0%}"
            )
        if in_host := stage.memory.host_bytes + stage.over_bytes:
            lines.append(f"Layers [{stage.begin}, {stage.end}) also keep {size(in_host)} in host memory.")
    if any(stage.site.need == "if short" for stage in plan.stages) and any(not s.site.layers for s in plan.stages[1:]):
        lines.append(f"The other devices cannot hold every layer, so {plan.stages[0].site.name} takes the first ones.")
    return lines


def _draft_source(plan: Plan) -> str | None:
    return plan.model.file.source if plan.drafting.mtp is True else str(plan.drafting.mtp or "") or None


def plan_data(plan: Plan) -> dict[str, Any]:
    stages = [
        {
            "begin": stage.begin,
            "end": stage.end,
            "where": stage.site.label,
            "device": stage.site.device,
            "memory_bytes": stage.memory.device_bytes,
            "free_bytes": stage.room_bytes,
            **asdict(stage.memory),
            "expert_hit_rate": 1 - stage.miss_rate,
            "row_s": stage.row_s,
            "link_s": stage.hop_s,
        }
        for stage in plan.stages
    ]
    head = {"device": plan.head.device, "memory_bytes": plan.head_bytes, "row_s": plan.head_s}
    config, speed = plan.config, asdict(plan.speed) if plan.speed else {}
    sizes = {
        name: getattr(config, name) for name in ("max_context", "num_slots", "prefill", "kv_type", "num_checkpoints")
    }
    sizes |= {"cache_tokens": config.usable_cache_tokens, "draft_layer": _draft_source(plan)}
    sizes |= {"vision_tower": plan.vision.tower.file.source if plan.vision else None}
    return {"stages": stages, "head": head, **sizes, **speed}


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    """Words keep to the left, and figures to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if index < _NUM_WORDS else '>'}{width}" for index, width in enumerate(widths)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]

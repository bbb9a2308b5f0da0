"""The published measurements: the arguments of `strata bench` for each, and the figures to take from its JSON."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

CUT = "flash-next,layers=8,experts=128,table_rows=65536"
_HEAD, _LAYER_SHAPES = "248320x2560", "10240x2560,2560x6144"
_K_TYPES = "Q4_K,Q5_K,Q6_K,IQ4_XS"
_ONE, _TWO, _NONE = (f"strata, {count} loopback worker(s)" for count in (1, 2, 0))
_ATTENTION_AIMS = {
    "2 slots x 2 rows": {1024: 30, 16384: 50, 65536: 80},
    "draft layer, 32K window": {1024: 15, 65536: 60},
}


@dataclass(frozen=True)
class Figure:
    """`values` has one entry for each round. The `aim` is a floor, or with `is_cost` a ceiling."""

    name: str
    values: list[float]
    unit: str
    aim: float | None = None
    is_cost: bool = False


@dataclass(frozen=True)
class Measurement:
    """`model` is a synthetic one's recipe, or None for the default model. A peer reads it from a file."""

    model: str | None
    arguments: str
    figures: Callable[[Any], Iterator[Figure]]
    has_peer: bool = False


def cpu_suite() -> list[Measurement]:
    return [
        Measurement(CUT, "", partial(_model, "Flash-Next cut", 1.15, 1.5), has_peer=True),
        Measurement("llama-1b", "--also-workers 2,0", partial(_model, "1 B, Q4_K", 1.15, 1.5), has_peer=True),
        Measurement(None, "", partial(_model, "SmolLM2", 1.0, 1.0), has_peer=True),
        Measurement(CUT, "--passes 64 --columns 1,4", partial(_window_cost, 2.0)),
    ]


def gpu_suite(num_experts: int) -> list[Measurement]:
    """A card too small for all 512 experts gets fewer. A token reads the same bytes with any number."""
    flash = f"flash-next,experts={num_experts}"
    kernels = "--kernels --columns 1,2,6 --types"
    return [
        Measurement(None, f"{kernels} {_K_TYPES} --shapes {_HEAD}", partial(_kernels, 85, 60)),
        Measurement(None, f"{kernels} {_K_TYPES},BF16 --shapes {_LAYER_SHAPES}", partial(_kernels, 65, 45)),
        Measurement(None, "--attention", _attention),
        Measurement(flash, "--passes 1024,65536 --columns 1,4 --prefill 2048", _passes),
        Measurement(flash, "-p 4096 --prefill 2048 --max-context 8192", _whole),
    ]


def _model(name: str, decode_aim: float, prompt_aim: float, rounds: Any) -> Iterator[Figure]:
    rpc = next((contender for contender in rounds if "RPC" in contender), None)
    for work, aim in (("decode", decode_aim), ("prompt", prompt_aim)):
        speeds = {contender: [speed[f"{work}_tok_s"] for speed in results] for contender, results in rounds.items()}
        yield from (Figure(f"{name}, {work}: {contender}", values, "tokens/s") for contender, values in speeds.items())
        ratios = [(_ONE, "llama.cpp", "one worker against llama.cpp", aim), (_TWO, rpc, "two workers against RPC", 1.3)]
        ratios += [(_TWO, _NONE, "two workers against none", 0.9)] * (work == "decode")
        for ours, theirs, label, floor in ratios:
            if ours in speeds and theirs in speeds:
                pairs = zip(speeds[ours], speeds[theirs], strict=True)
                yield Figure(f"{name}, {work}: {label}", [a / b for a, b in pairs], "x", floor)


def _kernels(narrow_aim: float, wide_aim: float, result: Any) -> Iterator[Figure]:
    for timing in result["kernels"]:
        (num_rows, length), columns = timing["shape"], timing["columns"]
        name = f"{timing['weight_type']}, {num_rows:,} x {length:,}, {columns} column(s)"
        yield _share(name, timing["rounds_gb_s"], result, narrow_aim if columns <= 2 else wide_aim)


def _attention(result: Any) -> Iterator[Figure]:
    for timing in result["attention"]:
        if aim := _ATTENTION_AIMS.get(timing["case"], {}).get(timing["context"]):
            yield Figure(f"Attention, {timing['case']}, at {timing['context']:,}", timing["rounds_us"], "us", aim, True)


def _passes(result: Any) -> Iterator[Figure]:
    row, window, far_row, _ = result["passes"]
    yield Figure("One row, with the head", _total_ms(row), "ms")
    yield _share("One row, with the head", row["gb_s"]["whole"], result, 50)
    yield _share("Routed experts, 4 rows", window["gb_s"]["experts"], result, 45)
    yield _share("A hyper-connection read", row["gb_s"]["hyper"], result, 45)
    yield Figure("Launches a layer", [row["launches_per_layer"]], "", 16, True)
    yield Figure("One row at 64K of context against 1K, speed", _ratios(row, far_row), "x", 0.8)
    yield from _window_cost(1.9, result)


def _window_cost(aim: float, result: Any) -> Iterator[Figure]:
    row, window, *_ = result["passes"]
    yield Figure("Four rows against one, cost", _ratios(window, row), "x", aim, True)


def _whole(rounds: Any) -> Iterator[Figure]:
    yield Figure(
        "Prompt of 4,096, through a worker", [speed["prompt_tok_s"] for speed in rounds[_ONE]], "tokens/s", 6000
    )
    yield Figure("Decode, through a worker", [speed["decode_tok_s"] for speed in rounds[_ONE]], "tokens/s")


def _share(name: str, gb_s: list[float], result: Any, aim: float) -> Figure:
    return Figure(name, [100 * speed / result["copy_gb_s"] for speed in gb_s], "% of copy", aim)


def _total_ms(timing: Any) -> list[float]:
    return [layers + head for layers, head in zip(timing["layers_ms"], timing["head_ms"], strict=True)]


def _ratios(timing: Any, other: Any) -> list[float]:
    return [a / b for a, b in zip(_total_ms(timing), _total_ms(other), strict=True)]

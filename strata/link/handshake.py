"""Whether a worker suits a main process, and whether a chain of workers covers the model."""

from collections.abc import Sequence
from itertools import pairwise

from strata.errors import StrataError
from strata.link.address import Address
from strata.link.batch import StageInfo

_MODEL_FIELDS = {
    "architecture": "architecture",
    "num_layers": "layer count",
    "row_width": "row width",
    "model_fingerprint": "fingerprint",
}


def check_worker(worker: StageInfo, main: StageInfo) -> None:
    """Raise one StrataError that names every way in which the worker falls short of the main process's needs."""
    problems = []
    differences = [
        f"{label} {getattr(worker, name)} against {getattr(main, name)}"
        for name, label in _MODEL_FIELDS.items()
        if getattr(worker, name) != getattr(main, name)
    ]
    if differences:
        problems.append(
            f"the worker's model, {worker.model_name}, is not the main process's, {main.model_name}: "
            f"{', '.join(differences)}. Give both the same model file."
        )
    if worker.kv_type != main.kv_type:
        problems.append(
            f"the worker has --kv {worker.kv_type} and the main process --kv {main.kv_type}. Give both the same."
        )
    for flag, offered, needed in (
        ("--max-context", worker.max_context, main.max_context),
        ("--batch", worker.num_slots, main.num_slots),
    ):
        if offered < needed:
            problems.append(
                f"the worker has {flag} {offered} and the main process {flag} {needed}. "
                "Raise the worker's, or lower the main process's."
            )
    if not worker.begin < worker.end <= worker.num_layers:
        problems.append(
            f"the worker's {_layers(worker)} are no part of a model of {worker.num_layers}. "
            "Correct its --stage-begin and --stage-end."
        )
    if problems:
        raise StrataError(" Also, ".join(problems))


def split_ranges(layer_split: Sequence[int], num_workers: int, num_layers: int) -> list[tuple[int, int]]:
    """Each worker's half-open range under --layer-split.

    The split lists where each worker begins. The first worker's entry may be left out when it is 0.
    """
    flag = f"--layer-split {','.join(map(str, layer_split))}"
    if len(layer_split) not in (num_workers - 1, num_workers):
        raise StrataError(
            f"{flag} does not suit {num_workers} worker(s). List the layer at which each worker begins; "
            "the first may be left out if it is 0."
        )
    begins = [0, *layer_split][-num_workers:]
    ranges = list(pairwise([*begins, num_layers]))
    if not all(0 <= begin < end for begin, end in ranges):
        raise StrataError(f"{flag} leaves a worker no layers. Give rising numbers below the model's {num_layers}.")
    return ranges


def check_chain(workers: Sequence[tuple[Address, StageInfo]], ranges: Sequence[tuple[int, int]] | None = None) -> None:
    """Raise StrataError unless the workers run, in order and once each, every layer from the first one's to the last.

    `ranges` is what --layer-split asks of them, if it was given.
    """
    if any(second.begin < first.begin for (_, first), (_, second) in pairwise(workers)):
        found = ", then ".join(f"{address} has {_layers(info)}" for address, info in workers)
        order = ",".join(str(address) for address, _ in sorted(workers, key=lambda worker: worker[1].begin))
        raise StrataError(f"the workers are in the wrong order: {found}. Use --remote-stage {order}.")
    for (address, info), (begin, end) in zip(workers, ranges or (), strict=False):
        if (info.begin, info.end) != (begin, end):
            raise StrataError(
                f"worker {address} has {_layers(info)}, but --layer-split gives it [{begin}, {end}). "
                f"Start it with --stage-begin {begin} --stage-end {end}, or change --layer-split."
            )
    for (first_address, first), (second_address, second) in pairwise(workers):
        both = f"worker {first_address} has {_layers(first)} and worker {second_address} has {_layers(second)}"
        if first.end < second.begin:
            raise StrataError(
                f"{both}, which leaves a gap at [{first.end}, {second.begin}). "
                f"Start the second with --stage-begin {first.end}, or add the missing worker to --remote-stage."
            )
        if first.end > second.begin:
            raise StrataError(
                f"{both}, which overlap at [{second.begin}, {min(first.end, second.end)}). "
                "Make the first one's --stage-end the second one's --stage-begin."
            )
    address, last = workers[-1]
    if last.end < last.num_layers:
        raise StrataError(
            f"the last worker, {address}, has {_layers(last)} and stops short of the model's {last.num_layers}. "
            f"Start it with --stage-end {last.num_layers}, or add a worker for the rest to --remote-stage."
        )


def _layers(info: StageInfo) -> str:
    return f"layers [{info.begin}, {info.end})"

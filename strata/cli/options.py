"""The arguments that several commands share."""

from dataclasses import dataclass
from typing import Any

from strata.main.decoding import DecodingOptions
from strata.main.drafting import DraftOptions
from strata.main.engine import Engine
from strata.main.placement import Placement, check_fit
from strata.main.tokenizer import Tokenizer
from strata.model.hub.locate import DEFAULT_MODEL
from strata.model.model import Model, open_model
from strata.options import group, list_of, option, switch, whole
from strata.worker.disk.options import DiskOptions
from strata.worker.options import model_operand


@dataclass(frozen=True, kw_only=True)
class ModelArguments:
    """A model, and what decides its plan."""

    model: str | None = model_operand(None, f" ({DEFAULT_MODEL})")
    placement: Placement = group(Placement)
    drafting: DraftOptions = group(DraftOptions)

    def open_model(self, *, reads_text: bool = False) -> Model:
        """One on the hub is not downloaded unless it fits, and has a tokenizer if the command `reads_text`."""

        def check(preview: Model) -> None:
            if reads_text:
                Tokenizer(preview.file.metadata)
            check_fit(preview, self.placement, self.drafting)

        return open_model(self.model, check=check)

    def context_limit(self, model: Model) -> int:
        """The longest context that the plan could have, for refusing a prompt before anything is loaded."""
        return self.placement.stage.full_context(model.geometry.context_length)


@dataclass(frozen=True, kw_only=True)
class EngineArguments(ModelArguments):
    decoding: DecodingOptions = group(DecodingOptions)
    disk: DiskOptions = group(DiskOptions)

    def open_engine(self, model: Model) -> Engine:
        return Engine(model, self.placement, self.decoding, self.drafting, self.disk)


def json_switch() -> Any:
    return switch("--json", "print the result as JSON")


def types_option(help: str) -> Any:
    return option((), "--types", "TYPE,...", list_of(str.upper), help)


def shapes_option(default: tuple[tuple[int, int], ...], help: str) -> Any:
    def shape(text: str) -> tuple[int, int]:
        rows, _, length = text.partition("x")
        return whole(1, 2**21)(rows), whole(1, 2**18)(length)

    help += "".join(f" ({rows}x{length})" for rows, length in default)
    return option(default, "--shapes", "ROWSxLENGTH,...", list_of(shape), help)

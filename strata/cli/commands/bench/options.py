"""The arguments that several benchmarks share."""

from dataclasses import dataclass
from typing import Any

from strata.cli.options import EngineArguments, json_switch
from strata.errors import StrataError
from strata.main.engine import Engine
from strata.measure.bench.model import Workload
from strata.options import list_of, option, real, whole


@dataclass(frozen=True, kw_only=True)
class RoundArguments:
    repeats: int = option(5, "-r --repeats", "N", whole(1), "rounds; the median is reported")
    json: bool = json_switch()


@dataclass(frozen=True, kw_only=True)
class JobArguments(EngineArguments, RoundArguments):
    prompt_tokens: int = option(512, "-p --prompt-tokens", "N", whole(1), "the prompt's length")
    decode_tokens: int = option(256, "-n --decode-tokens", "N", whole(1), "tokens to decode")

    @property
    def job(self) -> Workload:
        return Workload(self.prompt_tokens, self.decode_tokens)

    def open_engine_for(self, context: int) -> Engine:
        model = self.open_model()
        check_context(context, self.context_limit(model))
        return self.open_engine(model)


def check_context(needed: int, limit: int) -> None:
    if needed > limit:
        raise StrataError(
            f"The benchmark needs a context of {needed}, not {limit}. "
            "Raise --max-context, up to the model's trained length, or lower -p or -n."
        )


def acceptance_option() -> Any:
    help = "for random weights: script how often a draft is right, given that the one before it was"
    return option((), "--acceptance", "P,...", list_of(real(0, 1)), help)

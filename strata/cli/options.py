"""From parsed arguments to the model and the frozen options that the rest of Strata takes."""

import inspect
from argparse import Namespace
from typing import TypeVar

from strata.link.options import LinkOptions
from strata.main.placement import Placement
from strata.measure.synth import SYNTH_PREFIX, synthetic_model
from strata.model.architectures import Model
from strata.model.gguf_reader import open_gguf
from strata.model.hub import DEFAULT_MODEL, locate_model
from strata.worker.stage import StageOptions

_Options = TypeVar("_Options")


def open_model(name: str | None, whole: bool = True) -> Model:
    """Unless `whole`, the file may be a slice, or lack shards."""
    name = DEFAULT_MODEL if name is None else name
    return Model(synthetic_model(name) if name.startswith(SYNTH_PREFIX) else open_gguf(locate_model(name), whole))


def from_flags(kind: type[_Options], arguments: Namespace) -> _Options:
    """Options whose fields are named as the flags' destinations. A flag that is absent or None leaves the default."""
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    return kind(**{name: given[name] for name in inspect.signature(kind).parameters if name in given})


def placement(arguments: Namespace) -> Placement:
    return Placement(
        device=arguments.device,
        main_device=arguments.main_device,
        num_local_workers=arguments.local_workers,
        remote_stages=arguments.remote_stage,
        layer_split=arguments.layer_split,
        stage=from_flags(StageOptions, arguments),
        link=from_flags(LinkOptions, arguments),
    )

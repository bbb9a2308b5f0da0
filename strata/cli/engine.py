"""From parsed arguments to a loaded engine."""

from argparse import Namespace

from strata.cli.options import from_flags, placement
from strata.main.decoding import DecodingOptions
from strata.main.drafting import DraftOptions
from strata.main.engine import Engine
from strata.model.architectures import Model


def open_engine(arguments: Namespace, model: Model) -> Engine:
    options = from_flags(DecodingOptions, arguments), from_flags(DraftOptions, arguments)
    return Engine(model, placement(arguments), *options)

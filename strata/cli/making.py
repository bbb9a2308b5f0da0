"""`strata convert` and `strata synth`. Each prints the path of the file that it made."""

from argparse import Namespace
from pathlib import Path

from strata.measure.synth import synthetic_model, write_gguf
from strata.model.checkpoint import folder_title
from strata.model.convert import convert
from strata.model.hub import DEFAULT_MODEL, locate_folder


def convert_folder(arguments: Namespace) -> None:
    folder = locate_folder(DEFAULT_MODEL if arguments.model is None else arguments.model)
    out = arguments.out or Path(f"{folder_title(folder)}-{arguments.type}.gguf")
    convert(folder, out, arguments.type)
    print(out)


def synthesize(arguments: Namespace) -> None:
    write_gguf(synthetic_model(arguments.spec), arguments.out)
    print(arguments.out)

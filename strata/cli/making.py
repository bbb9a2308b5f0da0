"""`strata convert` and `strata synth`. Each prints the path of the file that it made."""

from argparse import Namespace
from pathlib import Path

from strata.measure.synth import synthetic_model, write_gguf, write_with_sparse_table
from strata.model.checkpoint import folder_title
from strata.model.convert import convert
from strata.model.hub import DEFAULT_MODEL, locate_folder


def convert_folder(arguments: Namespace) -> None:
    folder = locate_folder(DEFAULT_MODEL if arguments.model is None else arguments.model)
    out = arguments.out or Path(f"{folder_title(folder)}-{arguments.type}.gguf")
    convert(folder, out, arguments.type)
    print(out)


def synthesize(arguments: Namespace) -> None:
    model = synthetic_model(arguments.spec)
    if arguments.sparse_table:
        print(write_with_sparse_table(model, arguments.out))
    else:
        write_gguf(model, arguments.out)
        print(arguments.out)

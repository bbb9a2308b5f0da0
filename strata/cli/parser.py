"""Every command, and the module that runs it."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from strata.cli.config import parse_with_config, read_config
from strata.cli.flags import bench, certs, compiling, doctor, making, planning, run, scoring, serve, slicing, worker
from strata.errors import StrataError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StrataError(f"{message}. See `{self.prog} --help`.")


_COMMANDS = (
    ("run", "run:run", run.add_run, "answer a prompt, or chat"),
    ("serve", "serve:serve", serve.add_serve, "serve chat apps and coding agents over HTTP"),
    ("worker", "worker:work", worker.add_worker, "serve a range of layers to a main process"),
    ("certs", "certs:make", certs.add_certs, "make the certificates of a cluster"),
    ("plan", "planning:plan", planning.add_plan, "choose which layers go on which device"),
    ("doctor", "doctor:examine", doctor.add_doctor, "check the devices, their kernels and the links"),
    ("slice", "slicing:write_slice", slicing.add_slice, "write a GGUF file of one worker's layers"),
    ("logpos", "scoring:logpos", scoring.add_logpos, "dump the log-probabilities at each position of a text"),
    ("kl", "scoring:compare", scoring.add_kl, "compare two dumps"),
    ("convert", "making:convert_folder", making.add_convert, "make a GGUF file of a Hugging Face model"),
    ("synth", "making:synthesize", making.add_synth, "make a GGUF file of a random model"),
    ("compile", "compiling:compile_ahead", compiling.add_compile, "build a model's kernels ahead of time"),
    ("bench", "bench:bench", bench.add_bench, "measure decoding, prompt reading or single kernels"),
)


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """The result carries `handler`, the "module:function" under `strata.cli` that runs the command."""
    parser = _Parser(prog="strata", description="Run a GGUF model across several GPUs and machines.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    commands = {}
    for name, handler, add_options, summary in _COMMANDS:
        # An abbreviation that works today would break when a later release adds an option.
        description = f"{summary[0].upper()}{summary[1:]}."
        commands[name] = subparsers.add_parser(name, help=summary, description=description, allow_abbrev=False)
        commands[name].set_defaults(handler=handler)
        _add_config(commands[name])
        add_options(commands[name])

    name, *words = argv or [""]
    if name not in commands:
        return parser.parse_args(argv)
    finder = _Parser(prog=commands[name].prog, add_help=False, allow_abbrev=False)
    _add_config(finder)
    path = finder.parse_known_args(words)[0].config
    if path is None:
        return commands[name].parse_args(words)
    return parse_with_config(commands[name], words, read_config(path, commands, name), path)


def _add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of options; flags win over it")

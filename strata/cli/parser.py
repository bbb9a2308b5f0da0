"""Every command, and the module that runs it."""

import argparse
from typing import NoReturn

from strata.cli.flags import bench, certs, compiling, making, run, scoring, serve, worker
from strata.errors import StrataError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StrataError(f"{message}. See `{self.prog} --help`.")


_COMMANDS = (
    ("run", "run:run", run.add_run, "answer a prompt, or chat"),
    ("serve", "serve:serve", serve.add_serve, "serve chat apps and coding agents over HTTP"),
    ("worker", "worker:work", worker.add_worker, "serve a range of layers to a main process"),
    ("certs", "certs:make", certs.add_certs, "make the certificates of a cluster"),
    ("logpos", "scoring:logpos", scoring.add_logpos, "dump the log-probabilities at each position of a text"),
    ("kl", "scoring:compare", scoring.add_kl, "compare two dumps"),
    ("convert", "making:convert_folder", making.add_convert, "make a GGUF file of a Hugging Face model"),
    ("synth", "making:synthesize", making.add_synth, "make a GGUF file of a random model"),
    ("compile", "compiling:compile_ahead", compiling.add_compile, "build a model's kernels ahead of time"),
    ("bench", "bench:bench", bench.add_bench, "measure decoding, prompt reading or single kernels"),
)


def build_parser() -> argparse.ArgumentParser:
    """Parsed arguments carry `handler`, the "module:function" under `strata.cli` that runs the command."""
    parser = _Parser(prog="strata", description="Run a GGUF model across several GPUs and machines.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, handler, add_options, summary in _COMMANDS:
        # An abbreviation that works today would break when a later release adds an option.
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)
        command.set_defaults(handler=handler)
        add_options(command)
    return parser

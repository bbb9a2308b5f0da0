"""Every command and option, and the environment variables that stand for options."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from strata.device.target import TARGETS
from strata.errors import StrataError
from strata.link.address import DEFAULT_PORT

_MODEL_HELP = "a GGUF file (any shard), a Hugging Face name or folder, or synth:NAME"
_DEFAULT_PREFILL = 512
# Positions are exact in float32 up to here.
_MAX_CONTEXT = 2**24
_MAX_PREFILL = 16384


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StrataError(f"{message}. See `{self.prog} --help`.")


def _whole(least: int, greatest: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if least <= int(text) <= greatest:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a whole number from {least} to {greatest}")

    return parse


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    return lambda text: tuple(parse(item.strip()) for item in text.split(","))


def _prefill(text: str) -> int:
    return _DEFAULT_PREFILL if text == "auto" else max(_whole(0, _MAX_PREFILL)(text), 1)


def _layer_split(text: str) -> tuple[int, ...]:
    return () if text == "auto" else _list_of(_whole(0))(text)


def _shape(text: str) -> tuple[int, int]:
    rows, _, length = text.partition("x")
    return _whole(1, 2**21)(rows), _whole(1, 2**18)(length)


def _add_stage_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("stage").add_argument
    add("--device", default="auto", help="cpu, level_zero:N, opencl:N or cuda:N (default: the best one found)")
    add("--max-context", type=_whole(1, _MAX_CONTEXT), default=4096, metavar="N", help="prompt plus answer (4096)")
    add("--prefill", type=_prefill, default=_DEFAULT_PREFILL, metavar="N", help="tokens in a prompt chunk (512)")
    add("--kv", choices=("f32", "fp16"), default="fp16", help="how keys and values are stored (fp16)")
    add("--vram-reserve-mib", type=_whole(0), default=700, metavar="N", help="device memory to leave free (700)")
    parser.set_defaults(batch=1)


def _add_engine_options(parser: argparse.ArgumentParser) -> None:
    _add_stage_options(parser)
    add = parser.add_argument_group("placement").add_argument
    add("--main-device", metavar="DEVICE", help="the head's device (default: --device)")
    add("--local-workers", type=_whole(0, 64), metavar="N", help="loopback workers to start (1; 0 for none)")
    add("--remote-stage", type=_list_of(str), default=(), metavar="HOST:PORT,...", help="workers, in layer order")
    add("--layer-split", type=_layer_split, default=(), metavar="K,...", help="each worker's first layer, or auto")


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=f"{_MODEL_HELP} (default: SmolLM2-135M-Instruct)")
    prompt = parser.add_mutually_exclusive_group().add_argument
    prompt("-p", "--prompt", metavar="TEXT", help="with no prompt, chat in the terminal")
    prompt("--prompt-ids", type=Path, metavar="FILE", help="a JSON list of token ids")
    add = parser.add_argument
    add("--raw", action="store_true", help="do not put the prompt through the chat template")
    add("--system", metavar="TEXT", help="a system message")
    add("-n", "--max-tokens", type=_whole(1), default=_MAX_CONTEXT, metavar="N", help="the most tokens in an answer")
    add("--ignore-eos", action="store_true", help="do not stop at the end of a reply")
    add("--json", action="store_true", help="print one JSON object with the tokens, text and speeds")
    add = parser.add_argument_group("sampling (defaults: the model's own, else as shown)").add_argument
    add("--temp", dest="temperature", type=float, metavar="T", help="0 is greedy (0.8)")
    add("--top-k", type=int, metavar="K", help="0 is off (40)")
    add("--top-p", type=float, metavar="P", help="1 is off (0.95)")
    add("--min-p", type=float, metavar="P", help="0 is off (0)")
    add("--repeat-penalty", type=float, metavar="X", help="1 is off (1)")
    add("--presence-penalty", type=float, metavar="X", help="0 is off (0)")
    add("--frequency-penalty", type=float, metavar="X", help="0 is off (0)")
    add("--penalty-window", type=int, metavar="N", help="recent tokens that are penalized; -1 for all (64)")
    add("--seed", type=int, metavar="S", help="(random)")
    _add_engine_options(parser)


def _add_worker(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL_HELP)
    add("--stage-begin", type=_whole(0), default=0, metavar="K", help="the first layer (0)")
    add("--stage-end", type=_whole(1), metavar="K2", help="the layer after the last (the model's end)")
    add("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    add("--port", "--stage-worker", type=_whole(0, 65535), default=DEFAULT_PORT, help="0 picks a free one (7841)")
    add("--batch", type=_whole(1, 1024), metavar="N", help="slots (1)")
    add("--owned", action="store_true", help=argparse.SUPPRESS)
    _add_stage_options(parser)


def _add_logpos(parser: argparse.ArgumentParser) -> None:
    def add_with_variable(flag: str, suffix: str, kind: Any, default: Any, metavar: str, meaning: str) -> None:
        name = f"STRATA_LOGPOS_{suffix}"
        # argparse passes a default that is text through `type`, so a variable is checked as its option would be.
        default = os.environ.get(name) or default
        add(flag, type=kind, default=default, metavar=metavar, help=f"{meaning}; also {name}")

    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL_HELP)
    add("texts", nargs="*", type=Path, metavar="TEXT_FILE")
    add("--prompt-ids", type=Path, metavar="FILE", help="a JSON list of token ids, instead of text files")
    add("--out", type=Path, metavar="DUMP", help="the file to write; STRATA_LOGPOS names one to append to")
    add_with_variable("--top-k", "TOPK", _whole(0), 20, "K", "likeliest tokens to list (20)")
    add_with_variable("--ids", "IDS", Path, None, "BASELINE", "also score the tokens that this dump lists")
    add_with_variable("--split-at", "SPLIT_AT", _whole(0), 0, "N", "write no rows for positions below N")
    add_with_variable("--extra-id", "EXTRA", _whole(0), 248046, "ID", "the token of columns 7 and 8 (248046)")
    parser.set_defaults(append_to=os.environ.get("STRATA_LOGPOS"))
    _add_engine_options(parser)


def _add_kl(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("baseline", type=Path, metavar="BASELINE")
    parser.add_argument("dump", type=Path, metavar="DUMP")


def _add_convert(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a Hugging Face name or folder (default: SmolLM2-135M-Instruct)")
    add("-o", "--out", type=Path, metavar="FILE", help="(NAME-TYPE.gguf, in this folder)")
    add("--type", type=str.upper, choices=("F32", "F16", "BF16", "Q8_0", "Q4_0"), default="Q8_0", help="(Q8_0)")


def _add_synth(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "spec",
        metavar="NAME[,key=value...]",
        help="llama-tiny, llama-135m, llama-1b, llama-8b, flash-tiny or flash-next",
    )
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="FILE")


def _add_compile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("--target", choices=TARGETS, help="need not be present (default: that of --device)")
    parser.add_argument("--kernels", action="store_true", help="instead, those that `strata bench --kernels` times")
    parser.add_argument("--types", type=_list_of(str.upper), metavar="TYPE,...", help="with --kernels (all)")
    _add_stage_options(parser)


def _add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=_MODEL_HELP)
    add("-p", "--prompt-tokens", type=_whole(1), default=512, metavar="N", help="(512)")
    add("-n", "--decode-tokens", type=_whole(1), default=256, metavar="N", help="(256)")
    add("-r", "--repeats", type=_whole(1), default=5, metavar="N", help="rounds; the median is reported (5)")
    add("--llama-bench", type=Path, metavar="PATH", help="run llama.cpp's benchmark in every round too")
    add("--also-workers", type=_list_of(_whole(0, 64)), default=(), metavar="N,...", help="other splits to compare")
    add("--json", action="store_true", help="print every measurement as JSON")
    add = parser.add_argument_group("single kernels").add_argument
    add("--kernels", action="store_true", help="instead of a model, time matrix kernels against the bandwidth")
    add("--types", type=_list_of(str.upper), metavar="TYPE,...", help="(all)")
    add("--shapes", type=_list_of(_shape), default=((248320, 2560),), metavar="ROWSxLENGTH,...", help="(248320x2560)")
    add("--columns", type=_list_of(_whole(1, 4096)), default=(1, 2, 4, 8), metavar="N,...", help="(1,2,4,8)")
    _add_engine_options(parser)


_COMMANDS = (
    ("run", "run:run", _add_run, "answer a prompt, or chat"),
    ("worker", "worker:work", _add_worker, "serve a range of layers to a main process"),
    ("logpos", "scoring:logpos", _add_logpos, "dump the log-probabilities at each position of a text"),
    ("kl", "scoring:compare", _add_kl, "compare two dumps"),
    ("convert", "making:convert_folder", _add_convert, "make a GGUF file of a Hugging Face model"),
    ("synth", "making:synthesize", _add_synth, "make a GGUF file of a random model"),
    ("compile", "compiling:compile_ahead", _add_compile, "build a model's kernels ahead of time"),
    ("bench", "bench:bench", _add_bench, "measure decoding, prompt reading or single kernels"),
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

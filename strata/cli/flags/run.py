"""The flags of `strata run`."""

import argparse
from pathlib import Path

from strata.cli.flags.engine import add_engine
from strata.cli.flags.values import MAX_CONTEXT, MODEL_HELP, whole


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP} (default: SmolLM2-135M-Instruct)")
    prompt = parser.add_mutually_exclusive_group().add_argument
    prompt("-p", "--prompt", metavar="TEXT", help="with no prompt, chat in the terminal")
    prompt("--prompt-ids", type=Path, metavar="FILE", help="a JSON list of token ids")
    add = parser.add_argument
    add("--raw", action="store_true", help="do not put the prompt through the chat template")
    add("--system", metavar="TEXT", help="a system message")
    add("-n", "--max-tokens", type=whole(1), default=MAX_CONTEXT, metavar="N", help="the most tokens in an answer")
    add("--ignore-eos", action="store_true", help="do not stop at the end of a reply")
    add("--json", action="store_true", help="print one JSON object with the tokens, text and speeds")
    add_sampling(parser)
    add_engine(parser)


def add_sampling(parser: argparse.ArgumentParser) -> None:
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

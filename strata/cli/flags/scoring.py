"""The flags of `strata logpos` and `strata kl`."""

import argparse
import os
from pathlib import Path
from typing import Any

from strata.cli.flags.engine import add_engine
from strata.cli.flags.values import MODEL_HELP, whole


def add_logpos(parser: argparse.ArgumentParser) -> None:
    def add_with_variable(flag: str, suffix: str, kind: Any, default: Any, metavar: str, meaning: str) -> None:
        name = f"STRATA_LOGPOS_{suffix}"
        # argparse passes a default that is text through `type`, so a variable is checked as its option would be.
        default = os.environ.get(name) or default
        add(flag, type=kind, default=default, metavar=metavar, help=f"{meaning}; also {name}")

    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("texts", nargs="*", type=Path, metavar="TEXT_FILE")
    add("--prompt-ids", type=Path, metavar="FILE", help="a JSON list of token ids, instead of text files")
    add("--out", type=Path, metavar="DUMP", help="the file to write; STRATA_LOGPOS names one to append to")
    add_with_variable("--top-k", "TOPK", whole(0), 20, "K", "likeliest tokens to list (20)")
    add_with_variable("--ids", "IDS", Path, None, "BASELINE", "also score the tokens that this dump lists")
    add_with_variable("--split-at", "SPLIT_AT", whole(0), 0, "N", "write no rows for positions below N")
    add_with_variable("--extra-id", "EXTRA", whole(0), 248046, "ID", "the token of columns 7 and 8 (248046)")
    parser.set_defaults(append_to=os.environ.get("STRATA_LOGPOS"))
    add_engine(parser)


def add_kl(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("baseline", type=Path, metavar="BASELINE")
    parser.add_argument("dump", type=Path, metavar="DUMP")

"""The flags of `strata compile`."""

import argparse

from strata.cli.flags.drafting import add_drafting
from strata.cli.flags.stage import add_stage
from strata.cli.flags.values import MODEL_HELP, list_of, shape
from strata.device.target import TARGETS


def add_compile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--target", choices=TARGETS, help="need not be present (default: that of --device)")
    parser.add_argument("--kernels", action="store_true", help="instead, those that `strata bench --kernels` times")
    parser.add_argument("--types", type=list_of(str.upper), metavar="TYPE,...", help="with --kernels (all)")
    parser.add_argument(
        "--shapes", type=list_of(shape), default=(), metavar="ROWSxLENGTH,...", help="beside those of the report"
    )
    add_stage(parser)
    add_drafting(parser)

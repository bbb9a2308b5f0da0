"""The flags of `strata worker`."""

import argparse

from strata.cli.flags.stage import add_stage
from strata.cli.flags.values import MODEL_HELP, whole
from strata.link.address import DEFAULT_PORT


def add_worker(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--stage-begin", type=whole(0), default=0, metavar="K", help="the first layer (0)")
    add("--stage-end", type=whole(1), metavar="K2", help="the layer after the last (the model's end)")
    add("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    add("--port", "--stage-worker", type=whole(0, 65535), default=DEFAULT_PORT, help="0 picks a free one (7841)")
    add("--batch", dest="num_slots", type=whole(1, 1024), metavar="N", help="slots (1)")
    add("--owned", action="store_true", help=argparse.SUPPRESS)
    add_stage(parser)

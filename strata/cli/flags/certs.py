"""The flags of `strata certs`."""

import argparse
from pathlib import Path

from strata.cli.flags.values import whole


def add_certs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("hosts", nargs="+", metavar="HOST", help="each worker's name or IP address, as --remote-stage will give it")
    add("--out", type=Path, default=Path("strata-certs"), metavar="DIR", help="where to write (strata-certs)")
    add(
        "--name",
        dest="names",
        action="append",
        default=[],
        metavar="NAME",
        help="a further name for every worker, such as *.workers.example.svc; may be repeated",
    )
    add("--days", type=whole(1, 36500), default=3650, metavar="N", help="how long the certificates hold (3650)")

"""The flags behind `LinkOptions`."""

import argparse
from pathlib import Path

from strata.cli.flags.values import list_of, whole
from strata.link.options import ROW_TYPES, TOKEN_VARIABLE


def add_link_end(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """What both a worker and a main process take."""
    group = parser.add_argument_group("link", f"The shared secret is read from {TOKEN_VARIABLE}.")
    add = group.add_argument
    add("--tls", dest="tls_folder", type=Path, metavar="DIR", help="this machine's folder from `strata certs`")
    add(
        "--link-timeout",
        dest="silence_s",
        type=whole(1, 3600),
        metavar="S",
        help="seconds of silence after which the other end is lost (20)",
    )
    return group


def add_link(parser: argparse.ArgumentParser) -> None:
    add = add_link_end(parser).add_argument
    add("--standby", dest="standbys", type=list_of(str), metavar="HOST:PORT,...", help="workers to replace a lost one")
    add("--link-rows", dest="row_type", choices=ROW_TYPES, help="bf16 halves the traffic, and changes the bits (f32)")

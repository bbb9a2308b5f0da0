"""The flags behind `DraftOptions`."""

import argparse

from strata.cli.flags.values import whole


def add_drafting(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("drafting").add_argument
    add(
        "--spec",
        type=whole(0, 8),
        metavar="N",
        help="most rows in a window, so N-1 drafts, or two more from a lookup; 0 is plain decoding (as many as pay)",
    )
    add("--suffix-draft", type=whole(0, 32), metavar="N", help="shortest repeat to draft from; 0 turns lookups off (3)")

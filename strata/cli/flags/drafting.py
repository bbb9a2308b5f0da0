"""The flags behind `DraftOptions`."""

import argparse
from pathlib import Path

from strata.cli.flags.values import MAX_CONTEXT, whole


def add_drafting(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("drafting").add_argument
    add(
        "--spec",
        type=whole(0, 8),
        metavar="N",
        help="most rows in a window, so N-1 drafts, or two more from a lookup; 0 is plain decoding (as many as pay)",
    )
    add(
        "--mtp",
        nargs="?",
        const=True,
        type=Path,
        metavar="FILE",
        help="draft with this MTP sidecar, or with the one in or beside the model (one inside, unless --spec is given)",
    )
    add(
        "--spec-min-p",
        type=float,
        metavar="P",
        help="stop at the first MTP draft less probable than this; 0 fills the window (stop where drafts do not pay)",
    )
    add("--mtp-window", type=whole(0, MAX_CONTEXT), metavar="N", help="positions that MTP sees; 0 is all (32768)")
    add("--suffix-draft", type=whole(0, 32), metavar="N", help="shortest repeat to draft from; 0 turns lookups off (3)")

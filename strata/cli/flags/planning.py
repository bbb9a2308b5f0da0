"""The flags of `strata plan`."""

import argparse

from strata.cli.flags.drafting import add_drafting
from strata.cli.flags.link import add_link
from strata.cli.flags.placement import add_placement
from strata.cli.flags.stage import add_stage
from strata.cli.flags.values import MODEL_HELP, list_of, whole


def add_plan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="print the plan as one JSON object")
    add = parser.add_argument_group("on paper").add_argument
    add(
        "--cards",
        type=list_of(str),
        metavar="CARD,...",
        help="plan for these instead of real devices: names such as b70 or 2xrtx3090, GIB:GBS, or cpu:GIB:GBS",
    )
    add("--link-mbit", type=whole(1), metavar="N", help="each further card is in another PC, behind so many Mbit/s")
    add_stage(parser)
    add_placement(parser)
    add_link(parser)
    add_drafting(parser)

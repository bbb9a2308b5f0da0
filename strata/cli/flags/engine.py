"""The flags of every command that opens an engine."""

import argparse

from strata.cli.flags.decoding import add_decoding
from strata.cli.flags.drafting import add_drafting
from strata.cli.flags.link import add_link
from strata.cli.flags.placement import add_placement
from strata.cli.flags.stage import add_stage


def add_engine(parser: argparse.ArgumentParser) -> None:
    add_stage(parser)
    add_placement(parser)
    add_link(parser)
    add_decoding(parser)
    add_drafting(parser)

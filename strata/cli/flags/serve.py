"""The flags of `strata serve`."""

import argparse

from strata.cli.flags.engine import add_engine


def add_serve(parser: argparse.ArgumentParser) -> None:
    add_engine(parser)

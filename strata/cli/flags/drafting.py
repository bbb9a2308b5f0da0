"""The flags behind `DraftOptions`."""

import argparse


def add_drafting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument_group("drafting")

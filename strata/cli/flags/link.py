"""The flags behind `LinkOptions`."""

import argparse


def add_link(parser: argparse.ArgumentParser) -> None:
    parser.add_argument_group("link")

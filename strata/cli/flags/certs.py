"""The flags of `strata certs`."""

import argparse


def add_certs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hosts", nargs="+", metavar="HOST")

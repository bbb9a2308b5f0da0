"""The flags behind `DecodingOptions`."""

import argparse


def add_decoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument_group("decoding")

"""The flags of `strata bench --decoding`."""

import argparse

from strata.cli.flags.values import list_of

TOPICS = ("windows", "lookup", "mtp", "slots", "pipeline")


def _topic(text: str) -> str:
    if text not in TOPICS:
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not one of {', '.join(TOPICS)}")
    return text


def _share(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r:.40} is not a number from 0 to 1")


def add_bench_decoding(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("ways of decoding").add_argument
    add(
        "--decoding",
        type=list_of(_topic),
        nargs="?",
        const=TOPICS,
        metavar="TOPIC,...",
        help=f"compare with plain decoding: {', '.join(TOPICS)} (all that the other options allow)",
    )
    add(
        "--acceptance",
        type=list_of(_share),
        default=(),
        metavar="P,...",
        help="for random weights: script how often a draft is right, given that the one before it was",
    )

"""The flags behind `Placement`."""

import argparse

from strata.cli.flags.values import list_of, whole


def _layer_split(text: str) -> tuple[int, ...] | str:
    return text if text == "auto" else list_of(whole(0))(text)


def add_placement(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("placement").add_argument
    add("--main-device", metavar="DEVICE", help="the head's device (default: the first GPU of --device)")
    add("--local-workers", type=whole(0, 64), metavar="N", help="loopback workers (one for each device; 0 for none)")
    add("--remote-stage", type=list_of(str), default=(), metavar="HOST:PORT,...", help="workers, in layer order")
    add("--layer-split", type=_layer_split, default=(), metavar="K,...", help="each worker's first layer, or auto")

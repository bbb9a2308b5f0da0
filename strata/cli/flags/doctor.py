"""The flags of `strata doctor`."""

import argparse

from strata.cli.flags.link import add_link
from strata.cli.flags.values import list_of, whole


def add_doctor(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="check this model's file too, and the kernels of its types")
    add("--device", default="auto", metavar="DEVICE,...", help="the devices to check, or none (all that are found)")
    add("--types", type=list_of(str.upper), metavar="TYPE,...", help="matrix types, or all (the model's, else a few)")
    add("--vram-reserve-mib", dest="reserve_mib", type=whole(0), default=700, metavar="N", help="as you will give it")
    add("--test-mib", type=whole(1), default=256, metavar="N", help="memory to write and read back on each (256)")
    add("--remote-stage", type=list_of(str), default=(), metavar="HOST:PORT,...", help="workers whose links to check")
    add("--json", action="store_true", help="print the findings as one JSON list")
    add_link(parser)

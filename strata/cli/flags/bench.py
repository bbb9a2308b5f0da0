"""The flags of `strata bench`."""

import argparse
from pathlib import Path

from strata.cli.flags.bench_decoding import add_bench_decoding
from strata.cli.flags.engine import add_engine
from strata.cli.flags.values import MAX_CONTEXT, MODEL_HELP, list_of, shape, whole


def add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    add("-p", "--prompt-tokens", type=whole(1), default=512, metavar="N", help="(512)")
    add("-n", "--decode-tokens", type=whole(1), default=256, metavar="N", help="(256)")
    add("-r", "--repeats", type=whole(1), default=5, metavar="N", help="rounds; the median is reported (5)")
    add("--llama-bench", type=Path, metavar="PATH", help="run llama.cpp's benchmark in every round too")
    add("--llama-rpc", type=whole(0, 16), default=0, metavar="N", help="and again, over N of its RPC servers")
    add("--also-workers", type=list_of(whole(0, 64)), default=(), metavar="N,...", help="other splits to compare")
    add("--json", action="store_true", help="print every measurement as JSON")
    add = parser.add_argument_group("other measurements").add_argument
    add("--report", type=Path, metavar="FOLDER", help="make all that are published for the device, and write them up")
    add("--against", type=Path, metavar="PROGRAM", help="compare plain, lookup and MTP decoding with another build's")
    add("--link", action="store_true", help="time each worker's link, and a prompt against its limits")
    add("--http", action="store_true", help="compare decoding over HTTP with decoding in the process")
    add("--scaling", action="store_true", help="time and memory at ten times the prompt, context, slots and stages")
    add("--passes", type=list_of(whole(1, MAX_CONTEXT)), metavar="CONTEXT,...", help="windows in device time")
    add("--attention", action="store_true", help="time attention's kernels at Flash-Next's sizes")
    add("--kernels", action="store_true", help="instead of a model, time matrix kernels against the bandwidth")
    add("--types", type=list_of(str.upper), metavar="TYPE,...", help="(all)")
    add("--shapes", type=list_of(shape), default=((248320, 2560),), metavar="ROWSxLENGTH,...", help="(248320x2560)")
    add(
        "--columns",
        type=list_of(whole(1, 4096)),
        default=(1, 2, 4, 8),
        metavar="N,...",
        help="also --passes' rows (1,2,4,8)",
    )
    add_bench_decoding(parser)
    add_engine(parser)

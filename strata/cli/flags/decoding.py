"""The flags behind `DecodingOptions`."""

import argparse
import os

from strata.cli.flags.values import whole


def add_decoding(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("decoding").add_argument
    add(
        "--pipeline-windows",
        type=int,
        choices=(0, 1, 2),
        help="overlap the stages on long prompts only (0, the default), on short ones too (1), or on windows too (2)",
    )
    add("--checkpoint-every", type=whole(1), metavar="N", help="tokens between checkpoints of a long text (8192)")
    add("--max-queue", type=whole(0), metavar="N", help="requests that may wait for a slot (64)")
    add(
        "--recovery-timeout",
        dest="recovery_s",
        type=whole(0),
        metavar="S",
        help="seconds that requests wait for a lost worker (120)",
    )
    parser.set_defaults(
        log_state_hash="STRATA_STATE_HASH" in os.environ, log_profile="STRATA_VERIFY_PROFILE" in os.environ
    )

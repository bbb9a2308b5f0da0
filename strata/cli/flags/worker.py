"""The flags of `strata worker`."""

import argparse

from strata.cli.flags.link import add_link_end
from strata.cli.flags.stage import add_stage
from strata.cli.flags.values import MODEL_HELP, whole
from strata.link.address import DEFAULT_PORT


def add_worker(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "With neither --stage-begin nor --stage-end, the worker loads the layers that a main process asks for, and "
        "takes from it the context, slots, chunk, K/V type and prompt cache that are not given here."
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--stage-begin", type=whole(0), metavar="K", help="the first layer (0)")
    add("--stage-end", type=whole(1), metavar="K2", help="the layer after the last (the model's end)")
    add("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    add("--port", "--stage-worker", type=whole(0, 65535), default=DEFAULT_PORT, help="0 picks a free one (7841)")
    add("--health-port", type=whole(0, 65535), metavar="PORT", help="also serve gRPC health there, without TLS")
    add("--insecure", dest="is_insecure", action="store_true", help="listen beyond loopback without credentials")
    add("--drain-timeout", dest="drain_s", type=whole(0), metavar="S", help="seconds to go on after SIGTERM (20)")
    add("--owned", action="store_true", help=argparse.SUPPRESS)
    add_stage(parser)
    add_link_end(parser)
    # None leaves these to the main process, or else to the defaults of `StageOptions`.
    parser.set_defaults(
        max_context=None, num_slots=None, prefill=None, kv_type=None, num_checkpoints=None, cache_tokens=None
    )

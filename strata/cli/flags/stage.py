"""The flags behind `StageOptions`."""

import argparse

from strata.cli.flags.values import MAX_CONTEXT, whole

_DEFAULT_PREFILL = 512
_MAX_PREFILL = 16384


def _prefill(text: str) -> int:
    return _DEFAULT_PREFILL if text == "auto" else max(whole(0, _MAX_PREFILL)(text), 1)


def add_stage(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("stage").add_argument
    add("--device", default="auto", help="cpu, level_zero:N, opencl:N or cuda:N (default: the best one found)")
    add("--max-context", type=whole(1, MAX_CONTEXT), default=4096, metavar="N", help="prompt plus answer (4096)")
    add("--prefill", type=_prefill, default=_DEFAULT_PREFILL, metavar="N", help="tokens in a prompt chunk (512)")
    add("--kv", dest="kv_type", choices=("f32", "fp16"), default="fp16", help="how keys and values are stored (fp16)")
    add(
        "--vram-reserve-mib",
        dest="reserve_mib",
        type=whole(0),
        default=700,
        metavar="N",
        help="device memory to leave free (700)",
    )
    parser.set_defaults(num_slots=1)

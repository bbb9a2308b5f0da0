"""The flags behind `StageOptions`."""

import argparse

from strata.cli.flags.values import MAX_CONTEXT, whole
from strata.kernels.cell_sizes import CELL_BYTES

_DEFAULT_PREFILL = 512
_MAX_PREFILL = 16384


def _prefill(text: str) -> int:
    return _DEFAULT_PREFILL if text == "auto" else max(whole(0, _MAX_PREFILL)(text), 1)


def add_stage(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("stage").add_argument
    add(
        "--device",
        default="auto",
        help="cpu, level_zero:N, opencl:N or cuda:N; a list gives each local worker its own (default: the best found)",
    )
    add("--max-context", type=whole(1, MAX_CONTEXT), default=4096, metavar="N", help="prompt plus answer (4096)")
    add("--prefill", type=_prefill, default=_DEFAULT_PREFILL, metavar="N", help="tokens in a prompt chunk (512)")
    add("--kv", dest="kv_type", choices=CELL_BYTES, default="fp16", help="how keys and values are stored (fp16)")
    add(
        "--kv-resident",
        type=whole(0),
        default=0,
        metavar="N",
        help="positions of K/V that a GPU holds, with the rest in host memory (0: all)",
    )
    add(
        "--vram-reserve-mib",
        dest="reserve_mib",
        type=whole(0),
        default=700,
        metavar="N",
        help="device memory to leave free (700)",
    )
    add("--mmap-experts", action="store_true", help="keep the experts that do not fit in host memory, and not refuse")
    add("--stream-experts", action="store_true", help="changes nothing: weights always load through a small buffer")
    add("--batch", dest="num_slots", type=whole(1, 1024), default=1, metavar="N", help="sequences at once (1)")
    add(
        "--prompt-cache",
        dest="num_checkpoints",
        type=whole(0, 1024),
        default=8,
        metavar="N",
        help="checkpoints that let a prompt continue an earlier one; 0 for none (8)",
    )
    add(
        "--prompt-cache-tokens",
        dest="cache_tokens",
        type=whole(0, MAX_CONTEXT),
        default=8192,
        metavar="N",
        help="K/V for checkpoints, beyond what the sequences leave unused (8192)",
    )

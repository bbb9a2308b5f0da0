"""Compiles one kernel for each line of standard input, and answers each with a line once its file is in place."""

import json
import os
import signal
import sys
from pathlib import Path

from strata.device.plan import Kernel
from strata.device.target import TARGETS


def main() -> None:
    # Ctrl-C is the parent's to report. Whatever ends the parent closes standard input, which ends this loop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    from strata.device.compiler.backends import to_ptx, to_spirv
    from strata.device.compiler.frontend import lowered

    target = TARGETS[os.environ["STRATA_COMPILER_TARGET"]]
    for line in sys.stdin:
        name, options, destination = json.loads(line)
        kernel = Kernel.of(name, **options)
        text = lowered(kernel, kernel.entry)
        code = to_ptx(text, kernel.entry) if target.suffix == ".ptx" else to_spirv(text, kernel.entry, target.is_gpu)
        unfinished = Path(f"{destination}.{os.getpid()}")
        unfinished.write_bytes(code)
        unfinished.replace(destination)
        print(flush=True)


if __name__ == "__main__":
    main()

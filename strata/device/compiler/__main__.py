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
    from strata.device.compiler.backends import to_cpu_spirv, to_gpu_spirv, to_ptx
    from strata.device.compiler.frontend import lowered

    target = TARGETS[os.environ["STRATA_COMPILER_TARGET"]]
    backend = to_ptx if target.suffix == ".ptx" else to_gpu_spirv if target.is_gpu else to_cpu_spirv
    for line in sys.stdin:
        name, options, destination = json.loads(line)
        kernel = Kernel.of(name, **options)
        code = backend(lowered(kernel, kernel.entry), kernel.entry)
        unfinished = Path(f"{destination}.{os.getpid()}")
        unfinished.write_bytes(code)
        unfinished.replace(destination)
        print(flush=True)


if __name__ == "__main__":
    main()

"""Compiles one kernel for each line of standard input, and answers each with a line once its file is in place."""

import ast
import gc
import os
import signal
import sys
from pathlib import Path

from strata.device.cache import kernel_path
from strata.device.plan import Kernel
from strata.device.target import TARGETS


def main() -> None:
    # Ctrl-C is the parent's to report. Whatever ends the parent closes standard input, which ends this loop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # numba keeps nearly all that it makes, so frequent collections would only walk it again and again.
    gc.set_threshold(200_000)
    from strata.device.compiler.backends import to_code, to_llvm

    target = TARGETS[os.environ["STRATA_COMPILER_TARGET"]]

    def llvm_of(part: Kernel) -> str:
        """A GPU's is kept, since a part may belong to many bundles."""
        path = kernel_path(target, part).with_suffix(".ll")
        if target.is_gpu and not path.exists():
            _write(path, to_llvm(target, part).encode())
        return path.read_text() if target.is_gpu else to_llvm(target, part)

    for line in sys.stdin:
        kernel = Kernel.bundle([Kernel(*part) for part in ast.literal_eval(line)])
        _write(kernel_path(target, kernel), to_code(target, kernel, [*map(llvm_of, kernel.parts)]))
        print(flush=True)
    # Taking all that apart would keep the parent waiting.
    os._exit(0)


def _write(path: Path, data: bytes) -> None:
    unfinished = Path(f"{path}.{os.getpid()}")
    unfinished.write_bytes(data)
    unfinished.replace(path)


if __name__ == "__main__":
    main()

"""The compiler process: the only one that imports numba-dpex. `strata.device.cache` starts it."""

import logging
import os

# LLVM would otherwise declare Intel's vector math library in every kernel.
os.environ["NUMBA_DISABLE_INTEL_SVML"] = "1"
# Compiling needs no device, so none is opened. numba-dpex logs that as an error on import, and carries on.
os.environ["ONEAPI_DEVICE_SELECTOR"] = "!*:*"
logging.disable(logging.ERROR)

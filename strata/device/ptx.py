"""A kernel's PTX, adapted to a card on which it can start before the kernel ahead of it has ended."""

import re

from strata.kernels.sizes import AWAIT_MARK


def overlapping(ptx: str) -> str:
    """Each kernel waits for the one before, then lets the next start. Earlier starts crowd groups onto a few cores."""
    ptx = re.sub(r"\.version .*\n\.target .*", ".version 8.0\n.target sm_90", ptx)
    ptx = ptx.replace(AWAIT_MARK, "griddepcontrol.wait; griddepcontrol.launch_dependents;")
    # The driver may move a load of memory that it takes for constant to before the wait.
    return ptx.replace("ld.global.nc.", "ld.global.")

"""The checks of `strata doctor`: the machine, the kernels on each device, and the links."""

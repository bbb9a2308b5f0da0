"""The targets that kernels can be compiled for, and what each can do."""

from dataclasses import dataclass
from typing import Literal

from strata import host


@dataclass(frozen=True)
class Target:
    """A kind of device. A lane has `registers` of 32 bits.

    `has_tensor_cores` means int8 `mma`, and `has_async_copy` means `cp.async`, with which a work-group fills its shared
    memory while it works. `ptx_for` is LLVM's name for the oldest card of an NVIDIA target, and its version of PTX.
    `is_arc` tells the real card from the CPU that stands in for one.
    """

    name: str
    backend: Literal["cpu", "intel", "nvidia"]
    registers: int
    has_tensor_cores: bool = False
    has_async_copy: bool = False
    ptx_for: tuple[str, ...] = ()
    is_arc: bool = False

    @property
    def is_gpu(self) -> bool:
        return self.backend != "cpu"

    @property
    def suffix(self) -> str:
        """Of a compiled kernel's file."""
        return ".ptx" if self.backend == "nvidia" else ".spv"


TARGETS = {
    target.name: target
    for target in (
        Target("cpu-vnni", "cpu", registers=32),
        Target("cpu-avx2", "cpu", registers=8),
        Target("cpu-portable", "cpu", registers=8),
        Target("intel-gpu", "intel", registers=64, is_arc=True),
        Target("intel-gpu-on-cpu", "intel", registers=64),
        Target("nvidia", "nvidia", 255, has_tensor_cores=True, has_async_copy=True, ptx_for=("sm_80", "+ptx70")),
        Target("nvidia-pascal", "nvidia", 255, ptx_for=("sm_61", "+ptx63")),
    )
}

_NEEDED_FEATURES = {
    "cpu-vnni": {"avx2", "fma", "avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512_vnni"},
    "cpu-avx2": {"avx2", "fma"},
    "cpu-portable": set(),
    "intel-gpu-on-cpu": set(),
}


def cpu_targets() -> list[Target]:
    """The targets that this machine's processor can run, fastest first."""
    features = host.cpu_features()
    return [TARGETS[name] for name, needed in _NEEDED_FEATURES.items() if needed <= features]

"""What kernels can be compiled for."""

from dataclasses import dataclass

from strata import host


@dataclass(frozen=True)
class Target:
    """`is_gpu` chooses tilings and weight layouts, and `suffix` is that of a compiled kernel's file.

    A team has registers for `max_tiles` sets of eight running sums, beside what it is working on. With
    `has_tile_product`, a warp can multiply tiles of bytes on a matrix unit. With `copies_ahead`, a group can fill its
    shared memory while it works.
    """

    name: str
    is_gpu: bool
    suffix: str = ".spv"
    max_tiles: int = 1
    has_tile_product: bool = False
    copies_ahead: bool = False


TARGETS = {
    target.name: target
    for target in (
        Target("cpu-vnni", is_gpu=False),
        Target("cpu-avx2", is_gpu=False),
        Target("cpu-portable", is_gpu=False),
        Target("intel-gpu", is_gpu=True),
        Target("intel-gpu-on-cpu", is_gpu=True),
        Target("nvidia", is_gpu=True, suffix=".ptx", max_tiles=4, has_tile_product=True, copies_ahead=True),
        Target("nvidia-pascal", is_gpu=True, suffix=".ptx", max_tiles=4),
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

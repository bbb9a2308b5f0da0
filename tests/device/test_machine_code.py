import shutil
from pathlib import Path

import pytest

from strata.device.cache import compile_kernels, kernel_path
from strata.device.plan import Kernel
from strata.device.target import cpu_targets

sycl = pytest.importorskip("strata.device.sycl")

from strata.device.machine_code import step_address  # noqa: E402

KERNEL = Kernel.of("activations.encode", function="none")


def test_machine_code_is_kept_and_is_made_again_if_damaged(tmp_path):
    target, name = cpu_targets()[0], sycl.find_devices("opencl", "cpu")[0].name
    compile_kernels(target, [KERNEL])
    spirv = tmp_path / "kernel.spv"

    def load():
        assert step_address.__wrapped__(name, spirv, KERNEL.entry, sycl.BUILD_OPTIONS)

    shutil.copy(kernel_path(target, KERNEL), spirv)
    load()
    (stored,) = tmp_path.glob("*.bin")
    size = stored.stat().st_size
    stored.write_bytes(stored.read_bytes()[: size // 2])
    load()
    assert stored.stat().st_size > size // 2
    spirv.unlink()
    load()


def test_code_for_an_older_processor_is_kept_apart(tmp_path, monkeypatch):
    target, name = cpu_targets()[0], sycl.find_devices("opencl", "cpu")[0].name
    compile_kernels(target, [KERNEL])
    spirv = Path(shutil.copy(kernel_path(target, KERNEL), tmp_path))
    step_address.__wrapped__(name, spirv, KERNEL.entry, sycl.BUILD_OPTIONS)
    monkeypatch.setenv("CL_CONFIG_CPU_TARGET_ARCH", "corei7")
    step_address.__wrapped__(name, spirv, KERNEL.entry, sycl.BUILD_OPTIONS)
    assert len([*tmp_path.glob("*.bin")]) == 2

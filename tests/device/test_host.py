import errno
import os
import subprocess
import sys
import threading

import pytest

from strata import host


def test_the_cpu_device_is_found_with_no_variable_set_and_hides_no_registered_driver(tmp_path):
    (tmp_path / "gpu.icd").write_text("libregistered-gpu-driver.so\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("LD_", "OCL_"))}
    environment |= {"OCL_ICD_VENDORS": str(tmp_path), "LD_DEBUG": "files"}
    script = "from strata.device.sycl import find_devices; print(len(find_devices('opencl', 'cpu')))"
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "1\n"
    assert "file=libregistered-gpu-driver.so" in done.stderr


@pytest.mark.parametrize(
    ("flags", "generation"),
    [
        ("avx2 fma avx512f avx512bw avx512vl avx512dq avx512_vnni avx512_vp2intersect", "cascadelake"),
        ("avx2 fma avx512f avx512bw avx512vl avx512dq", "skx"),
        ("avx2 fma avx_vnni", "core-avx2"),
        ("avx sse4_2", None),
    ],
)
def test_a_processor_is_named_to_the_runtime_by_what_it_can_do(flags, generation):
    assert host.cpu_generation(set(flags.split())) == generation


def test_only_the_named_line_is_withheld(capfd):
    with host.withholding(b"noise\n"):
        os.write(2, b"first\nnoise\nsecond\n")
    os.write(2, b"noise\n")
    assert capfd.readouterr().err == "first\nsecond\nnoise\n"


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/pods/one",
            {
                "pods/one/memory.max": "max",
                "pods/one/cpu.max": "max 100000",
                "pods/memory.max": "5000",
                "pods/memory.current": "3000",
                "pods/memory.stat": "anon 2300\nactive_file 200\ninactive_file 500",
                "pods/cpu.max": "50000 100000",
            },
        ),
        (
            "4:memory:/unseen\n2:cpu,cpuacct:/unseen\n0::/",
            {
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.usage_in_bytes": "3000",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 700",
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_memory_and_cores_stay_within_a_containers_limits(tmp_path, monkeypatch, own, files):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host.linux.machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host.linux.machine, "_GROUPS", tmp_path)
    assert (host.available_memory_bytes(), host.num_cores()) == (2700, 1)


@pytest.mark.parametrize(
    ("num_threads", "lost", "during", "placed"),
    [(3, set(), {4}, [{5}, {7}]), (2, set(), {4, 5, 7}, []), (3, {4, 5}, {4, 5, 7}, [{7}])],
    ids=["a thread for each core", "under a quota", "cores taken away"],
)
def test_pinning_keeps_to_the_callers_cores_and_gives_them_back(monkeypatch, num_threads, lost, during, placed):
    def set_affinity(thread_id, cores):
        if set(cores) <= lost:
            raise OSError(errno.EINVAL, "Invalid argument")
        masks[thread_id] = set(cores)

    masks = {0: {4, 5, 7}}
    monkeypatch.setattr(os, "sched_getaffinity", masks.get)
    monkeypatch.setattr(os, "sched_setaffinity", set_affinity)
    monkeypatch.setattr(host.pinning, "_placed_threads", set())
    with host.on_first_core(num_threads):
        assert masks[0] == during
    host.give_cores([threading.get_native_id(), -1, -2][:num_threads])
    assert masks.pop(0) == {4, 5, 7} and sorted(masks.values(), key=min) == placed

import os
import subprocess
import sys


def test_the_cpu_device_is_found_with_no_variable_set_and_hides_no_registered_driver(tmp_path):
    (tmp_path / "gpu.icd").write_text("libregistered-gpu-driver.so\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("LD_", "OCL_"))}
    environment |= {"OCL_ICD_VENDORS": str(tmp_path), "LD_DEBUG": "files"}
    script = "from strata.device.sycl import find_devices; print(len(find_devices('opencl', 'cpu')))"
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "1\n"
    assert "file=libregistered-gpu-driver.so" in done.stderr

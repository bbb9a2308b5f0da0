"""Drivers, permissions and settings, from what Linux shows under /sys and /dev."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from strata.measure.doctor.finding import Finding, failure, passed, warning
from strata.worker.options import ARC_RESERVE_MIB

_INTEL, _NVIDIA = "0x8086", "0x10de"
# The leading digits of the PCI ids of Arc's discrete cards.
_ALCHEMIST, _BATTLEMAGE = "0x56", "0xe2"
_SMALL_BAR_BYTES = 256 << 20


@dataclass(frozen=True)
class Machine:
    """`root` holds sys/ and dev/. `device_names` are the `--device` names that the runtimes offer."""

    root: Path
    kernel_release: str
    environment: Mapping[str, str]
    device_names: Sequence[str]
    reserve_mib: int

    def findings(self) -> Iterator[Finding]:
        cards = [path for path in sorted(self.root.glob("sys/bus/pci/devices/*")) if _read(path, "class")[:4] == "0x03"]
        intel, nvidia = ([card for card in cards if _read(card, "vendor") == maker] for maker in (_INTEL, _NVIDIA))
        for card in intel:
            yield from self._intel_card(card)
        if any(map(_is_arc, intel)):
            yield from self._intel_runtime()
        if nvidia:
            yield self._nvidia_runtime(nvidia)
        yield from self._variables()

    def _intel_card(self, card: Path) -> Iterator[Finding]:
        name, driver = f"Intel GPU {card.name} ({_read(card, 'device')})", _driver(card)
        # An integrated GPU that cannot be used is no loss.
        fault = failure if _is_arc(card) else warning
        is_battlemage = _read(card, "device").startswith(_BATTLEMAGE)
        if driver not in ("xe", "i915"):
            version = tuple(map(int, re.findall(r"\d+", self.kernel_release)[:2]))
            is_old = is_battlemage and version < (6, 12)
            remedy = "Install Linux 6.12 or later." if is_old else "Install the GPU's firmware, and see `sudo dmesg`."
            yield fault(f"{name} has the driver {driver or 'none'} under Linux {self.kernel_release}", remedy)
            return
        yield passed(f"{name} has the {driver} driver")
        for node in (self.root / "dev/dri" / path.name for path in card.glob("drm/renderD*")):
            if not node.exists():
                yield warning(f"{node} is not here", "To use that card in a container, add --device /dev/dri.")
            elif not os.access(node, os.R_OK | os.W_OK):
                remedy = f"Run `sudo usermod -aG {_group(node)} $USER`, and log in again."
                yield fault(f"this user may not open {node}", remedy)
        if _is_arc(card) and 0 < _largest_bar_bytes(card) <= _SMALL_BAR_BYTES:
            yield warning(
                f"{name} has no Resizable BAR", "Turn on Above 4G Decoding and Resizable BAR in the firmware."
            )
        if driver == "xe" and _is_arc(card) and self.reserve_mib < ARC_RESERVE_MIB:
            yield warning(
                f"past its memory the xe driver does not refuse, but may hang the machine; {self.reserve_mib} MiB are "
                "kept free",
                f"Give --vram-reserve-mib {ARC_RESERVE_MIB}, and more if the card also drives a display.",
            )

    def _intel_runtime(self) -> Iterator[Finding]:
        backends = {name.partition(":")[0] for name in self.device_names} & {"level_zero", "opencl"}
        if not backends:
            yield failure(
                "neither Level Zero nor OpenCL lists an Intel GPU",
                "Install current packages of intel-opencl-icd, libze1 and libze-intel-gpu1, as docs/arc.md shows.",
            )
        elif "level_zero" not in backends:
            yield warning("only OpenCL lists the Intel GPU", "Install libze1 and libze-intel-gpu1 for Level Zero.")
        variables = self.environment
        folder = variables.get("NEO_CACHE_DIR") or variables.get("XDG_CACHE_HOME") or variables.get("HOME")
        if variables.get("NEO_CACHE_PERSISTENT") == "0" or not (folder and os.access(folder, os.W_OK)):
            yield warning(
                "Intel's driver cannot keep what it compiles, so every start will be slow",
                "Set NEO_CACHE_DIR to a writable folder, and do not set NEO_CACHE_PERSISTENT=0.",
            )

    def _nvidia_runtime(self, cards: Sequence[Path]) -> Finding:
        drivers = sorted({_driver(card) or "none" for card in cards})
        if any(name.startswith("cuda:") for name in self.device_names):
            return passed(f"NVIDIA's driver {_read(self.root / 'sys/module/nvidia', 'version')} answers")
        if "nvidia" not in drivers:
            return failure(f"the NVIDIA card has the driver {drivers[0]}", "Install NVIDIA's own driver, and reboot.")
        control = self.root / "dev/nvidiactl"
        if control.exists() and not os.access(control, os.R_OK | os.W_OK):
            return failure(f"this user may not open {control}", f"Join the group {_group(control)}, and log in again.")
        return warning(
            "the NVIDIA card has its driver, but CUDA lists no card",
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, install libcuda1, or start the container with --gpus all.",
        )

    def _variables(self) -> Iterator[Finding]:
        hazards = {
            "OCL_ICD_VENDORS": "can hide the system's OpenCL drivers",
            "SYCL_CACHE_PERSISTENT": "is reported to crash on Battlemage cards",
            "IGC_EnableDPEmulation": "emulates 64-bit floats, which no kernel uses",
        }
        for name, hazard in hazards.items():
            if self.environment.get(name, "0") != "0":
                yield warning(f"{name} is set, which {hazard}", f"Unset {name} in the environment.")
        if "ONEAPI_DEVICE_SELECTOR" in self.environment and "cpu" not in self.device_names:
            yield warning("ONEAPI_DEVICE_SELECTOR hides the CPU", "Add `;opencl:cpu` to it to allow a CPU stage.")


def folder_finding(folder: Path) -> Finding:
    """Whether compiled kernels can be stored there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return failure(f"cannot write to {folder}: {error.strerror}", "Set STRATA_CACHE to a writable folder.")
    return passed(f"compiled kernels are kept in {folder}")


def _read(folder: Path, name: str) -> str:
    try:
        return (folder / name).read_text().strip()
    except OSError:
        return ""


def _is_arc(card: Path) -> bool:
    return _read(card, "device").startswith((_ALCHEMIST, _BATTLEMAGE))


def _driver(card: Path) -> str:
    return (card / "driver").resolve().name if (card / "driver").is_symlink() else ""


def _largest_bar_bytes(card: Path) -> int:
    """Each of the first six lines has a region's first and last address, and its flags."""
    regions = [[int(word, 16) for word in line.split()] for line in _read(card, "resource").splitlines()[:6]]
    return max((last - first + 1 for first, last, _ in regions if last), default=0)


def _group(path: Path) -> str:
    try:
        return path.group()
    except KeyError:
        return str(path.stat().st_gid)

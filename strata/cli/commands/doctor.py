"""`strata doctor`."""

import json
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

from strata import host
from strata.cli.options import json_switch, types_option
from strata.device.choice import Choice, all_choices, choose, usable_devices
from strata.device.target import TARGETS
from strata.errors import StrataError
from strata.folders import cache_folder
from strata.link.options import LinkOptions
from strata.measure.doctor.finding import Finding, failure, passed, warning
from strata.measure.doctor.kernels import KernelChecks, driver_findings, memory_findings
from strata.measure.doctor.links import link_findings
from strata.measure.doctor.machine import Machine, folder_finding
from strata.model.ops.repack import MATRIX_TYPES
from strata.model.slices import open_for_layers
from strata.options import group, list_of, option, whole
from strata.worker.options import StageOptions, model_operand

# One of each family of decoders. All of them take minutes to compile.
_FEW_TYPES = ("BF16", "Q8_0", "Q4_K", "IQ3_XXS")


@dataclass(frozen=True, kw_only=True)
class Arguments:
    model: str | None = model_operand(None, ", to check with the kernels of its types")
    device: str = option("auto", "--device", "DEVICE,...", str, "the devices to check, or none (all that are found)")
    types: tuple[str, ...] = types_option("matrix types, or all (the model's, else a few)")
    test_mib: int = option(256, "--test-mib", "N", whole(1), "memory to write and read back on each")
    remote_stages: tuple[str, ...] = option((), "--remote-stage", "HOST:PORT,...", list_of(str), "workers to check")
    json: bool = json_switch()
    stage: StageOptions = group(StageOptions, only=("reserve_mib",))
    link: LinkOptions = group(LinkOptions)


def main(arguments: Arguments) -> None:
    report = []
    for subject, findings in _examinations(arguments):
        if not arguments.json:
            print(subject, flush=True)
        for finding in findings:
            report.append({"subject": subject, **asdict(finding)})
            if not arguments.json:
                remedy = f"\n{'':11}{finding.remedy}" if finding.remedy else ""
                print(f"  {finding.level:<9}{finding.text}{remedy}", flush=True)
    if arguments.json:
        print(json.dumps(report))
    if num_failed := sum(finding["level"] == "failure" for finding in report):
        raise StrataError(f"{num_failed} of {len(report)} checks failed. Each has its remedy in the report.")


def _examinations(arguments: Arguments) -> Iterator[tuple[str, Iterator[Finding]]]:
    """Each subject with its findings, which are made as they are asked for."""
    type_names = _chosen_types(arguments.types)
    link = arguments.link
    names = [name.strip() for name in arguments.device.split(",") if name.strip() != "none"]
    devices = usable_devices() if names == ["auto"] else [choose(name) for name in names]
    yield "This machine", _machine_findings(arguments.stage.reserve_mib_on(TARGETS["intel-gpu"]))
    model_types: list[str] = []
    if arguments.model is not None:
        yield arguments.model, _model_findings(arguments.model, model_types)
    for address in (*arguments.remote_stages, *link.standbys):
        yield f"Worker {address}", link_findings(address, link)
    for choice in devices:
        yield choice.title, _device_findings(choice, type_names or model_types or _FEW_TYPES, arguments)


def _chosen_types(names: Sequence[str]) -> Sequence[str]:
    for name in names:
        if name not in (*MATRIX_TYPES, "ALL"):
            raise StrataError(f"There is no kernel for {name!r:.40}. Give --types all, or {', '.join(MATRIX_TYPES)}.")
    return MATRIX_TYPES if "ALL" in names else names


def _machine_findings(reserve_mib: int) -> Iterator[Finding]:
    choices = all_choices()
    names = [choice.name for choice in choices]
    system = f"{platform.system()} {platform.release()}"
    yield passed(f"{system}, {host.available_memory_bytes() >> 20:,} MiB of memory available")
    yield folder_finding(cache_folder("kernels"))
    yield from (passed(f"--device {choice.title}") for choice in choices if not choice.name.startswith("cpu:"))
    if "cpu" not in names:
        remedy = "Install Strata with its dependencies on Python 3.11, and on Linux under a path with no space."
        yield (warning if names else failure)("Intel's CPU runtime finds no device", remedy)
    elif "cpu:avx2" not in names:
        yield warning("the processor lacks AVX2, so a CPU stage is slow", "In a virtual machine, pass the host's CPU.")
    yield from (warning(*fault) for fault in host.driver_faults(names))
    yield from Machine(Path("/"), platform.release(), os.environ, names, reserve_mib).findings()


def _model_findings(name: str, type_names: list[str]) -> Iterator[Finding]:
    """Adds the types of the model's matrices to `type_names`."""
    try:
        model = open_for_layers(name)
    except StrataError as error:
        yield failure("the model does not open", str(error))
        return
    file, geometry = model.file, model.geometry
    found = {tensor.type.name for tensor in file.tensors.values() if len(tensor.shape) > 1}
    type_names += [type_name for type_name in MATRIX_TYPES if type_name in found]
    part = "; a slice with layers [{}, {})".format(*file.slice) if file.slice else ""
    yield passed(f"{model.name}: {geometry.architecture}, {geometry.num_layers} layers{part}; {', '.join(type_names)}")
    for path in file.missing_shards:
        yield warning(f"{path} is missing", "The main process needs it, and so does a worker whose layers are in it.")


def _device_findings(choice: Choice, type_names: Sequence[str], arguments: Arguments) -> Iterator[Finding]:
    # Opened anew for each, so that the memory test gives back what it took.
    for examine_open in (
        driver_findings,
        lambda device: memory_findings(device, arguments.stage.reserve_mib_on(device.target), arguments.test_mib),
        KernelChecks(type_names).findings,
    ):
        try:
            with closing(choice.open(choice.title)) as device:
                yield from examine_open(device)
        except (StrataError, RuntimeError) as error:
            yield failure(f"the device cannot be used: {error}", "Stop the programs on it, or update its driver.")

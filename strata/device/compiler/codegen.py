"""From kernels' LLVM to what a driver loads: SPIR-V or PTX."""

import subprocess
from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from dpcpp_llvm_spirv import get_llvm_spirv_path

from strata.device.compiler.entries import cpu_entry, gpu_entry
from strata.device.compiler.frontend import lowered, optimised
from strata.device.edits import edited
from strata.device.plan import Kernel
from strata.device.target import Target
from strata.kernels.sizes import LANES

_NVPTX = "nvptx64-nvidia-cuda"


def to_llvm(target: Target, kernel: Kernel) -> str:
    text = lowered(kernel)
    if target.backend != "nvidia":
        return optimised(text)
    machine = _nvidia_machine(target)
    text = edited(text, r"target datalayout.*", f'target datalayout = "{machine.target_data}"')
    return optimised(edited(text, "spir64-unknown-unknown", _NVPTX), machine)


def to_code(target: Target, kernel: Kernel, parts: Sequence[str]) -> bytes:
    """`parts` is `to_llvm` of each of the kernel's parts."""
    if target.backend == "cpu":
        (part,) = parts
        # x86 intrinsics take vectors of 32 bytes. The hint stops the runtime from vectorising across work-items.
        text = _annotated(cpu_entry(part, kernel.entry), "vec_type_hint", f"<{LANES} x float> undef, i32 0")
        return _translated(text, "+SPV_INTEL_vector_compute,+SPV_INTEL_function_pointers")
    text = gpu_entry(parts, kernel.entry)
    if target.backend == "intel":
        text = _annotated(text, "intel_reqd_sub_group_size", f"i32 {LANES}")
        return _translated(text, "+SPV_INTEL_subgroups,+SPV_KHR_integer_dot_product")
    module = llvm.parse_assembly(edited(text, "spir_kernel", "ptx_kernel"))
    return _nvidia_machine(target).emit_assembly(module).encode()


@cache
def _nvidia_machine(target: Target) -> Any:
    """The oldest card of the target. The driver compiles its PTX for whatever card it finds."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Level 3 adds value numbering, which takes long, and which the driver does anyway.
    return llvm.Target.from_triple(_NVPTX).create_target_machine(*target.ptx_for, opt=2)


def _annotated(text: str, name: str, operands: str) -> str:
    text = edited(text, r"(define spir_kernel .*) \{", rf"\1 !{name} !999999 {{")
    return f"{text}!999999 = !{{{operands}}}\n"


def _translated(text: str, extensions: str) -> bytes:
    command = [
        get_llvm_spirv_path(),
        "--spirv-max-version=1.2",
        f"--spirv-ext={extensions}",
        "--spirv-allow-unknown-intrinsics=llvm.x86.,llvm.prefetch",
        *("-o", "-", "-"),
    ]
    bitcode = llvm.parse_assembly(text).as_bitcode()
    return subprocess.run(command, input=bitcode, stdout=subprocess.PIPE, check=True).stdout

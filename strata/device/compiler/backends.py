"""From a kernel's LLVM to what a driver loads: SPIR-V or PTX."""

import re
import subprocess

import llvmlite.binding as llvm
from dpcpp_llvm_spirv import get_llvm_spirv_path

from strata.device.compiler.frontend import optimised
from strata.kernels.sizes import LANES, MAX_TEAMS

_NVPTX = "nvptx64-nvidia-cuda"
# Pascal is the first generation with `dp4a`; the driver compiles the PTX for whatever card it finds.
_OLDEST_NVIDIA, _PTX_VERSION = "sm_61", "+ptx63"


def to_spirv(text: str, entry: str, is_gpu: bool) -> bytes:
    text = optimised(text, entry)
    if is_gpu:
        extensions = "+SPV_INTEL_subgroups,+SPV_KHR_integer_dot_product"
        metadata = "intel_reqd_sub_group_size", f"i32 {LANES}"
    else:
        # x86 intrinsics take vectors of 32 bytes. The hint stops the runtime from vectorising across work-items.
        extensions = "+SPV_INTEL_vector_compute"
        metadata = "vec_type_hint", f"<{LANES} x float> undef, i32 0"
    text = re.sub(r"(define spir_kernel .*) \{", rf"\1 !{metadata[0]} !999999 {{", text)
    text += f"!999999 = !{{{metadata[1]}}}\n"
    command = [
        get_llvm_spirv_path(),
        "--spirv-max-version=1.2",
        f"--spirv-ext={extensions}",
        "--spirv-allow-unknown-intrinsics=llvm.x86.,llvm.prefetch",
        *("-o", "-", "-"),
    ]
    bitcode = llvm.parse_assembly(text).as_bitcode()
    return subprocess.run(command, input=bitcode, stdout=subprocess.PIPE, check=True).stdout


def to_ptx(text: str, entry: str) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(_NVPTX).create_target_machine(_OLDEST_NVIDIA, _PTX_VERSION, opt=3)
    text = re.sub(r"target datalayout.*", f'target datalayout = "{machine.target_data}"', text)
    text = optimised(text.replace("spir64-unknown-unknown", _NVPTX), entry, machine)
    ptx = machine.emit_assembly(llvm.parse_assembly(text.replace("spir_kernel", "ptx_kernel")))
    # The bound makes the driver leave enough registers for the largest group.
    return re.sub(r"(\.entry [^)]*\))", rf"\1\n.maxntid {MAX_TEAMS * LANES}, 1, 1", ptx).encode()

"""From a kernel's LLVM to what a driver loads: SPIR-V or PTX."""

import re
import subprocess

import llvmlite.binding as llvm
from dpcpp_llvm_spirv import get_llvm_spirv_path

from strata.device.compiler.frontend import optimised
from strata.kernels.forms.cpu import GROUP
from strata.kernels.sizes import LANES, MAX_TEAMS

_NVPTX = "nvptx64-nvidia-cuda"
# Pascal is the first generation with `dp4a`; the driver compiles the PTX for whatever card it finds.
_OLDEST_NVIDIA, _PTX_VERSION = "sm_61", "+ptx63"


# A CPU kernel becomes a function over a range of groups, which `strata.kernels.relay` calls. What the runtime can
# launch merely tells that function's address.
_CPU_STEP = """
define internal spir_func i32 @groups(i64 addrspace(1)* %arguments, i32 %first, i32 %end) #999999 {{
start:
{loads}
  br label %loop
loop:
  %group = phi i32 [%first, %start], [%next, %loop]
  call spir_func void @one_group({arguments}, i32 %group)
  %next = add i32 %group, 1
  %more = icmp slt i32 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret i32 0
}}
define spir_kernel void @{entry}(i64 addrspace(1)* %address) {{
  store i64 ptrtoint (i32 (i64 addrspace(1)*, i32, i32)* @groups to i64), i64 addrspace(1)* %address
  ret void
}}
attributes #999999 = {{ noinline "referenced-indirectly" }}
"""


def to_cpu_spirv(text: str, entry: str) -> bytes:
    text = optimised(text, entry)
    if f"@{GROUP}(" in text:
        text = _as_step(text, entry)
    # x86 intrinsics take vectors of 32 bytes. The hint stops the runtime from vectorising across work-items.
    text = _annotated(text, "vec_type_hint", f"<{LANES} x float> undef, i32 0")
    return _translated(text, "+SPV_INTEL_vector_compute,+SPV_INTEL_function_pointers")


def to_gpu_spirv(text: str, entry: str) -> bytes:
    text = _annotated(optimised(text, entry), "intel_reqd_sub_group_size", f"i32 {LANES}")
    return _translated(text, "+SPV_INTEL_subgroups,+SPV_KHR_integer_dot_product")


def _as_step(text: str, entry: str) -> str:
    kinds = [str(argument.type) for argument in llvm.parse_assembly(text).get_function(entry).arguments]
    loads = [
        f"  %word{n} = getelementptr i64, i64 addrspace(1)* %arguments, i32 {n}\n"
        f"  %typed{n} = bitcast i64 addrspace(1)* %word{n} to {kind} addrspace(1)*\n"
        f"  %argument{n} = load {kind}, {kind} addrspace(1)* %typed{n}"
        for n, kind in enumerate(kinds)
    ]
    arguments = ", ".join(f"{kind} %argument{n}" for n, kind in enumerate(kinds))
    text = re.sub(
        r"define spir_kernel void @\w+\((.*)\).* \{",
        r"define internal spir_func void @one_group(\1, i32 %group) alwaysinline {",
        text,
    )
    text = re.sub(rf"(tail )?call spir_func i32 @{GROUP}\(\).*", "add i32 %group, 0", text)
    text = re.sub(rf"declare .*@{GROUP}\(.*", "", text)
    return text + _CPU_STEP.format(loads="\n".join(loads), arguments=arguments, entry=entry)


def _annotated(text: str, name: str, operands: str) -> str:
    text = re.sub(r"(define spir_kernel .*) \{", rf"\1 !{name} !999999 {{", text)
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


def to_ptx(text: str, entry: str) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(_NVPTX).create_target_machine(_OLDEST_NVIDIA, _PTX_VERSION, opt=3)
    text = re.sub(r"target datalayout.*", f'target datalayout = "{machine.target_data}"', text)
    text = optimised(text.replace("spir64-unknown-unknown", _NVPTX), entry, machine)
    ptx = machine.emit_assembly(llvm.parse_assembly(text.replace("spir_kernel", "ptx_kernel")))
    # The bound makes the driver leave enough registers for the largest group.
    return re.sub(r"(\.entry [^)]*\))", rf"\1\n.maxntid {MAX_TEAMS * LANES}, 1, 1", ptx).encode()

"""The GPUs' back ends: a lane is a work-item, and a team is a sub-group of 16 (Intel) or half a warp (NVIDIA)."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

from llvmlite import ir

from strata.kernels.backends.base import F32, GLOBAL, I8, I16, I32, I64, LOCAL, PRIVATE, QUAD, VOID, Backend, call
from strata.kernels.sizes import LANES

_LINE_BYTES = 128
_MANGLED = {1: (I8, "h"), 2: (I16, "t"), 4: (I32, "j")}
_SHUFFLE = "_Z28__spirv_SubgroupShuffleINTELij"


def _built_in(b: ir.IRBuilder, built_in: str) -> ir.Value:
    """Dimension 0 of a built-in, as a call: Intel's GPU compiler crashes on the variable that numba-dpex reads."""
    name = f"__spirv_BuiltIn{built_in}"
    return b.trunc(call(b, f"_Z{len(name)}{name}i", I64, I32(0), traits=["readnone"]), I32)


def _sub_group_built_in(b: ir.IRBuilder, built_in: str) -> ir.Value:
    name = f"__spirv_BuiltIn{built_in}"
    return call(b, f"_Z{len(name)}{name}v", I32, traits=["readnone"])


class GpuBackend(Backend):
    """What the two kinds of GPU have in common. Memory is read 16 bytes a lane wherever the layout allows."""

    is_gpu = True

    @abstractmethod
    def num_items(self, b: ir.IRBuilder) -> ir.Value:
        """Work-items in a group."""

    @abstractmethod
    def launched_group(self, b: ir.IRBuilder) -> ir.Value:
        """The group's number within the launch."""

    @abstractmethod
    def swap_word(self, b: ir.IRBuilder, word: ir.Value, distance: int) -> ir.Value:
        """`swap`, for an integer."""

    def lanes(self, scalar: ir.Type) -> ir.Type:
        return scalar

    def spread(self, b: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return value

    def num_teams(self, b: ir.IRBuilder) -> ir.Value:
        return b.udiv(self.num_items(b), I32(LANES))

    def swap(self, b: ir.IRBuilder, value: ir.Value, distance: int) -> ir.Value:
        return b.bitcast(self.swap_word(b, b.bitcast(value, I32), distance), value.type)

    def swap_in_step(self, b: ir.IRBuilder, value: ir.Value, distance: int) -> ir.Value:
        """`swap`, where all the group's teams do the same."""
        return self.swap(b, value, distance)

    def shared(self, b: ir.IRBuilder, count: int) -> ir.Value:
        array = ir.GlobalVariable(b.module, ir.ArrayType(F32, count), b.module.get_unique_name("shared"), LOCAL)
        array.linkage, array.align, array.initializer = "internal", 16, ir.Constant(array.value_type, ir.Undefined)
        return b.gep(array, [I32(0), I32(0)])

    def lanes_at(self, b: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
        # A lane's private copy of an array has just its own elements, in the places of lane 0's.
        return pointer if pointer.type.addrspace == PRIVATE else b.gep(pointer, [self.lane(b)])

    def gather(self, b: ir.IRBuilder, pointer: ir.Value, indexes: ir.Value) -> ir.Value:
        return b.load(b.gep(pointer, [indexes]))

    def scatter(self, b: ir.IRBuilder, pointer: ir.Value, indexes: ir.Value, value: ir.Value) -> None:
        b.store(value, b.gep(pointer, [indexes]))

    def load_packed(self, b: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
        quads = b.bitcast(pointer, QUAD.as_pointer(pointer.type.addrspace))
        return b.bitcast(self._word(b, quads, index, 1), pointer.type.pointee)

    def load_interleaved(self, b: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
        quads = self.lanes_at(b, b.bitcast(pointer, QUAD.as_pointer(pointer.type.addrspace)))
        if pointer.type.pointee != I16:
            return b.bitcast(self._word(b, quads, index, LANES), pointer.type.pointee)
        word = self._word(b, quads, b.udiv(index, I32(2)), LANES)
        return b.trunc(b.lshr(word, b.mul(b.urem(index, I32(2)), I32(16))), I16)

    def _word(self, b: ir.IRBuilder, quads: ir.Value, index: ir.Value, stride: int) -> ir.Value:
        """One word of a 16-byte load. The optimiser merges the four loads that neighbouring indexes make."""
        quad = b.load(b.gep(quads, [b.mul(b.udiv(index, I32(4)), I32(stride))]), align=16)
        return b.extract_element(quad, b.urem(index, I32(4)))


class IntelOnCpuBackend(GpuBackend):
    """The Intel GPU's back end with a portable `dot4`, the one instruction of it that the CPU device lacks."""

    has_few_registers = lacks_byte_shuffle = True

    def lane(self, b: ir.IRBuilder) -> ir.Value:
        return b.urem(_sub_group_built_in(b, "SubgroupLocalInvocationId"), I32(LANES))

    def team(self, b: ir.IRBuilder) -> ir.Value:
        # From this the compiler knows that a team's pointers and branches are one for all its lanes.
        return _sub_group_built_in(b, "SubgroupId")

    def first(self, b: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return b.bitcast(call(b, _SHUFFLE, I32, b.bitcast(value, I32), I32(0), traits=["convergent"]), value.type)

    def num_items(self, b: ir.IRBuilder) -> ir.Value:
        return _built_in(b, "WorkgroupSize")

    def launched_group(self, b: ir.IRBuilder) -> ir.Value:
        return _built_in(b, "WorkgroupId")

    def load_lanes(self, b: ir.IRBuilder, pointer: ir.Value, align: int) -> ir.Value:
        # A block read has one address. Sixteen of 64 bits would take twice the registers of what they fetch.
        if pointer.type.addrspace != GLOBAL:
            return super().load_lanes(b, pointer, align)
        element, code = _MANGLED[align]
        name, start = f"_Z30__spirv_SubgroupBlockReadINTELPU3AS1K{code}", self.block_start(b, pointer, element)
        return b.bitcast(call(b, name, element, start, traits=["readonly", "convergent"]), pointer.type.pointee)

    def block_start(self, b: ir.IRBuilder, pointer: ir.Value, element: ir.Type) -> ir.Value:
        """The CPU device takes any address. Dropping the bits that a GPU may ignore makes a wrong one fail here too."""
        return b.inttoptr(b.and_(b.ptrtoint(pointer, I64), I64(-4)), element.as_pointer(GLOBAL))

    def opaque_bound(self, b: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return b.add(value, b.lshr(self.num_items(b), I32(15)))

    def swap_word(self, b: ir.IRBuilder, word: ir.Value, distance: int) -> ir.Value:
        return call(b, "_Z31__spirv_SubgroupShuffleXorINTELij", I32, word, I32(distance), traits=["convergent"])

    def barrier(self, b: ir.IRBuilder, whole_group: bool) -> None:
        work_group, sub_group, semantics = I32(2), I32(3), I32(0x110)  # SequentiallyConsistent, WorkgroupMemory
        if whole_group:
            call(b, "_Z22__spirv_ControlBarrierjjj", VOID, work_group, work_group, semantics, traits=["convergent"])
        else:
            # A sub-group is one hardware thread, so a fence is enough. The CPU device would take a control barrier
            # of any scope for the whole group's.
            call(b, "_Z21__spirv_MemoryBarrierjj", VOID, sub_group, semantics, traits=["convergent"])


class IntelBackend(IntelOnCpuBackend):
    """Intel Arc, through SPIR-V."""

    def block_start(self, b: ir.IRBuilder, pointer: ir.Value, element: ir.Type) -> ir.Value:
        return b.bitcast(pointer, element.as_pointer(GLOBAL))

    def dot4(self, b: ir.IRBuilder, total: ir.Value, codes: ir.Value, x: ir.Value, signed: bool) -> ir.Value:
        # Only the saturating form adds within the instruction. No sum comes near its limits.
        name = "_Z21__spirv_SDotAccSatKHRiiii" if signed else "_Z22__spirv_SUDotAccSatKHRiiii"
        return call(b, name, I32, x, codes, total, I32(0), traits=["readnone"])


class NvidiaBackend(GpuBackend):
    """NVIDIA, through PTX."""

    def lane(self, b: ir.IRBuilder) -> ir.Value:
        return b.urem(self._item(b), I32(LANES))

    def team(self, b: ir.IRBuilder) -> ir.Value:
        return b.udiv(self._item(b), I32(LANES))

    def first(self, b: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return value

    def num_items(self, b: ir.IRBuilder) -> ir.Value:
        return call(b, "llvm.nvvm.read.ptx.sreg.ntid.x", I32)

    def launched_group(self, b: ir.IRBuilder) -> ir.Value:
        return call(b, "llvm.nvvm.read.ptx.sreg.ctaid.x", I32)

    def swap_word(self, b: ir.IRBuilder, word: ir.Value, distance: int) -> ir.Value:
        return call(b, "llvm.nvvm.shfl.sync.bfly.i32", I32, self._members(b), word, I32(distance), I32(31))

    def swap_in_step(self, b: ir.IRBuilder, value: ir.Value, distance: int) -> ir.Value:
        # Half a warp's shuffle comes with a test and a branch, across which nothing is scheduled.
        word = call(b, "llvm.nvvm.shfl.sync.bfly.i32", I32, I32(-1), b.bitcast(value, I32), I32(distance), I32(31))
        return b.bitcast(word, value.type)

    def barrier(self, b: ir.IRBuilder, whole_group: bool) -> None:
        if whole_group:
            call(b, "llvm.nvvm.barrier0", VOID)
        else:
            call(b, "llvm.nvvm.bar.warp.sync", VOID, self._members(b))

    def dot4(self, b: ir.IRBuilder, total: ir.Value, codes: ir.Value, x: ir.Value, signed: bool) -> ir.Value:
        return self._instruction(b, "dp4a.s32.s32" if signed else "dp4a.u32.s32", codes, x, total)

    def permute(self, b: ir.IRBuilder, first: ir.Value, second: ir.Value, selector: ir.Value) -> ir.Value:
        """Four of eight bytes, by the four low nibbles of the selector."""
        return self._instruction(b, "prmt.b32", first, second, selector)

    def look_up(self, b: ir.IRBuilder, word: ir.Value, table: Sequence[int]) -> tuple[ir.Value, ir.Value]:
        permute = partial(self.permute, b)
        t = [I32(sum(entry % 256 << 8 * j for j, entry in enumerate(table[i : i + 4]))) for i in (0, 4, 8, 12)]
        within = b.and_(word, I32(0x77777777))
        between = b.or_(b.and_(b.lshr(word, I32(1)), I32(0x44444444)), I32(0x32103210))
        found = []
        for shift in (I32(0), I32(16)):
            selector = b.lshr(within, shift)
            found.append(permute(permute(t[0], t[1], selector), permute(t[2], t[3], selector), b.lshr(between, shift)))
        return permute(found[0], found[1], I32(0x6420)), permute(found[0], found[1], I32(0x7531))

    def request_weights(self, b: ir.IRBuilder, pointer: ir.Value, num_bytes: int) -> None:
        request = ir.InlineAsm(ir.FunctionType(VOID, [I64]), "prefetch.global.L2 [$0];", "l", side_effect=True)
        for first in range(0, num_bytes, LANES * _LINE_BYTES):
            offset = b.add(b.mul(self.lane(b), I32(_LINE_BYTES)), I32(first))
            offset = b.select(b.icmp_unsigned("<", offset, I32(num_bytes)), offset, I32(num_bytes - 1))
            b.call(request, [b.add(b.ptrtoint(pointer, I64), b.zext(offset, I64))])

    def await_earlier(self, b: ir.IRBuilder) -> None:
        b.call(ir.InlineAsm(ir.FunctionType(VOID, []), self.AWAIT, "~{memory}", side_effect=True), [])

    def load_settled(self, b: ir.IRBuilder, word: ir.Value) -> ir.Value:
        load = ir.InlineAsm(ir.FunctionType(I32, [I64]), "ld.global.cg.b32 $0, [$1];", "=r,l", side_effect=True)
        return b.call(load, [b.ptrtoint(word, I64)])

    def start_copy(self, b: ir.IRBuilder, destination: ir.Value, source: ir.Value) -> None:
        # From Ampere on. Plans for older cards have no kernel that asks for it.
        text, signature = "cp.async.ca.shared.global [$0], [$1], 16;", ir.FunctionType(VOID, [I32, I64])
        copy = ir.InlineAsm(signature, text, "r,l,~{memory}", side_effect=True)
        b.call(copy, [b.ptrtoint(destination, I32), b.ptrtoint(source, I64)])

    def await_copies(self, b: ir.IRBuilder) -> None:
        b.call(ir.InlineAsm(ir.FunctionType(VOID, []), "cp.async.wait_all;", "~{memory}", side_effect=True), [])

    def _item(self, b: ir.IRBuilder) -> ir.Value:
        return call(b, "llvm.nvvm.read.ptx.sreg.tid.x", I32)

    def _members(self, b: ir.IRBuilder) -> ir.Value:
        """The team's half of its warp: the other half may be elsewhere in the kernel."""
        return b.shl(I32(0xFFFF), b.and_(self._item(b), I32(LANES)))

    def _instruction(self, b: ir.IRBuilder, name: str, *operands: ir.Value) -> ir.Value:
        assembly = ir.InlineAsm(ir.FunctionType(I32, [I32] * 3), f"{name} $0, $1, $2, $3;", "=r,r,r,r")
        return b.call(assembly, operands, attrs=("readnone", "nounwind"))

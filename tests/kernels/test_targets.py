"""What the kernels become for devices that need not be present."""

import re
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pytest

import strata.kernels
from scripts import arc_floor
from strata.device.cache import THREAD_POOL, compile_kernels, kernel_path
from strata.device.plan import Kernel, kernels_of
from strata.device.ptx import capped, overlapping
from strata.device.target import TARGETS
from strata.kernels.sizes import FLOAT_TYPES
from strata.main.head import HeadLayout
from strata.model.model import Model
from strata.model.ops.repack import MATRIX_TYPES
from strata.model.synth.presets import synthetic_model
from strata.model.synth.tower import FLASH_NEXT_TOWER, synthetic_tower
from strata.model.vision.layout import TowerLayout
from strata.model.vision.mmproj import Tower
from strata.worker.options import StageConfig
from strata.worker.stage import StageLayout
from tests.support.arc import require_driver

NVIDIA_ALONE = re.compile("staged_|tensor_core")


def kernels_for(target_name, spec, kv_type, widths):
    model, target = Model(synthetic_model(spec)), TARGETS[target_name]
    stage = StageLayout(model, target, StageConfig(kv_type=kv_type), 0, model.geometry.num_layers)
    return kernels_of(chain(*(stage.launches[width] for width in widths), HeadLayout(model, target).launches[1]))


def tower_kernels(target_name):
    tower = Tower(synthetic_tower(replace(FLASH_NEXT_TOWER, num_blocks=1), "Q8_0"))
    layout = TowerLayout(tower, TARGETS[target_name], 64)
    return [kernel for kernel in kernels_of(chain(*layout.plans)) if kernel.name.startswith("vision.")]


def every_kernel(target_name):
    """Each kernel at Flash-Next's sizes, one bundle, and a product with each type."""
    flash = kernels_for(target_name, "flash-next,layers=4", "fp16", [1])
    whole = [*flash, *kernels_for(target_name, "llama-tiny,type=mixed", "int8", [1])]
    chunk = kernels_for(target_name, "flash-next,layers=4", "fp16", [512])
    others = [
        *(part for kernel in whole for part in kernel.parts),
        *(kernel for kernel in kernels_for(target_name, "llama-1b,layers=1", "fp16", [4, 512]) if is_quantized(kernel)),
        *(kernel for kernel in kernels_for(target_name, "flash-next,layers=4", "int8", [1]) if "attend" in kernel.name),
        *(kernel for kernel in chunk if re.search("hyper|merge|arrival", kernel.name)),
        next(kernel for kernel in chunk if "routed_gemm" in kernel.name),
        *tower_kernels(target_name),
        *map(Kernel.of, ("experts.count", "experts.sort", "expert_cache.exchange")),
        Kernel.of("expert_cache.admit", num_vectors=32),
        Kernel.of("experts.combine", num_used=8, has_shared=True),
        *map(Kernel.of, ("draft_entry.join", "sampling.chain.advance")),
        Kernel.of("sampling.chain.gather", is_half=True),
        Kernel.of("bandwidth.read"),
    ]
    return list(dict.fromkeys([next(kernel for kernel in flash if len(kernel.parts) > 2), *others]))


def nvidia_kernels():
    """Each kernel once, since the decoders are the other GPU's too."""
    kernels = [*every_kernel("intel-gpu"), *every_kernel("nvidia")]
    kernels += kernels_for("nvidia", "flash-next,layers=4", "fp16", [512])
    return [*{(kernel.name, bool(kernel.bundled)): kernel for kernel in kernels}.values()]


def compiled(target_name, kernels):
    compile_kernels(TARGETS[target_name], kernels)
    return {kernel: kernel_path(TARGETS[target_name], kernel) for kernel in kernels}


def is_quantized(kernel):
    return any(dict(part.options).get("weight_type", "F32") not in FLOAT_TYPES for part in kernel.parts)


def test_the_list_leaves_out_no_kernel_and_no_type():
    root = Path(strata.kernels.__file__).parent
    written = {
        ".".join([*path.relative_to(root).with_suffix("").parts, name])
        for path in root.rglob("*.py")
        for name in re.findall(r"@kernel\s+def (\w+)", path.read_text())
    }
    kernels = every_kernel("intel-gpu")
    assert {part.name for kernel in nvidia_kernels() for part in kernel.parts} == written - {THREAD_POOL.name}
    assert {kernel.name for kernel in kernels} == {name for name in written if not NVIDIA_ALONE.search(name)} - {
        THREAD_POOL.name
    }
    assert {dict(kernel.options).get("weight_type") for kernel in kernels} == {None, *MATRIX_TYPES}


def spirv_float_widths(code):
    words, widths, at = memoryview(code).cast("I"), set(), 5
    while at < len(words):
        if words[at] & 0xFFFF == 22:  # OpTypeFloat
            widths.add(words[at + 2])
        at += words[at] >> 16
    return widths


def assert_suits_an_arc(kernel, assembly):
    assert "(16|M0)" in assembly and ":df" not in assembly and not arc_floor.spilled_bytes(assembly), kernel
    assert bool(re.search(r"\bdp4a \(16", assembly)) == is_quantized(kernel), kernel
    if is_quantized(kernel):
        # Weights come 16 bytes a lane, unless a GEMM's team decodes less. Activations come once for all the lanes.
        assert re.search(rf"load\.ugm\.d32x{'[24]' if 'gemm' in kernel.name else 4}\.a", assembly), kernel
        assert re.search(r"load\.ugm\.d32x(4|8|16)t", assembly), kernel
        # Only the saturating dp4a does its own adding.
        assert re.search(r"\bdp4a \(16\S+\s+\(sat\)", assembly), kernel


def test_every_kernel_builds_for_an_arc_a770_with_dp4a_and_wide_loads_and_no_doubles_or_spills():
    require_driver()
    widths = set()
    for kernel, assembly in arc_floor.assemblies(every_kernel("intel-gpu"), "a770").items():
        widths |= spirv_float_widths(kernel_path(arc_floor.TARGET, kernel).read_bytes())
        assert_suits_an_arc(kernel, assembly)
    assert widths == {16, 32}


def test_the_longest_bundle_of_floats_and_codes_at_eight_columns_does_not_spill_on_an_a770():
    require_driver()
    bundles = [each for each in kernels_for("intel-gpu", "flash-next", "fp16", [8]) if "BF16" in str(each)]
    kernel = max(bundles, key=lambda each: len(each.parts))
    assert len(kernel.parts) == 5
    assert_suits_an_arc(kernel, arc_floor.assemblies([kernel], "a770")[kernel])


@pytest.mark.parametrize("card", ["b580", "b70"])
def test_the_hot_kernels_build_likewise_for_battlemage_and_iq4_takes_few_instructions(card):
    require_driver()
    every = every_kernel("intel-gpu")
    hot = [each for each in every if re.search("gemm|attend|delta_net|hyper.general.mix", each.name)]
    iq4 = [each for each in every if dict(each.options).get("weight_type", "").startswith("IQ4")]
    kernels = [*{each.name: each for each in hot}.values(), *(each for each in iq4 if ("columns", 1) in each.options)]
    clocks = {}
    for kernel, assembly in arc_floor.assemblies(kernels, card).items():
        assert_suits_an_arc(kernel, assembly)
        if kernel in iq4 and "general" in kernel.name:
            clocks[kernel] = 8 * arc_floor.costs(kernel, assembly, card).block["int"]
    assert len(clocks) >= 2 and min(clocks.values()) > 64 and max(clocks.values()) <= 900


def test_every_kernel_becomes_ptx_with_exact_rounding_and_no_spilled_arrays():
    for kernel, path in compiled("nvidia", nvidia_kernels()).items():
        ptx = path.read_text()
        assert f".entry {kernel.entry}(" in ptx, kernel
        # The driver may fuse a product and a sum unless they name their rounding.
        assert not re.search(r"\.f64|\.approx|\.ftz|\b(mul|add|sub)\.f32|\bcall", ptx), kernel
        assert ".local" not in ptx, kernel
        assert ("mma.sync" if "tensor_core" in kernel.name else "dp4a") in ptx or not is_quantized(kernel), kernel
        assert overlapping(capped(ptx, 128)).count("griddepcontrol.wait") == len(kernel.parts), kernel


def test_a_pascal_card_gets_ptx_with_nothing_that_it_lacks():
    kernels = kernels_for("nvidia-pascal", "flash-tiny", "fp16", [1, 512])
    for kernel, path in compiled("nvidia-pascal", [*{kernel.name: kernel for kernel in kernels}.values()]).items():
        ptx = path.read_text()
        assert ".target sm_61" in ptx and not re.search(r"mma\.sync|cp\.async|ldmatrix", ptx), kernel
        assert ("dp4a" in ptx) == is_quantized(kernel), kernel


@pytest.mark.parametrize(("target", "instruction"), [("cpu-vnni", b"vpdpbusd"), ("cpu-avx2", b"pmadd.ub.sw")])
def test_the_x86_forms_use_their_byte_products(target, instruction):
    kernels = [kernel for kernel in kernels_for(target, "llama-tiny", "fp16", [1, 8]) if is_quantized(kernel)]
    assert [instruction in path.read_bytes() for path in compiled(target, kernels).values()] == [True, True]

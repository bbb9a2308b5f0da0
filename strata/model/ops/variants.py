"""Which variant of a kernel runs, from what the target can do, and what each variant needs. All give the same bits.

A staged kernel copies its operands to shared memory while it works.
"""

from collections.abc import Iterable
from typing import NamedTuple

from strata.device.plan import Needs
from strata.device.ptx import USUAL_REGISTERS
from strata.device.target import Target
from strata.kernels.attention.sizes import MAX_SPLITS
from strata.kernels.sizes import BLOCK, BLOCK_WORDS, FLOAT_TYPES, HELD_BYTES, LANES, SEGMENT, TILE_COLUMNS, encoding_of
from strata.model.files.tensor_types import TENSOR_TYPES
from strata.model.ops.repack import grid_words, held_type, rounded_up
from strata.model.ops.tiling import MAX_NARROW, MAX_WINDOW, WINDOWS, columns, team_columns

# With these registers, each quarter of a core holds three warps. A GEMM is long, so starting the next launch early
# would only crowd the groups of a small one onto a few cores.
GEMM_NEEDS = Needs(168, may_overlap=False)
# Two warps to a quarter, whose registers hold a segment's sums, the totals, and the next weights.
TENSOR_CORE_NEEDS = Needs(255, may_overlap=False)
USUAL_NEEDS, ALL_REGISTERS = Needs(USUAL_REGISTERS), Needs(255)
# The values of a head that each team of staged attention takes, with registers for three warps to a quarter.
STAGED_TEAM_VALUES, STAGED_ATTENTION_NEEDS = 64, Needs(168)
# Without tensor cores, four teams take eight of a job's rows each.
DP4A_JOB_SIZE = 32

_MAX_GEMV_TEAMS, _FEW_GROUPS = 32, 80
# Of a group's 48 KiB of shared memory.
_STAGED_BYTES = 47 << 10


class Gemv(NamedTuple):
    """A work-group of a staged GEMV, which takes `sets` tiles and `columns` of a window's."""

    sets: int
    columns: int
    num_teams: int
    needs: Needs


def staged_gemv(target: Target, weight_type: str, width: int, num_blocks: int, sets: int = 0) -> Gemv | None:
    """For a window whose input fits in shared memory. Give `sets` if the kernel fixes it."""
    num_segments, encoding = -(-num_blocks * BLOCK // SEGMENT), encoding_of(weight_type)
    sets = sets or (4 if num_segments <= 3 else 2 if num_segments <= 5 else 1)
    num_columns, num_teams = columns(target, encoding, width), num_segments * sets
    num_words = num_columns * (num_blocks * BLOCK_WORDS[encoding] + num_teams * LANES)
    fits = num_teams <= _MAX_GEMV_TEAMS and 4 * (num_words + grid_words(weight_type, target).size) <= _STAGED_BYTES
    if not (target.has_async_copy and width <= MAX_WINDOW and fits):
        return None
    kind = held_type(TENSOR_TYPES[weight_type])
    held_bytes = min(kind.block_bytes * SEGMENT // kind.block_values, HELD_BYTES)
    return Gemv(sets, num_columns, num_teams, Needs(rounded_up(held_bytes // 4 + 24 + 4 * num_columns, 8)))


def shared_gemv(target: Target, weight_type: str, width: int, num_blocks: int, num_tiles: int) -> Gemv | None:
    """The same where work-groups may share out the columns: so that theirs fit, or so that there are enough groups."""
    panel = columns(target, encoding_of(weight_type), width)
    shares = [count for count in WINDOWS if panel % count == 0 and width <= MAX_WINDOW]
    fitting = [gemv for count in shares if (gemv := staged_gemv(target, weight_type, count, num_blocks))]
    return [None, *fitting[:1], *(g for g in fitting if num_tiles * panel >= _FEW_GROUPS * g.sets * g.columns)][-1]


def uses_quantized_gemm(target: Target, encoding: str, width: int) -> bool:
    return target.is_gpu and encoding == "int8" and width > MAX_NARROW


def uses_tensor_cores(target: Target, encoding: str, width: int) -> bool:
    return target.has_tensor_cores and uses_quantized_gemm(target, encoding, width)


def uses_staged_gemm(target: Target, encoding: str, width: int) -> bool:
    return target.has_async_copy and encoding == "f32" and width > MAX_NARROW


def uses_staged_delta_net(target: Target, width: int) -> bool:
    return target.has_async_copy and width > MAX_NARROW


def uses_flash_decoding(target: Target, width: int) -> bool:
    """Whether a row's positions are split among work-groups, since a few rows do not fill a device."""
    return width <= (64 if target.is_gpu else 8)


def uses_staged_attention(target: Target, width: int, head_size: int, num_runs: int) -> bool:
    fits = num_runs <= MAX_SPLITS and head_size / STAGED_TEAM_VALUES in (1, 2, 4)
    return target.has_async_copy and fits and not uses_flash_decoding(target, width)


def uses_decode_merge(target: Target, width: int, head_size: int) -> bool:
    return target.is_gpu and width <= MAX_WINDOW and head_size % BLOCK == 0


def uses_prefill_mix(target: Target, width: int) -> bool:
    """A chunk gains more from the best matmul for a hyper-connection's `up` than it loses to two more launches."""
    return target.is_gpu and width > MAX_NARROW


def matmul_needs(target: Target, weight_type: str, num_tiles: int, num_columns: int, *, is_routed: bool) -> Needs:
    """Of the general kernel, when a team takes that many tiles and columns."""
    if target.backend == "intel":
        return Needs(comes_last=weight_type in FLOAT_TYPES and num_columns > 4)
    if is_routed and num_columns == 1 and grid_words(weight_type, target).size:
        return Needs(64)  # These wait for arithmetic,
    if weight_type in FLOAT_TYPES and num_tiles == 1:
        return ALL_REGISTERS._replace(bundled_registers=USUAL_REGISTERS * (num_columns > 1))  # and these for memory.
    return USUAL_NEEDS


def panel_rows(target: Target, encoding: str, width: int) -> int:
    """The rows in a panel of the input to whichever matmul runs."""
    is_gemm = uses_staged_gemm(target, encoding, width) or uses_quantized_gemm(target, encoding, width)
    return TILE_COLUMNS if is_gemm else team_columns(target, encoding, width)


def job_size(target: Target, encodings: Iterable[str], width: int) -> int:
    """The most rows that pass through an expert together."""
    # The rows of a window seldom share an expert, and a GPU would compute all of a job's empty columns.
    if target.is_gpu and width <= MAX_NARROW:
        return 1
    gemm_size = TILE_COLUMNS if target.has_tensor_cores else DP4A_JOB_SIZE
    return min(
        gemm_size if uses_quantized_gemm(target, encoding, width) else team_columns(target, encoding, width)
        for encoding in encodings
    )

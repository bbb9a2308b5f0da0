"""The tile sizes of a matmul on each target. No choice made here can change a bit of a result.

A plan's `width` is the most rows that its pass takes. Each row is a column of a matmul's input.
"""

from strata.device.target import Target
from strata.kernels.sizes import BLOCK, BLOCK_WORDS, MAX_TEAMS, TILE_COLUMNS

MAX_WINDOW = 8
# Up to here a pass is the windows of a few slots, and a GPU spends more of it waiting than computing.
MAX_NARROW = 32
CPU_PANEL = 32
# Few sizes mean few kernels.
WINDOWS = 1, 2, 4, 6, MAX_WINDOW
_SHORT_CHUNK = 64
# Fewer than these leave a large GPU's cores idle if they go in pairs.
_FEW_TILES = 256
_FEW_TEAMS = 4


def plan_widths(max_rows: int) -> list[int]:
    """The widths that get a plan: windows, batches of them, a short chunk and a full one."""
    return sorted({min(width, max_rows) for width in (*WINDOWS, 16, MAX_NARROW, _SHORT_CHUNK, max_rows)})


def columns(target: Target, encoding: str, width: int) -> int:
    """The columns that a team multiplies with each weight that it decodes."""
    window = next((size for size in WINDOWS if size >= width), MAX_WINDOW)
    if target.is_gpu:
        return window
    if encoding == "f32":
        # Six columns of sums, a weight and an activation are what AVX2's registers hold.
        return 6 if width > MAX_WINDOW else 4 if window == MAX_WINDOW else window
    return 1 if width == 1 else CPU_PANEL


def is_rolled(target: Target, encoding: str, width: int) -> bool:
    """Whether the kernel loops over just the live columns."""
    return columns(target, encoding, width) == CPU_PANEL


def team_columns(target: Target, encoding: str, width: int) -> int:
    return min(width, CPU_PANEL) if is_rolled(target, encoding, width) else columns(target, encoding, width)


def max_tiles(target: Target) -> int:
    """The sets of eight running sums that a team has registers for, beside what it is working on."""
    return 4 if target.registers > 128 else 1


def tiles(target: Target, weight_type: str, width: int, num_tiles: int) -> int:
    """The tiles that a team multiplies with each load of the input, when the launch has `num_tiles` in all."""
    if width > MAX_NARROW:
        return max_tiles(target)
    # Two tiles of these codes take too many registers.
    if weight_type in ("Q5_K", "Q6_K") or num_tiles < _FEW_TILES:
        return 1
    # Looking up a table leaves less time for loading, even at one column.
    return min(2, max_tiles(target)) if width > 2 or (width == 1 and weight_type.startswith("IQ4")) else 1


def max_teams(target: Target, num_columns: int, num_teams: int) -> int:
    """The teams whose sums shared memory has room for. Room that goes unused keeps groups off a GPU's core."""
    if not target.is_gpu:
        return 1
    return _FEW_TEAMS if num_teams <= _FEW_TEAMS and num_columns > 2 else MAX_TEAMS


def activation_bytes(encoding: str, width: int, row_length: int) -> int:
    """Room for a matrix's input of up to `width` rows, in whole panels of any tiling."""
    return (width + TILE_COLUMNS) * -(-row_length // BLOCK) * BLOCK_WORDS[encoding] * 4

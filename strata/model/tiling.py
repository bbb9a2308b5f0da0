"""How each target wants a product cut up. No choice made here can change a bit of a result."""

from collections.abc import Iterable

from strata.device.target import Target
from strata.kernels.sizes import BLOCK, BLOCK_WORDS, LANES, SEGMENT, TILE_COLUMNS
from strata.model.layout import FLOAT_TYPES, grid_words

MAX_WINDOW = 8
# Up to here a pass is the windows of a few slots, and a GPU spends more of it waiting than computing.
MAX_NARROW = 32
CPU_PANEL = 32
# Few sizes mean few kernels.
_WINDOWS = 1, 2, 4, 6, MAX_WINDOW
_SHORT_CHUNK = 64
# Fewer than these leave a large GPU's cores idle if they go in pairs.
_FEW_TILES = 256
_MAX_WINDOW_TEAMS = 32
# Of a group's 48 KiB of shared memory.
_STAGED_BYTES = 47 << 10


def plan_widths(max_rows: int) -> list[int]:
    """The widths that get a plan: windows, batches of them, a short chunk and a full one."""
    return sorted({min(width, max_rows) for width in (*_WINDOWS, 16, MAX_NARROW, _SHORT_CHUNK, max_rows)})


def is_staged(target: Target, width: int) -> bool:
    """Whether a pass uses the kernels that copy their operands to shared memory while they work."""
    return target.copies_ahead and width > MAX_NARROW


def window_group(target: Target, weight_type: str, width: int, num_blocks: int, sets: int = 0) -> dict[str, int] | None:
    """The shape of a group of `strata.kernels.windows`, if that suits. `sets` is its tiles, where they are fixed."""
    num_segments, encoding = -(-num_blocks * BLOCK // SEGMENT), "f32" if weight_type in FLOAT_TYPES else "int8"
    sets = sets or (4 if num_segments <= 3 else 2 if num_segments <= 5 else 1)
    num_words = columns(target, encoding, width) * (num_blocks * BLOCK_WORDS[encoding] + num_segments * sets * LANES)
    num_words += grid_words(weight_type, True).size
    fits = width <= MAX_WINDOW and num_segments * sets <= _MAX_WINDOW_TEAMS and 4 * num_words <= _STAGED_BYTES
    return {"sets": sets, "max_teams": num_segments * sets} if target.copies_ahead and fits else None


def uses_tile_product(target: Target, encoding: str, width: int) -> bool:
    return target.has_tile_product and encoding == "int8" and width > MAX_NARROW


def columns(target: Target, encoding: str, width: int) -> int:
    """The columns that a team multiplies with each weight that it decodes, in a pass of up to `width` rows."""
    window = next((size for size in _WINDOWS if size >= width), MAX_WINDOW)
    if target.is_gpu:
        return window
    if encoding == "f32":
        # Six columns of sums, a weight and an activation are what AVX2's registers hold.
        return 6 if width > MAX_WINDOW else 4 if window == MAX_WINDOW else window
    return 1 if width == 1 else CPU_PANEL


def is_rolled(target: Target, encoding: str, width: int) -> bool:
    """Whether the kernel loops over just the live columns."""
    return columns(target, encoding, width) == CPU_PANEL


def panel_rows(target: Target, encoding: str, width: int) -> int:
    """The rows in a panel of the input to a product with up to `width` columns."""
    is_tiled = is_staged(target, width) if encoding == "f32" else uses_tile_product(target, encoding, width)
    return TILE_COLUMNS if is_tiled else _team_columns(target, encoding, width)


def _team_columns(target: Target, encoding: str, width: int) -> int:
    return min(width, CPU_PANEL) if is_rolled(target, encoding, width) else columns(target, encoding, width)


def tiles(target: Target, weight_type: str, width: int, num_tiles: int) -> int:
    """The tiles that a team multiplies with each load of the input, when the launch has `num_tiles` in all."""
    if width > MAX_NARROW:
        return target.max_tiles
    # Two tiles of these codes take too many registers.
    if weight_type in ("Q5_K", "Q6_K") or num_tiles < _FEW_TILES:
        return 1
    # Looking up a table leaves less time for loading, even at one column.
    return min(2, target.max_tiles) if width > 2 or (width == 1 and weight_type.startswith("IQ4")) else 1


def float_tiles(num_tiles: int) -> int:
    """The tiles of a group of `strata.kernels.float_tiles`. A matrix of few rows needs small groups to fill a GPU."""
    return 4 if num_tiles > 16 else 2


def job_size(target: Target, encodings: Iterable[str], width: int) -> int:
    """The most rows that pass through an expert together."""
    # The rows of a window seldom share an expert, and a GPU would compute all of a job's empty columns.
    if target.is_gpu and width <= MAX_NARROW:
        return 1
    return min(
        TILE_COLUMNS if uses_tile_product(target, encoding, width) else _team_columns(target, encoding, width)
        for encoding in encodings
    )


def activation_bytes(encoding: str, width: int, row_length: int) -> int:
    """Room for a matrix's input of up to `width` rows, in whole panels of any tiling."""
    return (width + TILE_COLUMNS) * -(-row_length // BLOCK) * BLOCK_WORDS[encoding] * 4

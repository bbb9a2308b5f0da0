"""How many registers a lane may have on NVIDIA. Left to itself, the driver saves them by having few loads in flight."""

from strata.device.plan import Kernel
from strata.kernels.formats import FORMATS
from strata.kernels.sizes import HELD_BYTES, LANES, MAX_TEAMS, SEGMENT

_CORE_REGISTERS, _USUAL, _MOST = 65536, 128, 255
# With these, each quarter of a core holds three warps.
_THIRD = 168


def max_registers(kernel: Kernel) -> int:
    """A bundle's products decide for it."""
    if kernel.name == "attention_chunks.attend":
        return _MOST
    products = [part for part in kernel.parts if "weight_type" in dict(part.options)]
    wanted = max((_wanted(part, len(products) == 1) for part in products), default=_USUAL)
    num_teams = max(MAX_TEAMS, *(int(dict(part.options).get("max_teams", 0)) for part in kernel.parts))
    return min(wanted, _CORE_REGISTERS // (-(-num_teams // 8) * 8 * LANES) // 8 * 8)


def _wanted(kernel: Kernel, is_alone: bool) -> int:
    options = dict(kernel.options)
    quantized, columns = FORMATS.get(str(options["weight_type"])), int(options.get("columns", 1))
    if "tiles." in kernel.name:
        return _THIRD
    if "windows." in kernel.name:
        num_bytes = quantized.block_bytes * SEGMENT // quantized.block_values if quantized else HELD_BYTES
        return -(-(min(num_bytes, HELD_BYTES) // 4 + 24 + 4 * columns) // 8) * 8
    if kernel.name == "matrix.routed_product" and columns == 1 and quantized and quantized.grid_words:
        return 64  # These wait for arithmetic,
    if kernel.name.startswith("matrix.") and not quantized and options["tiles"] == 1 and (columns == 1 or is_alone):
        return _MOST  # and these for memory.
    return _USUAL

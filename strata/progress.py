"""Progress bars on stderr."""

from tqdm import tqdm


def progress_bar(label: str, total: int, unit: str) -> tqdm:
    """A bar that is drawn on a terminal only and erased when closed. The unit "B" is scaled to MB or GB."""
    return tqdm(desc=label, total=total, unit=unit, unit_scale=unit == "B", leave=False, disable=None)

"""The tower and the limits that the options leave to be chosen, and the memory that those take."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from strata.device.device import device_bytes
from strata.device.target import Target
from strata.errors import StrataError
from strata.main.vision.images import ImageReader
from strata.main.vision.options import VisionOptions
from strata.model.model import Model
from strata.model.vision.layout import TowerLayout
from strata.model.vision.mmproj import Tower, find_tower, open_tower, pad_token


@dataclass(frozen=True)
class Vision:
    """A model's tower for the head's target, with the reader that fits images to it.

    Unless it `is_required`, the planner may give it up.
    """

    tower: Tower
    reader: ImageReader
    target: Target
    is_required: bool

    def layout(self) -> TowerLayout:
        return TowerLayout(self.tower, self.target, self.reader.most_tokens)

    @cached_property
    def memory_bytes(self) -> int:
        return device_bytes(self.layout().buffers)


def choose_tower(model: Model, options: VisionOptions) -> Tower | None:
    if options.mmproj is False:
        return None
    return find_tower(model) if isinstance(options.mmproj, bool | None) else open_tower(model, Path(options.mmproj))


def choose_vision(model: Model, options: VisionOptions, target: Target) -> Vision | None:
    """None if the model is to read text alone. Raises StrataError if a tower that was asked for cannot be used."""
    return vision_with(model, choose_tower(model, options), options, target)


def vision_with(model: Model, tower: Tower | None, options: VisionOptions, target: Target) -> Vision | None:
    """The same, for what `choose_tower` has given."""
    if tower is None or (pad_id := pad_token(model)) is None:
        if options.mmproj:
            raise StrataError(f"No vision tower was found beside {model.file.source}. Name one with --mmproj FILE.")
        return None
    return Vision(tower, ImageReader(pad_id, *options.limits(target.is_gpu)), target, bool(options.mmproj))

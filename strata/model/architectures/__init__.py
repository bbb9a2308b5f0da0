"""The architectures that Strata runs, by their names in GGUF. Each is a function that builds one layer."""

import re
from collections.abc import Callable

from strata.device.target import TARGETS, Target
from strata.errors import StrataError
from strata.model.architectures import llama, qwen3, qwen35
from strata.model.attention import Pages
from strata.model.blocks import NormedProjection
from strata.model.builder import Builder, Layer
from strata.model.file import ModelFile
from strata.model.geometry import positive, read_geometry, unusable

_ARCHITECTURES: dict[str, Callable[[Builder, int], Layer]] = {
    "llama": llama.layer,
    "qwen3": qwen3.dense_layer,
    "qwen3moe": qwen3.experts_layer,
    "qwen35": qwen35.dense_layer,
    "qwen35moe": qwen35.experts_layer,
}


class Model:
    """A file whose metadata and table of tensors have been checked against each other."""

    def __init__(self, file: ModelFile) -> None:
        name = file.metadata.get("general.architecture")
        if not isinstance(name, str) or name not in _ARCHITECTURES:
            raise StrataError(
                f"{file.source} has the architecture {name!r:.60}, which Strata does not run. "
                f"Use a model of one of these: {', '.join(_ARCHITECTURES)}."
            )
        self.file, self.geometry, self._layer = file, read_geometry(file), _ARCHITECTURES[name]

        # Building everything once, for any target, asks for every tensor that the model needs.
        build = self._builder(TARGETS["cpu-portable"])
        self.embedding = build.tensors.get("token_embd.weight", self.geometry.vocab_size, self.geometry.width)
        build.head()
        for index in range(self.geometry.num_layers):
            self._layer(build, index)
        draft_layers = range(self.geometry.num_layers, positive(file, "block_count"))
        for tensor in build.tensors.unused:
            if not ((layer := re.match(r"blk\.([0-9]{1,9})\.", tensor)) and int(layer[1]) in draft_layers):
                raise unusable(file, f"the `{name}` architecture has no tensor {tensor!r}")

    def layers(self, target: Target, begin: int, end: int, pages: Pages) -> list[Layer]:
        build = self._builder(target, pages)
        return [self._layer(build, index) for index in range(begin, end)]

    def head(self, target: Target) -> NormedProjection:
        return self._builder(target).head()

    def _builder(self, target: Target, pages: Pages | None = None) -> Builder:
        return Builder(self.file, self.geometry, target, pages or Pages("f32", 1, 1))

"""The architectures that Strata runs, by their names in GGUF."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from strata.device.target import TARGETS, Target
from strata.errors import StrataError
from strata.model.architectures import llama, qwen3, qwen4exp, qwen35
from strata.model.blocks import Front
from strata.model.builder import Builder
from strata.model.file import ModelFile
from strata.model.geometry import positive, read_geometry, unusable
from strata.model.layer import Layer
from strata.model.pages import Pages
from strata.model.ple import NgramTable, Ple


@dataclass(frozen=True)
class _Architecture:
    layer: Callable[[Builder, int], Layer]
    head: Callable[[Builder], Front] = lambda build: build.head(build.norm("output_norm"))
    table: Callable[[Builder], NgramTable | None] = lambda build: None


_ARCHITECTURES = {
    "llama": _Architecture(llama.layer),
    "qwen3": _Architecture(qwen3.layer),
    "qwen3moe": _Architecture(qwen3.layer),
    "qwen35": _Architecture(qwen35.layer),
    "qwen35moe": _Architecture(qwen35.layer),
    "qwen4exp": _Architecture(qwen4exp.layer, qwen4exp.head, qwen4exp.table),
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
        self.file, self.geometry, self._architecture = file, read_geometry(file), _ARCHITECTURES[name]

        # Building everything once, for any target, asks for every tensor that the model needs.
        build = self._builder(TARGETS["cpu-portable"])
        self.embedding = build.tensors.get("token_embd.weight", self.geometry.vocab_size, self.geometry.width)
        self.table = self._architecture.table(build)
        self._architecture.head(build)
        layers = (self._architecture.layer(build, index) for index in range(self.geometry.num_layers))
        self._reads_table = [any(isinstance(block, Ple) for block in layer.blocks) for layer in layers]
        draft_layers = range(self.geometry.num_layers, positive(file, "block_count"))
        for tensor in build.tensors.unused:
            if not ((layer := re.match(r"blk\.([0-9]{1,9})\.", tensor)) and int(layer[1]) in draft_layers):
                raise unusable(file, f"the `{name}` architecture has no tensor {tensor!r}")

    def table_width(self, begin: int, end: int) -> int:
        """How many values of the n-gram table layers [begin, end) need with each row."""
        return self.table.width if self.table and any(self._reads_table[begin:end]) else 0

    def layers(self, target: Target, begin: int, end: int, pages: Pages) -> list[Layer]:
        build = self._builder(target, pages)
        return [self._architecture.layer(build, index) for index in range(begin, end)]

    def head(self, target: Target) -> Front:
        return self._architecture.head(self._builder(target))

    def _builder(self, target: Target, pages: Pages | None = None) -> Builder:
        return Builder(self.file, self.geometry, target, pages or Pages("f32", 1, 1))

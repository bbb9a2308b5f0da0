"""A model: its file, its geometry, and the layers that its architecture builds."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from strata.device.target import TARGETS, Target
from strata.errors import StrataError
from strata.model.architectures import llama, qwen3, qwen4exp, qwen35
from strata.model.architectures.builder import Builder
from strata.model.architectures.requantized import as_held
from strata.model.architectures.tensors import AbsentTensor
from strata.model.blocks.dense import Front
from strata.model.blocks.layer import Layer
from strata.model.blocks.ple import NgramTable
from strata.model.files.fingerprint import settings_digest, tensors_digest
from strata.model.files.geometry import positive, read_geometry, unusable
from strata.model.files.recent_rows import RecentRows
from strata.model.files.tensor import ModelFile, Tensor
from strata.model.hub.locate import DEFAULT_MODEL, open_named, preview_named
from strata.model.ops.kv_pages import Pages
from strata.model.synth.presets import SYNTH_PREFIX, synthetic_model

_ANY_TARGET = TARGETS["cpu-portable"]
_SHARED_BY_LAYERS = ("rope_freqs.weight",)
# What the main process reads. A worker may have only some of them, so it knows them by name.
_OUTSIDE_LAYERS = re.compile(r"((per_layer_)?token_embd|output(_norm|_hc_norm|_hc_down|_hc_up)?)\.weight")
# Ollama keeps a vision tower and a draft layer in the model's file, in forms of its own. They are not read.
_BUNDLED = "v.", "mm.", "mtp."


@dataclass(frozen=True)
class _Architecture:
    layer: Callable[[Builder, int], Layer]
    head: Callable[[Builder], Front] = lambda build: build.head(build.norm("output_norm"))
    table: Callable[[Builder], NgramTable | None] = lambda build: None
    table_width: Callable[[ModelFile, int], int] = lambda file, index: 0


_ARCHITECTURES = {
    "llama": _Architecture(llama.layer),
    "qwen3": _Architecture(qwen3.layer),
    "qwen3moe": _Architecture(qwen3.layer),
    "qwen35": _Architecture(qwen35.layer),
    "qwen35moe": _Architecture(qwen35.layer),
    "qwen4exp": _Architecture(qwen4exp.layer, qwen4exp.head, qwen4exp.table, qwen4exp.table_width),
}


class Model:
    """A file whose metadata and table of tensors have been checked against each other.

    The file may be a part of a model. Asking for something that it lacks then raises StrataError, which says where
    the missing tensor is.
    """

    def __init__(self, file: ModelFile) -> None:
        name = file.metadata.get("general.architecture")
        if not isinstance(name, str) or name not in _ARCHITECTURES:
            raise StrataError(
                f"{file.source} has the architecture {name!r:.60}, which Strata does not run. "
                f"Use a model of one of these: {', '.join(_ARCHITECTURES)}."
            )
        layers = {_layer_of(tensor_name) for tensor_name in file.tensors}
        if file.is_whole and 0 not in layers and any(".nextn." in tensor_name for tensor_name in file.tensors):
            raise StrataError(f"{file.source} holds a draft layer alone. Give it to --mtp, and its model as MODEL.")
        self.file, self.geometry, self._architecture = file, read_geometry(file), _ARCHITECTURES[name]
        self.name = file.name
        self._by_layer: dict[int | None, list[Tensor]] = defaultdict(list)
        for tensor in file.tensors.values():
            self._by_layer[_layer_of(tensor.name)].append(tensor)
        self._absent: dict[int, str] = {}
        self._digests: dict[int, bytes] = {}
        self._check_tensors()

    @cached_property
    def embedding(self) -> Tensor:
        return self._embedding(self.builder(_ANY_TARGET))

    @cached_property
    def recent_embeddings(self) -> RecentRows:
        return RecentRows(self.embedding)

    @cached_property
    def table(self) -> NgramTable | None:
        return self._architecture.table(self.builder(_ANY_TARGET))

    def table_width(self, begin: int, end: int) -> int:
        """How many values of the n-gram table layers [begin, end) need with each row."""
        return max((self._architecture.table_width(self.file, index) for index in range(begin, end)), default=0)

    def check_layers(self, begin: int, end: int) -> None:
        """Raise StrataError unless the model has those layers and the file has their tensors."""
        if not 0 <= begin < end <= self.geometry.num_layers:
            raise StrataError(
                f"Layers [{begin}, {end}) are not a range of this model's {self.geometry.num_layers}. "
                f"Choose --stage-begin below --stage-end, and that at most {self.geometry.num_layers}."
            )
        for index in range(begin, end):
            if index in self._absent:
                raise StrataError(self._absent[index])

    def layers(self, target: Target, begin: int, end: int, pages: Pages) -> list[Layer]:
        build = self.builder(target, pages)
        return [self._architecture.layer(build, index) for index in range(begin, end)]

    def head(self, target: Target) -> Front:
        return self._architecture.head(self.builder(target))

    def builder(self, target: Target, pages: Pages | None = None, file: ModelFile | None = None) -> Builder:
        return Builder(file or self.file, self.geometry, target, pages or Pages("f32", 1, 1))

    def layer_tensors(self, index: int) -> list[Tensor]:
        """All that a layer may read: its own, and those that the layers share."""
        return [*self._by_layer[index], *(t for t in self._by_layer[None] if t.name in _SHARED_BY_LAYERS)]

    def held_tensors(self, index: int) -> list[Tensor]:
        """The same, in the types that a device holds them in."""
        return [as_held(self.file, tensor) for tensor in self.layer_tensors(index)]

    def fingerprint(self, begin: int, end: int) -> str:
        """The same in every file that holds these layers, and different after quantizing or training them.

        A preview has none.
        """
        self.check_layers(begin, end)
        if self.file.is_preview:
            return ""
        digest = hashlib.sha256(settings_digest(self.file, self.geometry.num_layers))
        for index in range(begin, end):
            if index not in self._digests:
                self._digests[index] = tensors_digest(self.layer_tensors(index))
            digest.update(self._digests[index])
        return digest.hexdigest()[:16]

    def _embedding(self, build: Builder) -> Tensor:
        return build.tensors.get("token_embd.weight", self.geometry.vocab_size, self.geometry.width)

    def _check_tensors(self) -> None:
        """Building everything once, for any target, asks for every tensor that the model needs."""
        build, num_layers = self.builder(_ANY_TARGET), self.geometry.num_layers
        if self.file.is_whole:
            for part in (self._embedding, self._architecture.table, self._architecture.head):
                part(build)
        for index in range(num_layers):
            try:
                self._architecture.layer(build, index)
            except AbsentTensor as error:
                self._absent[index] = str(error)
        draft_layers = range(num_layers, positive(self.file, "block_count"))
        for name in build.tensors.unused:
            layer = _layer_of(name)
            if layer is None:
                is_known = not self.file.is_whole and (name in _SHARED_BY_LAYERS or _OUTSIDE_LAYERS.fullmatch(name))
            else:
                is_known = layer in draft_layers or layer in self._absent
            if not (is_known or name.startswith(_BUNDLED)):
                raise unusable(self.file, f"the `{self.geometry.architecture}` architecture has no tensor {name!r}")


def open_model(name: str | None, whole: bool = True, check: Callable[[Model], object] = lambda preview: None) -> Model:
    """Unless `whole`, the file may be a slice, or lack shards.

    A model on the hub is downloaded only if its preview is one that Strata runs, and `check` of it raises nothing.
    """
    name = DEFAULT_MODEL if name is None else name
    if name.startswith(SYNTH_PREFIX):
        return Model(synthetic_model(name))
    return Model(open_named(name, whole, lambda preview: check(Model(preview))))


def preview_model(name: str | None) -> Model:
    """A model that can be planned but not run. Of one on the hub, only the headers are fetched."""
    name = DEFAULT_MODEL if name is None else name
    return Model(
        replace(synthetic_model(name), is_preview=True) if name.startswith(SYNTH_PREFIX) else preview_named(name)
    )


def _layer_of(tensor_name: str) -> int | None:
    match = re.match(r"blk\.([0-9]{1,9})\.", tensor_name)
    return int(match[1]) if match else None

"""Finds a model's draft (MTP) layer, in a sidecar or inside the model, and checks that the two belong together."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from strata.device.target import TARGETS
from strata.errors import StrataError, printable
from strata.model.architectures.builder import Builder, Reader
from strata.model.architectures.draft_entry import DraftEntry
from strata.model.blocks.layer import Layer
from strata.model.files.geometry import read_geometry, unusable
from strata.model.files.shards import shard_names
from strata.model.files.tensor import ModelFile, Tensor
from strata.model.files.tensor_types import decode_picked_rows
from strata.model.hub.locate import companions_of, open_companion
from strata.model.hub.names import DRAFT_LAYER
from strata.model.model import Model, qwen4exp, qwen35

log = logging.getLogger(__name__)

_ARCHITECTURES = {"qwen4exp": qwen4exp, "qwen35": qwen35, "qwen35moe": qwen35}
# Q8_0 drafts as well as wider types in half their memory.
_PREFERRED_BITS = 8.5
# A self-contained sidecar repeats these, and the model's own serve instead.
_SHARED = "token_embd.weight", "output.weight", "output_norm.weight", "rope_freqs.weight"
# Quantizing or fine-tuning leaves an embedding far closer than this, and another training run far from it.
_MIN_COSINE, _NUM_COMPARED_ROWS = 0.5, 16


def has_draft_layer(model: Model) -> bool:
    """Whether the model's own file holds one that Strata can run."""
    name = f"blk.{model.geometry.num_layers}.nextn.eh_proj.weight"
    return model.geometry.architecture in _ARCHITECTURES and name in model.file.tensors


def find_draft_file(model: Model) -> Path | None:
    """The best sidecar near the model's file that fits it, if any. One that does not fit is logged and passed over."""
    if model.geometry.architecture not in _ARCHITECTURES:
        return None
    return _best_sidecar(model, _sidecars_near(model))


def open_draft_file(model: Model, path: Path | None) -> ModelFile:
    """The draft layer's tensors under their current names, with those that it shares with the model.

    `path` is a sidecar, its folder or a hub name. Without one, the layer is the model's own or a sidecar's near it.
    """
    architecture = model.geometry.architecture
    if architecture not in _ARCHITECTURES:
        raise StrataError(f"A {architecture} model has no draft layer. Leave out --mtp; lookups draft without one.")
    if path is None and has_draft_layer(model):
        return _draft_tensors(model, model.file)
    if path is None or path.is_dir():
        found = _sidecars_in(path) if path else _sidecars_near(model)
        # A single one is opened whether it fits or not, so that the error says what is wrong with it.
        chosen = found[0] if len(found) == 1 else _best_sidecar(model, found)
        if chosen is None:
            inside = "" if path else f"{model.file.source} has no draft layer inside, and "
            raise StrataError(
                f"{inside}{path or Path(model.file.source).parent} has {len(found)} files named mtp-*.gguf"
                f"{', of which none fits' * bool(found)}. Name one with --mtp FILE."
            )
        path = chosen
    return _draft_tensors(model, _open_sidecar(model, path))


def build_draft_layer(build: Builder) -> tuple[DraftEntry, Layer, Reader]:
    """From a builder of such a file: the entry, the layer, and how the output matrix reads the layer's rows."""
    return _ARCHITECTURES[build.geometry.architecture].draft_layer(build)


def _sidecars_near(model: Model) -> list[Path]:
    """Those in the model's folder, then in the one above: a repository may have a folder for each quantization.

    If there are none, the one that its hub name brings.
    """
    found = [path for home in model.file.homes for folder in (home, home.parent) for path in _sidecars_in(folder)]
    return list(dict.fromkeys(found)) or companions_of(model.file, DRAFT_LAYER)


def _sidecars_in(folder: Path) -> list[Path]:
    """`mtp-*.gguf`, and every GGUF file in `MTP/`, in either case. Of shards, the first."""
    found = []
    for pattern in "[mM][tT][pP]-*", "[mM][tT][pP]/*", *["*"] * (folder.name.upper() == "MTP"):
        with suppress(OSError):
            found += sorted(path for path in folder.glob(pattern) if path.suffix.lower() == ".gguf")
    return list(dict.fromkeys(path.with_name(shard_names(path.name)[0]) for path in found))


def _best_sidecar(model: Model, paths: list[Path]) -> Path | None:
    """Of those that fit: one that bears the model's name, then the nearest to Q8_0 in size, then the first."""
    ranks = {}
    for path in paths:
        try:
            file = _draft_tensors(model, _open_sidecar(model, path))
        except StrataError as error:
            log.warning("not drafting with %s: %s", printable(str(path)), printable(str(error)))
            continue
        own = [tensor for name, tensor in file.tensors.items() if name not in _SHARED]
        bits = 8 * sum(t.num_bytes for t in own) / sum(t.num_rows * t.shape[-1] for t in own)
        ranks[path] = str(file.metadata.get("general.name")) != model.name, round(abs(bits - _PREFERRED_BITS))
    return min(ranks, key=ranks.__getitem__, default=None)


def _draft_tensors(model: Model, file: ModelFile) -> ModelFile:
    prefix = f"blk.{model.geometry.num_layers}."
    tensors = {name: tensor for name, tensor in file.tensors.items() if name.startswith(prefix)}
    if not any(name.startswith("blk.0.") for name in file.tensors):
        for name, tensor in file.tensors.items():
            if name.startswith("output_hc_"):
                tensors.setdefault(f"{prefix}nextn.hc_head_{name.removeprefix('output_hc_')}", tensor)
    shared = {name: model.file.tensors[name] for name in _SHARED if name in model.file.tensors}
    joined = replace(file, tensors=tensors | shared)
    _check_match(model, file, joined)
    _check_tensors(model, joined, prefix)
    return joined


def _check_tensors(model: Model, file: ModelFile, prefix: str) -> None:
    """Building the layer once, for any target, asks for every tensor that it needs."""
    build = model.builder(TARGETS["cpu-portable"], file=file)
    build_draft_layer(build)
    for part, take in ("embed_tokens", build.tensors.get), ("shared_head_head", build.tensors.matrix):
        if (name := f"{prefix}nextn.{part}.weight") in file.tensors:
            take(name, model.geometry.vocab_size, model.geometry.width)
    for name in build.tensors.unused:
        # A draft layer that attends densely may still carry its indexer.
        if name.startswith(prefix) and not name.startswith(f"{prefix}indexer."):
            raise unusable(file, f"a draft layer has no tensor {name!r}")


def _open_sidecar(model: Model, path: Path) -> ModelFile:
    def check(preview: ModelFile) -> None:
        _draft_tensors(model, _as_sidecar(model, preview))

    return _as_sidecar(model, open_companion(model.file, path, DRAFT_LAYER, check))


def _as_sidecar(model: Model, file: ModelFile) -> ModelFile:
    path = file.source
    if any(name.startswith("mtp.") for name in file.tensors):
        raise StrataError(
            f"{path} keeps Hugging Face's mtp.* tensor names, a convention that Strata does not read. "
            f"Use a sidecar whose tensors are named blk.{model.geometry.num_layers}.*."
        )
    if not any(".nextn." in name for name in file.tensors):
        raise StrataError(f"{path} holds no draft layer. Give --mtp the model's mtp-*.gguf sidecar.")
    return file


def _check_match(model: Model, file: ModelFile, joined: ModelFile) -> None:
    def refuse(reason: str) -> StrataError:
        return StrataError(
            f"{file.source} is the draft layer of another model: {reason}. Use the sidecar made for {model.name}."
        )

    if (architecture := file.metadata.get("general.architecture")) != model.geometry.architecture:
        raise refuse(f"its architecture is {architecture!r:.60}, not {model.geometry.architecture}")
    for (name, its), ours in zip(asdict(read_geometry(joined)).items(), asdict(model.geometry).values(), strict=True):
        # The layer is run with the model's values of these.
        if its != ours and name not in ("context_length", "rope_scaling"):
            raise refuse(f"its {name} is {its}, not {ours}")
    its_tokens, our_tokens = (each.metadata.get("tokenizer.ggml.tokens") for each in (file, model.file))
    if isinstance(its_tokens, Sequence) and isinstance(our_tokens, Sequence) and [*its_tokens] != [*our_tokens]:
        raise refuse("it has another vocabulary")
    if (embedding := file.tensors.get("token_embd.weight")) and not _are_alike(embedding, model.embedding):
        raise refuse("it has other embeddings")


def _are_alike(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    rows = np.arange(_NUM_COMPARED_ROWS) * first.num_rows // _NUM_COMPARED_ROWS
    a, b = (decode_picked_rows(tensor, rows) for tensor in (first, second))
    return bool(np.vdot(a, b) >= _MIN_COSINE * np.linalg.norm(a) * np.linalg.norm(b))

"""Finds a model's draft (MTP) layer, in a sidecar or inside the model, and checks that the two belong together."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from strata.errors import StrataError
from strata.model.architectures import Model, qwen4exp, qwen35
from strata.model.builder import Builder, Reader
from strata.model.draft_entry import DraftEntry
from strata.model.file import ModelFile, Tensor
from strata.model.geometry import read_geometry
from strata.model.gguf_reader import open_gguf
from strata.model.layer import Layer
from strata.model.tensor_types import decode_picked_rows

_ARCHITECTURES = {"qwen4exp": qwen4exp, "qwen35": qwen35, "qwen35moe": qwen35}
_SIDECAR_NAMES = "mtp-*.gguf", "MTP/mtp-*.gguf"
# A self-contained sidecar repeats these, and the model's own serve instead.
_SHARED = "token_embd.weight", "output.weight", "output_norm.weight", "rope_freqs.weight"
# Quantizing or fine-tuning leaves an embedding far closer than this, and another training run far from it.
_MIN_COSINE, _NUM_COMPARED_ROWS = 0.5, 16


def has_draft_layer(model: Model) -> bool:
    """Whether the model's own file holds one that Strata can run."""
    name = f"blk.{model.geometry.num_layers}.nextn.eh_proj.weight"
    return model.geometry.architecture in _ARCHITECTURES and name in model.file.tensors


def open_draft_file(model: Model, path: Path | None) -> ModelFile:
    """The draft layer's tensors under their current names, with those that it shares with the model.

    `path` is a sidecar or its folder. Without one, the layer is the model's own or that of the sidecar beside it.
    """
    architecture, prefix = model.geometry.architecture, f"blk.{model.geometry.num_layers}."
    if architecture not in _ARCHITECTURES:
        raise StrataError(f"A {architecture} model has no draft layer. Leave out --mtp; lookups draft without one.")
    file = model.file if path is None and has_draft_layer(model) else _open_sidecar(model, path)
    tensors = {name: tensor for name, tensor in file.tensors.items() if name.startswith(prefix)}
    if not any(name.startswith("blk.0.") for name in file.tensors):
        for name, tensor in file.tensors.items():
            if name.startswith("output_hc_"):
                tensors.setdefault(f"{prefix}nextn.hc_head_{name.removeprefix('output_hc_')}", tensor)
    shared = {name: model.file.tensors[name] for name in _SHARED if name in model.file.tensors}
    joined = replace(file, tensors=tensors | shared)
    _check_match(model, file, joined)
    return joined


def build_draft_layer(build: Builder) -> tuple[DraftEntry, Layer, Reader]:
    """From a builder of such a file: the entry, the layer, and how the output matrix reads the layer's rows."""
    return _ARCHITECTURES[build.geometry.architecture].draft_layer(build)


def _open_sidecar(model: Model, path: Path | None) -> ModelFile:
    if path is None or path.is_dir():
        folder = path or Path(model.file.source).parent
        found = sorted(each for pattern in _SIDECAR_NAMES for each in folder.glob(pattern))
        if len(found) != 1:
            inside = "" if path else f"{model.file.source} has no draft layer inside, and "
            raise StrataError(f"{inside}{folder} has {len(found)} files named mtp-*.gguf. Name one with --mtp FILE.")
        (path,) = found
    file = open_gguf(path)
    if any(name.startswith("mtp.") for name in file.tensors):
        raise StrataError(
            f"{path} keeps the checkpoint's mtp.* tensor names, a convention that Strata does not read. "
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
        if its != ours and name != "context_length":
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

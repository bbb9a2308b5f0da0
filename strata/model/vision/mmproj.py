"""A vision tower's file, which llama.cpp calls an mmproj: its sizes, and whether it belongs to a model."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from strata.errors import StrataError, printable
from strata.kernels.vision.sizes import HEAD_STEP, PATCH_SIDE, TOKEN_PATCHES
from strata.model.architectures.tensors import Tensors
from strata.model.files.digests import identity
from strata.model.files.geometry import positive, setting, unusable
from strata.model.files.tensor import ModelFile
from strata.model.hub.locate import companions_of, open_companion
from strata.model.hub.names import VISION_TOWER
from strata.model.model import Model

log = logging.getLogger(__name__)

SEEING_ARCHITECTURES = "qwen4exp", "qwen35", "qwen35moe"
IMAGE_PAD = "<|image_pad|>"
_PROJECTOR, _MAX_HEAD_SIZE = "qwen3vl_merger", 128
# Of several files of one tower, the first of these. BF16 holds the published weights exactly.
_PREFERRED_TYPES = "BF16", "F16", "Q8_0"
# What a name may say of its model: the release, as in Qwen3.5, and the size, as in 0.8B. A converter names a model
# after its folder, where a point is often left out or is an underscore, so only the digits count.
_NAME_PARTS = (
    re.compile(r"qwen[ _-]?(\d(?:[._]?\d)?)(?!\d*(?:\.\d+)?b(?![a-z]))"),
    re.compile(r"(?<![a-z\d.])(0_\d|\d+(?:\.\d+)?)b(?![a-z\d])"),
)


@dataclass(frozen=True)
class TowerSizes:
    """The position table is a square of `table_side` rows, and `out_width` is that of the model's embeddings."""

    num_blocks: int
    width: int
    num_heads: int
    inner_width: int
    table_side: int
    out_width: int

    @property
    def head_size(self) -> int:
        return self.width // self.num_heads

    def matrices(self) -> Iterator[tuple[str, int, int]]:
        """Each one's name, rows and row length. All have a bias."""
        width, inner, joined = self.width, self.inner_width, TOKEN_PATCHES * self.width
        for prefix in (f"v.blk.{index}." for index in range(self.num_blocks)):
            yield from [(f"{prefix}attn_qkv", 3 * width, width), (f"{prefix}attn_out", width, width)]
            yield from [(f"{prefix}ffn_up", inner, width), (f"{prefix}ffn_down", width, inner)]
        yield from [("mm.0", joined, joined), ("mm.2", self.out_width, joined)]

    def norms(self) -> list[str]:
        return [*(f"v.blk.{index}.ln{n}" for index in range(self.num_blocks) for n in (1, 2)), "v.post_ln"]

    def flops(self, num_tokens: int) -> int:
        """Of the matrices and attention, for one image."""
        num_patches = TOKEN_PATCHES * num_tokens
        products = sum(
            r * n * (num_tokens if name.startswith("mm.") else num_patches) for name, r, n in self.matrices()
        )
        return 2 * (products + 2 * self.num_blocks * self.width * num_patches**2)


class Tower:
    """A tower's file, whose metadata and table of tensors have been checked against each other."""

    def __init__(self, file: ModelFile) -> None:
        if file.metadata.get("general.architecture") != "clip":
            raise StrataError(f"{file.source} is not a vision tower. Give --mmproj the model's mmproj-*.gguf.")
        self.file, self.sizes, self.name = file, _read_sizes(file), file.name
        self.epsilon = positive(file, "vision.attention.layer_norm_epsilon", float)
        self.mean, self.std = (_channels(file, f"vision.image_{name}") for name in ("mean", "std"))
        if not self.std.all():
            raise unusable(file, "clip.vision.image_std holds a zero")
        s, tensors = self.sizes, Tensors(file)
        for name, num_rows, length in s.matrices():
            tensors.matrix(f"{name}.weight", num_rows, length)
            tensors.get(f"{name}.bias", num_rows)
        for name in ("v.patch_embd.bias", *(f"{norm}.{part}" for norm in s.norms() for part in ("weight", "bias"))):
            tensors.get(name, s.width)
        for name in ("v.patch_embd.weight", "v.patch_embd.weight.1"):
            tensors.get(name, s.width, 3, PATCH_SIDE, PATCH_SIDE)
        tensors.get("v.position_embd.weight", s.table_side**2, s.width)
        for name in tensors.unused:
            raise unusable(file, f"a {_PROJECTOR} tower has no tensor {name!r:.80}")

    @property
    def matrix_type(self) -> str:
        """That of most of its matrices. A quantized file keeps those in F16 whose rows are not whole blocks."""
        return self.file.tensors["mm.0.weight"].type.name

    @cached_property
    def fingerprint(self) -> bytes:
        """Of every byte, since the prefix cache on disk keeps what this tower made of an image."""
        return identity(self.file)

    def check_fits(self, model: Model) -> None:
        """Raise StrataError if it is another model's. Equal widths do not rule that out, so names are compared too."""
        reason = None
        if model.geometry.architecture not in SEEING_ARCHITECTURES or pad_token(model) is None:
            raise StrataError(
                f"{model.name} takes no images: that needs the token {IMAGE_PAD}, and an architecture among "
                f"{', '.join(SEEING_ARCHITECTURES)}. Leave out --mmproj."
            )
        if self.sizes.out_width != model.geometry.width:
            reason = f"it gives rows of {self.sizes.out_width}, and the model takes {model.geometry.width}"
        for pattern in _NAME_PARTS:
            own, wanted = (pattern.search(name.lower()) for name in (self.name, model.name))
            if own and wanted and re.findall(r"\d", own[1]) != re.findall(r"\d", wanted[1]):
                reason = reason or "their names give another release or size"
        if reason:
            raise StrataError(
                f"{self.file.source} is the vision tower of {self.name}, not of {model.name}: {reason}. "
                "Use the mmproj file that was published with the model."
            )


def pad_token(model: Model) -> int | None:
    """The id that stands in a prompt for each of an image's tokens."""
    with suppress(ValueError):
        return list(model.file.metadata.get("tokenizer.ggml.tokens", ())).index(IMAGE_PAD)
    return None


def open_tower(model: Model, path: Path) -> Tower:
    """The tower at `path`, which may be a hub name. Raises StrataError unless it fits the model."""

    def fitting(file: ModelFile) -> Tower:
        (tower := Tower(file)).check_fits(model)
        return tower

    return fitting(open_companion(model.file, path, VISION_TOWER, fitting))


def find_tower(model: Model) -> Tower | None:
    """The best one near the model's file that fits it, if any. One that does not fit is logged and passed over."""
    towers = []
    paths = _files_near(model) or companions_of(model.file, VISION_TOWER)
    for path in paths if model.geometry.architecture in SEEING_ARCHITECTURES else ():
        try:
            towers.append(open_tower(model, path))
        except StrataError as error:
            log.warning("not reading images with %s: %s", printable(path.name), printable(str(error)))

    def rank(tower: Tower) -> tuple[bool, int]:
        return tower.name != model.name, (*_PREFERRED_TYPES, tower.matrix_type).index(tower.matrix_type)

    return min(towers, key=rank, default=None)


def is_mmproj(name: str) -> bool:
    """Publishers put the word first, or after the model's name."""
    return "mmproj" in name.lower() and name.lower().endswith(".gguf")


def _files_near(model: Model) -> list[Path]:
    """Those in the model's folder, or else in the one above: a repository may have a folder for each quantization."""
    homes = model.file.homes
    for folder in (*homes, *(home.parent for home in homes)):
        with suppress(OSError):
            if found := sorted(path for path in folder.iterdir() if is_mmproj(path.name)):
                return found
    return []


def _read_sizes(file: ModelFile) -> TowerSizes:
    kind = setting(file, "projector_type", setting(file, "vision.projector_type"))
    has_deepstack = any(name.startswith("v.deepstack.") for name in file.tensors)
    if str(kind) != _PROJECTOR or has_deepstack or np.any(setting(file, "vision.is_deepstack_layers")):
        raise StrataError(
            f"{file.source} is the vision tower of {file.name}, and not of a kind that Strata runs: "
            f"{'it has deepstack layers' if str(kind) == _PROJECTOR else f'its projector is {kind!r:.60}'}. "
            "Use the mmproj file that was published with the model."
        )
    keys = "block_count", "embedding_length", "attention.head_count", "feed_forward_length", "image_size"
    num_blocks, width, num_heads, inner, image_size = (positive(file, f"vision.{key}") for key in keys)
    merge_size = positive(file, "vision.spatial_merge_size", int, 2)
    if (positive(file, "vision.patch_size"), merge_size) != (PATCH_SIDE, math.isqrt(TOKEN_PATCHES)):
        raise unusable(file, f"Strata takes patches of {PATCH_SIDE} pixels, merged two by two")
    if width % (num_heads * HEAD_STEP) or width // num_heads > _MAX_HEAD_SIZE:
        raise unusable(file, f"the size of a head must be a multiple of {HEAD_STEP}, up to {_MAX_HEAD_SIZE}")
    out_width = positive(file, "vision.projection_dim")
    return TowerSizes(num_blocks, width, num_heads, inner, image_size // PATCH_SIDE, out_width)


def _channels(file: ModelFile, key: str) -> np.ndarray:
    values = np.ravel(setting(file, key, ()))
    if values.shape != (3,) or values.dtype.kind != "f" or not np.isfinite(values).all():
        raise unusable(file, f"clip.{key} must be three numbers")
    return values.astype(np.float64)

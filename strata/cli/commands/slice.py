"""`strata slice`."""

import math
from dataclasses import dataclass
from pathlib import Path

from strata.errors import StrataError
from strata.folders import CACHE_REMEDY, cache_folder
from strata.model.files.gguf_reader import open_gguf
from strata.model.files.gguf_writer import write_gguf
from strata.model.files.tensor import DiskNeed, ModelFile
from strata.model.hub.room import OUT_REMEDY, check_room
from strata.model.layer_cache import LayerCache
from strata.model.layer_files import layer_bytes
from strata.model.slices import open_for_layers, slice_of, with_layers
from strata.options import REQUIRED, group, option, switch
from strata.worker.options import LayerRange, model_operand


@dataclass(frozen=True, kw_only=True)
class Arguments:
    model: str = model_operand(REQUIRED)
    out: Path = option(REQUIRED, "-o --out", "FILE", Path, "the file to write")
    force: bool = switch("--force", "replace FILE even if it is not a slice")
    layers: LayerRange = group(LayerRange)


def main(arguments: Arguments) -> None:
    model = open_for_layers(arguments.model)
    first, last = model.file.slice or (0, model.geometry.num_layers)
    begin = first if arguments.layers.begin is None else arguments.layers.begin
    end = arguments.layers.end or last
    model.check_layers(begin, end)
    _check_replaceable(arguments.out, model.file, arguments.force)
    cache = LayerCache(cache_folder("models") / "slicing", math.inf)
    if model.file.is_preview:
        num_bytes = sum(layer_bytes(model, index) for index in range(begin, end))
        fetching = DiskNeed(cache.folder, max(num_bytes - cache.held_bytes(), 0), CACHE_REMEDY)
        check_room(arguments.model, fetching, DiskNeed(arguments.out.parent, num_bytes, OUT_REMEDY))
    fetched = with_layers(model, begin, end, cache)
    write_gguf(slice_of(fetched, begin, end), arguments.out)
    for file in fetched.file.open_files:
        if file.path.parent == cache.folder:
            cache.discard(file.path)
    print(arguments.out)


def _check_replaceable(out: Path, source: ModelFile, force: bool) -> None:
    """Only an empty file or another slice is overwritten without `force`, and never a file of `source`."""
    if not out.is_file() or not out.stat().st_size:
        return
    if any(out.samefile(file.path) for file in source.open_files):
        raise StrataError(f"{out} is the model itself. Give --out another path.")
    try:
        if force or open_gguf(out, whole=False).slice:
            return
    except StrataError:
        pass
    raise StrataError(f"{out} exists and is not a slice. Give --out another path, or pass --force to replace it.")

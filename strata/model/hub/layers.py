"""A GGUF model on the hub, of which a worker fetches some layers by range, whatever shards they are in.

The hub has digests of whole files only. These bytes are checked at the handshake, against the main process's.
"""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import lru_cache, partial

from strata.atomic_file import explaining_write_errors, write_atomically
from strata.folders import CACHE_REMEDY, cache_folder
from strata.model.files.mapped import FileRows
from strata.model.files.open_file import OpenFile
from strata.model.files.tensor import ModelFile, Tensor
from strata.model.hub.choice import choose
from strata.model.hub.locate import record_path
from strata.model.hub.names import parse_hub_name
from strata.model.hub.remote import RemoteFile, open_remote
from strata.model.hub.transfer import HubFile, Span, append_spans
from strata.model.layer_cache import LayerCache
from strata.progress import progress_bar

log = logging.getLogger(__name__)


def open_on_hub(name: str) -> ModelFile | None:
    """The model whose tensors `fetch_layers` takes, or None if it is here already or has to be converted."""
    record, hub_name = record_path(f"layers of {name}"), parse_hub_name(name)
    assert hub_name is not None
    with suppress(OSError, ValueError):
        return open_remote([HubFile(**shard) for shard in json.loads(record.read_bytes())])
    choice = choose(hub_name)
    if choice.is_converted or choice.is_downloaded:
        return None
    shards = [*map(choice.revision.file, choice.names)]
    file = open_remote(shards)
    with explaining_write_errors(cache_folder("models"), CACHE_REMEDY):
        write_atomically(record, json.dumps([*map(asdict, shards)]).encode())
    return file


def fetch_layers(layers: Sequence[Sequence[Tensor]], cache: LayerCache) -> tuple[dict[str, Tensor], list[OpenFile]]:
    """Each layer's tensors, read from its file in the cache, and those files. What is there is not fetched."""
    ordered = (sorted(tensors, key=_place) for tensors in layers)
    by_path = {cache.path(json.dumps([*map(_place, each)]).encode()): each for each in ordered}
    sizes = {path: sum(tensor.num_bytes for tensor in each) for path, each in by_path.items()}
    say_busy = lru_cache(partial(log.info, "waiting for another process that is filling %s", cache.folder))  # Once.
    with (
        cache.filling(sizes, say_busy) as held,
        progress_bar("Downloading layers", sum(sizes.values()), "B", sum(held)) as bar,
    ):
        for (path, each), num_held in zip(by_path.items(), held, strict=True):
            if num_held < sizes[path]:
                for piece in append_spans(path, _joined(each)):
                    bar.update(len(piece))
        files = [*map(OpenFile, by_path)]
    tensors = {}
    for file, each in zip(files, by_path.values(), strict=True):
        offset = 0
        for tensor in each:
            tensors[tensor.name] = replace(tensor, read_rows=FileRows(file, offset, tensor.num_rows, tensor.row_bytes))
            offset += tensor.num_bytes
    return tensors, files


def _span(tensor: Tensor) -> Span:
    rows = tensor.read_rows
    assert isinstance(rows, FileRows) and isinstance(rows.file, RemoteFile)
    return Span(rows.file.file, rows.offset, rows.offset + tensor.num_bytes)


def _place(tensor: Tensor) -> tuple[str, int, int]:
    file, start, stop = _span(tensor)
    return file.digest, start, stop


def _joined(tensors: Sequence[Tensor]) -> list[Span]:
    """Neighbours take one request."""
    spans: list[Span] = []
    for span in map(_span, tensors):
        follows = spans and (spans[-1].file, spans[-1].stop) == (span.file, span.start)
        spans.append(spans.pop()._replace(stop=span.stop) if follows else span)
    return spans

"""A worker with no model: it gets the header and its layers from the main process, and keeps the layers on disk."""

import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from strata.errors import StrataError
from strata.link import messages
from strata.link import stage_pb2 as pb
from strata.link.batch import Runner, StageInfo
from strata.link.grpc_stream import ServerStream
from strata.link.handshake import DIGEST_BYTES, DamagedLayers, check_worker, each_digest
from strata.link.offer import Offer
from strata.model.files.open_file import OpenFile
from strata.model.files.sent_header import decode_header
from strata.model.layer_files import layer_bytes, with_layer_files
from strata.model.model import Model
from strata.progress import progress_bar
from strata.worker.daemon.source import ModelSource

log = logging.getLogger(__name__)

_RECEIPT = pb.Reply(receipt=pb.Receipt()).SerializeToString()


class _Received(NamedTuple):
    model: Model
    digests: bytes

    def close(self) -> None:
        """A file that stayed open could not make room for another."""
        for file in self.model.file.open_files:
            file.close()


class ReceivingSource:
    """Implements `StageSource` and `Receiver`, around a `source` that has no model."""

    layers = None

    def __init__(self, source: ModelSource) -> None:
        self._source, self._cache = source, source.cache
        self._surveyed: Model | None = None
        self._received: _Received | None = None
        self._lock = threading.Lock()
        self._preview = lru_cache(maxsize=2)(lambda header: Model(decode_header(header)))

    def open(self) -> None:
        self._source.open()

    def note_header(self, header: bytes) -> None:
        self._surveyed = self._preview(header)

    def offer(self, held_bytes: int, is_timed: bool) -> Offer:
        return self._source.offer(held_bytes, is_timed, self._surveyed)

    def describe(self, wanted: StageInfo) -> StageInfo:
        """It has whatever model it is sent. Its limits are checked once that is known."""
        return wanted

    def receive(self, stream: ServerStream, wanted: StageInfo) -> StageInfo:
        stream.send([pb.Reply(no_model=pb.NoModel()).SerializeToString()])
        request = messages.parse(pb.Request, stream.receive())
        messages.expect(request, "manifest")
        preview, digests = self._preview(request.manifest.header), request.manifest.layer_digests
        check_worker(self._source.describe(wanted, preview), wanted)
        layers, paths = range(wanted.begin, wanted.end), [*map(self._cache.path, each_digest(digests))]
        if len(digests) != DIGEST_BYTES * len(layers) or len(set(paths)) != len(layers):
            raise StrataError(f"a manifest must have a digest of its own for each of the {len(layers)} layers.")
        sizes = {path: layer_bytes(preview, index) for index, path in zip(layers, paths, strict=True)}
        if unused := self._exchange(None):
            unused.close()
        with self._cache.filling(sizes, partial(_say_busy, stream)) as held:
            if missing_bytes := sum(sizes.values()) - sum(held):
                log.info("receiving %s bytes of layers into %s", f"{missing_bytes:,}", self._cache.folder)
                _append(stream, sizes, held)
            files = dict(zip(layers, map(OpenFile, paths), strict=True))
        self._exchange(_Received(with_layer_files(preview, files), digests))
        return replace(wanted, layer_digests=digests)

    def load(self, wanted: StageInfo | None) -> Runner:
        if not (wanted and (received := self._exchange(None))):
            raise DamagedLayers([])  # A load for an earlier link has just taken them.
        try:
            if received.digests != wanted.layer_digests:
                raise DamagedLayers([])
            return self._source.load(wanted, received.model)
        except DamagedLayers as error:
            for index in error.layers:
                file = received.model.file.open_files[index - wanted.begin]
                log.warning("layer %d in %s is damaged, and is fetched again", index, file.path)
                self._cache.discard(file.path)
            raise
        finally:
            received.close()

    def _exchange(self, received: _Received | None) -> _Received | None:
        """The layers that no load has taken yet, in whose place it puts `received`."""
        with self._lock:
            held, self._received = self._received, received
        return held


def _say_busy(stream: ServerStream) -> None:
    stream.send([messages.encode_wait("another worker on its machine is receiving layers")])
    stream.flush()


def _append(stream: ServerStream, sizes: Mapping[Path, int], held: Sequence[int]) -> None:
    """Ask for the rest of each layer, and give a receipt for each piece once it would survive a kill."""
    stream.send([pb.Reply(holdings=pb.Holdings(num_bytes=held)).SerializeToString()])
    with progress_bar("Receiving layers", sum(sizes.values()), "B", sum(held)) as bar:
        for (path, size), done in zip(sizes.items(), held, strict=True):
            with path.open("ab") as file:
                while done < size:
                    request = messages.parse(pb.Request, stream.receive())
                    piece = request.rows
                    if request.WhichOneof("kind") or not 0 < len(piece) <= size - done:
                        raise StrataError(f"expected a piece of a layer that lacks {size - done:,} bytes.")
                    done += file.write(piece)
                    file.flush()
                    bar.update(len(piece))
                    stream.send([_RECEIPT])

"""The messages of proto/stage.proto as bytes, and the checks that they pass on arrival.

Rows cross in pieces. A batch of any size then stays under gRPC's message limit, protobuf's copies stay in the
processor's cache, and the receiver fills one array that is its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from strata.errors import StrataError, printable
from strata.link import stage_pb2 as pb
from strata.link.batch import Batch, Span, StageInfo, check_spans

PROTOCOL_VERSION = 1
PIECE_BYTES = 1 << 20

_ROW_TYPE = np.dtype("<f4")
_SPAN_FIELDS = [field.name for field in fields(Span)]

_Envelope = TypeVar("_Envelope", pb.Request, pb.Reply)


def parse(envelope: type[_Envelope], data: bytes) -> _Envelope:
    try:
        return envelope.FromString(data)
    except DecodeError:
        raise StrataError(f"a message of {len(data)} bytes is not a {envelope.__name__} of the stage link.") from None


def encode_hello(envelope: type[_Envelope], info: StageInfo) -> bytes:
    hello = pb.Hello(protocol_version=PROTOCOL_VERSION, stage=pb.StageInfo(**vars(info)))
    return envelope(hello=hello).SerializeToString()


def decode_hello(message: _Envelope) -> StageInfo:
    _expect(message, "hello")
    version = message.hello.protocol_version
    if version != PROTOCOL_VERSION:
        main, worker = (version, PROTOCOL_VERSION) if isinstance(message, pb.Request) else (PROTOCOL_VERSION, version)
        raise StrataError(
            f"the worker speaks protocol version {worker} and the main process version {main}. "
            "Install the same release of Strata on both."
        )
    if message.rows or not message.hello.HasField("stage"):
        raise StrataError("a hello must describe a stage and carry no rows.")
    values = [getattr(message.hello.stage, field.name) for field in fields(StageInfo)]
    return StageInfo(*(printable(value) if isinstance(value, str) else value for value in values))  # type: ignore[arg-type]


def encode_batch(batch: Batch, info: StageInfo) -> Iterator[bytes]:
    """Check the batch against the worker's limits at once, and read its rows only as the messages are taken."""
    _check_limits(batch.spans, info)
    shape = (sum(span.num_rows for span in batch.spans), info.input_width)
    if batch.rows.shape != shape:
        raise StrataError(f"the batch's spans need rows of shape {shape}, and its rows have {batch.rows.shape}.")
    spans = [pb.Span(**vars(span)) for span in batch.spans]
    return _with_rows(pb.Request(batch=pb.Batch(spans=spans, forget=batch.forget)), batch.rows)


def decode_batch(request: pb.Request, following: Iterator[bytes], info: StageInfo) -> Batch:
    """The batch that `request` begins. The rest of its rows is taken from `following`."""
    _expect(request, "batch")
    if len(request.batch.spans) > info.num_slots:
        raise StrataError(f"a batch has {len(request.batch.spans)} spans, and the worker {info.num_slots} slots.")
    spans = tuple(Span(*(getattr(span, name) for name in _SPAN_FIELDS)) for span in request.batch.spans)
    _check_limits(spans, info)
    rows = _read_rows(request, following, sum(span.num_rows for span in spans), info.input_width)
    return Batch(spans, rows, forget=tuple(request.batch.forget))


def encode_result(rows: np.ndarray, compute_s: float) -> Iterator[bytes]:
    return _with_rows(pb.Reply(result=pb.Result(compute_s=compute_s)), rows)


def decode_result(reply: pb.Reply, following: Iterator[bytes], num_rows: int, row_width: int) -> np.ndarray:
    """The rows of the result that `reply` begins. The rest of them is taken from `following`."""
    _expect(reply, "result")
    return _read_rows(reply, following, num_rows, row_width)


def encode_inspect(slot: int) -> bytes:
    return pb.Request(inspect=pb.Inspect(slot=slot)).SerializeToString()


def decode_inspect(request: pb.Request, info: StageInfo) -> int:
    _check_slot(request.inspect.slot, info)
    return request.inspect.slot


def encode_digests(digests: Sequence[bytes]) -> bytes:
    return pb.Reply(digests=pb.Digests(layers=digests)).SerializeToString()


def decode_digests(reply: pb.Reply) -> list[bytes]:
    _expect(reply, "digests")
    return list(reply.digests.layers)


def encode_refusal(reason: str) -> bytes:
    return pb.Reply(refusal=pb.Refusal(reason=printable(reason))).SerializeToString()


def encode_wait(reason: str) -> bytes:
    return pb.Reply(wait=pb.Wait(reason=reason)).SerializeToString()


def _expect(message: _Envelope, kind: str) -> None:
    found = message.WhichOneof("kind")
    if found != kind:
        description = f"a {found}" if found else "stray rows" if message.rows else "an empty or unknown message"
        raise StrataError(f"expected a {kind}, but got {description}.")


def _check_slot(slot: int, info: StageInfo) -> None:
    if slot >= info.num_slots:
        raise StrataError(f"slot {slot} does not exist: the worker has {info.num_slots}. Raise --batch.")


def _check_limits(spans: Sequence[Span], info: StageInfo) -> None:
    """Bound every count before memory is set aside for it. What the slots hold is the stage's to check."""
    check_spans(spans)
    for span in spans:
        _check_slot(span.slot, info)
        length = max(span.position + span.num_rows, span.num_accepted + span.num_dropped)
        if length > info.max_context:
            raise StrataError(
                f"slot {span.slot} would hold {length} tokens, and the worker's context is {info.max_context}. "
                "Raise --max-context."
            )


def _with_rows(first: _Envelope, rows: np.ndarray) -> Iterator[bytes]:
    data = np.ascontiguousarray(rows, _ROW_TYPE).reshape(-1).view(np.uint8)
    first.rows = data[:PIECE_BYTES].tobytes()
    yield first.SerializeToString()
    for start in range(PIECE_BYTES, data.size, PIECE_BYTES):
        yield type(first)(rows=data[start : start + PIECE_BYTES].tobytes()).SerializeToString()


def _read_rows(first: _Envelope, following: Iterator[bytes], num_rows: int, row_width: int) -> np.ndarray:
    try:
        rows = np.empty((num_rows, row_width), _ROW_TYPE)
    except MemoryError:
        raise StrataError(f"{num_rows} rows of {row_width} floats do not fit in memory. Lower --prefill.") from None
    data = rows.reshape(-1).view(np.uint8).data
    num_received = 0
    piece = first.rows
    while True:
        start, num_received = num_received, num_received + len(piece)
        if num_received > rows.nbytes:
            break
        data[start:num_received] = piece
        if num_received == rows.nbytes:
            return rows
        # Waiting for the rest after a short piece would leave a sender that miscounted waiting too.
        if len(piece) < PIECE_BYTES:
            break
        message = parse(type(first), next(following, b""))
        if message.WhichOneof("kind"):
            break
        piece = message.rows
    raise StrataError(f"{num_rows} rows of {row_width} floats take {rows.nbytes} bytes, but {num_received} came.")

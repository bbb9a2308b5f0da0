"""The messages of proto/stage.proto as bytes, and the checks that they pass on arrival."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from strata import __version__
from strata.arithmetic import ARITHMETIC
from strata.errors import StrataError, printable
from strata.link import rows
from strata.link import stage_pb2 as pb
from strata.link.batch import Batch, DiskOrder, ExpertTraffic, Grid, Span, StageInfo, check_grids, check_spans
from strata.link.offer import Disk, Offer
from strata.link.options import ROW_TYPES
from strata.link.rows import Buffers, Message

PROTOCOL_VERSION = 3

_MAX_ID = 2**32 - 1
_span_values = attrgetter(*(field.name for field in fields(Span)))

_Envelope = TypeVar("_Envelope", pb.Request, pb.Reply)
Receive = Callable[[], Message]


@dataclass(frozen=True)
class Hello:
    """The handshake that each end sends once. proto/stage.proto explains the fields."""

    stage: StageInfo
    epoch: int = 0
    state_id: int = 0
    row_type: str = "f32"
    shared_memory: str = ""


def parse(envelope: type[_Envelope], data: Message) -> _Envelope:
    try:
        return envelope.FromString(bytes(data))
    except DecodeError:
        raise StrataError(f"a message of {len(data)} bytes is not a {envelope.__name__} of the stage link.") from None


def encode_hello(envelope: type[_Envelope], hello: Hello) -> bytes:
    values: dict[str, Any] = vars(hello) | {"stage": pb.StageInfo(**vars(hello.stage))}
    message = pb.Hello(protocol_version=PROTOCOL_VERSION, arithmetic=ARITHMETIC, release=__version__, **values)
    return envelope(hello=message).SerializeToString()


def decode_hello(message: _Envelope) -> Hello:
    expect(message, "hello")
    hello = message.hello
    _check_version(message, hello.protocol_version, hello.release)
    if message.rows or not hello.HasField("stage"):
        raise StrataError("a hello must describe a stage and carry no rows.")
    _check_arithmetic(message, hello.arithmetic, hello.release)
    if hello.row_type not in ROW_TYPES:
        raise StrataError(f"rows cannot cross as {hello.row_type!r:.40}. Use one of {', '.join(ROW_TYPES)}.")
    values = [getattr(hello.stage, field.name) for field in fields(StageInfo)]
    stage = StageInfo(*(printable(value) if isinstance(value, str) else value for value in values))  # type: ignore[arg-type]
    return Hello(stage, hello.epoch, hello.state_id, hello.row_type, hello.shared_memory)


def encode_introduction(layers: tuple[int, int] | None) -> bytes:
    begin, end = layers or (0, 0)
    introduction = pb.Introduction(protocol_version=PROTOCOL_VERSION, is_open=not layers, begin=begin, end=end)
    introduction.arithmetic, introduction.release = ARITHMETIC, __version__
    return pb.Reply(introduction=introduction).SerializeToString()


def decode_introduction(reply: pb.Reply, num_layers: int) -> tuple[int, int] | None:
    expect(reply, "introduction")
    introduction = reply.introduction
    _check_version(reply, introduction.protocol_version, introduction.release)
    _check_arithmetic(reply, introduction.arithmetic, introduction.release)
    return None if introduction.is_open else (introduction.begin, introduction.end or num_layers)


def encode_offer(offer: Offer) -> bytes:
    begin, end = offer.layers or (0, 0)
    options = {
        name: pb.Setting(text=value) if isinstance(value, str) else pb.Setting(number=int(value))
        for name, value in offer.options.items()
    }
    values: dict[str, Any] = vars(offer) | {"options": options, "disk": offer.disk and offer.disk._asdict()}
    del values["layers"]
    return pb.Reply(offer=pb.Offer(begin=begin, end=end, **values)).SerializeToString()


def decode_offer(reply: pb.Reply) -> Offer:
    expect(reply, "offer")
    offer = reply.offer
    options: dict[str, int | str] = {
        printable(name): printable(value.text) if value.HasField("text") else value.number
        for name, value in offer.options.items()
    }
    layers = (offer.begin, offer.end) if offer.end else None
    device, machine, target = map(printable, (offer.device, offer.machine, offer.target))
    disk = None
    if offer.HasField("disk"):
        disk = Disk(offer.disk.num_bytes, printable(offer.disk.limit), offer.disk.volume, offer.disk.volume_bytes)
    return Offer(device, machine, offer.free_bytes, layers, {**offer.speed}, options, target, offer.host_bytes, disk)


def encode_batch(batch: Batch, link: Hello, is_timed: bool = False) -> Iterator[Message]:
    """Check the batch against the worker's limits at once, and read its rows only as the messages are taken."""
    shape = (_count_rows(batch.spans, link.stage), link.stage.input_width)
    if batch.rows.shape != shape:
        raise StrataError(f"the batch's spans need rows of shape {shape}, and its rows have {batch.rows.shape}.")
    request = pb.Request()
    message = request.batch
    message.SetInParent()
    try:
        for span in batch.spans:
            message.spans.add(**vars(span))
        message.forget.extend(batch.forget)
    except ValueError:
        raise StrataError(f"a checkpoint's number must be from 1 to {_MAX_ID}.") from None
    for slot, grids in batch.grids.items():
        message.images.add(slot=slot, grids=chain(*grids))
    for order in batch.disk:
        message.disk.add(**vars(order))
    message.is_timed = is_timed
    return _with_rows(request, batch.rows, link)


def decode_batch(request: pb.Request, receive: Receive, link: Hello, buffers: Buffers | None = None) -> Batch:
    """The batch that `request` begins. The rest of its rows is taken from `receive`."""
    expect(request, "batch")
    message, info = request.batch, link.stage
    if len(message.spans) > info.num_slots:
        raise StrataError(f"a batch has {len(message.spans)} spans, and the worker {info.num_slots} slots.")
    spans = tuple(map(_decode_span, message.spans))
    grids = {images.slot: _decode_grids(images, info) for images in message.images}
    batch_rows = _read_rows(request, receive, _count_rows(spans, info), info.input_width, link, buffers)
    disk = tuple(DiskOrder(o.action, o.slot, o.length, o.names, o.outdated) for o in message.disk)
    return Batch(spans, batch_rows, forget=tuple(message.forget), grids=grids, disk=disk)


def encode_result(
    result_rows: np.ndarray,
    link: Hello,
    compute_s: float,
    kernel_s: Mapping[str, float] | None = None,
    traffic: ExpertTraffic | None = None,
    missed: Sequence[int] = (),
) -> Iterator[Message]:
    reply = pb.Reply()
    reply.result.compute_s = compute_s
    if missed:
        reply.result.missed.extend(missed)
    if kernel_s:
        reply.result.kernel_s.update(kernel_s)
    if traffic and any(traffic):
        result = reply.result
        result.expert_hits, result.expert_misses, result.expert_bytes, result.expert_wait_s = traffic
    return _with_rows(reply, result_rows, link)


def decode_result(reply: pb.Reply, receive: Receive, num_rows: int, link: Hello) -> np.ndarray:
    """The rows of the result that `reply` begins. The rest of them is taken from `receive`."""
    expect(reply, "result")
    return _read_rows(reply, receive, num_rows, link.stage.row_width, link)


def encode_inspect(slot: int) -> bytes:
    return pb.Request(inspect=pb.Inspect(slot=slot)).SerializeToString()


def decode_inspect(request: pb.Request, info: StageInfo) -> int:
    _check_slot(request.inspect.slot, info)
    return request.inspect.slot


def encode_digests(digests: Sequence[bytes]) -> bytes:
    return pb.Reply(digests=pb.Digests(layers=digests)).SerializeToString()


def decode_digests(reply: pb.Reply) -> list[bytes]:
    expect(reply, "digests")
    return list(reply.digests.layers)


def encode_echo(envelope: type[_Envelope], num_bytes: int, num_bytes_back: int = 0) -> bytes:
    if num_bytes > rows.PIECE_BYTES:
        raise StrataError(f"an echo of {num_bytes} bytes is more than {rows.PIECE_BYTES}.")
    return envelope(echo=pb.Echo(num_bytes=num_bytes_back), rows=bytes(num_bytes)).SerializeToString()


def encode_refusal(reason: str) -> bytes:
    return pb.Reply(refusal=pb.Refusal(reason=printable(reason))).SerializeToString()


def encode_wait(reason: str, is_loading: bool = False) -> bytes:
    return pb.Reply(wait=pb.Wait(reason=reason, is_loading=is_loading)).SerializeToString()


def expect(message: _Envelope, kind: str) -> None:
    found = message.WhichOneof("kind")
    if found != kind:
        description = f"a {found}" if found else "stray rows" if message.rows else "an empty or unknown message"
        raise StrataError(f"expected a {kind}, but got {description}.")


def _check_version(message: _Envelope, version: int, release: str) -> None:
    if version != PROTOCOL_VERSION:
        main, worker = (version, PROTOCOL_VERSION) if isinstance(message, pb.Request) else (PROTOCOL_VERSION, version)
        raise StrataError(
            f"the worker speaks protocol version {worker} and the main process version {main}. "
            + _name_releases(message, release)
        )


def _check_arithmetic(message: _Envelope, number: int, release: str) -> None:
    if number != ARITHMETIC:
        main, worker = (number, ARITHMETIC) if isinstance(message, pb.Request) else (ARITHMETIC, number)
        raise StrataError(
            f"the worker computes with arithmetic {worker} and the main process with arithmetic {main}, so their "
            f"results would differ. {_name_releases(message, release)}"
        )


def _name_releases(message: _Envelope, release: str) -> str:
    theirs, ours = f"Strata {printable(release[:40])}" if release else "an earlier release", f"Strata {__version__}"
    main, worker = (theirs, ours) if isinstance(message, pb.Request) else (ours, theirs)
    return f"The worker is {worker} and the main process {main}. Install the same release of Strata on both."


def _check_slot(slot: int, info: StageInfo) -> None:
    if slot >= info.num_slots:
        raise StrataError(f"slot {slot} does not exist: the worker has {info.num_slots}. Raise --batch.")


def _count_rows(spans: Sequence[Span], info: StageInfo) -> int:
    """Bound every count before memory is set aside for it. What the slots hold is the stage's to check."""
    check_spans(spans)
    num_rows = 0
    for span in spans:
        _check_slot(span.slot, info)
        length = max(span.position + span.num_rows + span.num_loaded, span.num_accepted + span.num_dropped)
        if length > info.max_context:
            raise StrataError(
                f"slot {span.slot} would hold {length} tokens, and the worker's context is {info.max_context}. "
                "Raise --max-context."
            )
        if (span.save or span.restore) and not info.num_checkpoints:
            raise StrataError("the worker keeps no checkpoints. Raise its --prompt-cache.")
        num_rows += span.num_rows
    return num_rows


def _decode_grids(images: pb.Images, info: StageInfo) -> tuple[Grid, ...]:
    _check_slot(images.slot, info)
    numbers = images.grids[:]
    if len(numbers) % 3:
        raise StrataError(f"a slot's images are {len(numbers)} numbers, and each takes three.")
    grids = tuple(map(Grid, numbers[::3], numbers[1::3], numbers[2::3]))
    check_grids(grids)
    return grids


def _decode_span(span: pb.Span) -> Span:
    return Span(*_span_values(span))


def _with_rows(message: _Envelope, values: np.ndarray, link: Hello) -> Iterator[Message]:
    if link.shared_memory:
        yield message.SerializeToString()
        yield from rows.pieces(values, link.row_type)
        return
    for piece in rows.pieces(values, link.row_type):
        message.rows = bytes(piece)
        yield message.SerializeToString()
        # A message frees its memory only when it goes, so one used for every piece would come to hold them all.
        message = type(message)()


def _read_rows(
    first: _Envelope, receive: Receive, num_rows: int, row_width: int, link: Hello, buffers: Buffers | None = None
) -> np.ndarray:
    if link.shared_memory:
        return rows.join(receive(), receive, num_rows, row_width, link.row_type, buffers)

    def next_piece() -> bytes:
        message = parse(type(first), receive())
        return b"" if message.WhichOneof("kind") else message.rows

    return rows.join(first.rows, next_piece, num_rows, row_width, link.row_type, buffers)

from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("hello", "batch", "inspect", "rows")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    INSPECT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    batch: Batch
    inspect: Inspect
    rows: bytes
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., inspect: _Optional[_Union[Inspect, _Mapping]] = ..., rows: _Optional[bytes] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("hello", "result", "refusal", "wait", "digests", "rows")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    result: Result
    refusal: Refusal
    wait: Wait
    digests: Digests
    rows: bytes
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., wait: _Optional[_Union[Wait, _Mapping]] = ..., digests: _Optional[_Union[Digests, _Mapping]] = ..., rows: _Optional[bytes] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol_version", "stage")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    stage: StageInfo
    def __init__(self, protocol_version: _Optional[int] = ..., stage: _Optional[_Union[StageInfo, _Mapping]] = ...) -> None: ...

class StageInfo(_message.Message):
    __slots__ = ("model_name", "architecture", "model_fingerprint", "num_layers", "row_width", "begin", "end", "max_context", "num_slots", "kv_type", "device", "input_width", "table_width", "num_checkpoints", "cache_tokens", "memory_bytes")
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    ARCHITECTURE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    NUM_LAYERS_FIELD_NUMBER: _ClassVar[int]
    ROW_WIDTH_FIELD_NUMBER: _ClassVar[int]
    BEGIN_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    MAX_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    NUM_SLOTS_FIELD_NUMBER: _ClassVar[int]
    KV_TYPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    INPUT_WIDTH_FIELD_NUMBER: _ClassVar[int]
    TABLE_WIDTH_FIELD_NUMBER: _ClassVar[int]
    NUM_CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    model_name: str
    architecture: str
    model_fingerprint: str
    num_layers: int
    row_width: int
    begin: int
    end: int
    max_context: int
    num_slots: int
    kv_type: str
    device: str
    input_width: int
    table_width: int
    num_checkpoints: int
    cache_tokens: int
    memory_bytes: int
    def __init__(self, model_name: _Optional[str] = ..., architecture: _Optional[str] = ..., model_fingerprint: _Optional[str] = ..., num_layers: _Optional[int] = ..., row_width: _Optional[int] = ..., begin: _Optional[int] = ..., end: _Optional[int] = ..., max_context: _Optional[int] = ..., num_slots: _Optional[int] = ..., kv_type: _Optional[str] = ..., device: _Optional[str] = ..., input_width: _Optional[int] = ..., table_width: _Optional[int] = ..., num_checkpoints: _Optional[int] = ..., cache_tokens: _Optional[int] = ..., memory_bytes: _Optional[int] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("spans", "forget")
    SPANS_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    forget: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., forget: _Optional[_Iterable[int]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("slot", "position", "num_rows", "num_certain", "num_returned", "num_accepted", "num_dropped", "reset", "restore", "save")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    NUM_ROWS_FIELD_NUMBER: _ClassVar[int]
    NUM_CERTAIN_FIELD_NUMBER: _ClassVar[int]
    NUM_RETURNED_FIELD_NUMBER: _ClassVar[int]
    NUM_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    NUM_DROPPED_FIELD_NUMBER: _ClassVar[int]
    RESET_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    slot: int
    position: int
    num_rows: int
    num_certain: int
    num_returned: int
    num_accepted: int
    num_dropped: int
    reset: bool
    restore: int
    save: int
    def __init__(self, slot: _Optional[int] = ..., position: _Optional[int] = ..., num_rows: _Optional[int] = ..., num_certain: _Optional[int] = ..., num_returned: _Optional[int] = ..., num_accepted: _Optional[int] = ..., num_dropped: _Optional[int] = ..., reset: bool = ..., restore: _Optional[int] = ..., save: _Optional[int] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("compute_s",)
    COMPUTE_S_FIELD_NUMBER: _ClassVar[int]
    compute_s: float
    def __init__(self, compute_s: _Optional[float] = ...) -> None: ...

class Inspect(_message.Message):
    __slots__ = ("slot",)
    SLOT_FIELD_NUMBER: _ClassVar[int]
    slot: int
    def __init__(self, slot: _Optional[int] = ...) -> None: ...

class Digests(_message.Message):
    __slots__ = ("layers",)
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    layers: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, layers: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class Wait(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

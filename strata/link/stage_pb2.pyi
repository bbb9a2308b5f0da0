from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Pulse(_message.Message):
    __slots__ = ("challenge", "proof")
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    challenge: bytes
    proof: bytes
    def __init__(self, challenge: _Optional[bytes] = ..., proof: _Optional[bytes] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("hello", "batch", "inspect", "introduce", "survey", "echo", "manifest", "rows")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    INSPECT_FIELD_NUMBER: _ClassVar[int]
    INTRODUCE_FIELD_NUMBER: _ClassVar[int]
    SURVEY_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    batch: Batch
    inspect: Inspect
    introduce: Introduce
    survey: Survey
    echo: Echo
    manifest: Manifest
    rows: bytes
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., inspect: _Optional[_Union[Inspect, _Mapping]] = ..., introduce: _Optional[_Union[Introduce, _Mapping]] = ..., survey: _Optional[_Union[Survey, _Mapping]] = ..., echo: _Optional[_Union[Echo, _Mapping]] = ..., manifest: _Optional[_Union[Manifest, _Mapping]] = ..., rows: _Optional[bytes] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("hello", "result", "refusal", "wait", "digests", "introduction", "offer", "echo", "no_model", "holdings", "receipt", "rows")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    INTRODUCTION_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    NO_MODEL_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    result: Result
    refusal: Refusal
    wait: Wait
    digests: Digests
    introduction: Introduction
    offer: Offer
    echo: Echo
    no_model: NoModel
    holdings: Holdings
    receipt: Receipt
    rows: bytes
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., wait: _Optional[_Union[Wait, _Mapping]] = ..., digests: _Optional[_Union[Digests, _Mapping]] = ..., introduction: _Optional[_Union[Introduction, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., echo: _Optional[_Union[Echo, _Mapping]] = ..., no_model: _Optional[_Union[NoModel, _Mapping]] = ..., holdings: _Optional[_Union[Holdings, _Mapping]] = ..., receipt: _Optional[_Union[Receipt, _Mapping]] = ..., rows: _Optional[bytes] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol_version", "stage", "epoch", "state_id", "row_type", "shared_memory", "arithmetic", "release")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STATE_ID_FIELD_NUMBER: _ClassVar[int]
    ROW_TYPE_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    stage: StageInfo
    epoch: int
    state_id: int
    row_type: str
    shared_memory: str
    arithmetic: int
    release: str
    def __init__(self, protocol_version: _Optional[int] = ..., stage: _Optional[_Union[StageInfo, _Mapping]] = ..., epoch: _Optional[int] = ..., state_id: _Optional[int] = ..., row_type: _Optional[str] = ..., shared_memory: _Optional[str] = ..., arithmetic: _Optional[int] = ..., release: _Optional[str] = ...) -> None: ...

class NoModel(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("header", "layer_digests")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    LAYER_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    header: bytes
    layer_digests: bytes
    def __init__(self, header: _Optional[bytes] = ..., layer_digests: _Optional[bytes] = ...) -> None: ...

class Holdings(_message.Message):
    __slots__ = ("num_bytes",)
    NUM_BYTES_FIELD_NUMBER: _ClassVar[int]
    num_bytes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, num_bytes: _Optional[_Iterable[int]] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Introduce(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Introduction(_message.Message):
    __slots__ = ("protocol_version", "is_open", "begin", "end", "arithmetic", "release")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    IS_OPEN_FIELD_NUMBER: _ClassVar[int]
    BEGIN_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    is_open: bool
    begin: int
    end: int
    arithmetic: int
    release: str
    def __init__(self, protocol_version: _Optional[int] = ..., is_open: bool = ..., begin: _Optional[int] = ..., end: _Optional[int] = ..., arithmetic: _Optional[int] = ..., release: _Optional[str] = ...) -> None: ...

class Survey(_message.Message):
    __slots__ = ("is_timed", "header")
    IS_TIMED_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    is_timed: bool
    header: bytes
    def __init__(self, is_timed: bool = ..., header: _Optional[bytes] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("device", "machine", "free_bytes", "begin", "end", "speed", "options", "target", "host_bytes", "disk")
    class SpeedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Setting
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Setting, _Mapping]] = ...) -> None: ...
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    BEGIN_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    device: str
    machine: str
    free_bytes: int
    begin: int
    end: int
    speed: _containers.ScalarMap[str, float]
    options: _containers.MessageMap[str, Setting]
    target: str
    host_bytes: int
    disk: Disk
    def __init__(self, device: _Optional[str] = ..., machine: _Optional[str] = ..., free_bytes: _Optional[int] = ..., begin: _Optional[int] = ..., end: _Optional[int] = ..., speed: _Optional[_Mapping[str, float]] = ..., options: _Optional[_Mapping[str, Setting]] = ..., target: _Optional[str] = ..., host_bytes: _Optional[int] = ..., disk: _Optional[_Union[Disk, _Mapping]] = ...) -> None: ...

class Disk(_message.Message):
    __slots__ = ("num_bytes", "limit", "volume", "volume_bytes")
    NUM_BYTES_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    VOLUME_FIELD_NUMBER: _ClassVar[int]
    VOLUME_BYTES_FIELD_NUMBER: _ClassVar[int]
    num_bytes: int
    limit: str
    volume: int
    volume_bytes: int
    def __init__(self, num_bytes: _Optional[int] = ..., limit: _Optional[str] = ..., volume: _Optional[int] = ..., volume_bytes: _Optional[int] = ...) -> None: ...

class Setting(_message.Message):
    __slots__ = ("number", "text")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    number: int
    text: str
    def __init__(self, number: _Optional[int] = ..., text: _Optional[str] = ...) -> None: ...

class Echo(_message.Message):
    __slots__ = ("num_bytes",)
    NUM_BYTES_FIELD_NUMBER: _ClassVar[int]
    num_bytes: int
    def __init__(self, num_bytes: _Optional[int] = ...) -> None: ...

class StageInfo(_message.Message):
    __slots__ = ("model_name", "architecture", "model_fingerprint", "num_layers", "row_width", "begin", "end", "max_context", "num_slots", "kv_type", "device", "input_width", "table_width", "num_checkpoints", "cache_tokens", "memory_bytes", "prefill", "layer_digests", "weights_path", "has_disk")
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
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    LAYER_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_PATH_FIELD_NUMBER: _ClassVar[int]
    HAS_DISK_FIELD_NUMBER: _ClassVar[int]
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
    prefill: int
    layer_digests: bytes
    weights_path: str
    has_disk: bool
    def __init__(self, model_name: _Optional[str] = ..., architecture: _Optional[str] = ..., model_fingerprint: _Optional[str] = ..., num_layers: _Optional[int] = ..., row_width: _Optional[int] = ..., begin: _Optional[int] = ..., end: _Optional[int] = ..., max_context: _Optional[int] = ..., num_slots: _Optional[int] = ..., kv_type: _Optional[str] = ..., device: _Optional[str] = ..., input_width: _Optional[int] = ..., table_width: _Optional[int] = ..., num_checkpoints: _Optional[int] = ..., cache_tokens: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., prefill: _Optional[int] = ..., layer_digests: _Optional[bytes] = ..., weights_path: _Optional[str] = ..., has_disk: bool = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("spans", "forget", "is_timed", "images", "disk")
    SPANS_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    IS_TIMED_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    forget: _containers.RepeatedScalarFieldContainer[int]
    is_timed: bool
    images: _containers.RepeatedCompositeFieldContainer[Images]
    disk: _containers.RepeatedCompositeFieldContainer[DiskOrder]
    def __init__(self, spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., forget: _Optional[_Iterable[int]] = ..., is_timed: bool = ..., images: _Optional[_Iterable[_Union[Images, _Mapping]]] = ..., disk: _Optional[_Iterable[_Union[DiskOrder, _Mapping]]] = ...) -> None: ...

class DiskOrder(_message.Message):
    __slots__ = ("action", "slot", "length", "names", "outdated")
    ACTION_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    OUTDATED_FIELD_NUMBER: _ClassVar[int]
    action: str
    slot: int
    length: int
    names: bytes
    outdated: bytes
    def __init__(self, action: _Optional[str] = ..., slot: _Optional[int] = ..., length: _Optional[int] = ..., names: _Optional[bytes] = ..., outdated: _Optional[bytes] = ...) -> None: ...

class Images(_message.Message):
    __slots__ = ("slot", "grids")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    GRIDS_FIELD_NUMBER: _ClassVar[int]
    slot: int
    grids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, slot: _Optional[int] = ..., grids: _Optional[_Iterable[int]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("slot", "position", "num_rows", "num_certain", "num_returned", "num_accepted", "num_dropped", "reset", "restore", "save", "num_loaded")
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
    NUM_LOADED_FIELD_NUMBER: _ClassVar[int]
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
    num_loaded: int
    def __init__(self, slot: _Optional[int] = ..., position: _Optional[int] = ..., num_rows: _Optional[int] = ..., num_certain: _Optional[int] = ..., num_returned: _Optional[int] = ..., num_accepted: _Optional[int] = ..., num_dropped: _Optional[int] = ..., reset: bool = ..., restore: _Optional[int] = ..., save: _Optional[int] = ..., num_loaded: _Optional[int] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("compute_s", "kernel_s", "expert_hits", "expert_misses", "expert_bytes", "expert_wait_s", "missed")
    class KernelSEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    COMPUTE_S_FIELD_NUMBER: _ClassVar[int]
    KERNEL_S_FIELD_NUMBER: _ClassVar[int]
    EXPERT_HITS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_MISSES_FIELD_NUMBER: _ClassVar[int]
    EXPERT_BYTES_FIELD_NUMBER: _ClassVar[int]
    EXPERT_WAIT_S_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    compute_s: float
    kernel_s: _containers.ScalarMap[str, float]
    expert_hits: int
    expert_misses: int
    expert_bytes: int
    expert_wait_s: float
    missed: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, compute_s: _Optional[float] = ..., kernel_s: _Optional[_Mapping[str, float]] = ..., expert_hits: _Optional[int] = ..., expert_misses: _Optional[int] = ..., expert_bytes: _Optional[int] = ..., expert_wait_s: _Optional[float] = ..., missed: _Optional[_Iterable[int]] = ...) -> None: ...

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
    __slots__ = ("reason", "is_loading")
    REASON_FIELD_NUMBER: _ClassVar[int]
    IS_LOADING_FIELD_NUMBER: _ClassVar[int]
    reason: str
    is_loading: bool
    def __init__(self, reason: _Optional[str] = ..., is_loading: bool = ...) -> None: ...

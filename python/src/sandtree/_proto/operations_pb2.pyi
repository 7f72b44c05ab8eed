from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from sandtree._proto import sandboxes_pb2 as _sandboxes_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AuditKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    AUDIT_KIND_UNSPECIFIED: _ClassVar[AuditKind]
    AUDIT_KIND_CALL: _ClassVar[AuditKind]
    AUDIT_KIND_COMMAND: _ClassVar[AuditKind]
    AUDIT_KIND_TRANSFER: _ClassVar[AuditKind]
    AUDIT_KIND_CONNECTION: _ClassVar[AuditKind]
    AUDIT_KIND_GAP: _ClassVar[AuditKind]

class AuditOutcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    AUDIT_OUTCOME_UNSPECIFIED: _ClassVar[AuditOutcome]
    AUDIT_OUTCOME_OK: _ClassVar[AuditOutcome]
    AUDIT_OUTCOME_REFUSED: _ClassVar[AuditOutcome]
    AUDIT_OUTCOME_FAILED: _ClassVar[AuditOutcome]
    AUDIT_OUTCOME_ABANDONED: _ClassVar[AuditOutcome]

class EventKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EVENT_KIND_UNSPECIFIED: _ClassVar[EventKind]
    EVENT_KIND_SANDBOX_CREATED: _ClassVar[EventKind]
    EVENT_KIND_SANDBOX_PAUSED: _ClassVar[EventKind]
    EVENT_KIND_SANDBOX_RESUMED: _ClassVar[EventKind]
    EVENT_KIND_SANDBOX_ROLLED_BACK: _ClassVar[EventKind]
    EVENT_KIND_SANDBOX_FAILED: _ClassVar[EventKind]
    EVENT_KIND_SANDBOX_DELETED: _ClassVar[EventKind]
    EVENT_KIND_SANDBOX_STALLED: _ClassVar[EventKind]
    EVENT_KIND_SNAPSHOT_CREATED: _ClassVar[EventKind]
    EVENT_KIND_SNAPSHOT_DELETED: _ClassVar[EventKind]
    EVENT_KIND_COMMAND_STARTED: _ClassVar[EventKind]
    EVENT_KIND_COMMAND_ENDED: _ClassVar[EventKind]
    EVENT_KIND_POLICY_CHANGED: _ClassVar[EventKind]
    EVENT_KIND_CONNECTION_REFUSED: _ClassVar[EventKind]
AUDIT_KIND_UNSPECIFIED: AuditKind
AUDIT_KIND_CALL: AuditKind
AUDIT_KIND_COMMAND: AuditKind
AUDIT_KIND_TRANSFER: AuditKind
AUDIT_KIND_CONNECTION: AuditKind
AUDIT_KIND_GAP: AuditKind
AUDIT_OUTCOME_UNSPECIFIED: AuditOutcome
AUDIT_OUTCOME_OK: AuditOutcome
AUDIT_OUTCOME_REFUSED: AuditOutcome
AUDIT_OUTCOME_FAILED: AuditOutcome
AUDIT_OUTCOME_ABANDONED: AuditOutcome
EVENT_KIND_UNSPECIFIED: EventKind
EVENT_KIND_SANDBOX_CREATED: EventKind
EVENT_KIND_SANDBOX_PAUSED: EventKind
EVENT_KIND_SANDBOX_RESUMED: EventKind
EVENT_KIND_SANDBOX_ROLLED_BACK: EventKind
EVENT_KIND_SANDBOX_FAILED: EventKind
EVENT_KIND_SANDBOX_DELETED: EventKind
EVENT_KIND_SANDBOX_STALLED: EventKind
EVENT_KIND_SNAPSHOT_CREATED: EventKind
EVENT_KIND_SNAPSHOT_DELETED: EventKind
EVENT_KIND_COMMAND_STARTED: EventKind
EVENT_KIND_COMMAND_ENDED: EventKind
EVENT_KIND_POLICY_CHANGED: EventKind
EVENT_KIND_CONNECTION_REFUSED: EventKind

class AuditEntry(_message.Message):
    __slots__ = ("time", "kind", "tenant", "subject", "peer", "sandbox_id", "action", "target", "detail", "outcome", "result", "duration", "sent_bytes", "received_bytes", "left_out")
    TIME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    DURATION_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    time: _timestamp_pb2.Timestamp
    kind: AuditKind
    tenant: str
    subject: str
    peer: str
    sandbox_id: str
    action: str
    target: str
    detail: str
    outcome: AuditOutcome
    result: str
    duration: _duration_pb2.Duration
    sent_bytes: int
    received_bytes: int
    left_out: int
    def __init__(self, time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., kind: _Optional[_Union[AuditKind, str]] = ..., tenant: _Optional[str] = ..., subject: _Optional[str] = ..., peer: _Optional[str] = ..., sandbox_id: _Optional[str] = ..., action: _Optional[str] = ..., target: _Optional[str] = ..., detail: _Optional[str] = ..., outcome: _Optional[_Union[AuditOutcome, str]] = ..., result: _Optional[str] = ..., duration: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., sent_bytes: _Optional[int] = ..., received_bytes: _Optional[int] = ..., left_out: _Optional[int] = ...) -> None: ...

class ListAuditEntriesRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "all_tenants", "sandbox_id", "kinds", "outcomes", "subject", "since_time", "until_time", "newest_first")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    ALL_TENANTS_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    SINCE_TIME_FIELD_NUMBER: _ClassVar[int]
    UNTIL_TIME_FIELD_NUMBER: _ClassVar[int]
    NEWEST_FIRST_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    all_tenants: bool
    sandbox_id: str
    kinds: _containers.RepeatedScalarFieldContainer[AuditKind]
    outcomes: _containers.RepeatedScalarFieldContainer[AuditOutcome]
    subject: str
    since_time: _timestamp_pb2.Timestamp
    until_time: _timestamp_pb2.Timestamp
    newest_first: bool
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., all_tenants: bool = ..., sandbox_id: _Optional[str] = ..., kinds: _Optional[_Iterable[_Union[AuditKind, str]]] = ..., outcomes: _Optional[_Iterable[_Union[AuditOutcome, str]]] = ..., subject: _Optional[str] = ..., since_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., until_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., newest_first: bool = ...) -> None: ...

class ListAuditEntriesResponse(_message.Message):
    __slots__ = ("entries", "next_page_token", "pushed_out_entries", "pushed_out_time")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PUSHED_OUT_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    PUSHED_OUT_TIME_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[AuditEntry]
    next_page_token: str
    pushed_out_entries: int
    pushed_out_time: _timestamp_pb2.Timestamp
    def __init__(self, entries: _Optional[_Iterable[_Union[AuditEntry, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., pushed_out_entries: _Optional[int] = ..., pushed_out_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("time", "kind", "tenant", "sandbox_id", "labels", "target", "detail")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TIME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    time: _timestamp_pb2.Timestamp
    kind: EventKind
    tenant: str
    sandbox_id: str
    labels: _containers.ScalarMap[str, str]
    target: str
    detail: str
    def __init__(self, time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., kind: _Optional[_Union[EventKind, str]] = ..., tenant: _Optional[str] = ..., sandbox_id: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., target: _Optional[str] = ..., detail: _Optional[str] = ...) -> None: ...

class WatchEventsRequest(_message.Message):
    __slots__ = ("cursor", "all_tenants", "sandbox_id", "labels", "kinds")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    ALL_TENANTS_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    cursor: str
    all_tenants: bool
    sandbox_id: str
    labels: _containers.ScalarMap[str, str]
    kinds: _containers.RepeatedScalarFieldContainer[EventKind]
    def __init__(self, cursor: _Optional[str] = ..., all_tenants: bool = ..., sandbox_id: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., kinds: _Optional[_Iterable[_Union[EventKind, str]]] = ...) -> None: ...

class WatchEventsResponse(_message.Message):
    __slots__ = ("events", "cursor", "missed")
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    cursor: str
    missed: bool
    def __init__(self, events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ..., cursor: _Optional[str] = ..., missed: bool = ...) -> None: ...

class SandboxStats(_message.Message):
    __slots__ = ("sandbox_id", "tenant", "state", "template", "cpus", "memory_limit_bytes", "disk_limit_bytes", "cpu_time", "memory_bytes", "disk_bytes", "sent_bytes", "received_bytes")
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    CPUS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    CPU_TIME_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    tenant: str
    state: _sandboxes_pb2.SandboxState
    template: str
    cpus: float
    memory_limit_bytes: int
    disk_limit_bytes: int
    cpu_time: _duration_pb2.Duration
    memory_bytes: int
    disk_bytes: int
    sent_bytes: int
    received_bytes: int
    def __init__(self, sandbox_id: _Optional[str] = ..., tenant: _Optional[str] = ..., state: _Optional[_Union[_sandboxes_pb2.SandboxState, str]] = ..., template: _Optional[str] = ..., cpus: _Optional[float] = ..., memory_limit_bytes: _Optional[int] = ..., disk_limit_bytes: _Optional[int] = ..., cpu_time: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., memory_bytes: _Optional[int] = ..., disk_bytes: _Optional[int] = ..., sent_bytes: _Optional[int] = ..., received_bytes: _Optional[int] = ...) -> None: ...

class ListSandboxStatsRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "all_tenants", "sandbox_id", "labels")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    ALL_TENANTS_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    all_tenants: bool
    sandbox_id: str
    labels: _containers.ScalarMap[str, str]
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., all_tenants: bool = ..., sandbox_id: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ListSandboxStatsResponse(_message.Message):
    __slots__ = ("stats", "next_page_token", "time")
    STATS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    stats: _containers.RepeatedCompositeFieldContainer[SandboxStats]
    next_page_token: str
    time: _timestamp_pb2.Timestamp
    def __init__(self, stats: _Optional[_Iterable[_Union[SandboxStats, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class Holding(_message.Message):
    __slots__ = ("used", "quota")
    USED_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    used: int
    quota: int
    def __init__(self, used: _Optional[int] = ..., quota: _Optional[int] = ...) -> None: ...

class TenantUsage(_message.Message):
    __slots__ = ("tenant", "sandboxes", "memory_bytes", "stored_bytes", "reserved_bytes", "running_seconds", "cpu_seconds", "memory_gib_seconds", "calls", "sent_bytes", "received_bytes")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SANDBOXES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RUNNING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_GIB_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    sandboxes: Holding
    memory_bytes: Holding
    stored_bytes: Holding
    reserved_bytes: int
    running_seconds: float
    cpu_seconds: float
    memory_gib_seconds: float
    calls: int
    sent_bytes: int
    received_bytes: int
    def __init__(self, tenant: _Optional[str] = ..., sandboxes: _Optional[_Union[Holding, _Mapping]] = ..., memory_bytes: _Optional[_Union[Holding, _Mapping]] = ..., stored_bytes: _Optional[_Union[Holding, _Mapping]] = ..., reserved_bytes: _Optional[int] = ..., running_seconds: _Optional[float] = ..., cpu_seconds: _Optional[float] = ..., memory_gib_seconds: _Optional[float] = ..., calls: _Optional[int] = ..., sent_bytes: _Optional[int] = ..., received_bytes: _Optional[int] = ...) -> None: ...

class ListUsageRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "all_tenants")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    ALL_TENANTS_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    all_tenants: bool
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., all_tenants: bool = ...) -> None: ...

class ListUsageResponse(_message.Message):
    __slots__ = ("usage", "next_page_token")
    USAGE_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    usage: _containers.RepeatedCompositeFieldContainer[TenantUsage]
    next_page_token: str
    def __init__(self, usage: _Optional[_Iterable[_Union[TenantUsage, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

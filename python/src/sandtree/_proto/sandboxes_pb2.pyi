from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from sandtree._proto import common_pb2 as _common_pb2
from sandtree._proto import network_pb2 as _network_pb2
from sandtree._proto import snapshots_pb2 as _snapshots_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SandboxState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SANDBOX_STATE_UNSPECIFIED: _ClassVar[SandboxState]
    SANDBOX_STATE_RUNNING: _ClassVar[SandboxState]
    SANDBOX_STATE_PAUSED: _ClassVar[SandboxState]
    SANDBOX_STATE_FAILED: _ClassVar[SandboxState]
    SANDBOX_STATE_UNRESPONSIVE: _ClassVar[SandboxState]
    SANDBOX_STATE_STALLED: _ClassVar[SandboxState]

class ExpiryAction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EXPIRY_ACTION_UNSPECIFIED: _ClassVar[ExpiryAction]
    EXPIRY_ACTION_PAUSE: _ClassVar[ExpiryAction]
    EXPIRY_ACTION_DELETE: _ClassVar[ExpiryAction]
    EXPIRY_ACTION_PAUSE_THEN_DELETE: _ClassVar[ExpiryAction]

class CheckpointMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CHECKPOINT_MODE_UNSPECIFIED: _ClassVar[CheckpointMode]
    CHECKPOINT_MODE_BEFORE_COMMAND: _ClassVar[CheckpointMode]
    CHECKPOINT_MODE_AFTER_SUCCESS: _ClassVar[CheckpointMode]

class CrashCause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CRASH_CAUSE_UNSPECIFIED: _ClassVar[CrashCause]
    CRASH_CAUSE_GUEST: _ClassVar[CrashCause]
    CRASH_CAUSE_HOST: _ClassVar[CrashCause]
SANDBOX_STATE_UNSPECIFIED: SandboxState
SANDBOX_STATE_RUNNING: SandboxState
SANDBOX_STATE_PAUSED: SandboxState
SANDBOX_STATE_FAILED: SandboxState
SANDBOX_STATE_UNRESPONSIVE: SandboxState
SANDBOX_STATE_STALLED: SandboxState
EXPIRY_ACTION_UNSPECIFIED: ExpiryAction
EXPIRY_ACTION_PAUSE: ExpiryAction
EXPIRY_ACTION_DELETE: ExpiryAction
EXPIRY_ACTION_PAUSE_THEN_DELETE: ExpiryAction
CHECKPOINT_MODE_UNSPECIFIED: CheckpointMode
CHECKPOINT_MODE_BEFORE_COMMAND: CheckpointMode
CHECKPOINT_MODE_AFTER_SUCCESS: CheckpointMode
CRASH_CAUSE_UNSPECIFIED: CrashCause
CRASH_CAUSE_GUEST: CrashCause
CRASH_CAUSE_HOST: CrashCause

class Lifecycle(_message.Message):
    __slots__ = ("lifetime", "after_lifetime", "idle_time", "after_idle_time", "no_wake")
    LIFETIME_FIELD_NUMBER: _ClassVar[int]
    AFTER_LIFETIME_FIELD_NUMBER: _ClassVar[int]
    IDLE_TIME_FIELD_NUMBER: _ClassVar[int]
    AFTER_IDLE_TIME_FIELD_NUMBER: _ClassVar[int]
    NO_WAKE_FIELD_NUMBER: _ClassVar[int]
    lifetime: _duration_pb2.Duration
    after_lifetime: ExpiryAction
    idle_time: _duration_pb2.Duration
    after_idle_time: ExpiryAction
    no_wake: bool
    def __init__(self, lifetime: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., after_lifetime: _Optional[_Union[ExpiryAction, str]] = ..., idle_time: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., after_idle_time: _Optional[_Union[ExpiryAction, str]] = ..., no_wake: bool = ...) -> None: ...

class CheckpointPolicy(_message.Message):
    __slots__ = ("mode", "keep")
    MODE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    mode: CheckpointMode
    keep: int
    def __init__(self, mode: _Optional[_Union[CheckpointMode, str]] = ..., keep: _Optional[int] = ...) -> None: ...

class Sandbox(_message.Message):
    __slots__ = ("id", "state", "failure", "template", "size", "defaults", "labels", "network", "epoch", "snapshot_id", "create_time", "lifecycle", "expire_time", "checkpoints", "tree_id", "nearest_snapshot_id", "limits", "tenant", "crash", "paused_for_memory", "recovery_epoch")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_ID_FIELD_NUMBER: _ClassVar[int]
    CREATE_TIME_FIELD_NUMBER: _ClassVar[int]
    LIFECYCLE_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_TIME_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    TREE_ID_FIELD_NUMBER: _ClassVar[int]
    NEAREST_SNAPSHOT_ID_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    CRASH_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FOR_MEMORY_FIELD_NUMBER: _ClassVar[int]
    RECOVERY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    id: str
    state: SandboxState
    failure: str
    template: str
    size: _common_pb2.Size
    defaults: _common_pb2.Defaults
    labels: _containers.ScalarMap[str, str]
    network: _network_pb2.NetworkPolicy
    epoch: int
    snapshot_id: str
    create_time: _timestamp_pb2.Timestamp
    lifecycle: Lifecycle
    expire_time: _timestamp_pb2.Timestamp
    checkpoints: CheckpointPolicy
    tree_id: str
    nearest_snapshot_id: str
    limits: _common_pb2.Limits
    tenant: str
    crash: Crash
    paused_for_memory: bool
    recovery_epoch: int
    def __init__(self, id: _Optional[str] = ..., state: _Optional[_Union[SandboxState, str]] = ..., failure: _Optional[str] = ..., template: _Optional[str] = ..., size: _Optional[_Union[_common_pb2.Size, _Mapping]] = ..., defaults: _Optional[_Union[_common_pb2.Defaults, _Mapping]] = ..., labels: _Optional[_Mapping[str, str]] = ..., network: _Optional[_Union[_network_pb2.NetworkPolicy, _Mapping]] = ..., epoch: _Optional[int] = ..., snapshot_id: _Optional[str] = ..., create_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., lifecycle: _Optional[_Union[Lifecycle, _Mapping]] = ..., expire_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., checkpoints: _Optional[_Union[CheckpointPolicy, _Mapping]] = ..., tree_id: _Optional[str] = ..., nearest_snapshot_id: _Optional[str] = ..., limits: _Optional[_Union[_common_pb2.Limits, _Mapping]] = ..., tenant: _Optional[str] = ..., crash: _Optional[_Union[Crash, _Mapping]] = ..., paused_for_memory: bool = ..., recovery_epoch: _Optional[int] = ...) -> None: ...

class Crash(_message.Message):
    __slots__ = ("cause", "detail", "files_kept")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    FILES_KEPT_FIELD_NUMBER: _ClassVar[int]
    cause: CrashCause
    detail: str
    files_kept: bool
    def __init__(self, cause: _Optional[_Union[CrashCause, str]] = ..., detail: _Optional[str] = ..., files_kept: bool = ...) -> None: ...

class CreateSandboxRequest(_message.Message):
    __slots__ = ("request_id", "template", "snapshot", "size", "env", "labels", "network", "cold", "lifecycle", "checkpoints", "limits", "max_wait")
    class EnvEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    COLD_FIELD_NUMBER: _ClassVar[int]
    LIFECYCLE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    MAX_WAIT_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    template: str
    snapshot: str
    size: _common_pb2.Size
    env: _containers.ScalarMap[str, str]
    labels: _containers.ScalarMap[str, str]
    network: _network_pb2.NetworkPolicy
    cold: bool
    lifecycle: Lifecycle
    checkpoints: CheckpointPolicy
    limits: _common_pb2.Limits
    max_wait: _duration_pb2.Duration
    def __init__(self, request_id: _Optional[str] = ..., template: _Optional[str] = ..., snapshot: _Optional[str] = ..., size: _Optional[_Union[_common_pb2.Size, _Mapping]] = ..., env: _Optional[_Mapping[str, str]] = ..., labels: _Optional[_Mapping[str, str]] = ..., network: _Optional[_Union[_network_pb2.NetworkPolicy, _Mapping]] = ..., cold: bool = ..., lifecycle: _Optional[_Union[Lifecycle, _Mapping]] = ..., checkpoints: _Optional[_Union[CheckpointPolicy, _Mapping]] = ..., limits: _Optional[_Union[_common_pb2.Limits, _Mapping]] = ..., max_wait: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class CreateSandboxResponse(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ...) -> None: ...

class GetSandboxRequest(_message.Message):
    __slots__ = ("sandbox_id",)
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    def __init__(self, sandbox_id: _Optional[str] = ...) -> None: ...

class GetSandboxResponse(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ...) -> None: ...

class ListSandboxesRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "labels")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    labels: _containers.ScalarMap[str, str]
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ListSandboxesResponse(_message.Message):
    __slots__ = ("sandboxes", "next_page_token")
    SANDBOXES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    sandboxes: _containers.RepeatedCompositeFieldContainer[Sandbox]
    next_page_token: str
    def __init__(self, sandboxes: _Optional[_Iterable[_Union[Sandbox, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class UpdateSandboxRequest(_message.Message):
    __slots__ = ("sandbox_id", "lifecycle", "checkpoints", "network", "keep_network_rules", "keep_network_secrets")
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    LIFECYCLE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    KEEP_NETWORK_RULES_FIELD_NUMBER: _ClassVar[int]
    KEEP_NETWORK_SECRETS_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    lifecycle: Lifecycle
    checkpoints: CheckpointPolicy
    network: _network_pb2.NetworkPolicy
    keep_network_rules: bool
    keep_network_secrets: bool
    def __init__(self, sandbox_id: _Optional[str] = ..., lifecycle: _Optional[_Union[Lifecycle, _Mapping]] = ..., checkpoints: _Optional[_Union[CheckpointPolicy, _Mapping]] = ..., network: _Optional[_Union[_network_pb2.NetworkPolicy, _Mapping]] = ..., keep_network_rules: bool = ..., keep_network_secrets: bool = ...) -> None: ...

class UpdateSandboxResponse(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ...) -> None: ...

class RenewSandboxRequest(_message.Message):
    __slots__ = ("sandbox_id", "lifetime")
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    lifetime: _duration_pb2.Duration
    def __init__(self, sandbox_id: _Optional[str] = ..., lifetime: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class RenewSandboxResponse(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ...) -> None: ...

class DeleteSandboxRequest(_message.Message):
    __slots__ = ("sandbox_id",)
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    def __init__(self, sandbox_id: _Optional[str] = ...) -> None: ...

class DeleteSandboxResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RollbackSandboxRequest(_message.Message):
    __slots__ = ("request_id", "sandbox_id", "snapshot", "keep", "keep_name")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    KEEP_NAME_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    sandbox_id: str
    snapshot: str
    keep: bool
    keep_name: str
    def __init__(self, request_id: _Optional[str] = ..., sandbox_id: _Optional[str] = ..., snapshot: _Optional[str] = ..., keep: bool = ..., keep_name: _Optional[str] = ...) -> None: ...

class RollbackSandboxResponse(_message.Message):
    __slots__ = ("sandbox", "kept", "side_effects")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    SIDE_EFFECTS_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    kept: _snapshots_pb2.Snapshot
    side_effects: _network_pb2.SideEffects
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ..., kept: _Optional[_Union[_snapshots_pb2.Snapshot, _Mapping]] = ..., side_effects: _Optional[_Union[_network_pb2.SideEffects, _Mapping]] = ...) -> None: ...

class UndoCommandRequest(_message.Message):
    __slots__ = ("request_id", "sandbox_id")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    sandbox_id: str
    def __init__(self, request_id: _Optional[str] = ..., sandbox_id: _Optional[str] = ...) -> None: ...

class UndoCommandResponse(_message.Message):
    __slots__ = ("sandbox", "undone_commands", "side_effects", "kept")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    UNDONE_COMMANDS_FIELD_NUMBER: _ClassVar[int]
    SIDE_EFFECTS_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    undone_commands: _containers.RepeatedScalarFieldContainer[str]
    side_effects: _network_pb2.SideEffects
    kept: _snapshots_pb2.Snapshot
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ..., undone_commands: _Optional[_Iterable[str]] = ..., side_effects: _Optional[_Union[_network_pb2.SideEffects, _Mapping]] = ..., kept: _Optional[_Union[_snapshots_pb2.Snapshot, _Mapping]] = ...) -> None: ...

class ForkSandboxRequest(_message.Message):
    __slots__ = ("request_id", "sandbox_id", "count", "max_wait", "labels")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    MAX_WAIT_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    sandbox_id: str
    count: int
    max_wait: _duration_pb2.Duration
    labels: _containers.ScalarMap[str, str]
    def __init__(self, request_id: _Optional[str] = ..., sandbox_id: _Optional[str] = ..., count: _Optional[int] = ..., max_wait: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., labels: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ForkSandboxResponse(_message.Message):
    __slots__ = ("sandboxes",)
    SANDBOXES_FIELD_NUMBER: _ClassVar[int]
    sandboxes: _containers.RepeatedCompositeFieldContainer[Sandbox]
    def __init__(self, sandboxes: _Optional[_Iterable[_Union[Sandbox, _Mapping]]] = ...) -> None: ...

class PauseSandboxRequest(_message.Message):
    __slots__ = ("sandbox_id",)
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    def __init__(self, sandbox_id: _Optional[str] = ...) -> None: ...

class PauseSandboxResponse(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ...) -> None: ...

class ResumeSandboxRequest(_message.Message):
    __slots__ = ("sandbox_id",)
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    def __init__(self, sandbox_id: _Optional[str] = ...) -> None: ...

class ResumeSandboxResponse(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ...) -> None: ...

class ReadSandboxLogRequest(_message.Message):
    __slots__ = ("sandbox_id", "follow")
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    follow: bool
    def __init__(self, sandbox_id: _Optional[str] = ..., follow: bool = ...) -> None: ...

class ReadSandboxLogResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

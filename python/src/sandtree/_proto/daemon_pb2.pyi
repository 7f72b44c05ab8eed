from sandtree._proto import common_pb2 as _common_pb2
from sandtree._proto import snapshots_pb2 as _snapshots_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetDaemonRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetDaemonResponse(_message.Message):
    __slots__ = ("version", "emulated", "firecracker_version", "free_bytes", "reserve_bytes", "default_size", "capabilities")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    EMULATED_FIELD_NUMBER: _ClassVar[int]
    FIRECRACKER_VERSION_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESERVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_SIZE_FIELD_NUMBER: _ClassVar[int]
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    version: str
    emulated: bool
    firecracker_version: str
    free_bytes: int
    reserve_bytes: int
    default_size: _common_pb2.Size
    capabilities: Capabilities
    def __init__(self, version: _Optional[str] = ..., emulated: bool = ..., firecracker_version: _Optional[str] = ..., free_bytes: _Optional[int] = ..., reserve_bytes: _Optional[int] = ..., default_size: _Optional[_Union[_common_pb2.Size, _Mapping]] = ..., capabilities: _Optional[_Union[Capabilities, _Mapping]] = ...) -> None: ...

class Capabilities(_message.Message):
    __slots__ = ("backend", "version", "shares_kernel", "saves_every_process", "limits_buffered_writes")
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SHARES_KERNEL_FIELD_NUMBER: _ClassVar[int]
    SAVES_EVERY_PROCESS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_BUFFERED_WRITES_FIELD_NUMBER: _ClassVar[int]
    backend: str
    version: str
    shares_kernel: bool
    saves_every_process: bool
    limits_buffered_writes: bool
    def __init__(self, backend: _Optional[str] = ..., version: _Optional[str] = ..., shares_kernel: bool = ..., saves_every_process: bool = ..., limits_buffered_writes: bool = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DrainResponse(_message.Message):
    __slots__ = ("paused_sandboxes",)
    PAUSED_SANDBOXES_FIELD_NUMBER: _ClassVar[int]
    paused_sandboxes: int
    def __init__(self, paused_sandboxes: _Optional[int] = ...) -> None: ...

class VerifySnapshotRequest(_message.Message):
    __slots__ = ("sandbox_id",)
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    def __init__(self, sandbox_id: _Optional[str] = ...) -> None: ...

class VerifySnapshotResponse(_message.Message):
    __slots__ = ("snapshot", "compared_pages", "zeroed_pages", "differing_pages", "differing_bytes")
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    COMPARED_PAGES_FIELD_NUMBER: _ClassVar[int]
    ZEROED_PAGES_FIELD_NUMBER: _ClassVar[int]
    DIFFERING_PAGES_FIELD_NUMBER: _ClassVar[int]
    DIFFERING_BYTES_FIELD_NUMBER: _ClassVar[int]
    snapshot: _snapshots_pb2.Snapshot
    compared_pages: int
    zeroed_pages: int
    differing_pages: int
    differing_bytes: int
    def __init__(self, snapshot: _Optional[_Union[_snapshots_pb2.Snapshot, _Mapping]] = ..., compared_pages: _Optional[int] = ..., zeroed_pages: _Optional[int] = ..., differing_pages: _Optional[int] = ..., differing_bytes: _Optional[int] = ...) -> None: ...

class CheckStoreRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Damage(_message.Message):
    __slots__ = ("snapshot_id", "template", "file_digest", "name", "problem")
    SNAPSHOT_ID_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    FILE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    snapshot_id: str
    template: str
    file_digest: str
    name: str
    problem: str
    def __init__(self, snapshot_id: _Optional[str] = ..., template: _Optional[str] = ..., file_digest: _Optional[str] = ..., name: _Optional[str] = ..., problem: _Optional[str] = ...) -> None: ...

class CheckStoreResponse(_message.Message):
    __slots__ = ("checked_snapshots", "checked_files", "damage")
    CHECKED_SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    CHECKED_FILES_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    checked_snapshots: int
    checked_files: int
    damage: _containers.RepeatedCompositeFieldContainer[Damage]
    def __init__(self, checked_snapshots: _Optional[int] = ..., checked_files: _Optional[int] = ..., damage: _Optional[_Iterable[_Union[Damage, _Mapping]]] = ...) -> None: ...

class GetDiskUsageRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TenantDiskUsage(_message.Message):
    __slots__ = ("tenant", "memory_bytes", "disk_bytes", "image_bytes", "live_disk_bytes", "output_bytes")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    LIVE_DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    memory_bytes: int
    disk_bytes: int
    image_bytes: int
    live_disk_bytes: int
    output_bytes: int
    def __init__(self, tenant: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., disk_bytes: _Optional[int] = ..., image_bytes: _Optional[int] = ..., live_disk_bytes: _Optional[int] = ..., output_bytes: _Optional[int] = ...) -> None: ...

class GetDiskUsageResponse(_message.Message):
    __slots__ = ("total_bytes", "free_bytes", "tenants", "runtime_bytes", "cache_bytes", "catalog_bytes", "other_bytes")
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CATALOG_BYTES_FIELD_NUMBER: _ClassVar[int]
    OTHER_BYTES_FIELD_NUMBER: _ClassVar[int]
    total_bytes: int
    free_bytes: int
    tenants: _containers.RepeatedCompositeFieldContainer[TenantDiskUsage]
    runtime_bytes: int
    cache_bytes: int
    catalog_bytes: int
    other_bytes: int
    def __init__(self, total_bytes: _Optional[int] = ..., free_bytes: _Optional[int] = ..., tenants: _Optional[_Iterable[_Union[TenantDiskUsage, _Mapping]]] = ..., runtime_bytes: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., catalog_bytes: _Optional[int] = ..., other_bytes: _Optional[int] = ...) -> None: ...

class PruneRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PruneResponse(_message.Message):
    __slots__ = ("freed_bytes",)
    FREED_BYTES_FIELD_NUMBER: _ClassVar[int]
    freed_bytes: int
    def __init__(self, freed_bytes: _Optional[int] = ...) -> None: ...

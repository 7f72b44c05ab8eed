from sandtree._proto import files_pb2 as _files_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ChangeKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CHANGE_KIND_UNSPECIFIED: _ClassVar[ChangeKind]
    CHANGE_KIND_ADDED: _ClassVar[ChangeKind]
    CHANGE_KIND_CHANGED: _ClassVar[ChangeKind]
    CHANGE_KIND_REMOVED: _ClassVar[ChangeKind]
CHANGE_KIND_UNSPECIFIED: ChangeKind
CHANGE_KIND_ADDED: ChangeKind
CHANGE_KIND_CHANGED: ChangeKind
CHANGE_KIND_REMOVED: ChangeKind

class DiffSnapshotsRequest(_message.Message):
    __slots__ = ("from_snapshot", "to_snapshot", "path")
    FROM_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    TO_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    from_snapshot: str
    to_snapshot: str
    path: str
    def __init__(self, from_snapshot: _Optional[str] = ..., to_snapshot: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class FileChange(_message.Message):
    __slots__ = ("kind", "file")
    KIND_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    kind: ChangeKind
    file: _files_pb2.FileInfo
    def __init__(self, kind: _Optional[_Union[ChangeKind, str]] = ..., file: _Optional[_Union[_files_pb2.FileInfo, _Mapping]] = ...) -> None: ...

class ProcessChange(_message.Message):
    __slots__ = ("kind", "pid", "argv")
    KIND_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    ARGV_FIELD_NUMBER: _ClassVar[int]
    kind: ChangeKind
    pid: int
    argv: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, kind: _Optional[_Union[ChangeKind, str]] = ..., pid: _Optional[int] = ..., argv: _Optional[_Iterable[str]] = ...) -> None: ...

class DiffSnapshotsResponse(_message.Message):
    __slots__ = ("files", "processes")
    FILES_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedCompositeFieldContainer[FileChange]
    processes: _containers.RepeatedCompositeFieldContainer[ProcessChange]
    def __init__(self, files: _Optional[_Iterable[_Union[FileChange, _Mapping]]] = ..., processes: _Optional[_Iterable[_Union[ProcessChange, _Mapping]]] = ...) -> None: ...

class GetPatchRequest(_message.Message):
    __slots__ = ("from_snapshot", "to_snapshot", "path", "track_all")
    FROM_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    TO_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    TRACK_ALL_FIELD_NUMBER: _ClassVar[int]
    from_snapshot: str
    to_snapshot: str
    path: str
    track_all: bool
    def __init__(self, from_snapshot: _Optional[str] = ..., to_snapshot: _Optional[str] = ..., path: _Optional[str] = ..., track_all: bool = ...) -> None: ...

class GetPatchResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

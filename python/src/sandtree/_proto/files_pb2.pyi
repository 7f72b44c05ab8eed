from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FileKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FILE_KIND_UNSPECIFIED: _ClassVar[FileKind]
    FILE_KIND_FILE: _ClassVar[FileKind]
    FILE_KIND_FOLDER: _ClassVar[FileKind]
    FILE_KIND_LINK: _ClassVar[FileKind]
    FILE_KIND_OTHER: _ClassVar[FileKind]

class FileEventKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FILE_EVENT_KIND_UNSPECIFIED: _ClassVar[FileEventKind]
    FILE_EVENT_KIND_CREATED: _ClassVar[FileEventKind]
    FILE_EVENT_KIND_MODIFIED: _ClassVar[FileEventKind]
    FILE_EVENT_KIND_REMOVED: _ClassVar[FileEventKind]
    FILE_EVENT_KIND_OVERFLOW: _ClassVar[FileEventKind]
FILE_KIND_UNSPECIFIED: FileKind
FILE_KIND_FILE: FileKind
FILE_KIND_FOLDER: FileKind
FILE_KIND_LINK: FileKind
FILE_KIND_OTHER: FileKind
FILE_EVENT_KIND_UNSPECIFIED: FileEventKind
FILE_EVENT_KIND_CREATED: FileEventKind
FILE_EVENT_KIND_MODIFIED: FileEventKind
FILE_EVENT_KIND_REMOVED: FileEventKind
FILE_EVENT_KIND_OVERFLOW: FileEventKind

class FileRef(_message.Message):
    __slots__ = ("sandbox_id", "path", "user", "snapshot")
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    path: str
    user: str
    snapshot: str
    def __init__(self, sandbox_id: _Optional[str] = ..., path: _Optional[str] = ..., user: _Optional[str] = ..., snapshot: _Optional[str] = ...) -> None: ...

class FileInfo(_message.Message):
    __slots__ = ("path", "kind", "size", "mode", "uid", "gid", "owner", "group", "modify_time", "link_target", "change_time")
    PATH_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    GID_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    MODIFY_TIME_FIELD_NUMBER: _ClassVar[int]
    LINK_TARGET_FIELD_NUMBER: _ClassVar[int]
    CHANGE_TIME_FIELD_NUMBER: _ClassVar[int]
    path: str
    kind: FileKind
    size: int
    mode: int
    uid: int
    gid: int
    owner: str
    group: str
    modify_time: _timestamp_pb2.Timestamp
    link_target: str
    change_time: _timestamp_pb2.Timestamp
    def __init__(self, path: _Optional[str] = ..., kind: _Optional[_Union[FileKind, str]] = ..., size: _Optional[int] = ..., mode: _Optional[int] = ..., uid: _Optional[int] = ..., gid: _Optional[int] = ..., owner: _Optional[str] = ..., group: _Optional[str] = ..., modify_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., link_target: _Optional[str] = ..., change_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class ReadFileRequest(_message.Message):
    __slots__ = ("file", "offset", "length")
    FILE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    file: FileRef
    offset: int
    length: int
    def __init__(self, file: _Optional[_Union[FileRef, _Mapping]] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class ReadFileResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class WriteFileHeader(_message.Message):
    __slots__ = ("file", "mode", "expected_bytes")
    FILE_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    file: FileRef
    mode: int
    expected_bytes: int
    def __init__(self, file: _Optional[_Union[FileRef, _Mapping]] = ..., mode: _Optional[int] = ..., expected_bytes: _Optional[int] = ...) -> None: ...

class WriteFileRequest(_message.Message):
    __slots__ = ("header", "data", "total_bytes")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    header: WriteFileHeader
    data: bytes
    total_bytes: int
    def __init__(self, header: _Optional[_Union[WriteFileHeader, _Mapping]] = ..., data: _Optional[bytes] = ..., total_bytes: _Optional[int] = ...) -> None: ...

class WriteFileResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: FileInfo
    def __init__(self, info: _Optional[_Union[FileInfo, _Mapping]] = ...) -> None: ...

class StatFileRequest(_message.Message):
    __slots__ = ("file", "follow_links")
    FILE_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_LINKS_FIELD_NUMBER: _ClassVar[int]
    file: FileRef
    follow_links: bool
    def __init__(self, file: _Optional[_Union[FileRef, _Mapping]] = ..., follow_links: bool = ...) -> None: ...

class StatFileResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: FileInfo
    def __init__(self, info: _Optional[_Union[FileInfo, _Mapping]] = ...) -> None: ...

class ListFolderRequest(_message.Message):
    __slots__ = ("folder", "page_size", "page_token")
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    folder: FileRef
    page_size: int
    page_token: str
    def __init__(self, folder: _Optional[_Union[FileRef, _Mapping]] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListFolderResponse(_message.Message):
    __slots__ = ("entries", "next_page_token")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[FileInfo]
    next_page_token: str
    def __init__(self, entries: _Optional[_Iterable[_Union[FileInfo, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class MakeFolderRequest(_message.Message):
    __slots__ = ("folder", "mode")
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    folder: FileRef
    mode: int
    def __init__(self, folder: _Optional[_Union[FileRef, _Mapping]] = ..., mode: _Optional[int] = ...) -> None: ...

class MakeFolderResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: FileInfo
    def __init__(self, info: _Optional[_Union[FileInfo, _Mapping]] = ...) -> None: ...

class MoveFileRequest(_message.Message):
    __slots__ = ("file", "destination")
    FILE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    file: FileRef
    destination: str
    def __init__(self, file: _Optional[_Union[FileRef, _Mapping]] = ..., destination: _Optional[str] = ...) -> None: ...

class MoveFileResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: FileInfo
    def __init__(self, info: _Optional[_Union[FileInfo, _Mapping]] = ...) -> None: ...

class RemoveFileRequest(_message.Message):
    __slots__ = ("file", "recursive", "expected_sha256")
    FILE_FIELD_NUMBER: _ClassVar[int]
    RECURSIVE_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_SHA256_FIELD_NUMBER: _ClassVar[int]
    file: FileRef
    recursive: bool
    expected_sha256: str
    def __init__(self, file: _Optional[_Union[FileRef, _Mapping]] = ..., recursive: bool = ..., expected_sha256: _Optional[str] = ...) -> None: ...

class RemoveFileResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SetFileAttributesRequest(_message.Message):
    __slots__ = ("file", "mode", "owner")
    FILE_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    file: FileRef
    mode: int
    owner: str
    def __init__(self, file: _Optional[_Union[FileRef, _Mapping]] = ..., mode: _Optional[int] = ..., owner: _Optional[str] = ...) -> None: ...

class SetFileAttributesResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: FileInfo
    def __init__(self, info: _Optional[_Union[FileInfo, _Mapping]] = ...) -> None: ...

class DownloadFolderRequest(_message.Message):
    __slots__ = ("folder", "allow_file")
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    ALLOW_FILE_FIELD_NUMBER: _ClassVar[int]
    folder: FileRef
    allow_file: bool
    def __init__(self, folder: _Optional[_Union[FileRef, _Mapping]] = ..., allow_file: bool = ...) -> None: ...

class DownloadFolderResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class UploadFolderRequest(_message.Message):
    __slots__ = ("folder", "data", "total_bytes", "keep_owners", "expected_bytes")
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    KEEP_OWNERS_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    folder: FileRef
    data: bytes
    total_bytes: int
    keep_owners: bool
    expected_bytes: int
    def __init__(self, folder: _Optional[_Union[FileRef, _Mapping]] = ..., data: _Optional[bytes] = ..., total_bytes: _Optional[int] = ..., keep_owners: bool = ..., expected_bytes: _Optional[int] = ...) -> None: ...

class UploadFolderResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchFolderRequest(_message.Message):
    __slots__ = ("folder", "recursive")
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    RECURSIVE_FIELD_NUMBER: _ClassVar[int]
    folder: FileRef
    recursive: bool
    def __init__(self, folder: _Optional[_Union[FileRef, _Mapping]] = ..., recursive: bool = ...) -> None: ...

class FileEvent(_message.Message):
    __slots__ = ("kind", "path", "is_folder")
    KIND_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    IS_FOLDER_FIELD_NUMBER: _ClassVar[int]
    kind: FileEventKind
    path: str
    is_folder: bool
    def __init__(self, kind: _Optional[_Union[FileEventKind, str]] = ..., path: _Optional[str] = ..., is_folder: bool = ...) -> None: ...

class WatchFolderResponse(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[FileEvent]
    def __init__(self, events: _Optional[_Iterable[_Union[FileEvent, _Mapping]]] = ...) -> None: ...

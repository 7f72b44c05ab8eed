from google.protobuf import timestamp_pb2 as _timestamp_pb2
from sandtree._proto import compose_pb2 as _compose_pb2
from sandtree._proto import files_pb2 as _files_pb2
from sandtree._proto import network_pb2 as _network_pb2
from sandtree._proto import templates_pb2 as _templates_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PrepareTemplateRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class PrepareTemplateResponse(_message.Message):
    __slots__ = ("progress", "template")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    progress: BuildProgress
    template: _templates_pb2.Template
    def __init__(self, progress: _Optional[_Union[BuildProgress, _Mapping]] = ..., template: _Optional[_Union[_templates_pb2.Template, _Mapping]] = ...) -> None: ...

class BuildSpec(_message.Message):
    __slots__ = ("template", "image", "local_image", "dockerfile", "steps", "compose", "target", "args", "no_cache", "network", "run_entrypoint", "logins", "ignore_rules")
    class ArgsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class LoginsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: RegistryLogin
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[RegistryLogin, _Mapping]] = ...) -> None: ...
    TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    LOCAL_IMAGE_FIELD_NUMBER: _ClassVar[int]
    DOCKERFILE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    COMPOSE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    NO_CACHE_FIELD_NUMBER: _ClassVar[int]
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    RUN_ENTRYPOINT_FIELD_NUMBER: _ClassVar[int]
    LOGINS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_RULES_FIELD_NUMBER: _ClassVar[int]
    template: _templates_pb2.Template
    image: str
    local_image: str
    dockerfile: bytes
    steps: BuildSteps
    compose: _compose_pb2.ComposeFile
    target: str
    args: _containers.ScalarMap[str, str]
    no_cache: bool
    network: _network_pb2.NetworkPolicy
    run_entrypoint: bool
    logins: _containers.MessageMap[str, RegistryLogin]
    ignore_rules: bytes
    def __init__(self, template: _Optional[_Union[_templates_pb2.Template, _Mapping]] = ..., image: _Optional[str] = ..., local_image: _Optional[str] = ..., dockerfile: _Optional[bytes] = ..., steps: _Optional[_Union[BuildSteps, _Mapping]] = ..., compose: _Optional[_Union[_compose_pb2.ComposeFile, _Mapping]] = ..., target: _Optional[str] = ..., args: _Optional[_Mapping[str, str]] = ..., no_cache: bool = ..., network: _Optional[_Union[_network_pb2.NetworkPolicy, _Mapping]] = ..., run_entrypoint: bool = ..., logins: _Optional[_Mapping[str, RegistryLogin]] = ..., ignore_rules: _Optional[bytes] = ...) -> None: ...

class BuildSteps(_message.Message):
    __slots__ = ("template", "steps")
    TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    template: str
    steps: _containers.RepeatedCompositeFieldContainer[BuildStep]
    def __init__(self, template: _Optional[str] = ..., steps: _Optional[_Iterable[_Union[BuildStep, _Mapping]]] = ...) -> None: ...

class BuildStep(_message.Message):
    __slots__ = ("title", "run", "copy", "no_cache")
    TITLE_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    NO_CACHE_FIELD_NUMBER: _ClassVar[int]
    title: str
    run: RunStep
    copy: CopyStep
    no_cache: bool
    def __init__(self, title: _Optional[str] = ..., run: _Optional[_Union[RunStep, _Mapping]] = ..., copy: _Optional[_Union[CopyStep, _Mapping]] = ..., no_cache: bool = ...) -> None: ...

class RunStep(_message.Message):
    __slots__ = ("argv", "user", "cwd", "env")
    class EnvEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ARGV_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    CWD_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    argv: _containers.RepeatedScalarFieldContainer[str]
    user: str
    cwd: str
    env: _containers.ScalarMap[str, str]
    def __init__(self, argv: _Optional[_Iterable[str]] = ..., user: _Optional[str] = ..., cwd: _Optional[str] = ..., env: _Optional[_Mapping[str, str]] = ...) -> None: ...

class CopyStep(_message.Message):
    __slots__ = ("archive", "source", "destination", "owner", "mode")
    ARCHIVE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    archive: str
    source: str
    destination: str
    owner: str
    mode: int
    def __init__(self, archive: _Optional[str] = ..., source: _Optional[str] = ..., destination: _Optional[str] = ..., owner: _Optional[str] = ..., mode: _Optional[int] = ...) -> None: ...

class RegistryLogin(_message.Message):
    __slots__ = ("username", "password")
    USERNAME_FIELD_NUMBER: _ClassVar[int]
    PASSWORD_FIELD_NUMBER: _ClassVar[int]
    username: str
    password: str
    def __init__(self, username: _Optional[str] = ..., password: _Optional[str] = ...) -> None: ...

class BuildTemplateRequest(_message.Message):
    __slots__ = ("spec", "reply")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    spec: BuildSpec
    reply: SourceReply
    def __init__(self, spec: _Optional[_Union[BuildSpec, _Mapping]] = ..., reply: _Optional[_Union[SourceReply, _Mapping]] = ...) -> None: ...

class BuildTemplateResponse(_message.Message):
    __slots__ = ("progress", "list", "read", "template", "compose")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    COMPOSE_FIELD_NUMBER: _ClassVar[int]
    progress: BuildProgress
    list: ListSource
    read: ReadSource
    template: _templates_pb2.Template
    compose: _compose_pb2.ComposeResult
    def __init__(self, progress: _Optional[_Union[BuildProgress, _Mapping]] = ..., list: _Optional[_Union[ListSource, _Mapping]] = ..., read: _Optional[_Union[ReadSource, _Mapping]] = ..., template: _Optional[_Union[_templates_pb2.Template, _Mapping]] = ..., compose: _Optional[_Union[_compose_pb2.ComposeResult, _Mapping]] = ...) -> None: ...

class BuildProgress(_message.Message):
    __slots__ = ("step", "output", "done_bytes", "total_bytes", "detail")
    STEP_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    step: str
    output: bytes
    done_bytes: int
    total_bytes: int
    detail: str
    def __init__(self, step: _Optional[str] = ..., output: _Optional[bytes] = ..., done_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ..., detail: _Optional[str] = ...) -> None: ...

class ListSource(_message.Message):
    __slots__ = ("paths",)
    PATHS_FIELD_NUMBER: _ClassVar[int]
    paths: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, paths: _Optional[_Iterable[str]] = ...) -> None: ...

class ReadSource(_message.Message):
    __slots__ = ("ranges",)
    RANGES_FIELD_NUMBER: _ClassVar[int]
    ranges: _containers.RepeatedCompositeFieldContainer[SourceRange]
    def __init__(self, ranges: _Optional[_Iterable[_Union[SourceRange, _Mapping]]] = ...) -> None: ...

class SourceRange(_message.Message):
    __slots__ = ("path", "offset", "length")
    PATH_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    path: str
    offset: int
    length: int
    def __init__(self, path: _Optional[str] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class SourceReply(_message.Message):
    __slots__ = ("entries", "data", "last", "error")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[SourceEntry]
    data: bytes
    last: bool
    error: str
    def __init__(self, entries: _Optional[_Iterable[_Union[SourceEntry, _Mapping]]] = ..., data: _Optional[bytes] = ..., last: bool = ..., error: _Optional[str] = ...) -> None: ...

class SourceEntry(_message.Message):
    __slots__ = ("path", "kind", "size", "mode", "modify_time", "link_target")
    PATH_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    MODIFY_TIME_FIELD_NUMBER: _ClassVar[int]
    LINK_TARGET_FIELD_NUMBER: _ClassVar[int]
    path: str
    kind: _files_pb2.FileKind
    size: int
    mode: int
    modify_time: _timestamp_pb2.Timestamp
    link_target: str
    def __init__(self, path: _Optional[str] = ..., kind: _Optional[_Union[_files_pb2.FileKind, str]] = ..., size: _Optional[int] = ..., mode: _Optional[int] = ..., modify_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., link_target: _Optional[str] = ...) -> None: ...

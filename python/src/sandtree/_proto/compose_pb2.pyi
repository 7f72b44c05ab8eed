from google.protobuf import duration_pb2 as _duration_pb2
from sandtree._proto import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ComposeFile(_message.Message):
    __slots__ = ("content", "variables", "dotenv", "env_files", "image_is_optional", "name_only")
    class VariablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class EnvFilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    DOTENV_FIELD_NUMBER: _ClassVar[int]
    ENV_FILES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_IS_OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    NAME_ONLY_FIELD_NUMBER: _ClassVar[int]
    content: bytes
    variables: _containers.ScalarMap[str, str]
    dotenv: bytes
    env_files: _containers.ScalarMap[str, bytes]
    image_is_optional: bool
    name_only: bool
    def __init__(self, content: _Optional[bytes] = ..., variables: _Optional[_Mapping[str, str]] = ..., dotenv: _Optional[bytes] = ..., env_files: _Optional[_Mapping[str, bytes]] = ..., image_is_optional: bool = ..., name_only: bool = ...) -> None: ...

class ComposeResult(_message.Message):
    __slots__ = ("service", "needs_dotenv", "needed_env_files")
    SERVICE_FIELD_NUMBER: _ClassVar[int]
    NEEDS_DOTENV_FIELD_NUMBER: _ClassVar[int]
    NEEDED_ENV_FILES_FIELD_NUMBER: _ClassVar[int]
    service: ComposeService
    needs_dotenv: bool
    needed_env_files: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, service: _Optional[_Union[ComposeService, _Mapping]] = ..., needs_dotenv: bool = ..., needed_env_files: _Optional[_Iterable[str]] = ...) -> None: ...

class ComposeService(_message.Message):
    __slots__ = ("name", "image", "build", "size", "defaults", "limits", "entrypoint", "command", "health_check", "offline")
    NAME_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    BUILD_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    ENTRYPOINT_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    HEALTH_CHECK_FIELD_NUMBER: _ClassVar[int]
    OFFLINE_FIELD_NUMBER: _ClassVar[int]
    name: str
    image: str
    build: ComposeBuild
    size: _common_pb2.Size
    defaults: _common_pb2.Defaults
    limits: _common_pb2.Limits
    entrypoint: ComposeCommand
    command: ComposeCommand
    health_check: ComposeHealthCheck
    offline: bool
    def __init__(self, name: _Optional[str] = ..., image: _Optional[str] = ..., build: _Optional[_Union[ComposeBuild, _Mapping]] = ..., size: _Optional[_Union[_common_pb2.Size, _Mapping]] = ..., defaults: _Optional[_Union[_common_pb2.Defaults, _Mapping]] = ..., limits: _Optional[_Union[_common_pb2.Limits, _Mapping]] = ..., entrypoint: _Optional[_Union[ComposeCommand, _Mapping]] = ..., command: _Optional[_Union[ComposeCommand, _Mapping]] = ..., health_check: _Optional[_Union[ComposeHealthCheck, _Mapping]] = ..., offline: bool = ...) -> None: ...

class ComposeBuild(_message.Message):
    __slots__ = ("context", "dockerfile", "target", "args", "no_cache", "offline")
    class ArgsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    DOCKERFILE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    NO_CACHE_FIELD_NUMBER: _ClassVar[int]
    OFFLINE_FIELD_NUMBER: _ClassVar[int]
    context: str
    dockerfile: str
    target: str
    args: _containers.ScalarMap[str, str]
    no_cache: bool
    offline: bool
    def __init__(self, context: _Optional[str] = ..., dockerfile: _Optional[str] = ..., target: _Optional[str] = ..., args: _Optional[_Mapping[str, str]] = ..., no_cache: bool = ..., offline: bool = ...) -> None: ...

class ComposeCommand(_message.Message):
    __slots__ = ("argv",)
    ARGV_FIELD_NUMBER: _ClassVar[int]
    argv: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, argv: _Optional[_Iterable[str]] = ...) -> None: ...

class ComposeHealthCheck(_message.Message):
    __slots__ = ("command", "timeout", "total_timeout")
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    TOTAL_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    command: ComposeCommand
    timeout: _duration_pb2.Duration
    total_timeout: _duration_pb2.Duration
    def __init__(self, command: _Optional[_Union[ComposeCommand, _Mapping]] = ..., timeout: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., total_timeout: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ...) -> None: ...

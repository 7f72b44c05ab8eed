from google.protobuf import duration_pb2 as _duration_pb2
from sandtree._proto import commands_pb2 as _commands_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CellStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CELL_STATUS_UNSPECIFIED: _ClassVar[CellStatus]
    CELL_STATUS_OK: _ClassVar[CellStatus]
    CELL_STATUS_FAILED: _ClassVar[CellStatus]
    CELL_STATUS_TIMED_OUT: _ClassVar[CellStatus]
    CELL_STATUS_INTERRUPTED: _ClassVar[CellStatus]
    CELL_STATUS_CRASHED: _ClassVar[CellStatus]
CELL_STATUS_UNSPECIFIED: CellStatus
CELL_STATUS_OK: CellStatus
CELL_STATUS_FAILED: CellStatus
CELL_STATUS_TIMED_OUT: CellStatus
CELL_STATUS_INTERRUPTED: CellStatus
CELL_STATUS_CRASHED: CellStatus

class RunCodeRequest(_message.Message):
    __slots__ = ("request_id", "sandbox_id", "code", "language", "context", "timeout", "env", "stdin", "offset")
    class EnvEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    STDIN_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    sandbox_id: str
    code: str
    language: str
    context: str
    timeout: _duration_pb2.Duration
    env: _containers.ScalarMap[str, str]
    stdin: bytes
    offset: int
    def __init__(self, request_id: _Optional[str] = ..., sandbox_id: _Optional[str] = ..., code: _Optional[str] = ..., language: _Optional[str] = ..., context: _Optional[str] = ..., timeout: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., env: _Optional[_Mapping[str, str]] = ..., stdin: _Optional[bytes] = ..., offset: _Optional[int] = ...) -> None: ...

class RunCodeResponse(_message.Message):
    __slots__ = ("started", "stdout", "stderr", "result", "ended", "offset")
    STARTED_FIELD_NUMBER: _ClassVar[int]
    STDOUT_FIELD_NUMBER: _ClassVar[int]
    STDERR_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    started: _commands_pb2.CommandRef
    stdout: str
    stderr: str
    result: CodeResult
    ended: CellEnd
    offset: int
    def __init__(self, started: _Optional[_Union[_commands_pb2.CommandRef, _Mapping]] = ..., stdout: _Optional[str] = ..., stderr: _Optional[str] = ..., result: _Optional[_Union[CodeResult, _Mapping]] = ..., ended: _Optional[_Union[CellEnd, _Mapping]] = ..., offset: _Optional[int] = ...) -> None: ...

class CodeResult(_message.Message):
    __slots__ = ("main", "text", "table", "formats")
    class FormatsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    MAIN_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    FORMATS_FIELD_NUMBER: _ClassVar[int]
    main: bool
    text: str
    table: Table
    formats: _containers.ScalarMap[str, bytes]
    def __init__(self, main: bool = ..., text: _Optional[str] = ..., table: _Optional[_Union[Table, _Mapping]] = ..., formats: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("columns", "rows", "total_rows", "total_columns")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedScalarFieldContainer[str]
    rows: _containers.RepeatedCompositeFieldContainer[TableRow]
    total_rows: int
    total_columns: int
    def __init__(self, columns: _Optional[_Iterable[str]] = ..., rows: _Optional[_Iterable[_Union[TableRow, _Mapping]]] = ..., total_rows: _Optional[int] = ..., total_columns: _Optional[int] = ...) -> None: ...

class TableRow(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedCompositeFieldContainer[TableValue]
    def __init__(self, values: _Optional[_Iterable[_Union[TableValue, _Mapping]]] = ...) -> None: ...

class TableValue(_message.Message):
    __slots__ = ("text", "integer", "number", "boolean")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    BOOLEAN_FIELD_NUMBER: _ClassVar[int]
    text: str
    integer: int
    number: float
    boolean: bool
    def __init__(self, text: _Optional[str] = ..., integer: _Optional[int] = ..., number: _Optional[float] = ..., boolean: bool = ...) -> None: ...

class CodeError(_message.Message):
    __slots__ = ("name", "message", "line", "traceback")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    name: str
    message: str
    line: int
    traceback: str
    def __init__(self, name: _Optional[str] = ..., message: _Optional[str] = ..., line: _Optional[int] = ..., traceback: _Optional[str] = ...) -> None: ...

class CellEnd(_message.Message):
    __slots__ = ("status", "error", "exit_code", "language", "context", "execution_count", "context_lost", "context_restarted", "truncated", "duration", "stdout_truncated")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_COUNT_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LOST_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_RESTARTED_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    DURATION_FIELD_NUMBER: _ClassVar[int]
    STDOUT_TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    status: CellStatus
    error: CodeError
    exit_code: int
    language: str
    context: str
    execution_count: int
    context_lost: bool
    context_restarted: bool
    truncated: bool
    duration: _duration_pb2.Duration
    stdout_truncated: bool
    def __init__(self, status: _Optional[_Union[CellStatus, str]] = ..., error: _Optional[_Union[CodeError, _Mapping]] = ..., exit_code: _Optional[int] = ..., language: _Optional[str] = ..., context: _Optional[str] = ..., execution_count: _Optional[int] = ..., context_lost: bool = ..., context_restarted: bool = ..., truncated: bool = ..., duration: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., stdout_truncated: bool = ...) -> None: ...

class Context(_message.Message):
    __slots__ = ("name", "language", "cwd", "busy", "execution_count", "pid")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_FIELD_NUMBER: _ClassVar[int]
    CWD_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_COUNT_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    name: str
    language: str
    cwd: str
    busy: bool
    execution_count: int
    pid: int
    def __init__(self, name: _Optional[str] = ..., language: _Optional[str] = ..., cwd: _Optional[str] = ..., busy: bool = ..., execution_count: _Optional[int] = ..., pid: _Optional[int] = ...) -> None: ...

class CreateContextRequest(_message.Message):
    __slots__ = ("sandbox_id", "name", "language", "cwd")
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_FIELD_NUMBER: _ClassVar[int]
    CWD_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    name: str
    language: str
    cwd: str
    def __init__(self, sandbox_id: _Optional[str] = ..., name: _Optional[str] = ..., language: _Optional[str] = ..., cwd: _Optional[str] = ...) -> None: ...

class CreateContextResponse(_message.Message):
    __slots__ = ("context",)
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    context: Context
    def __init__(self, context: _Optional[_Union[Context, _Mapping]] = ...) -> None: ...

class ListContextsRequest(_message.Message):
    __slots__ = ("sandbox_id",)
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    def __init__(self, sandbox_id: _Optional[str] = ...) -> None: ...

class ListContextsResponse(_message.Message):
    __slots__ = ("contexts",)
    CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    contexts: _containers.RepeatedCompositeFieldContainer[Context]
    def __init__(self, contexts: _Optional[_Iterable[_Union[Context, _Mapping]]] = ...) -> None: ...

class RestartContextRequest(_message.Message):
    __slots__ = ("sandbox_id", "name")
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    name: str
    def __init__(self, sandbox_id: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class RestartContextResponse(_message.Message):
    __slots__ = ("context",)
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    context: Context
    def __init__(self, context: _Optional[_Union[Context, _Mapping]] = ...) -> None: ...

class DeleteContextRequest(_message.Message):
    __slots__ = ("sandbox_id", "name")
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    name: str
    def __init__(self, sandbox_id: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class DeleteContextResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ListeningPort(_message.Message):
    __slots__ = ("port", "address", "pid", "program", "reverse")
    PORT_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    REVERSE_FIELD_NUMBER: _ClassVar[int]
    port: int
    address: str
    pid: int
    program: str
    reverse: bool
    def __init__(self, port: _Optional[int] = ..., address: _Optional[str] = ..., pid: _Optional[int] = ..., program: _Optional[str] = ..., reverse: bool = ...) -> None: ...

class ListPortsRequest(_message.Message):
    __slots__ = ("sandbox_id",)
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    def __init__(self, sandbox_id: _Optional[str] = ...) -> None: ...

class ListPortsResponse(_message.Message):
    __slots__ = ("ports",)
    PORTS_FIELD_NUMBER: _ClassVar[int]
    ports: _containers.RepeatedCompositeFieldContainer[ListeningPort]
    def __init__(self, ports: _Optional[_Iterable[_Union[ListeningPort, _Mapping]]] = ...) -> None: ...

class TunnelRequest(_message.Message):
    __slots__ = ("open", "data", "close")
    class Open(_message.Message):
        __slots__ = ("sandbox_id", "port", "connection_id")
        SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
        PORT_FIELD_NUMBER: _ClassVar[int]
        CONNECTION_ID_FIELD_NUMBER: _ClassVar[int]
        sandbox_id: str
        port: int
        connection_id: str
        def __init__(self, sandbox_id: _Optional[str] = ..., port: _Optional[int] = ..., connection_id: _Optional[str] = ...) -> None: ...
    class Close(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    OPEN_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    open: TunnelRequest.Open
    data: bytes
    close: TunnelRequest.Close
    def __init__(self, open: _Optional[_Union[TunnelRequest.Open, _Mapping]] = ..., data: _Optional[bytes] = ..., close: _Optional[_Union[TunnelRequest.Close, _Mapping]] = ...) -> None: ...

class TunnelResponse(_message.Message):
    __slots__ = ("opened", "data", "closed")
    class Opened(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Closed(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    OPENED_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    opened: TunnelResponse.Opened
    data: bytes
    closed: TunnelResponse.Closed
    def __init__(self, opened: _Optional[_Union[TunnelResponse.Opened, _Mapping]] = ..., data: _Optional[bytes] = ..., closed: _Optional[_Union[TunnelResponse.Closed, _Mapping]] = ...) -> None: ...

class OpenReversePortRequest(_message.Message):
    __slots__ = ("sandbox_id", "port")
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    port: int
    def __init__(self, sandbox_id: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...

class OpenReversePortResponse(_message.Message):
    __slots__ = ("listening", "connection_id")
    class Listening(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    LISTENING_FIELD_NUMBER: _ClassVar[int]
    CONNECTION_ID_FIELD_NUMBER: _ClassVar[int]
    listening: OpenReversePortResponse.Listening
    connection_id: str
    def __init__(self, listening: _Optional[_Union[OpenReversePortResponse.Listening, _Mapping]] = ..., connection_id: _Optional[str] = ...) -> None: ...

class CreatePreviewUrlRequest(_message.Message):
    __slots__ = ("sandbox_id", "port", "lifetime")
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    port: int
    lifetime: _duration_pb2.Duration
    def __init__(self, sandbox_id: _Optional[str] = ..., port: _Optional[int] = ..., lifetime: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class CreatePreviewUrlResponse(_message.Message):
    __slots__ = ("url", "path_url", "expire_time")
    URL_FIELD_NUMBER: _ClassVar[int]
    PATH_URL_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_TIME_FIELD_NUMBER: _ClassVar[int]
    url: str
    path_url: str
    expire_time: _timestamp_pb2.Timestamp
    def __init__(self, url: _Optional[str] = ..., path_url: _Optional[str] = ..., expire_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

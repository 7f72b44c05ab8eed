from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PointerButton(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    POINTER_BUTTON_UNSPECIFIED: _ClassVar[PointerButton]
    POINTER_BUTTON_LEFT: _ClassVar[PointerButton]
    POINTER_BUTTON_MIDDLE: _ClassVar[PointerButton]
    POINTER_BUTTON_RIGHT: _ClassVar[PointerButton]
POINTER_BUTTON_UNSPECIFIED: PointerButton
POINTER_BUTTON_LEFT: PointerButton
POINTER_BUTTON_MIDDLE: PointerButton
POINTER_BUTTON_RIGHT: PointerButton

class Point(_message.Message):
    __slots__ = ("x", "y")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    x: int
    y: int
    def __init__(self, x: _Optional[int] = ..., y: _Optional[int] = ...) -> None: ...

class GetScreenshotRequest(_message.Message):
    __slots__ = ("sandbox_id",)
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox_id: str
    def __init__(self, sandbox_id: _Optional[str] = ...) -> None: ...

class GetScreenshotResponse(_message.Message):
    __slots__ = ("png", "width", "height", "pointer")
    PNG_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    POINTER_FIELD_NUMBER: _ClassVar[int]
    png: bytes
    width: int
    height: int
    pointer: Point
    def __init__(self, png: _Optional[bytes] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., pointer: _Optional[_Union[Point, _Mapping]] = ...) -> None: ...

class InputAction(_message.Message):
    __slots__ = ("move", "click", "drag", "scroll", "text", "key")
    class Click(_message.Message):
        __slots__ = ("at", "button", "count")
        AT_FIELD_NUMBER: _ClassVar[int]
        BUTTON_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        at: Point
        button: PointerButton
        count: int
        def __init__(self, at: _Optional[_Union[Point, _Mapping]] = ..., button: _Optional[_Union[PointerButton, str]] = ..., count: _Optional[int] = ...) -> None: ...
    class Drag(_message.Message):
        __slots__ = ("start", "end", "button")
        START_FIELD_NUMBER: _ClassVar[int]
        END_FIELD_NUMBER: _ClassVar[int]
        BUTTON_FIELD_NUMBER: _ClassVar[int]
        start: Point
        end: Point
        button: PointerButton
        def __init__(self, start: _Optional[_Union[Point, _Mapping]] = ..., end: _Optional[_Union[Point, _Mapping]] = ..., button: _Optional[_Union[PointerButton, str]] = ...) -> None: ...
    class Scroll(_message.Message):
        __slots__ = ("at", "right", "down")
        AT_FIELD_NUMBER: _ClassVar[int]
        RIGHT_FIELD_NUMBER: _ClassVar[int]
        DOWN_FIELD_NUMBER: _ClassVar[int]
        at: Point
        right: int
        down: int
        def __init__(self, at: _Optional[_Union[Point, _Mapping]] = ..., right: _Optional[int] = ..., down: _Optional[int] = ...) -> None: ...
    MOVE_FIELD_NUMBER: _ClassVar[int]
    CLICK_FIELD_NUMBER: _ClassVar[int]
    DRAG_FIELD_NUMBER: _ClassVar[int]
    SCROLL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    move: Point
    click: InputAction.Click
    drag: InputAction.Drag
    scroll: InputAction.Scroll
    text: str
    key: str
    def __init__(self, move: _Optional[_Union[Point, _Mapping]] = ..., click: _Optional[_Union[InputAction.Click, _Mapping]] = ..., drag: _Optional[_Union[InputAction.Drag, _Mapping]] = ..., scroll: _Optional[_Union[InputAction.Scroll, _Mapping]] = ..., text: _Optional[str] = ..., key: _Optional[str] = ...) -> None: ...

class SendInputRequest(_message.Message):
    __slots__ = ("request_id", "sandbox_id", "actions")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    sandbox_id: str
    actions: _containers.RepeatedCompositeFieldContainer[InputAction]
    def __init__(self, request_id: _Optional[str] = ..., sandbox_id: _Optional[str] = ..., actions: _Optional[_Iterable[_Union[InputAction, _Mapping]]] = ...) -> None: ...

class SendInputResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

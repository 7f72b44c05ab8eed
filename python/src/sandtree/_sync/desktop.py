# Generated from _async/desktop.py by scripts/python-generate.sh. Do not edit.
"""The screen, pointer and keyboard of a sandbox from the template `desktop`."""

import operator

from sandtree import _proto as pb
from sandtree._proto import rpc
from sandtree._wire import decode, enum_name
from sandtree.errors import InvalidArgumentError
from sandtree.types import Point, PointerButton, Screenshot

from .connection import Connection, new_request_id
from .ports import PortCalls

_NOVNC_PORT = 6080
_JUPYTER_PORT = 8888


class Desktop:
    """Points are pixels from the top left corner. Each input is a command, which `undo` can take back."""

    def __init__(self, connection: Connection, sandbox: PortCalls) -> None:
        self._connection = connection
        self._sandbox = sandbox

    def screenshot(self) -> Screenshot:
        shot = self._connection.call(rpc.GET_SCREENSHOT, pb.GetScreenshotRequest(sandbox_id=self._sandbox.id))
        return decode(Screenshot, shot, pointer=Point(shot.pointer.x, shot.pointer.y))

    def move(self, x: int, y: int) -> None:
        self._send(pb.InputAction(move=_point(x, y)))

    def click(self, x: int, y: int, *, button: PointerButton | str = "left", count: int = 1) -> None:
        """`button` is "left", "middle" or "right". A `count` of 2 is a double click."""
        click = pb.InputAction.Click(at=_point(x, y), button=_button(button), count=_whole("count", count, 1, 3))
        self._send(pb.InputAction(click=click))

    def drag(self, start: tuple[int, int], end: tuple[int, int], *, button: PointerButton | str = "left") -> None:
        drag = pb.InputAction.Drag(start=_point(*start), end=_point(*end), button=_button(button))
        self._send(pb.InputAction(drag=drag))

    def scroll(self, down: int = 0, right: int = 0, *, at: tuple[int, int] | None = None) -> None:
        """In notches of the wheel, where the pointer is by default. Negative numbers go up and left."""
        scroll = pb.InputAction.Scroll(
            at=None if at is None else _point(*at),
            down=_whole("down", down, -100, 100),
            right=_whole("right", right, -100, 100),
        )
        self._send(pb.InputAction(scroll=scroll))

    def type(self, text: str) -> None:
        """Up to 10,000 bytes. The text is in no log."""
        self._send(pb.InputAction(text=text))

    def key(self, key: str) -> None:
        """Presses and releases keys together: X keysyms joined by "+", such as "Return" or "ctrl+l"."""
        self._send(pb.InputAction(key=key))

    def url(self, *, lifetime: float | None = None) -> str:
        """A preview URL of noVNC. Whoever has it can see and use the desktop, for an hour by default."""
        return (self._sandbox.preview(_NOVNC_PORT, lifetime=lifetime)).url

    def jupyter_url(self, *, lifetime: float | None = None) -> str:
        """A preview URL of JupyterLab. Whoever has it can run code in the sandbox, for an hour by default."""
        return (self._sandbox.preview(_JUPYTER_PORT, lifetime=lifetime)).url

    def _send(self, action: pb.InputAction) -> None:
        request = pb.SendInputRequest(request_id=new_request_id(), sandbox_id=self._sandbox.id, actions=[action])
        self._connection.call(rpc.SEND_INPUT, request)


def _whole(what: str, number: int, lowest: int, highest: int) -> int:
    if not hasattr(number, "__index__") or not lowest <= number <= highest:
        raise InvalidArgumentError(f"{what} is a whole number from {lowest} to {highest}, not {number!r}")
    return operator.index(number)


def _point(x: int, y: int) -> pb.Point:
    """The daemon knows the screen's size; these are the bounds of any X screen."""
    return pb.Point(x=_whole("x", x, 0, 32_767), y=_whole("y", y, 0, 32_767))


def _button(button: str) -> str:
    return enum_name(pb.PointerButton.DESCRIPTOR, button, "button")

"""Waits until other programs have dealt with the events that they were sent. One that hangs is given up on."""

import select
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from Xlib import X
from Xlib.display import Display
from Xlib.error import XError
from Xlib.protocol.event import ClientMessage
from Xlib.protocol.rq import Event
from Xlib.xobject.drawable import Window

PATIENCE_SECONDS = 30
POLL_SECONDS = 0.01


class Waiter:
    def __init__(self, display: Display) -> None:
        self.display = display
        self.atom = display.get_atom
        self.root = display.screen().root
        self.probe = self.root.create_window(0, 0, 1, 1, 0, X.CopyFromParent, event_mask=X.PropertyChangeMask)

    def for_manager(self) -> None:
        """It answers requests in order, so any request will do."""
        if self.display.get_selection_owner(self.atom("WM_S0")) == X.NONE:
            return
        request = ClientMessage(
            window=self.probe, client_type=self.atom("_NET_REQUEST_FRAME_EXTENTS"), data=(32, [0] * 5)
        )
        self.root.send_event(request, X.SubstructureRedirectMask)
        self.for_event(lambda event: event.type == X.PropertyNotify)

    def for_focused_window(self) -> None:
        # The keys may have closed the window, or ended its process.
        with suppress(XError, FileNotFoundError, ProcessLookupError):
            active = self.number(self.root, "_NET_ACTIVE_WINDOW")
            if not active:
                return
            window = self.display.create_resource_object("window", active)
            if self.atom("_NET_WM_PING") in window.get_wm_protocols():
                self.ping(window)
            elif process := self.number(window, "_NET_WM_PID"):
                self.for_rest(process)

    def ping(self, window: Window) -> None:
        self.root.change_attributes(event_mask=X.SubstructureNotifyMask)
        ping = [self.atom("_NET_WM_PING"), X.CurrentTime, window.id, 0, 0]
        request = ClientMessage(window=window, client_type=self.atom("WM_PROTOCOLS"), data=(32, ping))
        window.send_event(request, onerror=lambda *_: True)
        self.for_event(lambda event: event.type == X.ClientMessage and list(event.data[1][:3]) == ping[:3])

    def for_rest(self, process: int) -> None:
        """A process that sleeps while the server answers us is not waiting for the server, and has no event to read."""
        deadline, before = time.monotonic() + PATIENCE_SECONDS, None
        while time.monotonic() < deadline:
            self.display.sync()
            time.sleep(POLL_SECONDS)
            self.display.sync()
            lines = Path(f"/proc/{process}/status").read_bytes().splitlines()
            now = [line for line in lines if line.startswith(b"State:") or b"ctxt_switches" in line]
            if now == before and b"sleeping" in now[0]:
                return
            before = now

    def for_event(self, wanted: Callable[[Event], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        self.display.flush()
        while (left := deadline - time.monotonic()) > 0:
            if not self.display.pending_events():
                select.select([self.display], [], [], left)
            elif wanted(self.display.next_event()):
                return

    def number(self, window: Window, name: str) -> int:
        found = window.get_full_property(self.atom(name), X.AnyPropertyType)
        return found.value[0] if found and found.value else 0

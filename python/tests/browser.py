"""Headless Chromium on this machine, driven over the DevTools protocol. It can dial nothing but loopback."""

import base64
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress

from support import eventually

FLAGS = [
    "--headless",
    # It has no sandbox as root, and shows only our own pages.
    "--no-sandbox",
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--component-updater=url-source=about:blank",
    "--no-first-run",
    "--disable-audio-output",
    "--password-store=basic",
    # No other name or address resolves, and all but loopback goes to a proxy that doesn't resolve either.
    "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--proxy-server=http://nowhere.invalid:9",
    "--remote-debugging-pipe",
]
SHIFT = {"key": "Shift", "code": "ShiftLeft", "location": 1}
KEYS = {"\n": {"key": "Enter", "code": "Enter", "windowsVirtualKeyCode": 13, "text": "\r"}}


class Browser:
    """One tab, of 1280 by 800."""

    def __init__(self) -> None:
        program = shutil.which("chromium")
        assert program, "there is no chromium; run scripts/setup.sh --full"
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._pipe, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                ["sh", "-c", 'exec "$@" 3<&0 4<&0 </dev/null', "sh", program, *FLAGS, "--user-data-dir=profile"],
                stdin=theirs,
                cwd=self._folder.name,
                env={"PATH": os.environ["PATH"], "HOME": self._folder.name, "TMPDIR": self._folder.name},
                start_new_session=True,
            )
        self._pipe.settimeout(300)
        self._unread = b""
        self._ids = itertools.count(1)
        self._session = {}
        try:
            target = self._call("Target.createTarget", url="about:blank")
            self._session = self._call("Target.attachToTarget", flatten=True, **target)
            self._call("Emulation.setDeviceMetricsOverride", width=1280, height=800, deviceScaleFactor=1, mobile=False)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._pipe.close()
        self._folder.cleanup()

    def open(self, url: str) -> None:
        assert not self._call("Page.navigate", url=url).get("errorText")

    def evaluate(self, expression: str):
        answer = self._call("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def wait_for(self, expression: str):
        """Each look takes a while, or looking would leave the guest no CPU."""
        later = "new Promise(resolve => setTimeout(resolve, 300))"
        return eventually(lambda: self.evaluate(f"{later}.then(() => {expression})"), 300)

    def click(self, x: int, y: int) -> None:
        for kind in ("mousePressed", "mouseReleased"):
            self._call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def type(self, text: str) -> None:
        for character in text:
            key = KEYS.get(character, {"key": character, "text": character})
            keys = [SHIFT, key] if character.isupper() else [key]
            for kind, order in (("keyDown", keys), ("keyUp", keys[::-1])):
                for one in order:
                    self._call("Input.dispatchKeyEvent", type=kind, **one)

    def screenshot(self) -> bytes:
        return base64.b64decode(self._call("Page.captureScreenshot")["data"])

    def _call(self, method: str, **parameters) -> dict:
        request = {"id": next(self._ids), "method": method, "params": parameters, **self._session}
        self._pipe.sendall(json.dumps(request).encode() + b"\0")
        while True:
            while b"\0" not in self._unread:
                received = self._pipe.recv(1 << 20)
                assert received, "Chromium has ended"
                self._unread += received
            message, self._unread = self._unread.split(b"\0", 1)
            if (answer := json.loads(message)).get("id") == request["id"]:
                assert "error" not in answer, answer
                return answer["result"]

"""The template `desktop`, through the SDK and through a browser on this machine."""

import base64
import json
import struct
from contextlib import closing
from http.client import HTTPConnection

import pytest
from browser import Browser
from support import eventually

import sandtree

# The first test builds the image.
pytestmark = [pytest.mark.full, pytest.mark.slowest, pytest.mark.timeout(3600)]

# More characters that the layout lacks than it has spare keys.
TEXT = 'It\'s <b> & "$x" | \\ ~\nÉé ß Жж € → 🙂\n' + "".join(map(chr, range(0x4E00, 0x4E30))) + "\n"
IN_TERMINAL, BESIDE_POINTER = (640, 500), (740, 500)
DARK, RED, GREEN = [0x1D, 0x20, 0x26], [0xC0, 0, 0], [0, 0xA0, 0]
PAGE = """<!doctype html><meta charset=utf-8>
<textarea autofocus style="position: fixed; inset: 0; background: #00a000; border: 0; resize: none"></textarea>
<script>
const seen = {events: [], text: ""}, show = () => document.title = JSON.stringify(seen);
const note = (type, detail) => addEventListener(type, event => {
  if (detail(event)) seen.events.push([type, ...detail(event)].join(" "));
  if (type != "keydown" && type != "mousedown") event.preventDefault();
  show();
}, {passive: false});
const at = event => [event.screenX, event.screenY];
note("mousemove", event => at(event) == "50,700" && at(event));
note("mousedown", event => [event.button, event.detail, ...at(event)]);
note("mouseup", event => event.screenX == 900 && at(event));
note("contextmenu", () => null);
note("dragstart", () => null);
note("wheel", event => [Math.sign(event.deltaX), Math.sign(event.deltaY), ...at(event)]);
note("keydown", event => event.ctrlKey && event.shiftKey && event.key == "F9" && [event.key]);
oninput = event => { seen.text = event.target.value; show() };
onload = () => requestAnimationFrame(() => requestAnimationFrame(show));
</script>"""
CANVAS = "document.querySelector('#noVNC_container canvas')"
# An overlay fades out after noVNC has connected. A click on it would take the keyboard from the canvas.
CONNECTED = f"document.querySelector('.noVNC_connected') && document.elementFromPoint{IN_TERMINAL} === {CANVAS}"


@pytest.fixture
def desk(client):
    with client.create("desktop") as box:
        yield box


@pytest.fixture
def browser():
    with closing(Browser()) as browser:
        yield browser


def output(box, command):
    return box.run(command, timeout=1500).check().stdout


def title(box):
    return box.run("xdotool getactivewindow getwindowname").stdout.strip()


def text_of(box, path):
    return box.files.exists(path) and box.files.read_text(path)


def picture(png):
    """An expression for a canvas. The browser decodes the PNG."""
    return f"""(await (async () => {{
        const image = new Image();
        image.src = "data:image/png;base64,{base64.b64encode(png).decode()}";
        await image.decode();
        const canvas = new OffscreenCanvas(image.width, image.height);
        canvas.getContext("2d").drawImage(image, 0, 0);
        return canvas;
    }})())"""


def pixels(canvas, x=0, y=0, width=1280, height=800):
    return f"{canvas}.getContext('2d').getImageData({x}, {y}, {width}, {height}).data"


def colour(browser, png, point):
    return browser.evaluate(f"(async () => [...{pixels(picture(png), *point, 1, 1)}])()")[:3]


def wait_for_colour(browser, wanted):
    """VNC may send JPEG."""
    seen = pixels(CANVAS, *BESIDE_POINTER, 1, 1)
    browser.wait_for(f"{CONNECTED} && {wanted}.every((part, index) => Math.abs(part - {seen}[index]) < 8)")


def wait_for_screen(browser, png):
    """But for the pointer, which VNC draws for a viewer that has not moved it."""
    browser.evaluate(f"(async () => {{ window.wanted = {pixels(picture(png))} }})()")
    at_pointer = f"Math.hypot(index / 4 % 1280 - {IN_TERMINAL[0]}, index / 4 / 1280 - {IN_TERMINAL[1]}) < 16"
    is_same = f"(part, index) => Math.abs(part - wanted[index]) < 100 || {at_pointer}"
    browser.wait_for(f"{CONNECTED} && {pixels(CANVAS)}.every({is_same})")


def test_a_new_desktop_has_everything_running_as_user_and_on_loopback(desk, browser, tmp_path):
    shot = desk.desktop.screenshot()
    shot.save(tmp_path / "new.png")
    assert (shot.width, shot.height) == struct.unpack(">II", shot.png[16:24]) == (1280, 800)
    assert colour(browser, shot.png, IN_TERMINAL) == DARK

    running = set(output(desk, "ps -u user -o comm=").split())
    assert running >= {"Xvfb", "openbox", "tint2", "xterm", "chromium", "X0tigervnc", "websockify", "jupyter-lab"}
    # The third is the Python context's, for the output of its child processes.
    addresses, ports = zip(*sorted((port.address, port.port) for port in desk.ports()), strict=True)
    assert (addresses, ports[:2]) == (("127.0.0.1",) * 3, (6080, 8888))
    assert [context.name for context in desk.contexts()] == ["python"]
    assert desk.run_code("import os; os.environ['DISPLAY']", check=True).result.text == "':0'"
    assert output(desk, "xdotool getdisplaygeometry") == "1280 800\n"


def test_every_action_reaches_a_page_in_the_guests_browser(desk, browser, tmp_path):
    def seen():
        return json.loads(title(desk).removesuffix(" - Chromium"))

    screen = desk.desktop
    desk.files.write("/tmp/page.html", PAGE)
    screen.click(1200, 700)
    screen.key("ctrl+l")
    screen.type("file:///tmp/page.html\n")
    eventually(lambda: title(desk).startswith("{"), 600)

    screen.type(TEXT)
    screen.move(50, 700)
    # A busy browser would merge it with the next move.
    eventually(lambda: seen()["events"], 600)
    screen.click(100, 300, count=2)
    screen.click(200, 400, button="right")
    screen.drag((300, 500), (900, 600))
    screen.scroll(down=1, at=(400, 450))
    screen.scroll(right=-1)
    screen.key("ctrl+shift+F9")
    eventually(lambda: "keydown F9" in seen()["events"], 600)
    assert seen() == {
        "text": TEXT,
        "events": [
            "mousemove 50 700",
            "mousedown 0 1 100 300",
            "mousedown 0 2 100 300",
            "mousedown 2 1 200 400",
            "mousedown 0 1 300 500",
            "mouseup 900 600",
            "wheel 0 1 400 450",
            "wheel -1 0 400 450",
            "keydown F9",
        ],
    }
    shot = screen.screenshot()
    shot.save(tmp_path / "page.png")
    assert (shot.pointer, colour(browser, shot.png, (1000, 700))) == ((400, 450), GREEN)


def test_text_reaches_a_terminal_whole_and_is_in_no_log(client, desk):
    desk.desktop.key("Caps_Lock")
    desk.desktop.type("cat >/tmp/part && mv /tmp/part /tmp/typed\n")
    # Until then the shell's line editor has the terminal.
    eventually(lambda: desk.files.exists("/tmp/part"))
    desk.desktop.type(f"hunter2\t{TEXT}")
    desk.desktop.key("Caps_Lock")
    desk.desktop.key("ctrl+d")
    assert eventually(lambda: text_of(desk, "/tmp/typed")) == f"hunter2\t{TEXT}"
    logs = repr([desk.commands(), client.audit(sandbox_id=desk.id)])
    assert "sandtree-desktop" in logs
    assert "hunter2" not in logs


def test_input_that_does_not_fit_is_refused_whole(desk):
    screen = desk.desktop
    screen.move(1279, 799)
    for refused, cause in [
        (lambda: screen.click(1280, 0), "1280,0 is off the screen, which is 1280 by 800"),
        (lambda: screen.drag((5, 5), (5, 800)), "5,800 is off the screen"),
        (lambda: screen.key("ctrl+Nokey"), 'no key is named "Nokey"'),
        (lambda: screen.type("a\x1b"), "U.001B can't be typed"),
    ]:
        with pytest.raises(sandtree.InvalidArgumentError, match=cause):
            refused()
    both = json.dumps([{"move": [1, 1]}, {"key": "Nokey"}])
    assert desk.run(["sandtree-desktop", "input"], stdin=both).exit_code == 2
    assert screen.screenshot().pointer == (1279, 799)


def test_a_plain_sandbox_has_no_desktop(box):
    for call in (box.desktop.screenshot, lambda: box.desktop.move(1, 1)):
        with pytest.raises(sandtree.NoDesktopError, match="template desktop"):
            call()


def test_novnc_types_into_a_window_and_shows_the_earlier_screen_after_a_rollback(desk, browser, tmp_path):
    browser.open(desk.desktop.url())
    wait_for_colour(browser, DARK)
    browser.click(*IN_TERMINAL)
    earlier, before = desk.desktop.screenshot().png, desk.snapshot(temporary=True)
    wait_for_screen(browser, earlier)

    browser.type("echo Typed >/tmp/vnc; printf '\\e]11;#c00000\\a'\n")
    wait_for_colour(browser, RED)
    (tmp_path / "typed.png").write_bytes(browser.screenshot())
    assert desk.files.read_text("/tmp/vnc") == "Typed\n"

    desk.rollback(before)
    wait_for_screen(browser, earlier)
    (tmp_path / "rolled-back.png").write_bytes(browser.screenshot())
    assert not desk.files.exists("/tmp/vnc")

    browser.open(desk.preview(6080).path_url)
    wait_for_colour(browser, DARK)
    browser.click(*IN_TERMINAL)
    browser.type("printf '\\e]11;#00a000\\a'\n")
    wait_for_colour(browser, GREEN)


def test_only_the_desktops_own_page_may_connect_to_vnc(desk):
    def status(host, origin):
        upgrade = {"Upgrade": "websocket", "Sec-WebSocket-Version": "13", "Sec-WebSocket-Key": "A" * 22 + "=="}
        with closing(HTTPConnection(local.host, local.port, timeout=120)) as connection:
            connection.request("GET", "/websockify", headers={"Host": host, "Origin": origin, **upgrade})
            return connection.getresponse().status

    with desk.forward(6080) as local:
        assert status("127.0.0.1:1234", "http://127.0.0.1:1234") == 101
        assert status("localhost:6080", "http://localhost:3000") == 403
        assert status("site.invalid:6080", "http://site.invalid:6080") == 403


def test_jupyterlab_runs_a_cell_through_its_preview_url(desk, browser, tmp_path):
    cell = {"cell_type": "code", "id": "a", "metadata": {}, "outputs": [], "execution_count": None}
    cell["source"] = "import getpass; print(getpass.getuser(), 6 * 7)"
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    desk.files.write("a.ipynb", json.dumps({"cells": [cell], "metadata": kernel, "nbformat": 4, "nbformat_minor": 5}))
    browser.open(desk.desktop.jupyter_url() + "lab/tree/a.ipynb")
    browser.wait_for("document.querySelector('#jp-main-statusbar')?.innerText.includes('| Idle')")
    button = "document.querySelector('[data-command=\"notebook:run-cell-and-select-next\"]').getBoundingClientRect()"
    browser.click(*browser.evaluate(f"[{button}.x + 5, {button}.y + 5]"))
    assert browser.wait_for("document.querySelector('.jp-OutputArea-output')?.innerText.trim()") == "user 42"
    (tmp_path / "jupyter.png").write_bytes(browser.screenshot())


def test_dead_programs_come_back_and_none_calls_out(client, desk):
    names = ["Xvfb", "openbox", "tint2", "X0tigervnc", "websockify", "jupyter-lab", "xterm", "chromium"]
    oldest = "; ".join(f"pgrep --oldest --exact {name}" for name in names)
    first = output(desk, oldest).split()
    output(desk, ["kill", "-KILL", *first])
    output(desk, ["/usr/local/lib/sandtree/desktop-session.sh", "ready"])
    second = output(desk, oldest).split()
    assert len(second) == len(names)
    assert set(first).isdisjoint(second)

    # The panel's first button.
    desk.desktop.click(45, 784)
    eventually(lambda: desk.run("pgrep --count --exact xterm").stdout == "2\n")

    # This one shows that a look-up would be seen.
    desk.run("getent hosts control.invalid.")
    asked = eventually(lambda: {entry.target for entry in client.audit(sandbox_id=desk.id, kinds=["connection"])})
    assert asked == {"control.invalid"}

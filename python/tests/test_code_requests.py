"""What cells, the desktop and recipes send, and what the SDK makes of odd answers. No daemon is needed."""

import asyncio
import io
import itertools
import logging
import sys

import pytest
from stand_in import refuse
from support import REPOSITORY

from sandtree import AsyncClient, BuildFailedError, Client, InvalidArgumentError, ProtocolError
from sandtree import _proto as pb
from sandtree._async.templates import RECIPES
from sandtree._proto import rpc

STARTED = pb.RunCodeResponse(started={"sandbox_id": "box", "epoch": 1, "command_id": "cell"})


@pytest.fixture
def far(stand_in):
    with Client(stand_in.url, "t") as client:
        yield client.sandbox("box")


@pytest.fixture
def calls(stand_in):
    """The templates that a daemon was asked to prepare, and to make sandboxes from."""
    calls = []

    def prepare(request, context):
        calls.append(f"prepare {request.name}")
        yield pb.PrepareTemplateResponse(progress={"step": "Installing \x1b[2J"})
        yield pb.PrepareTemplateResponse(progress={"detail": "numpy\n"})
        if request.name == "rust":
            refuse(context, "BUILD_FAILED", "FAILED_PRECONDITION")
        yield pb.PrepareTemplateResponse(template={"name": request.name})

    def create(request, _):
        calls.append(f"create {request.template}")
        return pb.CreateSandboxResponse(sandbox={"id": "box"})

    stand_in.serve(rpc.PREPARE_TEMPLATE, prepare, "unary_stream")
    stand_in.serve(rpc.CREATE_SANDBOX, create)
    return calls


@pytest.fixture
def actions(stand_in):
    actions = []

    def send(request, _):
        assert request.request_id and request.sandbox_id == "box"
        actions.extend(request.actions)
        return pb.SendInputResponse()

    stand_in.serve(rpc.SEND_INPUT, send)
    return actions


def test_the_sdk_knows_every_recipe():
    assert {path.parent.name for path in REPOSITORY.glob("rootfs/*/packages")} == {"base", *RECIPES}


@pytest.mark.parametrize("blocking", [True, False])
def test_only_a_recipe_is_prepared_and_only_once(stand_in, calls, caplog, blocking):
    seen, client = [], (Client if blocking else AsyncClient)(stand_in.url, "t")

    async def create_all():
        for template in ("python", "python", "mine"):
            made = client.create(template, on_progress=seen.append)
            assert (made if blocking else await made).id == "box"

    asyncio.run(create_all())
    assert calls == ["prepare python", "create python", "create python", "create mine"]
    assert [(news.step, news.detail) for news in seen] == [("Installing \x1b[2J", ""), ("", "numpy\n")]
    assert caplog.messages == []


def test_a_build_that_nobody_watches_is_logged_and_one_that_fails_is_tried_again(stand_in, calls, caplog):
    client = Client(stand_in.url, "t")
    with caplog.at_level(logging.INFO, "sandtree"):
        for _ in range(2):
            with pytest.raises(BuildFailedError):
                client.create("rust")
    assert calls == ["prepare rust"] * 2
    first, step = caplog.records[:2]
    assert first.levelname == "WARNING" and "template rust" in first.message
    assert (step.levelname, step.message) == ("INFO", r"Installing \x1b[2J")


def test_a_terminal_shows_a_builds_steps_escaped_and_is_left_with_a_clean_line(stand_in, calls, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    Client(stand_in.url, "t").create("go")
    assert sys.stderr.getvalue().split("\n")[1:] == [r"Installing \x1b[2J", r"  numpy\n" + "\r\x1b[K"]


async def test_a_cell_that_is_cut_asks_again_from_its_offset(stand_in):
    requests = []

    def run(request, context):
        requests.append(request)
        yield STARTED
        if request.offset == 0:
            yield pb.RunCodeResponse(stdout="a", offset=17)
            refuse(context, "SHUTTING_DOWN", "UNAVAILABLE")
        yield pb.RunCodeResponse(offset=20)  # An event that is newer than this SDK.
        yield pb.RunCodeResponse(stdout="b", offset=34)
        yield pb.RunCodeResponse(ended={"status": "CELL_STATUS_OK"}, offset=50)

    stand_in.serve(rpc.RUN_CODE, run, "unary_stream")
    async with AsyncClient(stand_in.url, "t") as client:
        assert (await client.sandbox("box").run_code("x", check=True)).stdout == "ab"
    assert [(request.request_id, request.offset) for request in requests] == [
        (requests[0].request_id, offset) for offset in (0, 17)
    ]


@pytest.mark.parametrize(("responses", "cause"), [([], "had started"), ([STARTED], "no end")])
def test_a_cell_with_no_start_or_no_end_raises(stand_in, far, responses, cause):
    stand_in.serve(rpc.RUN_CODE, lambda *_: iter(responses), "unary_stream")
    with pytest.raises(ProtocolError, match=cause):
        far.run_code("1")


def test_a_cell_that_is_too_large_is_refused_before_any_call(far):
    for code, stdin in (("é" * 500_001, None), ("x", bytes(1_000_000)), ("x", itertools.repeat(bytes(4096)))):
        with pytest.raises(InvalidArgumentError, match="over 1000000 bytes"):
            far.run_code(code, stdin=stdin)


def test_each_input_becomes_its_action(far, actions):
    far.desktop.move(0, 0)
    far.desktop.click(1, 2, button="right", count=2)
    far.desktop.drag((1, 2), (3, 4))
    far.desktop.scroll(down=-3)
    far.desktop.scroll(right=1, at=(0, 0))
    far.desktop.type("-é")
    far.desktop.key("ctrl+l")
    one, other = {"x": 1, "y": 2}, {"x": 3, "y": 4}
    assert actions == [
        pb.InputAction(move={}),
        pb.InputAction(click={"at": one, "button": "POINTER_BUTTON_RIGHT", "count": 2}),
        pb.InputAction(drag={"start": one, "end": other, "button": "POINTER_BUTTON_LEFT"}),
        pb.InputAction(scroll={"down": -3}),
        pb.InputAction(scroll={"at": {}, "right": 1}),
        pb.InputAction(text="-é"),
        pb.InputAction(key="ctrl+l"),
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"x": -1}, "x is a whole"), ({"y": 1.5}, "not 1.5"), ({"count": 0}, "1 to 3"), ({"button": "top"}, "left, mid")],
)
def test_a_click_that_makes_no_sense_is_refused_before_any_call(far, actions, options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        far.desktop.click(**{"x": 1, "y": 1} | options)
    assert actions == []


def test_a_screenshot_is_saved_and_each_url_leads_to_its_port(stand_in, far, tmp_path):
    answer = pb.GetScreenshotResponse(png=b"picture", width=4, height=3, pointer={"x": 2})
    stand_in.serve(rpc.GET_SCREENSHOT, lambda *_: answer)
    stand_in.serve(rpc.CREATE_PREVIEW_URL, lambda asked, _: pb.CreatePreviewUrlResponse(url=f"/{asked.port}/"))
    shot = far.desktop.screenshot()
    shot.save(tmp_path / "shot.png")
    assert (shot.width, shot.height, shot.pointer, (tmp_path / "shot.png").read_bytes()) == (4, 3, (2, 0), b"picture")
    assert (far.desktop.url(), far.desktop.jupyter_url()) == ("/6080/", "/8888/")

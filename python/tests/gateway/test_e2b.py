"""E2B's own clients, unmodified."""

import asyncio
import base64
import io
import json
import os
import subprocess
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import e2b
import e2b_code_interpreter
import httpx
import pytest
from e2b import Sandbox
from services import PROGRAM, new_token
from support import eventually

pytestmark = pytest.mark.usefixtures("e2b_env")
LONG = 3600


@pytest.fixture(scope="module")
def sandbox(e2b_env):
    with Sandbox.create(timeout=LONG, envs={"FROM": "create"}) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def notebook(e2b_env):
    with e2b_code_interpreter.Sandbox.create(timeout=LONG, request_timeout=LONG) as sandbox:
        yield sandbox


def lifetime(sandbox):
    """By the daemon's clock alone: an emulated host's is up to a second from ours."""
    info = sandbox.get_info()
    return (info.end_at - info.started_at).total_seconds()


def test_the_exports_of_sandtree_env_reach_the_gateway_that_up_started():
    script = (
        "from e2b import Sandbox\nwith Sandbox.create() as s: print(s.commands.run('id -un').stdout, s.get_host(1))"
    )
    script += "\nimport os, re; assert re.fullmatch('e2b_[0-9a-f]+', os.environ['E2B_API_KEY'])"
    line = 'exports=$("$0" env e2b) && eval "$exports" && "$1" -c "$2"'
    env = {**os.environ, "E2B_API_URL": "http://127.0.0.1:9"}
    ran = subprocess.run(["sh", "-c", line, PROGRAM, sys.executable, script], env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.startswith("user\n") and ran.stdout.endswith(".invalid\n"), ran.stderr


def test_a_sandbox_is_listed_timed_paused_resumed_and_killed(unique, tenant):
    metadata = {"job": unique, "odd key&": "a=b %20 é"}
    sandbox = Sandbox.create(timeout=LONG, metadata=metadata)
    query = e2b.SandboxQuery(metadata=metadata)
    [listed] = Sandbox.list(query).next_items()
    assert (listed.sandbox_id, listed.metadata, listed.template_id) == (sandbox.sandbox_id, metadata, "base")
    sandbox.set_timeout(2 * LONG)
    Sandbox.connect(sandbox.sandbox_id, timeout=5)
    assert 2 * LONG <= lifetime(sandbox) < 2.5 * LONG
    pid = sandbox.commands.run("sleep 1000", background=True, timeout=0).pid

    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    assert tenant.sandbox(sandbox.sandbox_id).info().expire_time is None
    assert Sandbox.list(e2b.SandboxQuery(metadata=metadata, state=[e2b.SandboxState.RUNNING])).next_items() == []
    with pytest.raises(e2b.SandboxNotRunningException):
        sandbox.commands.run("true")
    resumed = Sandbox.connect(sandbox.sandbox_id, timeout=LONG)
    assert [process.pid for process in resumed.commands.list()] == [pid]
    assert LONG <= lifetime(sandbox) < 1.5 * LONG

    sandbox.set_timeout(0)
    eventually(lambda: not sandbox.is_running())
    assert (sandbox.kill(), Sandbox.kill("nonsense")) == (False, False)
    for gone in (sandbox.get_info, sandbox.connect, sandbox.pause):
        with pytest.raises(e2b.SandboxNotFoundException):
            gone()
    with pytest.raises(e2b.SandboxNotRunningException):
        sandbox.files.read("/etc/passwd")


def test_snapshots_and_forks_are_copies_with_their_own_tokens(sandbox, unique, gateway):
    sandbox.files.write("state", "before")
    snapshot = sandbox.create_snapshot(unique)
    assert [(each.snapshot_id, each.names) for each in sandbox.list_snapshots().next_items()] == [
        (snapshot.snapshot_id, [unique])
    ]
    sandbox.files.write("state", "after")
    with Sandbox.create(unique) as restored:
        assert restored.files.read("state") == "before"
    assert (Sandbox.delete_snapshot(snapshot.snapshot_id), Sandbox.delete_snapshot(unique)) == (True, False)

    first, second = sandbox.fork(count=2)
    with first, second:
        first.files.write("state", "first")
        assert second.files.read("state") == "after"
        pages, seen = Sandbox.list(limit=2), []
        while pages.has_next:
            seen += [each.sandbox_id for each in pages.next_items()]
        assert len(seen) == len(set(seen)) and {first.sandbox_id, second.sandbox_id, sandbox.sandbox_id} <= set(seen)

        own = first._envd_access_token
        relabelled = own.replace(first.sandbox_id, second.sandbox_id)
        for token, status in [(second._envd_access_token, 200), (own, 401), (relabelled, 502), ("", 401)]:
            headers = {"E2b-Sandbox-Id": second.sandbox_id, "E2b-Sandbox-Port": "49983", "X-Access-Token": token}
            assert httpx.get(f"{gateway.url}/files?path=state", headers=headers, timeout=LONG).status_code == status


def test_keys_have_their_own_rights_and_what_is_unsupported_says_so(sandbox):
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(api_key="wrong")
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id, api_key=new_token(tenant="others"))
    with pytest.raises(e2b.SandboxException, match="403"):
        Sandbox.connect(sandbox.sandbox_id, api_key=new_token("--role", "viewer"))
    with pytest.raises(e2b.SandboxException, match="no template or snapshot"):
        Sandbox.create("absent")
    for unsupported in (
        sandbox.get_metrics,
        lambda: sandbox.pause(mode="filesystem"),
        lambda: sandbox.files.write("a", "a", metadata={"k": "v"}),
        lambda: sandbox.update_network({"deny_out": ["192.0.2.1"]}),
        lambda: Sandbox.create(volume_mounts={"/data": "volume"}),
    ):
        with pytest.raises(e2b.SandboxException, match="Sandtree does not support"):
            unsupported()


def test_the_network_is_the_operators_until_it_is_updated(sandbox, tenant):
    def allowed():
        return list(tenant.sandbox(sandbox.sandbox_id).info().network.allow)

    assert allowed() == ["pypi.test"]
    sandbox.update_network({"allow_out": ["a.test"], "deny_out": [e2b.ALL_TRAFFIC]})
    assert allowed() == sandbox.get_info().network["allow_out"] == ["a.test"]
    sandbox.update_network({"allow_internet_access": False})
    assert allowed() == []


def test_commands_stream_fail_time_out_and_take_input(sandbox):
    pieces = []
    ran = sandbox.commands.run("echo $FROM $K $PWD; id -un >&2", envs={"K": "é"}, user="root", on_stdout=pieces.append)
    assert (ran.stdout, ran.stderr, "".join(pieces)) == ("create é /root\n", "root\n", ran.stdout)
    with pytest.raises(e2b.CommandExitException) as failed:
        sandbox.commands.run("pwd; exit 3", cwd="/tmp")
    assert (failed.value.exit_code, failed.value.stdout) == (3, "/tmp\n")
    with pytest.raises(e2b.InvalidArgumentException, match="/none"):
        sandbox.commands.run("true", cwd="/none")
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 1000", timeout=1)
    eventually(lambda: sandbox.commands.list() == [])

    cat = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    cat.disconnect()
    again = sandbox.commands.connect(cat.pid)
    sandbox.commands.send_stdin(cat.pid, "a")
    sandbox.commands.stream_input(cat.pid, [b"b", "c"])
    sandbox.commands.close_stdin(cat.pid)
    assert again.wait().stdout == "abc"
    sleeper = sandbox.commands.run("sleep 1000", background=True)
    assert (sleeper.kill(), sleeper.kill()) == (True, False)
    with pytest.raises(e2b.CommandExitException):
        sleeper.wait()


def test_a_path_that_the_sandbox_or_the_command_sets_outlasts_the_login_shell():
    with Sandbox.create(timeout=LONG, envs={"PATH": "/sandboxs:/usr/bin"}) as sandbox:
        assert sandbox.commands.run("echo $PATH").stdout == "/sandboxs:/usr/bin\n"
        assert sandbox.commands.run("echo $PATH", envs={"PATH": "/own:/bin"}, user="root").stdout == "/own:/bin\n"
        terminal, screen = sandbox.pty.create(e2b.PtySize(rows=24, cols=80)), []
        sandbox.pty.send_stdin(terminal.pid, b'echo "<$PATH>"; exit\n')
        terminal.wait(on_pty=screen.append)
        assert b"</sandboxs:/usr/bin>" in b"".join(screen)
        sandbox.commands.run("sleep 1000", background=True, timeout=0).disconnect()
        assert [each.args for each in sandbox.commands.list()] == [["-l", "-c", "sleep 1000"]]


def test_json_with_too_many_values_is_refused_on_every_route_in_little_memory(sandbox, gateway, key):
    def peak_mib():
        status = Path(f"/proc/{gateway.processes[0].pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) >> 10

    zeros = b'{"signal": [' + b"0," * (15 << 19) + b"0]}"
    api, envd = {"X-API-Key": key}, {"X-Access-Token": sandbox._envd_access_token}
    before = peak_mib()
    for path, headers in [
        ("/sandboxes", api),
        (f"/sandboxes/{sandbox.sandbox_id}/timeout", api),
        ("/v3/templates", api),
        ("/api/v1/execute/run", api),
        ("/mcp", {**api, "Accept": "application/json, text/event-stream"}),
        ("/process.Process/SendSignal", envd),
        ("/execute", {**envd, "E2b-Sandbox-Port": "49999"}),
    ]:
        headers = {**headers, "Content-Type": "application/json"}
        answer = httpx.post(gateway.url + path, content=zeros, headers=headers, timeout=LONG)
        assert (answer.status_code, "50000 values" in answer.text) == (413, True), path
    assert peak_mib() < before + 100


@pytest.mark.parametrize(
    ("query", "kind"),
    [
        ("path=large", "application/octet-stream"),
        ("path=large", "multipart/form-data; boundary=b"),
        ("", "multipart/form-data; boundary=b"),
    ],
)
def test_an_upload_that_cannot_fit_is_refused_at_its_start(sandbox, gateway, query, kind):
    headers = {"X-Access-Token": sandbox._envd_access_token, "Content-Type": kind, "Content-Length": str(100 << 30)}
    start = b'--b\r\nContent-Disposition: form-data; name="file"; filename="large"\r\n\r\n'
    with closing(HTTPConnection(gateway.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", f"/files?{query}", start, headers)
        with suppress(ConnectionError):
            connection.send(bytes(16 << 20))
        answer = connection.getresponse()
        assert (answer.status, b"102400 MiB" in answer.read()) == (507, True)


def test_an_unknown_filter_lists_nothing(gateway, key):
    for path, status in [("/v2/sandboxes?team=a", 501), ("/snapshots?team=a", 400)]:
        assert httpx.get(gateway.url + path, headers={"X-API-Key": key}, timeout=600).status_code == status


def test_a_terminal_has_a_size_and_keys(sandbox):
    terminal, screen = sandbox.pty.create(e2b.PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=33, cols=99))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=screen.append).exit_code == 0
    assert b"33 99" in b"".join(screen)


def test_files_are_written_read_listed_moved_and_removed(sandbox):
    files, data = sandbox.files, bytes(range(256)) * 5000
    assert files.write("~/top/a b.txt", "é").path == "/home/user/top/a b.txt"
    files.write_files([{"path": "top/in/many", "data": b"1"}, {"path": "/tmp/other", "data": "2"}])
    files.write("top/packed", io.BytesIO(data), gzip=True)
    assert (files.read("top/a b.txt"), files.read("top/packed", format="bytes"), files.read("/tmp/other")) == (
        "é",
        data,
        "2",
    )
    sandbox.commands.run("ln -s in top/link")
    kinds = [(each.path.removeprefix("/home/user/top/"), each.type.value) for each in files.list("top", depth=2)]
    assert kinds == [("a b.txt", "file"), ("in", "dir"), ("in/many", "file"), ("link", "symlink"), ("packed", "file")]
    info = files.get_info("top/packed")
    assert (info.size, info.permissions, info.owner, info.modified_time.year > 2000) == (
        len(data),
        "-rw-r--r--",
        "user",
        True,
    )
    assert (files.make_dir("top/new"), files.make_dir("top/new")) == (True, False)
    assert files.rename("top/packed", "top/deep/er/moved").name == "moved"
    assert files.write("own", "", user="root").path == "/root/own"
    files.remove("top")
    assert not files.exists("top")
    for missing in (files.read, files.list, files.get_info, files.watch_dir):
        with pytest.raises(e2b.FileNotFoundException):
            missing("top")
    with pytest.raises(e2b.InvalidArgumentException):
        files.read("/tmp")


async def test_a_folder_is_watched_by_polling_and_by_stream(sandbox):
    sandbox.files.make_dir("watched/in")
    polled, streamed, events = sandbox.files.watch_dir("watched", recursive=True), asyncio.Queue(), []
    twin = await e2b.AsyncSandbox.connect(sandbox.sandbox_id)
    watch = await twin.files.watch_dir("watched/in", on_event=streamed.put_nowait, include_entry=True)
    await twin.commands.run("mkdir watched/in/new")
    event = await streamed.get()
    await watch.stop()
    assert (event.name, event.type, event.entry.type) == ("new", e2b.FilesystemEventType.CREATE, e2b.FileType.DIR)
    eventually(lambda: events.extend(polled.get_new_events()) or events)
    polled.stop()
    assert [each.name for each in events] == ["in/new"]


def test_a_signed_url_opens_one_file_for_one_purpose_even_after_a_restart(sandbox, gateway):
    upload, download = sandbox.upload_url("signed"), sandbox.download_url("signed", use_signature_expiration=LONG)
    gateway.stop()
    gateway.start()
    with httpx.Client(timeout=LONG) as http:
        assert http.post(upload, files={"file": ("/tmp/elsewhere", b"data")}).json()[0]["path"] == "/home/user/signed"
        assert http.get(download).content == b"data"
        expired = sandbox.download_url("signed", use_signature_expiration=-10)
        for url in (
            upload,
            expired,
            download.replace("signed", "state"),
            f"{download}&username=root",
            f"{gateway.url}/files",
        ):
            assert http.get(url).status_code == 401, url
        assert http.post(download, content=b"other").status_code == 401


def test_a_guests_port_is_served_by_host_name_and_a_private_one_needs_its_token(sandbox, gateway):
    def get(box, port, **headers):
        return httpx.get(f"{gateway.url}/etc/hostname", headers={"Host": box.get_host(port), **headers}, timeout=LONG)

    sandbox.commands.run("python3 -m http.server -d / 8000", background=True, timeout=0).disconnect()
    eventually(lambda: get(sandbox, 8000).status_code != 502)
    assert get(sandbox, 8000).text.strip() == sandbox.sandbox_id
    assert get(sandbox, 8000, **{"X-Access-Token": "the app's own"}).status_code == 200
    assert get(sandbox, 49983, **{"X-Access-Token": f"{sandbox.sandbox_id}.wrong"}).status_code == 502
    with pytest.raises(e2b.SandboxException, match="means a template"):
        sandbox.create_snapshot(name="python")
    assert [get(sandbox, port).status_code for port in (8001, 49983, 49999)] == [502, 401, 401]
    snapshot = sandbox.create_snapshot().snapshot_id
    with Sandbox.create(snapshot, network={"allow_public_traffic": False}) as private:
        tokens = ["", sandbox.traffic_access_token, private.traffic_access_token]
        assert [get(private, 8000, **{"E2B-Traffic-Access-Token": each}).status_code for each in tokens] == [
            401,
            401,
            200,
        ]


ECHO_HEADERS = """
from http.server import *
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Set-Cookie", "a=1; Domain=localhost")
        self.send_header("X-Accel-Redirect", "/elsewhere")
        self.end_headers()
        self.wfile.write(str(self.headers).encode())
HTTPServer(("127.0.0.1", 8002), Handler).serve_forever()
"""


def test_no_credential_reaches_a_guests_port_and_its_own_do(sandbox, gateway, key):
    def get(**headers):
        return httpx.get(gateway.url, headers={"Host": sandbox.get_host(8002), **headers}, timeout=LONG)

    sandbox.files.write("/tmp/echo.py", ECHO_HEADERS)
    sandbox.commands.run("python3 /tmp/echo.py", background=True, timeout=0).disconnect()
    eventually(lambda: get().is_success)
    operator = json.loads((gateway.home / "client.json").read_text())["token"]
    for secret in (key, key.replace("sandtree_", "e2b_"), operator, sandbox._envd_access_token, "its-own"):
        answer = get(**{"Authorization": f"Bearer {secret}", "X-API-Key": secret, "X-Access-Token": secret})
        assert (answer.status_code, answer.text.count(secret)) == (200, 3 if secret == "its-own" else 0)
    traffic = sandbox.traffic_access_token
    answer = get(**{"E2B-Traffic-Access-Token": traffic, "Proxy-Authorization": "Basic proxys-own"})
    assert f"Host: {sandbox.get_host(8002)}" in answer.text
    assert traffic not in answer.text and "proxys-own" not in answer.text
    assert (answer.headers["Set-Cookie"], answer.headers.get("X-Accel-Redirect")) == ("a=1", None)


def test_run_code_has_rich_results_errors_and_a_time_out_that_keeps_the_context(notebook):
    code = "import os, pandas, matplotlib.pyplot as p; print(os.environ['K']); p.plot([1]); p.show(); x = 'a'\n"
    ran = notebook.run_code(code + "pandas.DataFrame({'n': [1, 2]})", envs={"K": "1\u20282"})
    plot, frame = ran.results
    assert ("".join(ran.logs.stdout), ran.execution_count, ran.error) == ("1\u20282\n", 1, None)
    assert base64.b64decode(plot.png).startswith(b"\x89PNG") and not plot.is_main_result
    assert (frame.data, "<table" in frame.html, frame.is_main_result) == ({"n": [1, 2]}, True, True)
    error = notebook.run_code("1 / 0").error
    assert (error.name, error.value, "1 / 0" in error.traceback) == ("ZeroDivisionError", "division by zero", True)
    with pytest.raises(e2b.TimeoutException):
        notebook.run_code("while True: pass", timeout=2)
    assert notebook.run_code("x").text == "a"
    with pytest.raises(e2b.SandboxException, match="the languages are"):
        notebook.run_code("1", language="r")


def test_code_contexts_are_made_listed_restarted_and_removed(notebook):
    context = notebook.create_code_context(cwd="/tmp", language="bash")
    notebook.run_code("x=1", context=context)
    assert notebook.run_code("echo $x $PWD", context=context).logs.stdout == ["1 /tmp\n"]
    assert context in notebook.list_code_contexts()
    notebook.restart_code_context(context)
    assert notebook.run_code("echo $x", context=context).logs.stdout == ["\n"]
    notebook.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        notebook.run_code("x", context=context)


@pytest.mark.full
def test_a_listing_past_its_limit_is_refused(sandbox):
    sandbox.commands.run("mkdir /dev/shm/many; cd /dev/shm/many; seq 10000 | xargs touch", timeout=0)
    assert len(sandbox.files.list("/dev/shm/many", request_timeout=LONG)) == 10_000
    sandbox.files.write("/dev/shm/many/more", "")
    with pytest.raises(e2b.InvalidArgumentException, match="10000"):
        sandbox.files.list("/dev/shm/many", request_timeout=LONG)


@pytest.mark.full
@pytest.mark.vm
def test_a_sandbox_that_dies_is_neither_a_cells_error_nor_connected_to(tenant):
    with e2b_code_interpreter.Sandbox.create(timeout=LONG, request_timeout=LONG) as doomed:
        crash = "echo start; sleep 3; echo c | sudo tee /proc/sysrq-trigger"
        with pytest.raises(e2b.TimeoutException):
            doomed.run_code(crash, language="bash")
        with pytest.raises(e2b.SandboxNotFoundException):
            Sandbox.connect(doomed.sandbox_id)
        assert tenant.sandbox(doomed.sandbox_id).info().state == "failed"

"""The wire format and the loop, against a real server. The model is far too small to code."""

import json
import socket
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from jobs import Jobs
from services import Service
from support import REPOSITORY, eventually

pytestmark = [pytest.mark.full, pytest.mark.slowest, pytest.mark.timeout(3600)]
CONFIG = """
[agent.roles.writer]
prompt = "You write files."
tools = ["write"]

[[agent.models]]
name = "smol"
url = "{url}"
reply_tokens = 200
"""


@pytest.fixture
def llama():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", "4096", "--temp", "0", "--threads", "1"]
    with (
        subprocess.Popen([REPOSITORY / "scripts/llama.sh", *flags]) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600) as http,
    ):

        def is_ready():
            assert server.poll() is None
            with suppress(httpx.TransportError):
                return http.get("/health").is_success

        try:
            eventually(is_ready, 3000)
            yield http
        finally:
            server.kill()


@pytest.fixture
def relay(llama):
    """So small a model calls no tool unless it must, so this says when. It changes nothing else, either way."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            has_called = any(message["role"] == "tool" for message in body["messages"])
            answer = llama.post(self.path, json={**body, "tool_choice": "none" if has_called else "required"})
            server.statuses.append(answer.status_code)
            self.send_response(answer.status_code)
            self.send_header("content-type", answer.headers["content-type"])
            self.end_headers()
            self.wfile.write(answer.content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.statuses = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_real_models_call_is_run_and_its_result_is_taken_back(relay, token, tmp_path):
    agent = Service("agent", tmp_path, CONFIG.format(url=f"http://127.0.0.1:{relay.server_port}"))
    try:
        with Jobs(agent.url, token) as jobs:
            call = {"name": "write", "arguments": {"path": "hello.txt", "content": "hello"}}
            task = f"Reply with <tool_call>{json.dumps(call)}</tool_call>"
            job = jobs.run(task=task, role="writer", files={}, check=None, budgets={"steps": 6})
    finally:
        agent.stop()
    steps = [event for event in job["events"] if event["type"] == "step"]
    assert (steps[0]["tool"], steps[0]["output"].startswith("wrote ")) == ("write", True), steps
    assert len(relay.statuses) >= 2 and set(relay.statuses) == {200} and steps[-1]["tool"] is None
    assert job["usage"]["cache_read_tokens"] > 0 and job["usage"]["output_tokens"] > 0

"""REST execution."""

import asyncio
import json
from contextlib import ExitStack

import httpx
import hypothesis
import pytest
import schemathesis
from services import new_token
from support import eventually
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

#: The template's own size, which needs no boot.
WARM = {"memory_mb": 1024, "cpu_cores": 1, "timeout_seconds": 600}


@pytest.fixture
def http(gateway, key, tenant):
    headers = {"Authorization": f"Bearer {key}"}
    with httpx.Client(base_url=f"{gateway.url}/api/v1/execute", headers=headers, timeout=3000) as http:
        yield http


def body(code, language="bash", **more):
    return {"language": language, "code": code, "limits": WARM, **more}


def run(http, *arguments, **more):
    return http.post("/run?wait=true", json=body(*arguments, **more)).raise_for_status().json()


def kinds(execution):
    return [event["type"] for event in execution["security_events"]]


def test_a_snippet_runs_with_no_network_and_is_measured(http, tenant):
    before = len(tenant.sandboxes())
    code = "import socket\nprint(input(), socket.socket().connect_ex(('203.0.113.9', 80)) != 0)\n1 / 0"
    accepted = http.post("/run", json=body(code, "python", stdin="in"))
    assert (accepted.status_code, accepted.json()["status"]) == (202, "running")
    id = accepted.json()["execution_id"]
    eventually(lambda: http.get(f"/status/{id}").json()["status"] != "running", 600)
    ended = http.get(f"/status/{id}").json()
    assert (ended["status"], ended["exit_code"], ended["stdout"]) == ("failed", 1, "in True\n")
    assert "ZeroDivisionError" in ended["stderr"] and min(ended["metrics"].values()) > 0
    assert kinds(ended) == ["connection_refused"] and "203.0.113.9:80" in ended["security_events"][0]["detail"]
    assert http.get(f"/logs/{id}").json()["stdout"] == "in True\n"
    assert len(tenant.sandboxes()) == before

    stranger, viewer = (
        {"Authorization": f"Bearer {token}"} for token in (new_token(tenant="others"), new_token("--role", "viewer"))
    )
    assert [http.get(f"/status/{id}", headers=who).status_code for who in (stranger, viewer)] == [404, 200]
    assert [http.delete(f"/cancel/{id}", headers=who).status_code for who in (stranger, viewer)] == [404, 403]


def test_limits_end_an_execution_and_are_reported(http):
    late = run(http, "sleep 1000", limits={**WARM, "timeout_seconds": 0.5})
    assert (late["status"], kinds(late)) == ("timeout", ["time_limit"])
    flood = run(http, "seq 100000")
    assert (flood["status"], flood["truncated"], kinds(flood)) == ("completed", True, ["output_limit"])
    assert flood["stdout"][256 << 10 :] == "\n[the rest of this output was dropped, since there was too much]\n"
    for wrong in (body("a" * 1_000_001), body("", "cobol"), body("", limits={"cpu_cores": 33}), body("", extra=1)):
        answer = http.post("/run", json=wrong)
        assert (answer.status_code, bool(answer.json()["error"])) == (400, True)
    assert http.post("/run", json=body(" " * (16 << 20))).status_code == 413


@pytest.mark.parametrize(
    ("method", "path", "words"),
    [
        ("POST", "/run?wiat=true", "`wiat`"),
        ("POST", "/interactive?session_id=sb-1", "`session_id`"),
        ("POST", "/interactive?wait=false", "always waits"),
        ("GET", "/status/any?wait=true", "`wait`"),
        ("GET", "/logs/any?offset=9", "`offset`"),
    ],
)
def test_a_query_field_that_would_be_ignored_is_refused(http, method, path, words):
    answer = http.request(method, path, json=body("true"))
    assert (answer.status_code, words in answer.json()["error"]) == (400, True)


def test_a_session_keeps_its_state_through_a_cancelled_execution_until_it_is_ended(http, tenant):
    first = http.post("/interactive", json=body("x = 6; print(x)", "python", capture_output=False)).json()
    session = first["session_id"]
    assert (first["status"], first["stdout"]) == ("completed", "")
    dial = "import socket; socket.socket().connect_ex(('203.0.113.9', 80))"
    for code, events in [(dial, ["connection_refused"]), ("pass", [])]:
        assert kinds(http.post("/interactive", json=body(code, "python", session_id=session)).json()) == events
    id = http.post("/run", json=body("print(1)\nwhile True: pass", "python", session_id=session)).json()["execution_id"]
    eventually(lambda: http.get(f"/logs/{id}").json()["stdout"])
    assert http.delete(f"/cancel/{id}").json()["status"] == "cancelled"
    assert http.post("/interactive", json=body("x * 7", "python", session_id=session)).json()["result"] == "42"
    assert [http.delete(f"/cancel/{session}").status_code for _ in range(2)] == [204, 404]
    with tenant.create() as other:
        assert http.delete(f"/cancel/{other.id}").status_code == 404


def test_the_websocket_streams_reports_and_cancels(gateway, key):
    url = gateway.url.replace("http", "ws") + "/api/v1/execute/stream"
    with connect(url, additional_headers={"Authorization": f"Bearer {key}"}, proxy=None) as socket:

        def ask(type=None, data=None):
            if type:
                socket.send(json.dumps({"type": type, "data": data}))
            answer = json.loads(socket.recv(600))
            return answer["type"], answer["data"]

        assert [ask(type)[0] for type in ("status", "other", "execute")] == ["error"] * 3
        assert ask("execute", body("echo out; sleep 1000"))[0] == "status"
        assert ask() == ("stdout", "out\n")
        assert (ask("execute", body("true"))[0], ask("status")[1]["status"]) == ("error", "running")
        assert "takes no data" in ask("cancel", {"execution_id": "another"})[1]
        assert "50000 values" in ask("execute", [0] * 50_001)[1]
        socket.send(json.dumps({"type": "cancel", "execution_id": "another"}))
        assert "unknown field" in ask()[1]
        type, execution = ask("cancel")
        assert (type, execution["status"]) == ("complete", "cancelled")
        ask("execute", body("echo err >&2"))
        assert (ask(), ask()[1]["status"]) == (("stderr", "err\n"), "completed")


def test_the_openapi_document_describes_every_body(gateway):
    document = httpx.get(f"{gateway.url}/api/v1/openapi.json", timeout=600).json()
    posts = [path["post"] for path in document["paths"].values() if "post" in path]
    bodies = [post["requestBody"]["content"]["application/json"]["schema"] for post in posts]
    assert bodies == [{"$ref": "#/components/schemas/Run"}] * 2
    assert document["components"]["schemas"]["Run"]["required"] == ["language", "code"]


@pytest.mark.full
def test_websockets_past_their_limit_are_refused(gateway, key):
    url = gateway.url.replace("http", "ws") + "/api/v1/execute/stream"
    with ExitStack() as stack, pytest.raises(InvalidStatus, match="429"):
        for _ in range(257):
            stack.enter_context(connect(url, additional_headers={"Authorization": f"Bearer {key}"}, proxy=None))


@pytest.mark.full
@pytest.mark.timeout(3000)
@pytest.mark.vm
def test_the_default_limits_hold(http):
    def plain(code):
        return http.post("/run?wait=true", json={"language": "python", "code": code}).json()

    size = plain("import os; print(os.sysconf('SC_PHYS_PAGES') // 256)")
    assert 400 < int(size["stdout"]) <= 512
    hungry = run(http, "hoard = b'x' * 450_000_000", "python", limits={"timeout_seconds": 2000})
    assert (hungry["status"], kinds(hungry)) == ("failed", ["memory_limit"])


@pytest.mark.full
@pytest.mark.timeout(3000)
async def test_a_hundred_requests_at_once_all_finish(http):
    async with httpx.AsyncClient(base_url=http.base_url, headers=http.headers, timeout=3000) as many:
        answers = await asyncio.gather(*(many.post("/run?wait=true", json=body(f"echo {n}")) for n in range(100)))
    assert [answer.json()["stdout"] for answer in answers] == [f"{n}\n" for n in range(100)]


@pytest.mark.full
@pytest.mark.timeout(3000)
def test_the_answers_keep_to_the_openapi_document(gateway, http):
    schema = schemathesis.openapi.from_url(f"{gateway.url}/api/v1/openapi.json")
    # Or a request that is wrong only in its token would be given ours, and run.
    schema.config.generation.update(with_security_parameters=False)
    operations = [operation.ok() for operation in schema.get_all_operations()]
    headers, statuses = {"Authorization": http.headers["Authorization"]}, set()
    known = run(http, "echo known")["execution_id"]

    def check(case):
        valid = {place.value for place, part in case.meta.components.items() if part.mode.is_positive}
        if "body" in valid and isinstance(case.body, dict):
            # Or each would build a recipe, and boot it at a size of its own.
            case.body.update(language="sql", limits=WARM)
        elif len(case.path_parameters.get("id", "")) % 2:
            case.path_parameters["id"] = known
        statuses.add(case.call_and_validate(headers=headers, timeout=3000).status_code)

    options = {
        "derandomize": True,
        "database": None,
        "deadline": None,
        "suppress_health_check": list(hypothesis.HealthCheck),
    }
    for operation in operations:
        for mode in schemathesis.GenerationMode:
            settings = hypothesis.settings(max_examples=5 if mode.is_positive else 30, **options)
            if mode.is_positive or operation.method == "post":
                settings(hypothesis.given(operation.as_strategy(generation_mode=mode))(check))()
    assert (len(operations), {200, 202, 400, 404} <= statuses) == (5, True), statuses

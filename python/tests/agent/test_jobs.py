"""The routes, the queue, budgets, projects and the command line."""

import base64
import io
import os
import re
import signal
import subprocess
import threading
import zipfile
from pathlib import Path

import httpx
import pytest
from jobs import BETTER, CHECK, FIX, PROJECT, Jobs, archive
from scripted_model import Call, shell
from services import PROGRAM, cli, new_token, tenant_call
from support import eventually

from sandtree import Template


def command(model, *flags):
    return [PROGRAM, "agent", "Fix it.", "--model", "m", "--model-url", model.url, *map(str, flags)]


def project_in(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def start(arguments, env, cwd=None):
    return subprocess.Popen(arguments, env=env, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


class Hang:
    """The model makes the call `after`, if any, and then doesn't answer. A `with` block runs while it hangs."""

    def __init__(self, model, after=None):
        self.asked, self.over = threading.Event(), threading.Event()
        model.script = lambda asked: after if after and not asked.calls else self.wait()

    def wait(self):
        self.asked.set()
        self.over.wait(600)
        return "Late."

    def __enter__(self):
        assert self.asked.wait(600)

    def __exit__(self, *_):
        self.over.set()


@pytest.fixture
def hang(model):
    """An event that is set once the model has been asked. It doesn't answer."""
    hang = Hang(model)
    yield hang.asked
    hang.over.set()


@pytest.fixture
def env(token):
    return {**os.environ, "SANDTREE_TOKEN": token, "OPENAI_API_KEY": "sk-for-openai-alone"}


@pytest.mark.usefixtures("daemon")
def test_with_no_model_the_message_says_how_to_set_one():
    url, token = re.findall(r"='(.*)'", cli("env", "agent"))
    with Jobs(url, token) as jobs:
        answer = jobs.post("/schedule", content="Fix it.")
    assert answer.status_code == 503 and "[[agent.models]]" in answer.json()["error"]
    done = subprocess.run([PROGRAM, "agent", "Fix it."], capture_output=True, text=True)
    assert done.returncode == 1 and "--model NAME and --model-url URL" in done.stderr


def test_jobs_queue_are_their_tenants_own_and_can_be_cancelled_and_removed(agent, jobs, hang):
    first = jobs.schedule()
    second = jobs.post("/schedule", content="Say {hello}.").json()["job_id"]
    assert hang.wait(600)
    listed = [(job["job_id"], job["status"], job["task"]) for job in jobs.get("/jobs").json()["jobs"][:2]]
    assert listed == [(second, "pending", "Say {hello}."), (first, "running", "Fix it.")]
    assert jobs.get("/jobs", params={"after": second}).json()["jobs"][0]["job_id"] == first

    viewer = new_token("--role", "viewer", tenant="coders")
    for token, statuses in [
        ("wrong", [401] * 4),
        (new_token(tenant="others"), [404, 404, 404, 400]),
        (viewer, [200, 403, 403, 403]),
    ]:
        with Jobs(agent.url, token) as other:
            answers = [
                other.get(f"/status/{first}"),
                other.post(f"/cancel/{first}"),
                other.delete(f"/jobs/{first}"),
                other.post("/schedule"),
            ]
        assert [answer.status_code for answer in answers] == statuses
    assert jobs.delete(f"/jobs/{first}").status_code == 409

    for id in (second, first):
        jobs.post(f"/cancel/{id}").raise_for_status()
        job = jobs.finish(id)
        assert (job["status"], job["error"], job["result"]) == ("error", "cancelled", None)
        assert jobs.get(f"/files/{id}/..%2Fjobs.db").status_code == 404
        assert (jobs.delete(f"/jobs/{id}").status_code, jobs.get(f"/status/{id}").status_code) == (204, 404)
        assert not (agent.home / "agent" / id).exists()
    for process in agent.processes:
        status = Path(f"/proc/{process.pid}/status").read_text()
        assert not re.search(r"^Uid:\s+0\b", status, re.M) and "NoNewPrivs:\t1" in status


def holds(process, text):
    """Whether the text is anywhere in the writable memory of a child of the test's."""
    ranges = re.findall(r"^(\w+)-(\w+) rw", Path(f"/proc/{process.pid}/maps").read_text(), re.M)
    with open(f"/proc/{process.pid}/mem", "rb", buffering=0) as memory:
        return any(text in os.pread(memory.fileno(), int(end, 16) - int(at, 16), int(at, 16)) for at, end in ranges)


def test_only_the_worker_holds_a_models_key_and_the_front_outlasts_it(agent, jobs):
    jobs.get("/jobs").raise_for_status()
    front, worker = agent.processes
    assert (holds(front, b"sk-scripted"), holds(worker, b"sk-scripted")) == (False, True)
    worker.kill()
    worker.communicate()
    answer = jobs.get("/jobs")
    agent.processes[1] = agent.spawn("agent-worker")
    assert (answer.status_code, "the agent does not answer" in answer.json()["error"]) == (503, True)
    eventually(lambda: jobs.get("/jobs").is_success)


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"json": {"task": "a", "strategy": "luck"}}, 400, "best-of-n"),
        ({"json": {"task": "a", "project": {"archive": "?"}}}, 400, "base64"),
        ({"json": {"task": "a", "project": {"archive": "", "git": "http://git.test"}}}, 400, "not both"),
        ({"files": {"other": b""}}, 400, "one part `job`"),
        ({"content": b" " * (16 << 20) + b"a"}, 413, "16 MiB"),
        ({"json": {"task": "a", "protect": [""] * 50_001}}, 413, "50000 values"),
        ({"content": bytes(16 << 20), "headers": {"Content-Type": "multipart/form-data; boundary=b"}}, 413, "no part"),
    ],
)
def test_a_bad_job_is_refused_with_its_cause(agent, jobs, request_, status, words):
    answer = jobs.post("/schedule", **request_)
    assert (answer.status_code, words in answer.json()["error"]) == (status, True), answer.text
    assert not list((agent.home / "agent").glob(".tmp*"))


def test_the_command_shows_the_search_and_applies_the_patch(model, env, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    folder = project_in(tmp_path / "in a repository", {**PROJECT, ".gitignore": ".env\n", ".env": "secret"})
    model.follow(shell(f"ls -A; {FIX}; echo new >'é x'; mkdir __pycache__; touch __pycache__/a"), "Sorted \x1b[31m.")
    flags = ["--dir", folder, "--template", "base", "--check", CHECK, "--apply"]
    done = subprocess.run(command(model, *flags), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall("^[+][^+].*", done.stdout, re.M) == ["+sort -n | tail -n 1", "+new"]
    assert (
        re.search(r"failed 2 of 3 tests.*┌.*│ 1\. shell `ls -A.*└ the final check passed", done.stderr, re.S)
        and "\x1b" not in done.stderr
    )
    assert ((folder / "largest").read_text(), (folder / "é x").exists()) == ("sort -n | tail -n 1\n", True)
    assert (model.asked[-1].outputs, model.asked[-1].key) == (["[step 1]\n.gitignore\nlargest\ntests"], "")


@pytest.mark.full
def test_the_command_runs_pytest_and_code_and_applies_no_patch_that_fails(model, env, tmp_path):
    tests = "from sums import add\ndef test_zero(): assert add(0, 0) == 0\ndef test_one(): assert add(1, 1) == 2\n"
    folder = project_in(tmp_path / "project", {"sums.py": "def add(a, b): return a - b\n", "test_sums.py": tests})
    cells = [Call("run_code", {"code": code}) for code in ("import sums", "sums.add(5, 2)")]
    model.follow(cells, Call("write", {"path": "notes", "content": "hard"}))
    flags = ["--dir", folder, "--apply", "--steps", 3, "--out", tmp_path / "out"]
    done = subprocess.run(command(model, *flags), env=env, capture_output=True, text=True)
    assert (done.returncode, model.asked[-1].outputs[-1]) == (1, "[step 2]\n3"), done.stderr
    assert "final check failed 1 of 2 tests" in done.stderr and "budget of 3 steps ran out" in done.stderr
    assert (
        re.findall("^diff.*", done.stdout, re.M) == ["diff --git a/notes b/notes"] and not (folder / "notes").exists()
    )
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "attempt-0.patch",
        "changes.patch",
        "project.zip",
        "report.md",
    ]


@pytest.mark.full
def test_the_command_fails_if_the_model_does_nothing_and_the_check_passed_from_the_start(model, env):
    model.follow("I can't help with that.")
    done = subprocess.run(command(model, "--template", "base", "--check", "true"), env=env, capture_output=True)
    assert (done.returncode, b"changed no file" in done.stderr, b"--resume" in done.stderr) == (1, True, False)


@pytest.mark.full
def test_an_interrupted_command_gives_its_work_so_far_and_goes_on_from_its_last_step(model, env, tenant, tmp_path):
    folder = project_in(tmp_path, PROJECT)
    hang = Hang(model, after=shell(f"{BETTER}; echo once >>/tmp/log"))
    flags = ["--dir", ".", "--template", "base", "--check", CHECK, "--apply"]
    with start(command(model, *flags), env, cwd=folder) as process, hang:
        process.send_signal(signal.SIGINT)
        patch, said = process.communicate()
    assert (process.returncode, "+tail -n 1 | cut -c1" in patch, tenant.sandboxes()) == (130, True, []), said
    assert (folder / "largest").read_text() == PROJECT["largest"]
    resume = [PROGRAM, "agent", "--resume", re.search(r"--resume (\S+)", said)[1]]

    hang = Hang(model)
    with start(resume, env) as process, hang:
        twice = subprocess.run(resume, env=env, capture_output=True, text=True)
        process.kill()
    assert twice.returncode == 1 and "another process is running" in twice.stderr

    model.follow(shell(f"cat /tmp/log; {FIX}"), "Done.")
    done = subprocess.run(resume, env=env, capture_output=True, text=True)
    assert (done.returncode, model.asked[-1].outputs[1:]) == (0, ["[step 2]\nonce"]), done.stderr
    assert (folder / "largest").read_text() == "sort -n | tail -n 1\n"
    assert "there is no job" in subprocess.run(resume, env=env, capture_output=True, text=True).stderr


@pytest.mark.full
def test_a_command_loses_nothing_when_its_terminal_closes_or_its_connection_is_cut(model, env, relay):
    env["SANDTREE_URL"] = relay.url
    hang = Hang(model, after=shell("echo first >notes"))
    with start(command(model, "--template", "base"), env) as process, hang:
        id = re.search(r"Started (\S+)\.", process.stderr.readline())[1]
        process.stdout.close()
        process.stderr.close()
        process.send_signal(signal.SIGHUP)
        process.wait()

    def script(asked):
        relay.cut()
        return [shell("echo second >>notes"), "Done."][len(asked.calls) - 1]

    model.script = script
    done = subprocess.run([PROGRAM, "agent", "--resume", id], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.endswith("+first\n+second\n")) == (0, True), done.stderr


@pytest.mark.full
def test_a_command_whose_model_is_gone_keeps_its_job_until_that_is_discarded(model, env, tenant):
    flags = ["--model", "m", "--model-url", f"{model.url}/gone", "--template", "base"]
    done = subprocess.run([PROGRAM, "agent", "Fix it.", *flags], env=env, capture_output=True, text=True)
    model.failures.clear()
    assert done.returncode == 1 and "no model answered" in done.stderr
    assert [snapshot for snapshot in tenant.snapshots() if "sandtree.job" in snapshot.labels]
    subprocess.run([PROGRAM, "agent", "--discard", re.search(r"--resume (\S+)", done.stderr)[1]], env=env, check=True)


@pytest.mark.full
def test_a_cancelled_job_keeps_its_work(jobs, model):
    hang = Hang(model, after=shell(BETTER))
    id = jobs.schedule()
    with hang:
        jobs.post(f"/cancel/{id}").raise_for_status()
        job = jobs.finish(id)
    assert (job["status"], job["error"], job["passed"]) == ("error", "cancelled", False)
    assert "+tail -n 1 | cut -c1" in jobs.get(job["patch"]).text


@pytest.mark.full
@pytest.mark.usefixtures("within_one_day")
def test_a_tenant_past_its_quota_of_tokens_keeps_its_work_and_starts_no_more(agent, model):
    model.follow(shell(BETTER), Call("read", {"path": "largest"}))
    tenant_call("CreateTenant", "thrifty", quota={"model_tokens_per_day": 2000})
    with Jobs(agent.url, new_token(tenant="thrifty")) as jobs:
        job = jobs.run()
        assert "quota of 2000 model tokens" in job["error"] and "+tail" in jobs.get(job["patch"]).text
        jobs.delete(f"/jobs/{job['job_id']}").raise_for_status()
        answer = jobs.post("/schedule", content="Fix it.")
    assert (answer.status_code, answer.json()["error"], len(model.asked)) == (429, job["error"], 2)


@pytest.mark.full
def test_a_job_that_is_stuck_or_out_of_tokens_ends_and_keeps_its_work(jobs, model):
    for budgets, words, steps in [({}, "stuck", 6), ({"tokens": 2000}, "2000 tokens", 2)]:
        model.script = lambda asked: Call("read", {"path": "absent"}) if asked.calls else shell(BETTER)
        job = jobs.run(budgets=budgets)
        assert (job["status"], words in job["error"], job["usage"]["steps"]) == ("error", True, steps)
        assert job["candidates"][0]["check"] == "failed 1 of 3 tests" and "+tail" in jobs.get(job["patch"]).text


@pytest.mark.full
def test_a_job_whose_model_hangs_ends_in_its_time(jobs, hang):
    job = jobs.run(budgets={"seconds": 20})
    assert (job["status"], "budget of 20 seconds" in job["error"]) == ("error", True)


@pytest.mark.full
def test_a_job_goes_on_when_its_sandbox_is_removed(jobs, model, tenant):
    def script(asked):
        if len(model.asked) == 2:
            tenant.sandbox(tenant.sandboxes()[0].id).destroy()
        return [shell(BETTER), shell(FIX), "Done."][len(asked.calls)]

    model.script = script
    assert jobs.run()["passed"] and len(model.asked) == 4


@pytest.mark.full
def test_a_project_comes_as_a_zip_in_a_form_or_from_git_and_a_bad_one_is_named(jobs, model, tenant, unique):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as folder:
        folder.writestr("from-zip", "")
    model.script = lambda asked: "Done."
    spec = '{"task": "a", "template": "base", "role": "reviewer"}'
    for content, error in [(packed.getvalue(), None), (b"no archive" * 99, "can't unpack the project's archive")]:
        answer = jobs.post("/schedule", data={"job": spec}, files={"project": content})
        assert (jobs.finish(answer.json()["job_id"])["error"] or "").partition(":")[0] == (error or "")
    assert "from-zip" in model.asked[0].told[0]

    with tenant.create() as box:
        box.files.write("/tmp/project.tgz", archive({"from-git": ""}))
        commit = "git add . && git -c user.name=a -c user.email=a@a.test commit -qm a && git update-server-info"
        box.run(f"mkdir /tmp/r && cd /tmp/r && git init -qb side && tar xf ../project.tgz && {commit}").check()
        box.start("python3 -m http.server -d /tmp/r -b 127.0.0.1 8000")
        eventually(box.ports)
        tenant.put_template(Template(name=unique, snapshot=box.snapshot(temporary=True).id))
    project = {"git": "http://127.0.0.1:8000/.git", "branch": "side"}
    job = jobs.run(template=unique, role="reviewer", check=None, project=project)
    tenant.delete_template(unique)
    assert job["status"] == "complete" and "from-git" in model.asked[1].told[0]
    assert "can't clone the project" in jobs.run(project={"git": "http://git.test/a"})["error"]
    assert "absent" in jobs.run(template="absent")["error"]


@pytest.mark.full
def test_an_archive_past_its_limit_is_refused(agent, jobs, tmp_path):
    with open(tmp_path / "large", "w+b") as file:
        file.truncate((1 << 30) + 1)
        answer = jobs.post("/schedule", data={"job": "a"}, files={"project": file})
    assert answer.status_code == 413 and not list((agent.home / "agent").glob(".tmp*"))


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.slowest
def test_a_desktop_job_sees_the_screen_and_links_to_it_while_it_runs(jobs, model):
    working, seen = threading.Event(), threading.Event()

    def script(asked):
        if not asked.calls:
            return Call("desktop", {"action": "type", "text": "echo hello"})
        working.set()
        seen.wait(600)
        return "Done."

    model.script = script
    id = jobs.schedule(template="desktop", role="painter", check=None)
    assert working.wait(3000)
    links = jobs.status(id)["desktop"]
    novnc = httpx.URL(links["novnc"])
    page = httpx.get(novnc.copy_with(host="127.0.0.1"), headers={"Host": novnc.netloc}, trust_env=False, timeout=120)
    seen.set()
    assert "noVNC" in page.text and links["jupyter"].startswith("http")
    job = jobs.finish(id)
    assert (job["status"], job["desktop"], model.asked[-1].tools) == ("complete", None, ["run_code", "desktop"])
    assert base64.b64decode(model.asked[-1].pictures[0]).startswith(b"\x89PNG")

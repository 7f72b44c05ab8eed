"""The Harbor environment, through Harbor's own CLI and agents on local tasks."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from images import busybox, oci_layout, write
from stand_in import refuse
from support import REPOSITORY

from sandtree._proto import rpc

pytestmark = [pytest.mark.full, pytest.mark.slowest]

NOWHERE = "http://127.0.0.1:9"
SETTINGS = '[environment]\ncpus = 1\nmemory_mb = 128\nnetwork_mode = "no-network"\n'
DOCKERFILE = "FROM scratch\nCOPY root /\nWORKDIR /app\nRUN echo 6 >input\n"
VERIFIER = "FROM scratch\nCOPY root /\nCOPY --chmod=755 test.sh /tests/\n"
FILES = {
    "instruction.md": "Write seven times the number in `input` to `output`.\n",
    "solution/solve.sh": "#!/bin/sh\necho $(($(cat input) * 7)) >output\n",
    "tests/test.sh": '#!/bin/sh\n[ "$(cat /app/output)" = 42 ]\necho $((!$?)) >/logs/verifier/reward.txt\n',
}
COMPOSE = """
services:
  main:
    command: sh -c 'sleep 1; echo $$NUMBER >input; touch ready; sleep 9999'
    environment: [NUMBER=6]
    working_dir: /app
    healthcheck: {test: test -e ready}
"""


@pytest.fixture(scope="module")
def python():
    subprocess.run([REPOSITORY / "scripts/online.sh", REPOSITORY / "scripts/python-harbor.sh"], check=True)
    return REPOSITORY / "target/python/harbor/venv/bin/python"


@pytest.fixture
def harbor(python, tmp_path):
    """Runs an agent on all of `tasks/`, and gives each task's trial."""
    env = os.environ | {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": str(tmp_path)}
    urls = ("HARBOR_SUPABASE_URL", "HARBOR_REGISTRY_WEBSITE_URL", "http_proxy", "https_proxy", "all_proxy")
    env |= dict.fromkeys(urls, NOWHERE) | {"no_proxy": "", "PYTHONPATH": str(Path(__file__).parent)}

    def run(agent, *options):
        argv = [python, "-m", "harbor_probe", "run", "--path", "tasks", "--agent", agent, "--jobs-dir", agent, *options]
        argv += ["--env", "sandtree.harbor:SandtreeEnvironment", "--ek", "build_network=none", "--n-concurrent", "2"]
        ran = subprocess.run(argv, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        found = {path.parent: json.loads(path.read_text()) for path in tmp_path.glob(f"{agent}/*/*/result.json")}
        return {trial["task_name"]: trial | {"folder": folder} for folder, trial in found.items()}

    return run


def task(tmp_path, name, settings, files):
    return write(tmp_path / "tasks" / name, FILES | {"task.toml": SETTINGS + settings} | files)


def reward(trial):
    assert trial["exception_info"] is None, trial["exception_info"]["exception_traceback"]
    return trial["verifier_result"]["rewards"]["reward"]


def test_the_oracle_scores_1_and_the_agent_that_does_nothing_0(harbor, client, tmp_path):
    image = f'docker_image = "{oci_layout(tmp_path / "layout")}"\n'
    busybox(task(tmp_path, "dockerfile", "", {"environment/Dockerfile": DOCKERFILE}) / "environment/root")
    task(tmp_path, "image", image + 'workdir = "/app"\n', {"environment/input": "6\n"})
    task(tmp_path, "compose", image, {"environment/docker-compose.yaml": COMPOSE})
    apart = {"environment/Dockerfile": DOCKERFILE, "tests/Dockerfile": VERIFIER}
    apart["task.toml"] = f'artifacts = ["/app/output"]\n{SETTINGS}[verifier]\nenvironment_mode = "separate"\n'
    for folder in ("environment", "tests"):
        busybox(task(tmp_path, "apart", "", apart) / folder / "root")
    for agent, score in (("oracle", 1), ("nop", 0)):
        rewards = {name: reward(trial) for name, trial in harbor(agent).items()}
        assert rewards == dict.fromkeys(("dockerfile", "image", "compose", "apart"), score)
    assert client.sandboxes(labels={"framework": "harbor"}) == []


def test_an_agent_gets_what_harbor_promises_and_its_sandbox_can_be_kept(harbor, client, tmp_path):
    settings = f'docker_image = "{oci_layout(tmp_path / "layout")}"\nworkdir = "/work"\nenv = {{TASK = "set"}}\n'
    agent = '[agent]\nuser = "app"\nnetwork_mode = "allowlist"\nallowed_hosts = ["a.test"]\n'
    task(tmp_path, "probe", settings + agent, {"environment/unused": ""})
    try:
        trial = harbor("harbor_probe:Probe", "--no-delete")["probe"]
        assert reward(trial) == 0
        assert (trial["folder"] / "agent/near").read_text() == "done\n"
        assert not os.path.lexists(trial["folder"] / "agent/far")
        [kept] = client.sandboxes(labels={"framework": "harbor"})
        assert (kept.state, kept.expire_time, kept.network.mode) == ("paused", None, "none")
    finally:
        for left in client.sandboxes(labels={"framework": "harbor"}):
            client.sandbox(left.id).destroy()


@pytest.mark.vm
def test_a_fault_of_the_sandbox_is_an_error_of_the_trial_and_no_reward(harbor, client, tmp_path):
    image = f'docker_image = "{oci_layout(tmp_path / "layout")}"\n'
    hungry = "#!/bin/sh\ntail /dev/zero\necho 0 >/logs/verifier/reward.txt\n"
    task(tmp_path, "memory", image, {"environment/unused": "", "tests/test.sh": hungry})
    task(tmp_path, "crash", image, {"environment/docker-compose.yaml": "services: {main: {command: sh -c 'exit 3'}}"})
    trials = harbor("nop")
    failures = {name: trial["exception_info"]["exception_type"] for name, trial in trials.items()}
    assert failures == {"memory": "MemoryLimitExceededError", "crash": "HealthcheckError"}
    assert [trial["verifier_result"] for trial in trials.values()] == [None, None]
    assert client.sandboxes(labels={"framework": "harbor"}) == []


FILE_CALLS = """
import asyncio, sys
from sandtree import AsyncClient
from sandtree.harbor import SandtreeEnvironment

async def main():
    environment = object.__new__(SandtreeEnvironment)
    async with AsyncClient(sys.argv[1], "t") as client:
        environment._sandbox = client.sandbox("box")
        calls = environment.is_file("/a", "0"), environment.download_file("/a", "a")
        print(*(type(error).__name__ for error in await asyncio.gather(*calls, return_exceptions=True)))

asyncio.run(main())
"""


def test_a_machine_that_fails_under_a_file_call_gives_the_error_that_harbor_does_not_grade(python, stand_in, tmp_path):
    for call, shape in ((rpc.STAT_FILE, "unary_unary"), (rpc.READ_FILE, "unary_stream")):
        stand_in.serve(call, lambda _, context: refuse(context, "SANDBOX_FAILED", "FAILED_PRECONDITION"), shape)
    env = os.environ | {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": str(tmp_path)}
    printed = subprocess.check_output([python, "-c", FILE_CALLS, stand_in.url], cwd=tmp_path, env=env, text=True)
    assert printed.split() == ["RuntimeRequestError"] * 2


def test_a_task_that_cant_run_here_fails_alone_and_says_why(harbor, client, tmp_path):
    task(tmp_path, "broken", "", {"environment/Dockerfile": "FROM scratch\nONBUILD RUN true\n"})
    task(tmp_path, "several", "", {"environment/docker-compose.yaml": "services: {main: , db: {image: a}}"})
    task(tmp_path, "sidecar", "", {"environment/docker-compose.yaml": "services: {db: {image: a}}"})
    failures = {name: trial["exception_info"] for name, trial in harbor("oracle").items()}
    assert [failure["exception_type"] for failure in failures.values()] == ["SandboxBuildFailedError"] * 3
    assert "line 2" in failures["broken"]["exception_message"]
    assert all("has 2: main, db" in failures[name]["exception_message"] for name in ("several", "sidecar"))
    assert client.sandboxes(labels={"framework": "harbor"}) == []

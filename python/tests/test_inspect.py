"""The Inspect provider in real evaluations. Inspect's own suite is in test_inspect_suite.py."""

import asyncio
import subprocess
import sys
from datetime import UTC, datetime
from importlib.metadata import entry_points

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import OutputLimitExceededError, SandboxEnvironmentSpec, SandboxUnavailableError, sandbox
from inspect_ai.util._sandbox.limits import override_max_exec_output_size
from support import commands_with, eventually

from sandtree import AsyncClient, Limits
from sandtree.inspect_ai import SandtreeConfig, SandtreeEnvironment


@pytest.fixture(autouse=True)
def own_folders(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.fixture
def environment(abox):
    return SandtreeEnvironment(AsyncClient(), abox)


@solver
def greet():
    async def solve(state, generate):
        result = await sandbox().exec(["sh", "-c", "echo $(cat greeting) $(whoami)"])
        info = await sandbox().as_type(SandtreeEnvironment).sandbox.info()
        # Were this process to die, the sandbox would go.
        assert info.expire_time
        state.metadata["allow"] = info.network.allow
        state.output.completion = result.stdout
        return state

    return solve


def evaluate(name, spec, **options):
    samples = [Sample("Greet.", target="hello user", files={"greeting": "hello"})]
    task = inspect_ai.Task(samples, solver=greet(), scorer=includes(), sandbox=spec, name=name)
    [log] = inspect_ai.eval(task, model=None, display="none", **options)
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1
    return log.samples[0].metadata


def test_an_evaluation_runs_as_the_plain_user_and_leaves_no_sandbox(client, unique):
    assert entry_points(group="inspect_ai")["sandtree"].load().SandtreeEnvironment is SandtreeEnvironment
    config = SandtreeConfig(template="base", cpus=1, network=["a.test"], limits=Limits(processes=64))
    assert SandtreeEnvironment.config_deserialize(config.model_dump(mode="json")) in {config}
    assert evaluate(unique, SandboxEnvironmentSpec("sandtree", config))["allow"] == ["a.test"]
    assert client.sandboxes(labels={"inspect.task": unique}) == []


@pytest.mark.full
def test_inspects_cli_destroys_a_sandbox_that_was_kept_and_no_other(client, box, unique):
    evaluate(unique, ("sandtree", "base"), sandbox_cleanup=False)
    [kept] = client.sandboxes(labels={"inspect.task": unique})
    assert kept.expire_time is None
    cleanup = ["inspect", "sandbox", "cleanup", "sandtree"]
    subprocess.run([*cleanup, kept.id], check=True)
    assert client.sandboxes(labels={"inspect.task": unique}) == []
    assert subprocess.run([*cleanup, box.id], capture_output=True).returncode != 0 and box.run(["true"]).ok


HOLDER = """
import asyncio, sys
from sandtree.inspect_ai import SandtreeConfig, SandtreeEnvironment

asyncio.run(SandtreeEnvironment.sample_init(sys.argv[1], SandtreeConfig(lifetime=15), {}))
print("holding", flush=True)
sys.stdin.read()
"""


@pytest.mark.full
def test_a_samples_sandbox_lasts_until_its_evaluation_is_killed(client, unique):
    def found():
        return client.sandboxes(labels={"inspect.task": unique})

    argv = [sys.executable, "-c", HOLDER, unique]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert holder.stdout.readline() == "holding\n"
            [first] = found()
            eventually(lambda: datetime.now(UTC) > first.expire_time)
            assert found()[0].expire_time > first.expire_time
        finally:
            holder.kill()
    eventually(lambda: not found())


async def test_no_time_out_means_none_and_cancelling_ends_the_command(box, environment, unique):
    task = asyncio.create_task(environment.exec(["sh", "-c", f"sleep 600 # {unique}"]))
    await asyncio.to_thread(eventually, lambda: commands_with(box, unique))
    assert box.commands()[-1].spec.timeout == 0
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert commands_with(box, unique) == ["killed"]


async def test_the_workloads_failures_are_results_and_ours_are_not(environment):
    assert (await environment.exec(["no-such-program"])).returncode == 127
    assert "/nowhere" in (await environment.exec(["true"], cwd="/nowhere")).stderr
    with override_max_exec_output_size(100), pytest.raises(OutputLimitExceededError) as caught:
        await environment.exec(["seq", "1000"])
    assert caught.value.truncated_output.endswith("999\n1000\n")
    async with AsyncClient() as client:
        with pytest.raises(SandboxUnavailableError):
            await SandtreeEnvironment(client, client.sandbox("sb-0000000000000000")).exec(["true"])

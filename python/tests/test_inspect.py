"""The Inspect provider in real evaluations. Inspect's own suite is in test_inspect_suite.py."""

import asyncio
import os
import subprocess
import sys
from datetime import UTC, datetime
from importlib.metadata import entry_points
from pathlib import Path

import inspect_ai
import pytest
from images import busybox, oci_layout, write
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import (
    ComposeConfig,
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    sandbox,
)
from inspect_ai.util._sandbox.limits import override_max_exec_output_size
from support import commands_with, eventually, with_async_client

from sandtree import AsyncClient, InvalidArgumentError, Limits, NotFoundError, WorkloadError, _inspect_config
from sandtree.inspect_ai import SandtreeConfig, SandtreeEnvironment

# The size at which `base` has been booted already.
WARM = {"memory_mib": 512, "disk_mib": 2048}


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
    config = SandtreeConfig(template="base", cpus=1, **WARM, network=["a.test"], limits=Limits(processes=64))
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


@solver
def run(script):
    async def solve(state, generate):
        state.output.completion = (await sandbox().exec(["sh", "-c", script])).stdout
        info = await sandbox().as_type(SandtreeEnvironment).sandbox.info()
        state.metadata["seen"] = [info.network.mode, info.size.memory_mib, info.template]
        return state

    return solve


def outputs(name, spec, script, metadata=({},), **options):
    task = inspect_ai.Task(
        [Sample("Go.", metadata=one) for one in metadata], solver=run(script), sandbox=spec, name=name
    )
    [log] = inspect_ai.eval(task, model=None, display="none", **options)
    assert log.status == "success", log.error
    return [(sample.output.completion, *sample.metadata["seen"]) for sample in log.samples]


@pytest.mark.full
def test_a_task_written_for_docker_runs_its_dockerfile_and_inspects_cli_destroys_what_is_kept(
    client, box, tmp_path, unique
):
    busybox(tmp_path / "task/root")
    write(tmp_path, {"task/Dockerfile": "FROM scratch\nCOPY root /\nRUN echo built >/note\nUSER app\n"})
    spec, script = ("docker", "task/Dockerfile"), "echo $(whoami) $(cat /note)"
    [found] = outputs(unique, spec, script, sandbox="sandtree", sandbox_cleanup=False)
    assert found[:2] == ("app built\n", "none")
    assert len(client.sandboxes(labels={"inspect.task": unique})) == 1
    subprocess.run(["inspect", "sandbox", "cleanup", "sandtree"], check=True)
    assert client.sandboxes(labels={"inspect.task": unique}) == [] and box.run(["true"]).ok


SERVICE = """
services:
  default:
    image: IMAGE
    command: sh -c 'sleep 2; echo $$FLAG $$WRAPPED >part; mv part flag; sleep 9999'
    healthcheck:
      test: test -e flag
    environment:
      FLAG: ${SAMPLE_METADATA_FLAG:?}
    user: app
    working_dir: /tmp
    mem_limit: 128m
    network_mode: none
"""


@pytest.fixture
def image(tmp_path):
    entrypoint = ["sh", "-c", 'WRAPPED=yes exec "$@"', "entrypoint"]
    return oci_layout(tmp_path / "layout", *(f"--config.entrypoint={word}" for word in entrypoint))


@pytest.mark.full
def test_a_compose_file_is_found_and_each_sample_gets_a_healthy_service_of_its_own(client, image, tmp_path, unique):
    write(tmp_path, {"compose.yaml": SERVICE.replace("IMAGE", image)})
    first, second = outputs(unique, "sandtree", "echo $(whoami) $(cat flag)", [{"flag": "one"}, {"flag": "two"}])
    assert (first[:3], second[:3]) == (("app one yes\n", "none", 128), ("app two yes\n", "none", 128))
    assert first[3] == second[3] and client.sandboxes(labels={"inspect.task": unique}) == []


@pytest.mark.full
@pytest.mark.parametrize(
    ("command", "check", "cause"),
    [
        ("sh -c 'echo why; exit 3'", "{test: exit 1}", "command ended with exit code 3, after 'why'"),
        ("sleep 9999", "{test: exit 1, retries: 1, interval: 1s, timeout: 1s}", "not healthy within 2 s"),
    ],
)
async def test_a_service_that_is_never_healthy_fails_and_leaves_nothing(client, image, unique, command, check, cause):
    service = f"image: '{image}', user: app, working_dir: /tmp, mem_limit: 128m, network_mode: none"
    write(Path(), {"compose.yaml": f"services: {{a: {{{service}, command: {command}, healthcheck: {check}}}}}"})
    with pytest.raises(WorkloadError, match=cause):
        await SandtreeEnvironment.sample_init(unique, "compose.yaml", {})
    assert client.sandboxes(labels={"inspect.task": unique}) == []


@pytest.mark.full
@pytest.mark.usefixtures("daemon")
def test_a_task_that_names_no_size_gets_2_gib(unique):
    assert outputs(unique, "sandtree", "true")[0][2] == 2048


@solver
def let_the_service_crash():
    async def solve(state, generate):
        box = sandbox().as_type(SandtreeEnvironment).sandbox
        [service] = await box.commands(running_only=True)
        await box.run(["touch", "/tmp/go"])
        await (await box.command(service.ref.command_id)).wait()
        return await run("true")(state, generate)

    return solve


@pytest.mark.full
@pytest.mark.parametrize(
    ("command", "solve", "cause"),
    [
        pytest.param("sleep 9999", run("tail /dev/zero; true"), "ran out of its 128 MiB", marks=pytest.mark.vm),
        (
            "sh -c 'until [ -e go ]; do sleep 0.1; done; echo why; exit 3'",
            let_the_service_crash(),
            "exit code 3, after 'why'",
        ),
        ("/nowhere", run("true"), "did not start"),
    ],
)
def test_a_fault_of_the_sandbox_is_an_error_of_the_sample_and_no_score(client, tmp_path, unique, command, solve, cause):
    service = f"image: '{oci_layout(tmp_path / 'layout')}', working_dir: /tmp, mem_limit: 128m, network_mode: none"
    write(tmp_path, {"compose.yaml": f'services: {{a: {{{service}, command: "{command}"}}}}'})
    task = inspect_ai.Task(
        [Sample("Go.", target="a")], solver=solve, scorer=includes(), sandbox="sandtree", name=unique
    )
    [log] = inspect_ai.eval(task, model=None, display="none", fail_on_error=False)
    assert cause in log.samples[0].error.traceback and not log.samples[0].scores
    assert client.sandboxes(labels={"inspect.task": unique}) == []


@pytest.mark.full
async def test_a_template_that_is_evicted_during_an_evaluation_is_built_again(client, image, unique):
    config = SandtreeConfig(image=image, memory_mib=128)
    before = {template.name for template in client.templates()}
    await SandtreeEnvironment.task_init(unique, config)
    [made] = [it.name for it in client.templates() if it.name not in before and it.name.startswith("container-")]
    client.delete_template(made)
    environments = await SandtreeEnvironment.sample_init(unique, config, {})
    assert [it.template for it in client.sandboxes(labels={"inspect.task": unique})] == [made]
    await SandtreeEnvironment.sample_cleanup(unique, config, environments, False)


@pytest.mark.usefixtures("daemon")
async def test_several_services_are_refused_by_name_before_any_sample(tmp_path):
    write(tmp_path, {"compose.yaml": "services:\n  default: {image: $SAMPLE_METADATA_IMAGE}\n  victim: {image: b}\n"})
    model = ComposeConfig(services={"default": {"image": "a"}, "victim": {"image": "b"}})
    for config in ("compose.yaml", model):
        with pytest.raises(InvalidArgumentError, match="one service, and this has 2: default, victim"):
            await SandtreeEnvironment.task_init("task", config)


@pytest.mark.usefixtures("daemon")
def test_each_form_of_configuration_says_what_to_build(tmp_path):
    def container_of(config, metadata):
        return with_async_client(lambda client: _inspect_config.container_of(client, config, metadata))

    assert container_of("base", {}) is None
    assert container_of("gpu.Dockerfile", {}).recipe.dockerfile == str(tmp_path / "gpu.Dockerfile")
    model = ComposeConfig(services={"a": {"build": {"no_cache": True}, "cpus": 2, "x-default": True}})
    recipe = container_of(model, {}).recipe
    assert (os.path.normpath(recipe.dockerfile), recipe.no_cache, recipe.cpus) == (f"{tmp_path}/Dockerfile", True, 2)
    write(tmp_path, {"a.yml": "services: {a: {build: ., cpus: 2, mem_limit: 1g}}"})
    ours = container_of(SandtreeConfig(compose="a.yml", cpus=1, network=["a.test"], build_network="none"), {})
    assert (ours.recipe.cpus, ours.recipe.memory_mib, ours.recipe.network, ours.network) == (
        1,
        1024,
        "none",
        ("a.test",),
    )
    with pytest.raises(InvalidArgumentError, match="not named like a Dockerfile"):
        container_of(str(tmp_path), {})
    with pytest.raises(ValueError, match="only one of template, image"):
        SandtreeConfig(template="a", image="b")


HOLDER = """
import asyncio, sys
from sandtree.inspect_ai import SandtreeConfig, SandtreeEnvironment

asyncio.run(SandtreeEnvironment.sample_init(sys.argv[1], SandtreeConfig(lifetime=15), {}))
print("holding", flush=True)
sys.stdin.read()
"""


@pytest.mark.full
def test_a_samples_sandbox_is_paused_once_its_evaluation_is_killed(client, unique):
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
    eventually(lambda: found()[0].state == "paused")
    assert found()[0].lifecycle.after_lifetime == "pause_then_delete"
    client.sandbox(first.id).destroy()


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
        with pytest.raises(NotFoundError):
            await SandtreeEnvironment(client, client.sandbox("sb-0000000000000000")).exec(["true"])

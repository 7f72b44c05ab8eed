"""The Deep Agents back end under a real agent. LangChain's own suite is in test_deepagents_suite.py."""

import asyncio

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from support import commands_with, eventually

from sandtree import NotFoundError
from sandtree.deepagents import SandtreeBackend


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def test_an_agents_tools_act_in_the_sandbox_as_the_plain_user(box, unique):
    path = f"/home/user/{unique}"
    calls = [("write_file", {"file_path": path, "content": "hello "}), ("execute", {"command": f"cat {path}; whoami"})]
    script = [AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}]) for name, args in calls]
    agent = create_deep_agent(ScriptedModel(messages=iter([*script, "Done."])), backend=SandtreeBackend(box))
    messages = agent.invoke({"messages": "Greet."})["messages"]
    assert "hello user" in messages[-2].text and box.files.read(path) == b"hello "


def test_a_network_is_set_only_if_it_is_given(box):
    try:
        SandtreeBackend(box, network=["a.test"])
        SandtreeBackend(box)
        assert box.info().network.allow == ["a.test"]
    finally:
        box.update(network="none")


async def test_either_kind_of_sandbox_serves_both_kinds_of_call(box, abox, unique):
    for backend in (SandtreeBackend(box), SandtreeBackend(abox)):
        script = "echo 1; echo 2 >&2; echo 3; exit 4"
        result = backend.execute(script)
        assert (result.output, result.exit_code) == ("1\n2\n3\n", 4) and await backend.aexecute(script) == result
        files = [(f"/tmp/{unique}", b"\xff"), ("/etc/passwd", b""), ("/etc", b""), ("relative", b"")]
        uploaded = await backend.aupload_files(files)
        assert [one.error for one in uploaded] == [None, "permission_denied", "is_directory", "invalid_path"]
        assert backend.download_files([f"/tmp/{unique}"])[0].content == b"\xff"


def test_the_model_reads_its_own_failures_and_the_caller_gets_the_rest(client, box):
    backend = SandtreeBackend(box, timeout=0.2)
    timed_out = backend.execute("sleep 600")
    assert timed_out.exit_code == 124 and "timed out" in timed_out.output
    assert "syntax error" in backend.execute("echo (", timeout=0).output
    assert "NUL" in backend.execute("echo \0").output
    with pytest.raises(NotFoundError):
        SandtreeBackend(client.sandbox("sb-0000000000000000")).execute("true")


async def test_no_time_out_means_none_and_cancelling_ends_the_command(box, unique):
    task = asyncio.create_task(SandtreeBackend(box).aexecute(f"sleep 600 # {unique}"))
    await asyncio.to_thread(eventually, lambda: commands_with(box, unique))
    assert box.commands()[-1].spec.timeout == 0
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert commands_with(box, unique) == ["killed"]

"""The official MCP client, over both transports."""

import base64
import os
import re
import subprocess
import tarfile
from pathlib import Path

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from services import PROGRAM, new_token


def stdio(key, folder, *flags):
    env = {"SANDTREE_HOME": os.environ["SANDTREE_HOME"], "SANDTREE_TOKEN": key, "HOME": str(folder)}
    return Client(StdioServerParameters(command=PROGRAM, args=["mcp", *flags], env=env, cwd=folder))


def over_http(gateway, key, **options):
    http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {key}"}, timeout=600)
    return Client(streamable_http_client(f"{gateway.url}/mcp", http_client=http), **options)


async def call(client, tool, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == fails, result
    return result.content[0].text


async def delivered(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result
    return Path(result.content[-1].text.partition("computer: ")[2])


async def test_the_tools_work_on_standard_input(key, tenant, tmp_path):
    async with stdio(key, tmp_path) as client:
        tools = (await client.list_tools()).tools
        assert len(tools) == 13 and all(tool.description for tool in tools)
        await call(client, "write_file", path="p/a.txt", content="one\ntwo\ntwo\n")
        assert await call(client, "run_code", code="x = 6; x * 7") == "42"
        saved = await call(client, "checkpoint", note="x is 6")

        assert "more than once" in await call(client, "edit_file", fails=True, path="p/a.txt", old="two", new="2")
        await call(client, "edit_file", path="p/a.txt", old="one", new="1")
        assert await call(client, "read_file", path="p/a.txt", line_count=1) == "1\n"
        assert "changed /home/user/p/a.txt" in await call(client, "diff", **{"from": saved})
        long = await call(client, "run_command", command="seq 100000; echo bad >&2; exit 3")
        assert (
            long.startswith("1\n") and long.endswith("100000\n[stderr]\nbad\n[exit code 3]") and "are cut here" in long
        )
        await call(client, "run_command", command="truncate -s 8388609 big")
        assert "8388608" in await call(client, "read_file", fails=True, path="big")
        plot = await client.call_tool("run_code", {"code": "import matplotlib.pyplot as p; p.plot([x]); del x"})
        assert base64.b64decode(plot.content[1].data).startswith(b"\x89PNG")

        fork = await call(client, "fork")
        await call(client, "rollback", checkpoint=saved)
        assert await call(client, "run_code", code="x, open('p/a.txt').read(3)") == "(6, 'one')"
        assert "NameError" in await call(client, "run_code", code="x", sandbox=fork)
        tree = await call(client, "tree")
        forked = re.search(rf"fork point .* (\S+), after {saved}", tree)[1]
        assert f"checkpoint {saved}, after the start: x is 6" in tree and f"fork {fork}, after {forked}" in tree
        await call(client, "discard_fork", sandbox=fork)
        assert "desktop" in await call(client, "screenshot", fails=True)
        tenant.sandbox(await call(client, "run_command", command="hostname")).destroy()


@pytest.mark.full
@pytest.mark.vm
async def test_a_sandbox_that_crashes_is_booted_on_its_files_and_the_model_is_told(key, tenant, tmp_path):
    async with stdio(key, tmp_path) as client:
        crash = "echo kept >note; sync; echo c | sudo tee /proc/sysrq-trigger"
        result = await client.call_tool("run_command", {"command": crash})
        assert result.is_error and "processes are gone" in result.content[-1].text
        assert await call(client, "run_command", command="cat note") == "kept"
        tenant.sandbox(await call(client, "run_command", command="hostname")).destroy()


async def test_a_client_that_restarts_finds_its_work_and_another_at_the_same_time_does_not(key, tenant, tmp_path):
    async with stdio(key, tmp_path, "--template", "base") as client:
        main = await call(client, "run_command", command="echo main >who; hostname")
        kept, discarded = (await call(client, "fork", count=2)).split()
        await call(client, "write_file", path="who", content="fork", sandbox=discarded)
        best = await call(client, "checkpoint", sandbox=discarded)
        await call(client, "rollback", checkpoint=best)
        await call(client, "discard_fork", sandbox=discarded)
        await call(client, "write_file", path="who", content="later")

        wrong = await call(client, "run_command", fails=True, command="echo lost >who", sandbox_id=kept)
        assert '"sandbox_id"' in wrong and "sandbox" in wrong.partition("it takes")[2]
        async with stdio(key, tmp_path, "--template", "base") as second:
            assert await call(second, "tree") == "[no output]"
    async with stdio(key, tmp_path, "--template", "base", "--network", "example.test") as other_network:
        assert await call(other_network, "tree") == "[no output]"

    assert tenant.sandbox(main).info().lifecycle.idle_time == 900
    tenant.sandbox(main).pause()
    with tenant.create(snapshot=best) as stranger:
        foreign = stranger.snapshot().id
    async with stdio(key, tmp_path, "--template", "base") as client:
        assert await call(client, "read_file", path="who") == "later"
        assert await call(client, "read_file", path="who", sandbox=kept) == "main\n"
        await call(client, "rollback", checkpoint=best)
        assert await call(client, "read_file", path="who") == "fork"
        assert "none of your" in await call(client, "rollback", fails=True, checkpoint=foreign)
    for id in (main, kept):
        tenant.sandbox(id).destroy()


async def test_files_and_long_patches_leave_whole_and_forks_of_a_given_sandbox_stay(key, tenant, tmp_path):
    with tenant.create() as box:
        async with stdio(key, tmp_path, "--in", box.id) as client:
            await call(client, "run_command", command="mkdir p")
            saved = await call(client, "checkpoint")
            await call(client, "run_command", command=r"seq 20000 >p/long; printf '\377\0' >bytes")
            patch = await delivered(client, "diff", **{"from": saved, "patch_of": "p"})
            file = await delivered(client, "download", path="bytes")
            folder = await delivered(client, "download", path="p/")
            fork = await call(client, "fork")
        async with stdio(key, tmp_path, "--in", box.id) as client:
            assert tenant.sandbox(fork).info().lifecycle.idle_time == 900
            await call(client, "discard_fork", sandbox=fork)

    long = "".join(f"{number}\n" for number in range(1, 20001))
    subprocess.run(["git", "apply", patch], cwd=tmp_path, check=True)
    assert (tmp_path / "long").read_text() == long
    assert file.read_bytes() == b"\xff\0" and file.parent.parent == tmp_path / "Downloads/sandtree"
    with tarfile.open(folder) as archive:
        assert folder.name == "p.tar" and [Path(name).name for name in archive.getnames()][-1] == "long"


async def test_over_http_each_token_has_its_own_sandbox_and_reaches_no_other(gateway, tenant):
    key = new_token()
    with tenant.create() as other:
        foreign = other.snapshot().id
        async with over_http(gateway, key) as client:
            own = await call(client, "run_command", command="cat /etc/hostname")
            assert "none of your" in await call(client, "run_command", fails=True, command="true", sandbox=other.id)
            assert "none of your" in await call(client, "rollback", fails=True, checkpoint=foreign)
        async with over_http(gateway, key, mode="legacy") as client:
            assert await call(client, "read_file", path="/etc/hostname") == f"{own}\n"
        async with over_http(gateway, new_token("--sandbox", other.id)) as client:
            assert await call(client, "read_file", path="/etc/hostname") == f"{other.id}\n"
            [_, attached] = (await client.call_tool("download", {"path": "/etc/hostname"})).content
            assert base64.b64decode(attached.resource.blob) == f"{other.id}\n".encode()
    tenant.sandbox(own).destroy()
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert httpx2.post(f"{gateway.url}/mcp", headers=headers, json={}, timeout=600).status_code == 401


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.slowest
async def test_a_given_desktop_is_seen_and_stays(key, tenant, tmp_path):
    with tenant.create("desktop") as desktop:
        async with stdio(key, tmp_path, "--in", desktop.id) as client:
            [picture] = (await client.call_tool("screenshot", {})).content
            saved = await call(client, "checkpoint")
            await call(client, "write_file", path="p/a", content="new\n")
            assert "+new" in await call(client, "diff", **{"from": saved, "patch_of": "p"})
        assert base64.b64decode(picture.data).startswith(b"\x89PNG")
        assert desktop.run("cat p/a").stdout == "new\n"

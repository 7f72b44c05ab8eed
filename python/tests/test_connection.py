"""Finding the daemon, and losing it."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import commands_with, eventually, token

from sandtree import AsyncClient, AuthenticationError, Client, InvalidArgumentError, ServiceError, UnreachableError


@pytest.fixture
def dead_url():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_an_empty_home_says_to_run_up(monkeypatch, tmp_path):
    monkeypatch.setenv("SANDTREE_HOME", str(tmp_path))
    with pytest.raises(UnreachableError, match="`sandtree up`"):
        Client()
    (tmp_path / "client.json").write_text("[]")
    with pytest.raises(InvalidArgumentError, match=r"client\.json"):
        Client()


def test_the_environment_wins_over_the_home(client, monkeypatch, tmp_path, dead_url):
    monkeypatch.setenv("SANDTREE_URL", client.url)
    monkeypatch.setenv("SANDTREE_TOKEN", token())
    (tmp_path / "client.json").write_text(json.dumps({"url": dead_url, "token": "other"}))
    monkeypatch.setenv("SANDTREE_HOME", str(tmp_path))
    assert Client().daemon().version


def test_the_homes_token_goes_only_to_the_homes_address(client, dead_url):
    with pytest.raises(InvalidArgumentError, match="SANDTREE_TOKEN"):
        Client(dead_url)
    assert Client(client.url).daemon().version


@pytest.mark.parametrize("url", ["127.0.0.1:1", "ftp://127.0.0.1", "http://u@127.0.0.1", "unix://x", "http://"])
def test_a_bad_address_is_refused(url):
    with pytest.raises(InvalidArgumentError, match="must be http"):
        Client(url, "token")


@pytest.mark.usefixtures("daemon")
def test_a_wrong_token_is_refused_but_health_needs_none():
    with Client(token="wrong") as client:
        assert client.healthy()
        with pytest.raises(AuthenticationError):
            client.sandboxes()


@pytest.mark.usefixtures("daemon")
async def test_proxy_variables_do_not_capture_the_daemon(monkeypatch, dead_url):
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, dead_url)
    for name in ("no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    async with AsyncClient() as client:
        assert await client.healthy() and Client().healthy()


def test_a_daemon_that_never_answered_is_not_waited_for(dead_url):
    with pytest.raises(UnreachableError, match="sandtree up") as caught:
        Client(dead_url, "token", retry_for=1e9).daemon()
    assert isinstance(caught.value, ServiceError) and not caught.value.sent


def test_a_daemon_that_stays_away_is_given_up_on(relay):
    with Client(relay.url, token(), retry_for=0.3) as client:
        client.daemon()
        relay.stop()
        with pytest.raises(UnreachableError):
            client.daemon()


async def test_output_and_input_carry_on_across_cut_connections(box, relay):
    data = bytes(range(256)) * 10_000
    cut_at = set()

    def cut(output):
        if output.offset >> 20 not in cut_at:
            cut_at.add(output.offset >> 20)
            relay.cut()

    with Client(relay.url, token()) as client:
        assert client.sandbox(box.id).run(["cat"], stdin=data, on_output=cut, timeout=0).stdout_bytes == data
    cut_at.clear()
    async with AsyncClient(relay.url, token()) as client:
        assert (await client.sandbox(box.id).run(["cat"], stdin=data, on_output=cut, timeout=0)).stdout_bytes == data
    assert len(cut_at) > 1


def test_a_command_whose_answer_is_lost_runs_once(box, relay, unique):
    with Client(relay.url, token()) as client, ThreadPoolExecutor() as pool:
        client.daemon()
        relay.lose_answers()
        running = pool.submit(client.sandbox(box.id).run, f"echo ran >> {unique}; cat {unique}")
        eventually(lambda: commands_with(box, unique) == ["exited"])
        relay.cut()
        assert running.result().stdout == "ran\n"
    assert box.files.read(unique) == b"ran\n"


def test_a_call_that_may_not_run_twice_is_not_repeated(box, relay, unique):
    box.files.write(unique, "")
    with Client(relay.url, token()) as client, ThreadPoolExecutor() as pool:
        client.daemon()
        relay.lose_answers()
        moving = pool.submit(client.sandbox(box.id).files.move, unique, f"{unique}.new")
        eventually(lambda: box.files.exists(f"{unique}.new"))
        relay.cut()
        assert isinstance(moving.exception(), UnreachableError) and moving.exception().sent


def test_a_destroy_whose_answer_is_lost_succeeds(client, relay, labels):
    made = client.create(labels=labels)
    with Client(relay.url, token()) as far, ThreadPoolExecutor() as pool:
        far.daemon()
        relay.lose_answers()
        destroying = pool.submit(far.sandbox(made.id).destroy)
        eventually(lambda: not client.sandboxes(labels=labels))
        relay.cut()
        assert destroying.exception() is None


@pytest.mark.parametrize("call", ["create", "run"])
async def test_what_a_call_made_is_removed_if_it_is_cancelled_before_its_answer(call, client, box, relay, labels):
    def alive():
        return client.sandboxes(labels=labels) or "running" in commands_with(box, labels["test"])

    async with AsyncClient(relay.url, token()) as far:
        await far.daemon()
        relay.lose_answers()
        sleep = f"sleep 600 # {labels['test']}"
        task = asyncio.create_task(
            far.create(labels=labels) if call == "create" else far.sandbox(box.id).run(sleep, timeout=0)
        )
        await asyncio.to_thread(eventually, alive)
        task.cancel()
        relay.cut()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert not alive()

"""A `with` block keeps its sandboxes running while its process runs, and no longer."""

import json
import signal
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from support import eventually

import sandtree
from sandtree import AsyncClient, Client, ExpiryAction, SandboxState, SnapshotKind


def is_renewed(box):
    first = box.info().expire_time
    return eventually(lambda: box.info().expire_time > first)


def test_a_block_lends_a_lifetime_and_takes_it_back_from_the_forks_that_outlive_it(labels):
    with Client(block_lifetime=30) as client:
        with client.create(labels=labels, idle_time=3600) as box:
            lifecycle = box.info().lifecycle
            assert (lifecycle.lifetime, lifecycle.after_lifetime) == (30, ExpiryAction.PAUSE_THEN_DELETE)
            plain, chosen = box.fork(2)
            chosen.renew(30)
            assert is_renewed(plain) and is_renewed(box)
        info = plain.info()
        assert (info.expire_time, info.lifecycle.lifetime, info.lifecycle.idle_time) == (None, 0, 3600)
        lifecycle = chosen.info().lifecycle
        assert (lifecycle.lifetime, lifecycle.after_lifetime) == (30, ExpiryAction.DELETE)


def test_the_forks_of_a_block_that_raises_keep_its_lifetime(client, labels):
    with client.create(labels=labels) as box:
        kept, child = box.fork(2)
        with pytest.raises(KeyError), child:
            [abandoned] = child.fork()
            raise KeyError
    lifecycle = abandoned.info().lifecycle
    assert (lifecycle.lifetime, lifecycle.after_lifetime) == (300, ExpiryAction.PAUSE_THEN_DELETE)
    assert kept.info().expire_time is None


async def test_the_forks_of_an_async_block_that_raises_are_paused_when_its_lifetime_ends(client, labels):
    with pytest.raises(KeyError):
        async with AsyncClient(block_lifetime=10) as other, other.create(labels=labels) as box:
            [fork] = await box.fork()
            raise KeyError
    eventually(lambda: client.sandbox(fork.id).info().state is SandboxState.PAUSED)


def test_a_fork_stays_held_while_any_block_around_it_is_open(client, labels):
    with client.create(labels=labels) as box:
        with box.fork()[0] as child:
            [grandchild] = child.fork()
        assert grandchild.info().lifecycle.lifetime == 300
    assert grandchild.info().expire_time is None


async def test_a_chosen_lifetime_is_renewed_even_while_the_event_loop_is_blocked(client, labels):
    async with AsyncClient() as other, other.create(labels=labels, lifetime=15, after_lifetime="pause") as box:
        # These calls block the loop.
        assert is_renewed(client.sandbox(box.id))
        lifecycle = (await box.info()).lifecycle
        assert (lifecycle.lifetime, lifecycle.after_lifetime) == (15, ExpiryAction.PAUSE)


def test_policies_change_one_at_a_time(client, labels):
    with client.create(labels=labels, lifetime=0, no_wake=True) as box:
        assert box.info().expire_time is None
        with pytest.raises(sandtree.InvalidArgumentError, match="needs lifetime"):
            box.update(after_lifetime="pause")
        with pytest.raises(sandtree.InvalidArgumentError, match="one of pause, delete, pause_then_delete"):
            box.update(idle_time=1, after_idle_time="explode")
        box.update(idle_time=0.1)
        eventually(lambda: box.info().state is SandboxState.PAUSED)
        with pytest.raises(sandtree.WrongStateError):
            box.files.exists(".")
        box.update(idle_time=0, no_wake=False)
        assert box.files.exists(".")


HOLDER = """
import json, sys
from sandtree import Client

with Client().create(labels=json.loads(sys.argv[1]), lifetime=30) as box:
    for _ in range(3):
        box.fork(3)
    with box.attempt():
        print("holding", flush=True)
        sys.stdin.read()
"""


@pytest.mark.full
def test_a_killed_client_that_chose_a_lifetime_leaks_no_sandbox_and_no_snapshot(client, labels):
    argv = [sys.executable, "-c", HOLDER, json.dumps(labels)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert holder.stdout.readline() == "holding\n"
            # While it lives, all ten outlast the lifetimes that they have now.
            last = max(sandbox.expire_time for sandbox in client.sandboxes(labels=labels))
            eventually(lambda: datetime.now(UTC) > last)
            assert len(client.sandboxes(labels=labels)) == 10
            kinds = {snapshot.kind for snapshot in client.snapshots(labels=labels)}
            assert kinds == {SnapshotKind.FORK, SnapshotKind.TEMPORARY}
        finally:
            holder.kill()
    eventually(lambda: not client.sandboxes(labels=labels) and not client.snapshots(labels=labels), 300)


SLEEPER = """
import json, sys
from sandtree import Client

with Client(block_lifetime=10).create(labels=json.loads(sys.argv[1])) as box:
    box.files.write("work", "not lost")
    print(box.id, flush=True)
    print(box.run("sleep 30; cat work", timeout=0).stdout)
"""


@pytest.mark.full
def test_a_client_that_sleeps_past_the_blocks_lifetime_goes_on_with_its_command(client, labels):
    argv = [sys.executable, "-c", SLEEPER, json.dumps(labels)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as sleeper:
        try:
            box = client.sandbox(sleeper.stdout.readline().strip())
            eventually(lambda: any(command.pid for command in box.commands()))
            sleeper.send_signal(signal.SIGSTOP)
            eventually(lambda: box.info().state is SandboxState.PAUSED)
            sleeper.send_signal(signal.SIGCONT)
            assert sleeper.communicate()[0] == "not lost\n"
        finally:
            sleeper.kill()
    assert not client.sandboxes(labels=labels)

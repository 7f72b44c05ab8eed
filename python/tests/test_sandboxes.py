import asyncio
import dataclasses
import hashlib

import pytest

import sandtree
from sandtree import AsyncClient, SandboxState


def test_a_with_block_destroys_its_sandbox_even_if_it_raises(client, labels):
    with pytest.raises(ZeroDivisionError), client.create("base", cpus=0.5, env={"A": "b"}, labels=labels) as box:
        [info] = client.sandboxes(labels=labels)
        assert (info.id, info.state, info.size.cpus) == (box.id, SandboxState.RUNNING, 0.5)
        assert (info.defaults.env["A"], info.labels, info.epoch) == ("b", labels, 1)
        raise ZeroDivisionError
    with pytest.raises(sandtree.NotFoundError) as caught:
        box.destroy()
    assert (caught.value.reason, caught.value.code) == ("SANDBOX_NOT_FOUND", "NOT_FOUND")


def test_snapshots_are_found_restored_forked_and_deleted(client, labels, unique):
    with client.create(labels=labels, network=sandtree.NetworkPolicy()) as box:
        box.files.write("state", "before")
        snapshot = box.snapshot(unique)
        assert client.snapshot(unique) == snapshot and client.snapshots(sandbox_id=box.id) == [snapshot]
        with pytest.raises(sandtree.NameTakenError):
            box.snapshot(unique)
        box.files.write("state", "after")
        assert box.fork(0) == []
        for child in box.fork(2):
            with child:
                assert child.files.read("state") == b"after"
        command = box.start(["sleep", "600"])
        assert box.rollback(unique).epoch == 2 and box.files.read("state") == b"before"
        with pytest.raises(sandtree.EpochEndedError):
            command.wait()
    with client.create(snapshot=snapshot) as box:
        client.delete_snapshot(snapshot)
        assert box.files.read("state") == b"before"
    with pytest.raises(sandtree.NotFoundError):
        client.snapshot(unique)


def test_an_attempt_is_undone_only_if_it_raises_and_leaves_no_snapshot(client, labels):
    with client.create(labels=labels) as box:
        with box.attempt():
            box.files.write("state", "kept")
            with pytest.raises(sandtree.CommandFailedError), box.attempt():
                box.run("echo wrecked > state; false").check()
        assert box.files.read("state") == b"kept"
        with pytest.raises(KeyboardInterrupt), box.attempt():
            box.destroy()
            raise KeyboardInterrupt
    assert client.snapshots(sandbox_id=box.id) == []


async def test_cancelling_undoes_an_attempt_and_then_destroys_the_sandbox(client, labels):
    wrecked, survived = asyncio.Event(), []

    async def work():
        async with AsyncClient() as client, client.create(labels=labels) as box:
            try:
                async with box.attempt():
                    await box.files.write("wreck", "")
                    wrecked.set()
                    await box.run(["sleep", "600"], timeout=0)
            finally:
                survived.append(await box.files.exists("wreck"))

    task = asyncio.create_task(work())
    await asyncio.wait_for(wrecked.wait(), 120)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert survived == [False] and client.sandboxes(labels=labels) == client.snapshots(labels=labels) == []


def test_a_sandbox_pauses_resumes_and_logs_it(client, labels):
    with client.create(labels=labels) as box:
        assert box.pause().state is SandboxState.PAUSED
        assert box.resume().state is box.info().state is SandboxState.RUNNING
        assert b"paused" in b"".join(box.logs())


def test_templates_and_images_are_looked_up_and_imported(client, tmp_path):
    base = client.template("base")
    assert base in client.templates() and (base.defaults.user, base.defaults.timeout) == ("user", 30)
    assert client.image(base.image_digests[0]).size_bytes > 0
    # The daemon stores an image without parsing it.
    data = b"hsqs" + bytes(1 << 20)
    (tmp_path / "image").write_bytes(data)
    image = client.import_image(tmp_path / "image")
    assert image == sandtree.Image(digest=f"sha256:{hashlib.sha256(data).hexdigest()}", size_bytes=len(data))


@pytest.mark.full
def test_a_template_is_put_used_and_deleted(client, unique):
    wanted = dataclasses.replace(client.template("base"), name=unique, warm_script="touch /warm")
    assert client.put_template(wanted).name == unique
    try:
        with client.create(unique) as box:
            assert box.files.exists("/warm")
    finally:
        client.delete_template(unique)
    with pytest.raises(sandtree.NotFoundError):
        client.create(unique)


@pytest.mark.full
@pytest.mark.vm
def test_a_verification_compares_all_of_the_memory(client, labels):
    with client.create(labels=labels) as box:
        assert box.verify_snapshot().compared_pages == box.info().size.memory_mib * 256

"""Looking into snapshots, going back, and moving them."""

import stat
import subprocess

import pytest

import sandtree
from sandtree import AsyncClient, ChangeKind, CheckpointMode, CheckpointPolicy, SnapshotKind


@pytest.mark.full
def test_a_failed_step_is_shown_undone_and_forked(client, labels, capsys):
    source = "open('out', 'w').close(); raise SystemExit(1)"
    with client.create("base", labels=labels) as box:
        box.files.write("app.py", source)
        before = box.snapshot()
        result = box.run("python3 app.py", timeout=30)
        if result.exit_code != 0:
            print(client.diff(before, box.snapshot()))
            box.rollback(before)
        for child in box.fork(4):
            child.run("python3 app.py")
            child.destroy()
        assert not box.files.exists("out")
    assert "added    /home/user/out" in capsys.readouterr().out.splitlines()
    assert client.sandboxes(labels=labels) == []


def test_a_diff_prints_as_a_line_per_change():
    change = sandtree.ProcessChange(kind=ChangeKind.ADDED, pid=7, argv=["echo", "é\n\x1b[2J"])
    assert str(sandtree.Diff(files=[], processes=[change])) == r"started  7 echo é\n\x1b[2J"
    assert not sandtree.Diff(files=[], processes=[])


async def test_snapshots_are_read_and_compared_without_their_sandbox(labels, tmp_path):
    async with AsyncClient() as client:
        async with client.create(labels=labels) as box:
            await box.files.write("work/note", "one\n")
            before = await box.snapshot()
            await box.files.write("work/note", "two\n")
            await box.start(["sleep", "601"])
            after = await box.snapshot()
        assert await client.snapshot_files(before).as_user("root").read("work/note") == b"one\n"
        [started] = (await client.diff(before, after)).processes
        assert (started.kind, started.argv) == (ChangeKind.ADDED, ["sleep", "601"])
        assert str(await client.diff(before, after, "work")) == "changed  /home/user/work/note"
        patch = await client.patch(before, after, "work")
        with pytest.raises(sandtree.TooLargeError):
            await client.patch(before, after, "work", limit=len(patch) - 1)
    (tmp_path / "note").write_text("one\n")
    subprocess.run(["git", "apply"], input=patch, cwd=tmp_path, check=True)
    assert (tmp_path / "note").read_text() == "two\n"


def test_a_command_is_undone_and_a_rollback_keeps_what_it_leaves(client, labels, unique):
    with client.create(labels=labels, checkpoints=CheckpointPolicy(CheckpointMode.BEFORE_COMMAND, keep=2)) as box:
        box.run(["touch", "wreck"]).check()
        undone = box.undo()
        assert undone.undone_commands == undone.kept.commands == ["touch wreck"] and not box.files.exists("wreck")
        assert box.update(checkpoints=CheckpointPolicy()).checkpoints.mode is CheckpointMode.UNSPECIFIED

        before = box.snapshot(lifetime=3600)
        commit = (unique[1:] * 4)[:40]
        box.files.write(".git/HEAD", commit + "\n")
        box.run(["touch", "later"]).check()
        kept = box.rollback(before, keep=unique).kept
        assert (kept.name, kept.parent_id, kept.commands) == (unique, before.id, ["touch later"])
        assert before.expire_time and not kept.expire_time and not box.files.exists("later")
        assert [found.id for found in client.snapshots(tree_id=kept.tree_id, git_commit=commit[:12])] == [kept.id]
        with box.attempt() as way_back:
            assert way_back.kind is SnapshotKind.TEMPORARY


@pytest.mark.full
def test_an_export_comes_back_whole_or_as_files_but_never_cut(client, labels, unique, tmp_path):
    with client.create(labels=labels) as box:
        box.files.write("state", "kept")
        pid = box.start(["sleep", "600"]).info().pid
        snapshot = box.snapshot()
    file = tmp_path / "export"
    client.export_snapshot(snapshot, file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with client.create(snapshot=client.import_snapshot(file, name=unique).name, labels=labels) as box:
        assert box.files.read(f"/proc/{pid}/cmdline").startswith(b"sleep\0")

    files_only = client.import_snapshot(file, files_only=True)
    assert files_only.cold_only_reason
    with pytest.raises(sandtree.IncompatibleError):
        client.create(snapshot=files_only, labels=labels)
    with client.create(snapshot=files_only, cold=True, labels=labels) as box:
        assert box.files.read("state") == b"kept" and box.commands(running_only=True) == []

    file.write_bytes(file.read_bytes()[:100_000])
    with pytest.raises((sandtree.InvalidArgumentError, sandtree.DamagedError)):
        client.import_snapshot(file, name=f"{unique}-cut")
    with pytest.raises(sandtree.NotFoundError):
        client.snapshot(f"{unique}-cut")
    check = client.check_store()
    assert check.checked_snapshots >= 3 and check.damage == []

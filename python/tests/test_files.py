import asyncio
import errno
import io
import os
import subprocess
import tarfile
import threading
from pathlib import Path

import pytest
from services import PROGRAM

import sandtree
from sandtree import FileEventKind, FileKind


def test_a_file_comes_back_as_it_was_written_whole_or_by_range(box, unique):
    data = os.urandom((2 << 20) + 5)
    info = box.files.write(f"{unique}/a/b", data, mode=0o600)
    assert (info.path, info.size, info.mode, info.owner) == (f"/home/user/{unique}/a/b", len(data), 0o600, "user")
    assert box.files.read(info.path) == data
    assert box.files.read(info.path, offset=7, length=9) == data[7:16]
    assert box.files.read(info.path, length=0) == b""
    with pytest.raises(sandtree.TooLargeError, match="100 bytes"):
        box.files.read(info.path, limit=100)
    box.files.write(Path(unique, "text"), "é\r\n")
    assert box.files.read_text(Path(unique, "text")) == "é\r\n"


def test_files_can_be_listed_moved_changed_and_removed(box, unique):
    files = box.files
    assert files.make_folder(f"{unique}/sub", mode=0o700).mode == 0o700
    files.write(f"{unique}/old", "")
    files.move(f"{unique}/old", f"{unique}/new")
    box.run(["ln", "-s", "new", f"{unique}/link"])
    kinds = [(entry.name, entry.kind) for entry in files.list(unique)]
    assert kinds == [("link", FileKind.LINK), ("new", FileKind.FILE), ("sub", FileKind.FOLDER)]
    files.as_user("root").set_attributes(f"{unique}/new", mode=0o640, owner="root:user")
    target = files.stat(f"{unique}/link", follow_links=True)
    assert (target.mode, target.owner, target.group) == (0o640, "root", "user")
    assert files.stat(f"{unique}/link").link_target == "new"
    files.remove(unique, recursive=True)
    assert not files.exists(unique)


@pytest.mark.full
def test_a_listing_has_every_page(box, unique):
    box.run(f"mkdir {unique}; cd {unique}; touch {{1000..2100}}", timeout=0).check()
    assert [entry.name for entry in box.files.list(unique)] == [str(n) for n in range(1000, 2101)]


@pytest.mark.vm
def test_file_errors_are_the_built_in_ones_and_the_workloads(box, unique):
    small = f"/tmp/{unique}"
    setup = f"mkdir {small}; mount -t tmpfs -o size=64k none {small}; cd {small}; mkfifo p; ln -s l l; mkdir -p d/d"
    box.run(setup, user="root").check()
    files = box.files
    for call, kind, number in [
        (lambda: files.read("missing"), FileNotFoundError, errno.ENOENT),
        (lambda: files.read("/etc"), IsADirectoryError, errno.EISDIR),
        (lambda: files.list("/etc/passwd"), NotADirectoryError, errno.ENOTDIR),
        (lambda: files.write("/etc/passwd", ""), PermissionError, errno.EACCES),
        (lambda: files.make_folder("/etc/passwd"), FileExistsError, errno.EEXIST),
        (lambda: files.as_user("root").remove(f"{small}/d"), sandtree.FolderNotEmptyError, errno.ENOTEMPTY),
        (lambda: files.write(f"{small}/big", b"x" * 200_000), sandtree.NoSpaceError, errno.ENOSPC),
        (lambda: files.read(f"{small}/p"), sandtree.NotARegularFileError, errno.EINVAL),
        (lambda: files.read(f"{small}/l"), OSError, errno.ELOOP),
    ]:
        with pytest.raises(kind) as caught:
            call()
        assert isinstance(caught.value, sandtree.WorkloadError) and caught.value.errno == number


async def test_an_error_keeps_its_kind_while_a_long_upload_is_still_being_sent(box, abox):
    with pytest.raises(PermissionError):
        box.files.write("/etc/passwd", bytes(64 << 20))
    with pytest.raises(PermissionError):
        await abox.files.write("/etc/passwd", bytes(64 << 20))


async def test_a_source_that_fails_writes_nothing(box, abox, unique):
    def broken():
        yield b"half"
        raise ZeroDivisionError

    async def async_broken():
        yield b"half"
        raise ZeroDivisionError

    box.files.write(unique, io.BytesIO(b"old"))
    with pytest.raises(ZeroDivisionError):
        box.files.write(unique, broken())
    with pytest.raises(ZeroDivisionError):
        await abox.files.write(unique, async_broken())
    assert await abox.files.read(unique) == b"old"


async def test_a_cancelled_write_writes_nothing(box, abox, unique):
    sending, release = threading.Event(), threading.Event()

    def stalling():
        yield b"half"
        sending.set()
        release.wait()

    task = asyncio.create_task(abox.files.write(unique, stalling()))
    assert await asyncio.to_thread(sending.wait, 120)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    release.set()
    assert not box.files.exists(unique)


def describe(root: Path):
    def one(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.stat().st_mode, int(path.stat().st_mtime), path.is_file() and path.read_bytes()

    return {path.relative_to(root): one(path) for path in root.rglob("*")}


async def test_a_folder_goes_in_and_comes_out_with_its_links_modes_and_times(box, abox, tmp_path, unique):
    source = tmp_path / "source"
    deep = source / ("d" * 120) / "empty"
    deep.mkdir(parents=True, mode=0o750)
    (source / os.fsdecode(b"\xff run.sh")).write_bytes(os.urandom(1_100_000))
    (source / "tool").touch(0o755)
    (source / "link").symlink_to("/" + "far/" * 40)
    for path in (deep, deep.parent, source / "tool"):
        os.utime(path, (10**9, 10**9))
    box.files.upload_folder(source, f"{unique}/a")
    await abox.files.download_folder(f"{unique}/a", tmp_path / "one")
    await abox.files.upload_folder(tmp_path / "one", f"{unique}/b")
    box.files.download_folder(f"{unique}/b", tmp_path / "two")
    assert describe(tmp_path / "two") == describe(source)


def test_a_missing_folder_makes_nothing_on_the_other_side(box, tmp_path, unique):
    with pytest.raises(sandtree.PathNotFoundError):
        box.files.download_folder(unique, tmp_path / "target")
    with pytest.raises(FileNotFoundError) as caught:
        box.files.upload_folder(tmp_path / "target", unique)
    assert not isinstance(caught.value, sandtree.SandtreeError) and not box.files.exists(unique)


def test_archives_go_both_ways_as_they_are(box, unique):
    box.files.write(f"{unique}/a/file", "hello")
    archive = b"".join(box.files.download_archive(f"{unique}/a"))
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        assert opened.extractfile("file").read() == b"hello"
    box.files.upload_archive(archive, f"{unique}/b")
    assert box.files.read(f"{unique}/b/file") == b"hello"


def test_one_file_keeps_its_mode_both_ways_and_lands_whole(box, tmp_path, unique):
    (tmp_path / "in").write_text("content")
    (tmp_path / "in").chmod(0o750)
    box.files.upload(tmp_path / "in", unique)
    with pytest.raises(sandtree.TooLargeError):
        box.files.download(unique, tmp_path / "out", limit=3)
    assert os.listdir(tmp_path) == ["in"]
    box.files.download(unique, tmp_path / "out")
    assert ((tmp_path / "out").read_text(), (tmp_path / "out").stat().st_mode & 0o777) == ("content", 0o750)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(sandtree.InvalidArgumentError, match="isn't replaced"):
        box.files.download(unique, tmp_path / "pipe")


async def test_a_watch_sees_changes_from_the_start_of_its_block(box, abox, unique):
    box.files.make_folder(f"{unique}/sub")
    with box.files.watch(unique, recursive=True) as events:
        async with abox.files.watch(unique, recursive=True) as async_events:
            box.files.make_folder(f"{unique}/sub/new")
            expected = sandtree.FileEvent(kind=FileEventKind.CREATED, path="sub/new", is_folder=True)
            assert next(events) == await anext(async_events) == expected


def test_an_upload_that_cannot_fit_is_refused_before_it_fills_the_disk(box, unique, tmp_path):
    large, many = tmp_path / "large", tmp_path / "many"
    many.mkdir()
    for path, size in [(large, 100 << 30), *((many / str(number), 100 << 20) for number in range(1024))]:
        path.touch()
        os.truncate(path, size)
    with large.open("rb") as file:
        for upload in (
            lambda: box.files.upload(large, unique),
            lambda: box.files.write(unique, file),
            lambda: box.files.upload_archive(file, "."),
            lambda: box.files.upload_folder(many, "."),
            lambda: box.files.upload_folder(many, f"{unique}/inner"),
        ):
            with pytest.raises(OSError, match=r"it needs 102\d\d\d MiB") as refused:
                upload()
            assert refused.value.errno == errno.ENOSPC
        for source in (large, f"{many}/.", "-"):
            ran = subprocess.run([PROGRAM, "cp", source, f"{box.id}:{unique}"], stdin=file, capture_output=True)
            assert b"it needs 102" in ran.stderr, source
    assert not box.files.exists(unique)

"""Archives as a hostile guest could write them, and captured output. No daemon is needed."""

import io
import os
import random
import tarfile
from contextlib import suppress

import pytest
from support import END, entry

from sandtree import RefusedError
from sandtree._data import Capture
from sandtree._pack import pack
from sandtree._unpack import unpack


@pytest.fixture
def outside(tmp_path):
    """A neighbour of the target, which must stay as it is."""
    folder = tmp_path / "outside"
    folder.mkdir()
    (folder / "secret").write_text("safe")

    def state():
        return [(path, path.stat().st_mode, path.stat().st_mtime_ns) for path in (folder, *folder.iterdir())]

    before = state()
    yield folder
    assert state() == before and (folder / "secret").read_text() == "safe"
    assert set(os.listdir(tmp_path)) <= {"outside", "target"}
    assert not list(tmp_path.rglob(".sandtree-part-*"))


LINK = entry("link", tarfile.SYMTYPE, linkname="../outside")
HOSTILE = {
    "parent": entry("../outside/secret", data=b"x"),
    "parent in the middle": entry("a/../../escaped", data=b"x"),
    "parent in a long name": entry("a/" * 60 + "../" * 61 + "escaped", data=b"x"),
    "parent in a pax name": entry("ok", format=tarfile.PAX_FORMAT, pax_headers={"path": "../escaped"}),
    "file through a link": LINK + entry("link/secret", data=b"x"),
    "folder through a link": LINK + entry("link/new", tarfile.DIRTYPE),
    "mode through a link": LINK + entry("link", tarfile.DIRTYPE, mode=0o777),
    "link in place of the target": entry(".", tarfile.SYMTYPE, linkname="outside"),
    "hard link outside": entry("h", tarfile.LNKTYPE, linkname="../outside/secret"),
    "hard link through a link": LINK + entry("h", tarfile.LNKTYPE, linkname="link/secret"),
    "hard link to a file that became a link": entry("link") + LINK + entry("h", tarfile.LNKTYPE, linkname="link"),
    "NUL in a name": entry("ok", format=tarfile.PAX_FORMAT, pax_headers={"path": "a\0b"}),
    "long name": entry("a/" * 3000),
    "huge extension": entry("x", tarfile.GNUTYPE_LONGNAME, b"a" + bytes(2 << 20)) + entry("a"),
    "endless extensions": entry("x", tarfile.XGLTYPE) * 3000,
    "pax record of no length": entry("x", tarfile.XHDTYPE, b"0 a=b\n") + entry("a"),
    "negative size": entry("a", size=-512),
    "sparse file": entry("a", tarfile.GNUTYPE_SPARSE),
    "cut file": entry("a", size=1 << 40),
    "no archive": b"x" * 512,
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_archive_is_refused_and_touches_nothing_outside(name, tmp_path, outside):
    with pytest.raises(RefusedError):
        unpack([HOSTILE[name], END], tmp_path / "target")


def test_an_absolute_name_is_refused(tmp_path, outside):
    with pytest.raises(RefusedError, match="leads outside"):
        unpack([entry(f"{outside}/secret", data=b"x"), END], tmp_path / "target")


def test_links_that_were_in_the_target_are_replaced_and_not_written_through(tmp_path, outside):
    target = tmp_path / "target"
    target.mkdir()
    (target / "soft").symlink_to(outside / "secret")
    (target / "hard").hardlink_to(outside / "secret")
    unpack([entry("soft", data=b"new"), entry("hard", data=b"new"), END], target)
    assert [(target / name).read_text() for name in ("soft", "hard")] == ["new", "new"]


def test_no_setuid_bit_or_device_is_made_and_the_target_keeps_its_mode(tmp_path):
    tmp_path.chmod(0o750)
    special = [entry("null", tarfile.CHRTYPE), entry("pipe", tarfile.FIFOTYPE), entry(".", tarfile.DIRTYPE, mode=0o777)]
    unpack([entry("su", mode=0o6755), *special, END], tmp_path)
    assert os.listdir(tmp_path) == ["su"]
    assert [path.stat().st_mode & 0o7777 for path in (tmp_path / "su", tmp_path)] == [0o755, 0o750]


def test_any_mix_of_links_files_and_folders_stays_inside(tmp_path, outside):
    chance = random.Random(1)
    names = ["a", "b", "a/b", "b/a", "a/secret", "b/secret", "./a", "a/b/secret"]
    kinds = [tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE]
    links = [*names, str(outside), str(outside / "secret")]
    for number in range(300):
        entries = [
            entry(chance.choice(names), chance.choice(kinds), linkname=chance.choice(links), mode=0o700)
            for _ in range(4)
        ]
        with suppress(RefusedError, OSError):
            unpack([*entries, END], tmp_path / "target" / str(number))


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_an_ordinary_archive_unpacks_however_it_is_split(format, tmp_path):
    name = "é" * 100
    archive = (
        entry("locked", tarfile.DIRTYPE, mode=0o555, mtime=5)
        + entry(f"locked/{name}", data=b"x" * 700, mtime=7, format=format)
        + entry("same", tarfile.LNKTYPE, linkname=f"locked/{name}", format=format) * 2
        + END
    )
    unpack((archive[start : start + 97] for start in range(0, len(archive), 97)), tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["locked", "same"]
    assert (tmp_path / "same").read_bytes() == b"x" * 700 and (tmp_path / "same").samefile(tmp_path / "locked" / name)
    locked = (tmp_path / "locked").stat()
    assert (locked.st_mode & 0o777, locked.st_mtime, (tmp_path / "same").stat().st_mtime) == (0o555, 5, 7)
    (tmp_path / "locked").chmod(0o700)


def test_packing_leaves_out_pipes_and_follows_no_link(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(".")
    with tarfile.open(fileobj=io.BytesIO(b"".join(pack(tmp_path)))) as archive:
        assert [(member.name, member.linkname) for member in archive] == [("loop", ".")]


@pytest.mark.parametrize("size", [0, 9, 10, 20, 21, 100])
def test_output_is_whole_up_to_the_limit_and_loses_only_its_middle_past_it(size):
    data, capture = bytes(range(size)), Capture(10)
    for start in range(0, size, 7):
        capture.push(0, data[start : start + 7])
    expected = (data, 0, None) if size <= 20 else (data[:10] + data[-10:], size - 20, 10)
    assert (capture.data, capture.dropped, capture.dropped_at) == expected


def test_the_daemons_gaps_merge_into_one_that_counts_every_missing_byte():
    capture = Capture()
    for gap, data in ((0, b"start"), (10, b"middle"), (100, b"end")):
        capture.push(gap, data)
    assert (capture.data, capture.dropped, capture.dropped_at) == (b"startend", 116, 5)


def test_without_outward_links_only_those_that_lead_down_are_made(tmp_path):
    targets = {"down": "folder/file", "here": ".", "absolute": "/etc/passwd", "up": "../x", "round": "here/../x"}
    archive = [entry(name, tarfile.SYMTYPE, linkname=target) for name, target in targets.items()]
    unpack([*archive, END], tmp_path, outward_links=False)
    assert sorted(os.listdir(tmp_path)) == ["down", "here"]

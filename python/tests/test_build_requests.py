"""What a build sends to the daemon, and what the daemon can read of this machine. No daemon is needed."""

import asyncio
import base64
import json
import os
import threading

import pytest
from images import write
from stand_in import refuse

from sandtree import AsyncClient, BuildFailedError, Client, InvalidArgumentError, ProtocolError, _data, _logins, _source
from sandtree import _proto as pb
from sandtree._proto import rpc


@pytest.fixture
def context(tmp_path):
    write(tmp_path, {"secret": "no", "context/Dockerfile": "FROM scratch\n", "context/folder/file": "0123456789"})
    (tmp_path / "context/up").symlink_to("..")
    (tmp_path / "context/link").symlink_to(tmp_path / "secret")
    os.mkfifo(tmp_path / "context/pipe")
    return tmp_path / "context"


@pytest.fixture
def specs(stand_in):
    """Those that the daemon has got."""
    specs = []

    def build(requests, context):
        specs.append(next(requests).spec)
        yield pb.BuildTemplateResponse(template={"name": "built"})

    stand_in.serve(rpc.BUILD_TEMPLATE, build, "stream_stream")
    return specs


def reading(path, offset=0, length=1):
    return pb.ReadSource(ranges=[{"path": path, "offset": offset, "length": length}])


def test_a_listing_describes_links_and_does_not_follow_them(context):
    (context / "folder/file").chmod(0o640)
    replies = list(_source.answer(str(context), pb.ListSource(paths=["", "folder"])))
    entries = {entry.path: entry for reply in replies for entry in reply.entries}
    kinds = {path: pb.FileKind.Name(entry.kind).removeprefix("FILE_KIND_") for path, entry in entries.items()}
    files = {"Dockerfile": "FILE", "folder/file": "FILE"}
    assert kinds == files | {"folder": "FOLDER", "up": "LINK", "link": "LINK", "pipe": "OTHER"}
    assert (entries["up"].link_target, entries["folder/file"].size, entries["folder/file"].mode) == ("..", 10, 0o640)
    assert [reply.last for reply in replies] == [False] * (len(replies) - 1) + [True]


@pytest.mark.parametrize(
    "path", ["../secret", "folder/../../secret", "{root}/secret", "link", "up", "up/secret", "pipe", "a\0b", "missing"]
)
def test_nothing_outside_the_source_is_read_or_listed(context, path):
    path = path.format(root=context.parent)
    for question in (reading(path), pb.ListSource(paths=[path])):
        [reply] = _source.answer(str(context), question)
        assert reply.last and reply.error.startswith("can't read") and not reply.data and not reply.entries


def test_a_registrys_image_gives_the_daemon_no_files_and_an_archive_only_itself(context):
    assert [reply.error for reply in _source.answer(None, reading("secret"))] == ["the build has no source"]
    archive = str(context / "folder/file")
    assert [entry.size for entry in next(_source.answer(archive, pb.ListSource(paths=[""]))).entries] == [10]
    assert next(_source.answer(archive, reading("", 2, 3))).data == b"234"
    assert "Not a directory" in next(_source.answer(archive, reading("file"))).error


def test_large_answers_come_in_pieces_and_a_short_file_is_an_error(tmp_path):
    data = os.urandom(2 * _data.CHUNK_BYTES + 5)
    write(tmp_path, {f"many/{number}": "" for number in range(250)}).joinpath("large").write_bytes(data)
    pieces = [reply.data for reply in _source.answer(str(tmp_path), reading("large", 1, len(data) - 1))]
    assert b"".join(pieces) == data[1:] and max(map(len, pieces)) == _data.CHUNK_BYTES
    counts = [len(reply.entries) for reply in _source.answer(str(tmp_path), pb.ListSource(paths=["many"]))]
    assert sum(counts) == 250 > max(counts)
    assert "shorter" in list(_source.answer(str(tmp_path), reading("large", 1, len(data))))[-1].error


@pytest.mark.parametrize("blocking", [True, False])
def test_a_build_answers_questions_and_tells_of_progress(stand_in, context, blocking):
    def build(requests, _):
        assert next(requests).spec.dockerfile == b"FROM scratch\n"
        yield pb.BuildTemplateResponse(read=reading("folder/file", 4, 2))
        yield pb.BuildTemplateResponse(progress={"step": "Copying", "output": next(requests).reply.data})
        assert next(requests).reply.last
        yield pb.BuildTemplateResponse(template={"name": "built", "cached": True})

    stand_in.serve(rpc.BUILD_TEMPLATE, build, "stream_stream")
    seen, client = [], (Client if blocking else AsyncClient)(stand_in.url, "t")
    built = client.build_template(dockerfile=context / "Dockerfile", on_progress=seen.append)
    assert (built if blocking else asyncio.run(built)).cached
    assert [(news.step, news.output) for news in seen] == [("Copying", b"45")]


async def test_cancelling_a_build_hangs_up(stand_in):
    started, ended = asyncio.Event(), threading.Event()

    def build(requests, context):
        context.add_callback(ended.set)
        yield pb.BuildTemplateResponse(progress={"step": "Fetching"})
        ended.wait(60)

    stand_in.serve(rpc.BUILD_TEMPLATE, build, "stream_stream")
    client = AsyncClient(stand_in.url, "t")
    task = asyncio.create_task(client.build_template(image="a", on_progress=lambda _: started.set()))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert ended.wait(30)


def test_a_build_that_gives_no_template_raises(stand_in):
    def build(requests, context):
        if next(requests).spec.image == "broken":
            refuse(context, "BUILD_FAILED", "FAILED_PRECONDITION")
        yield from ()

    stand_in.serve(rpc.BUILD_TEMPLATE, build, "stream_stream")
    for image, error in (("broken", BuildFailedError), ("silent", ProtocolError)):
        with pytest.raises(error):
            Client(stand_in.url, "t").create(image=image)


def test_a_dockerfile_brings_its_own_ignore_file_even_from_outside_the_context(stand_in, specs, context):
    files = {
        "plain": "",
        "web.Dockerfile": "",
        "web.Dockerfile.dockerignore": ".env",
        "all": "",
        "all.dockerignore": "",
    }
    write(context.parent, files)
    for name in ("plain", "web.Dockerfile", "all"):
        Client(stand_in.url, "t").build_template(dockerfile=context.parent / name, context=context)
    assert [spec.ignore_rules if spec.HasField("ignore_rules") else None for spec in specs] == [None, b".env", b""]


def test_a_reference_names_a_registry_or_a_path_with_a_tag(stand_in, specs, tmp_path):
    write(tmp_path, {"plain": "", "with:colon": ""})
    client = Client(stand_in.url, "t")
    for image in ("localhost:5000/a:b", f"oci:{tmp_path}/plain:a:b", f"docker-archive:{tmp_path}/with:colon"):
        client.build_template(image=image)
    sources = [(kind := spec.WhichOneof("source"), getattr(spec, kind)) for spec in specs]
    assert sources == [("image", "localhost:5000/a:b"), ("local_image", "a:b"), ("local_image", "")]
    with pytest.raises(FileNotFoundError, match="missing"):
        client.build_template(image=f"oci:{tmp_path}/missing")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "give one of"),
        ({"image": "a", "dockerfile": "b"}, "give one of"),
        ({"image": "a", "target": "b"}, "target is only for a Dockerfile"),
        ({"snapshot": "a"}, "needs a name"),
        ({"name": "a", "snapshot": "b", "entrypoint": True}, "no entrypoint"),
        ({"image": "a", "logins": {"a.test": "user:password"}}, "must be a pair"),
    ],
)
def test_options_that_make_no_sense_are_refused_before_any_call(stand_in, specs, options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        Client(stand_in.url, "t").build_template(**options)
    assert specs == []


def test_a_document_stops_one_byte_past_its_limit(tmp_path):
    (tmp_path / "file").write_bytes(bytes(_data.MAX_DOCUMENT_BYTES))
    assert len(_data.read_document(tmp_path / "file")) == 1 << 20
    (tmp_path / "file").write_bytes(bytes(_data.MAX_DOCUMENT_BYTES + 1))
    with pytest.raises(InvalidArgumentError, match="larger than 1 MiB"):
        _data.read_document(tmp_path / "file")


def test_logins_come_only_from_a_file_that_is_named(tmp_path, monkeypatch):
    auths = {"a.test": {"auth": base64.b64encode(b"me:p:w").decode()}, "b.test": {"username": "u", "password": "v"}}
    files = {".docker/config.json": "\ufeff" + json.dumps({"auths": auths | {"c.test": {}}})}
    write(tmp_path, files | {"helper": '{"credsStore": "pass"}', "cut": "{"})
    monkeypatch.setenv("HOME", str(tmp_path))
    assert _logins.find(None) == {}
    monkeypatch.setenv("SANDTREE_REGISTRY_AUTH", str(tmp_path / ".docker/config.json"))
    found = {host: (login.username, login.password) for host, login in _logins.find(None).items()}
    assert found == {"a.test": ("me", "p:w"), "b.test": ("u", "v")}
    for name, cause in (("helper", "credential helpers are not asked"), ("cut", "is not JSON")):
        with pytest.raises(InvalidArgumentError, match=cause):
            _logins.find(tmp_path / name)

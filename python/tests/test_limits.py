"""Each of the SDK's own limits, at its edge and just past it. The large ones are made small. No daemon is needed."""

import inspect

import pytest
from support import END, entry

from sandtree import Client, Files, InvalidArgumentError, RefusedError, TooLargeError, _data, _unpack, _wire
from sandtree import _proto as pb
from sandtree._proto import rpc
from sandtree._sync import client as client_module
from sandtree._sync import connection


def test_a_download_stops_one_byte_past_its_limit(stand_in):
    stand_in.serve(rpc.READ_FILE, lambda *_: iter([pb.ReadFileResponse(data=b"ab")] * 2), "unary_stream")
    files = Client(stand_in.url, "t").sandbox("sb-1").files
    assert files.read("file", limit=4) == b"".join(files.stream("file", limit=4)) == b"abab"
    with pytest.raises(TooLargeError):
        files.read("file", limit=3)
    with pytest.raises(TooLargeError):
        list(files.stream("file", limit=3))
    defaults = [inspect.signature(call).parameters["limit"].default for call in (Files.read, Files.stream)]
    assert defaults == [_data.MAX_READ_BYTES, _data.MAX_DOWNLOAD_BYTES]


def test_a_listing_stops_one_item_past_its_limit(stand_in, monkeypatch):
    def pages(request, context):
        return pb.ListSecretsResponse(secrets=[{}, {}], next_page_token="" if request.page_token else "more")

    stand_in.serve(rpc.LIST_SECRETS, pages)
    client = Client(stand_in.url, "t")
    monkeypatch.setattr(connection, "MAX_LIST_ITEMS", 4)
    assert len(client.secrets()) == 4
    monkeypatch.setattr(connection, "MAX_LIST_ITEMS", 3)
    with pytest.raises(TooLargeError):
        client.secrets()


@pytest.mark.parametrize("limit", ["MAX_LIST_ITEMS", "_MAX_DIFF_BYTES"])
def test_a_diff_stops_just_past_its_count_or_its_size(limit, stand_in, monkeypatch):
    message = pb.DiffSnapshotsResponse(processes=[{"pid": 1}, {"pid": 2}])
    stand_in.serve(rpc.DIFF_SNAPSHOTS, lambda *_: iter([message]), "unary_stream")
    client, edge = Client(stand_in.url, "t"), 2 if limit == "MAX_LIST_ITEMS" else message.ByteSize()
    monkeypatch.setattr(client_module, limit, edge)
    assert len(client.diff("a", "b").processes) == 2
    monkeypatch.setattr(client_module, limit, edge - 1)
    with pytest.raises(TooLargeError):
        client.diff("a", "b")


@pytest.mark.parametrize(
    ("limit", "edge"),
    [("MAX_ENTRIES", 2), ("MAX_PATH_BYTES", 200), ("MAX_NAMES_BYTES", 201), ("MAX_HEADER_BYTES", 512 + 201)],
)
def test_an_archive_stops_just_past_each_limit(limit, edge, tmp_path, monkeypatch):
    archive = [entry("a"), entry("b" * 200), END]
    monkeypatch.setattr(_unpack, limit, edge)
    _unpack.unpack(archive, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    monkeypatch.setattr(_unpack, limit, edge - 1)
    with pytest.raises(RefusedError):
        _unpack.unpack(archive, tmp_path)


def test_a_duration_stops_one_second_past_its_limit():
    assert _wire.duration(10**9).seconds == 10**9
    with pytest.raises(InvalidArgumentError):
        _wire.duration(10**9 + 1)

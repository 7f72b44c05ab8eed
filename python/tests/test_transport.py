"""TLS, tenants, request rates and broken streams, against a stand-in. No daemon is needed."""

import asyncio
import ipaddress
import json
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import islice

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from stand_in import StandIn, refuse

import sandtree
from sandtree import AsyncClient, Client, EventKind, InvalidArgumentError, UnreachableError
from sandtree import _proto as pb
from sandtree._proto import rpc

PEM = serialization.Encoding.PEM


def certificate(address: str) -> tuple[bytes, bytes]:
    """A key, and its self-signed certificate."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    signed = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    private = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, signed.public_bytes(PEM)


def say_who(request, context):
    headers = dict(context.invocation_metadata())
    return pb.GetCallerResponse(tenant=headers.get("sandtree-tenant"), subject=headers["authorization"])


@pytest.fixture
def secure(request, tmp_path):
    pair = certificate(getattr(request, "param", "127.0.0.1"))
    (tmp_path / "ca.pem").write_bytes(pair[1])
    (tmp_path / "other.pem").write_bytes(certificate("127.0.0.1")[1])
    with closing(StandIn(grpc.ssl_server_credentials([pair]))) as server:
        server.serve(rpc.GET_CALLER, say_who)
        yield server


async def test_the_ca_file_is_the_arguments_then_the_environments_then_the_homes(secure, tmp_path, monkeypatch):
    right, wrong = str(tmp_path / "ca.pem"), str(tmp_path / "other.pem")
    (tmp_path / "client.json").write_text(json.dumps({"url": secure.url, "token": "t", "ca_file": right}))
    monkeypatch.setenv("SANDTREE_HOME", str(tmp_path))
    assert Client().caller().subject == "Bearer t"
    monkeypatch.setenv("SANDTREE_CA_FILE", wrong)
    with pytest.raises(UnreachableError, match="not trusted") as caught:
        Client().caller()
    assert not caught.value.sent
    async with AsyncClient(ca_file=right) as client:
        assert (await client.caller()).subject == "Bearer t"


def test_the_homes_ca_file_counts_only_for_the_homes_address(secure, tmp_path, monkeypatch):
    saved = {"url": "https://127.0.0.1:1", "token": "t", "ca_file": str(tmp_path / "ca.pem")}
    (tmp_path / "client.json").write_text(json.dumps(saved))
    monkeypatch.setenv("SANDTREE_HOME", str(tmp_path))
    with pytest.raises(UnreachableError, match="not trusted"):
        Client(secure.url, "t").caller()


def test_the_systems_roots_count_only_without_a_ca_file(secure, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert Client(secure.url, "t").caller().subject == "Bearer t"
    with pytest.raises(UnreachableError, match="not trusted"):
        Client(secure.url, "t", ca_file=tmp_path / "other.pem").caller()
    (tmp_path / "empty").touch()
    for name, problem in (("empty", "no certificate"), ("missing", "can't read")):
        with pytest.raises(InvalidArgumentError, match=problem):
            Client(secure.url, "t", ca_file=tmp_path / name)


@pytest.mark.parametrize("secure", ["127.0.0.2"], indirect=True)
def test_a_certificate_for_another_host_is_refused(secure, tmp_path):
    with pytest.raises(UnreachableError, match="must name that host"):
        Client(secure.url, "t", ca_file=tmp_path / "ca.pem").caller()


def test_no_token_goes_beyond_loopback_in_clear_text_unless_told(monkeypatch):
    # A client connects at its first call, and these make none.
    for host in ("localhost", "127.9.9.9", "[::1]"):
        assert Client(f"http://{host}:1", "t").url
    for host in ("daemon.invalid", "127.0.0.1.invalid", "localhost.invalid", "192.0.2.1", "[2001:db8::1]"):
        with pytest.raises(InvalidArgumentError, match="clear text"):
            Client(f"http://{host}:1", "t")
        assert Client(f"http://{host}:1", "t", allow_cleartext=True).url and Client(f"https://{host}", "t").url
    monkeypatch.setenv("SANDTREE_ALLOW_CLEARTEXT", "1")
    assert Client("http://daemon.invalid", "t").url
    with pytest.raises(InvalidArgumentError, match="clear text"):
        Client("http://daemon.invalid", "t", allow_cleartext=False)


def test_a_tenant_is_named_in_a_header(stand_in, monkeypatch):
    stand_in.serve(rpc.GET_CALLER, say_who)
    client = Client(stand_in.url, "t")
    assert (client.as_tenant("acme").caller().tenant, client.caller().tenant) == ("acme", "")
    monkeypatch.setenv("SANDTREE_TENANT", "usual")
    assert [Client(stand_in.url, "t", tenant=name).caller().tenant for name in (None, "own")] == ["usual", "own"]
    for bad in ("", "a\nb"):
        with pytest.raises(InvalidArgumentError, match="no tenant's name"):
            client.as_tenant(bad)


def limited(times, answer, retry_after=0.001):
    left = iter(range(times))

    def handler(request, context):
        if next(left, None) is not None:
            refuse(context, "RATE_LIMITED", "RESOURCE_EXHAUSTED", retry_after)
        return answer(context)

    return handler


async def test_the_rate_is_waited_out_even_by_calls_that_may_not_run_twice(stand_in):
    stand_in.serve(rpc.CREATE_TOKEN, limited(2, lambda _: pb.CreateTokenResponse(secret="hidden")))
    stand_in.serve(rpc.READ_FILE, limited(2, lambda _: iter([pb.ReadFileResponse(data=b"x")])), "unary_stream")
    made = Client(stand_in.url, "t").create_token()
    assert made.secret == "hidden" and "hidden" not in repr(made)
    async with AsyncClient(stand_in.url, "t") as client:
        assert [piece async for piece in client.sandbox("sb-1").files.stream("file")] == [b"x"]


def test_a_wait_that_is_too_long_is_not_begun(stand_in):
    stand_in.serve(rpc.GET_CALLER, limited(1, lambda _: pb.GetCallerResponse(), retry_after=3600))
    with pytest.raises(sandtree.RateLimitedError) as caught:
        Client(stand_in.url, "t").caller()
    assert caught.value.retry_after == 3600


def test_a_delete_that_was_rate_limited_has_deleted_nothing(stand_in):
    stand_in.serve(rpc.DELETE_SECRET, limited(1, lambda context: refuse(context, "SECRET_NOT_FOUND", "NOT_FOUND")))
    with pytest.raises(sandtree.NotFoundError):
        Client(stand_in.url, "t").delete_secret("key")


async def test_a_create_that_is_cancelled_in_the_queue_does_not_queue_again(stand_in):
    waits, queued = [], threading.Event()

    def full(request, context):
        waits.append(request.max_wait.seconds if request.HasField("max_wait") else None)
        if request.max_wait.seconds:
            gone = threading.Event()
            context.add_callback(gone.set)
            queued.set()
            gone.wait()
        refuse(context, "HOST_FULL", "RESOURCE_EXHAUSTED")

    stand_in.serve(rpc.CREATE_SANDBOX, full)
    async with AsyncClient(stand_in.url, "t") as client:
        task = asyncio.create_task(client.create(max_wait=600))
        assert await asyncio.to_thread(queued.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        with pytest.raises(InvalidArgumentError, match="has to end"):
            await client.create(max_wait=float("inf"))
    assert waits == [600, 0]


def test_events_carry_on_from_their_cursor_and_say_where_some_were_missed(stand_in):
    def watch(request, context):
        if request.cursor == "":
            yield pb.WatchEventsResponse(cursor="0")
            yield pb.WatchEventsResponse(cursor="2", events=[pb.Event(target="a"), pb.Event(target="b")])
            refuse(context, "SHUTTING_DOWN", "UNAVAILABLE")
        yield pb.WatchEventsResponse(cursor="9", missed=True, events=[pb.Event(target=f"after {request.cursor}")])

    stand_in.serve(rpc.WATCH_EVENTS, watch, "unary_stream")
    with Client(stand_in.url, "t").events() as events:
        seen = list(islice(events, 4))
    assert [(one.target, one.cursor) for one in seen] == [("a", "0"), ("b", "2"), ("", "2"), ("after 2", "9")]
    assert seen[2].kind is EventKind.MISSED


def test_the_audit_log_is_read_past_empty_pages_and_up_to_a_limit(stand_in):
    def pages(request, context):
        number = int(request.page_token or 0)
        entries = [pb.AuditEntry(action=action) for action in ("ab", "", "cd")[number]]
        following = str(number + 1) if number < 2 else ""
        return pb.ListAuditEntriesResponse(entries=entries, next_page_token=following, pushed_out_entries=7)

    stand_in.serve(rpc.LIST_AUDIT_ENTRIES, pages)
    client = Client(stand_in.url, "t")
    log = client.audit()
    assert ([entry.action for entry in log], log.pushed_out_entries) == (list("abcd"), 7)
    assert [len(client.audit(limit=limit)) for limit in (1, 3, 9)] == [1, 3, 4]
    for bad in ({"kinds": "call"}, {"kinds": ["nonsense"]}, {"limit": 0}):
        with pytest.raises(InvalidArgumentError):
            client.audit(**bad)

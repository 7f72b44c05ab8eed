"""The client's half of tunnels, against a stand-in whose ports misbehave on cue. No daemon is needed."""

import asyncio
import queue
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from stand_in import refuse

import sandtree
from sandtree import AsyncClient, Client, _bridges
from sandtree import _proto as pb
from sandtree._proto import rpc

ECHO, CLOSED, ROLLED_BACK = 1, 2, 3
DATA = random.Random(1).randbytes(5 << 20)


@pytest.fixture
def endings(stand_in):
    """How the client ended each tunnel that echoes, and how many bytes it had sent."""
    endings = queue.Queue()

    def tunnel(requests, context):
        port = next(requests).open.port
        if port == CLOSED:
            refuse(context, "PORT_CLOSED", "FAILED_PRECONDITION")
        yield pb.TunnelResponse(opened={})
        how, size = "reset", 0
        try:
            for request in requests:
                if port == ROLLED_BACK:
                    refuse(context, "EPOCH_ENDED", "ABORTED")
                if request.HasField("close"):
                    how = "closed"
                    yield pb.TunnelResponse(closed={})
                    return
                size += len(request.data)
                yield pb.TunnelResponse(data=request.data)
        finally:
            endings.put((how, size))

    stand_in.serve(rpc.TUNNEL, tunnel, "stream_stream")
    stand_in.serve(rpc.GET_SANDBOX, lambda request, context: pb.GetSandboxResponse())
    yield endings
    assert [thread for thread in threading.enumerate() if thread.name == "sandtree-ports"] == []


@pytest.fixture
def far(stand_in, endings):
    return Client(stand_in.url, "t").sandbox("sb-1")


def echoed(address, data):
    with socket.create_connection(address, 60) as local, ThreadPoolExecutor() as pool:
        reading = pool.submit(local.makefile("rb").read)
        local.sendall(data)
        local.shutdown(socket.SHUT_WR)
        return reading.result()


def test_a_tunnel_carries_both_ways_at_once_and_closes_one_way_at_a_time(far, endings):
    with far.tunnel(ECHO) as tunnel, ThreadPoolExecutor() as pool:
        with pytest.raises(TimeoutError):
            tunnel.read(timeout=0.01)
        reading = pool.submit(lambda: b"".join(iter(tunnel.read, b"")))
        tunnel.write(DATA)
        tunnel.close_write()
        assert reading.result() == DATA
        with pytest.raises(sandtree.ConnectionLostError):
            tunnel.write("more")
    assert endings.get(timeout=60) == ("closed", len(DATA))


async def test_a_block_closes_its_tunnel_and_resets_it_if_it_raises(stand_in, endings):
    box = AsyncClient(stand_in.url, "t").sandbox("sb-1")
    async with box.tunnel(ECHO) as tunnel:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(tunnel.read(), 0.01)
        await tunnel.write("hi")
        assert await tunnel.read() == b"hi"
    assert endings.get(timeout=60) == ("closed", 2)
    with pytest.raises(ZeroDivisionError):
        async with box.tunnel(ECHO):
            raise ZeroDivisionError
    assert endings.get(timeout=60) == ("reset", 0)


def test_a_tunnel_that_fails_says_why(far):
    with pytest.raises(ConnectionRefusedError), far.tunnel(CLOSED):
        pass
    with pytest.raises(sandtree.InvalidArgumentError, match="no port"), far.tunnel(65_536):
        pass
    with far.tunnel(ROLLED_BACK) as tunnel:
        with pytest.raises(sandtree.EpochEndedError):
            tunnel.write(DATA * 10)
        with pytest.raises(sandtree.EpochEndedError):
            tunnel.read()


async def test_a_forward_serves_many_at_once_while_the_event_loop_is_blocked(stand_in, endings):
    async with AsyncClient(stand_in.url, "t").sandbox("sb-1").forward(ECHO) as local:
        address, sent = (local.host, local.port), [DATA[start:] for start in range(4)]
        idle = socket.create_connection(address, 60)
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(echoed, [address] * 4, sent)) == sent
    with idle, pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    assert sorted(endings.get(timeout=60)[0] for _ in range(5)) == ["closed"] * 4 + ["reset"]


@pytest.mark.parametrize(("port", "cause"), [(CLOSED, "PORT_CLOSED"), (ROLLED_BACK, "EPOCH_ENDED")])
def test_a_forwarded_connection_that_fails_is_reset(far, port, cause):
    errors = queue.Queue()
    with far.forward(port, on_error=errors.put) as local:
        with pytest.raises(ConnectionError), socket.create_connection((local.host, local.port), 60) as near:
            near.sendall(b"x")
            near.recv(1)
        assert errors.get(timeout=60).reason == cause


def test_a_connection_past_the_limit_is_reset(far, monkeypatch):
    monkeypatch.setattr(_bridges, "MAX_CONNECTIONS", 1)
    errors = queue.Queue()
    with far.forward(ECHO, on_error=errors.put) as local, socket.create_connection((local.host, local.port)) as first:
        with pytest.raises(ConnectionError), socket.create_connection((local.host, local.port), 60) as second:
            second.recv(1)
        assert isinstance(errors.get(timeout=60), sandtree.LimitReachedError)
        first.sendall(b"x")
        assert first.recv(1) == b"x"


def test_a_reverse_port_is_opened_again_after_a_restart_and_its_loss_is_raised(stand_in, far):
    steps, errors, served = iter(["restart", "taken", "revoked"]), queue.Queue(), threading.Event()

    def listen(request, context):
        if (step := next(steps)) == "taken":
            refuse(context, "PORT_TAKEN", "ALREADY_EXISTS")
        yield pb.OpenReversePortResponse(listening={})
        if step == "restart":
            refuse(context, "SHUTTING_DOWN", "UNAVAILABLE")
        yield pb.OpenReversePortResponse(connection_id="c")
        served.wait(60)
        refuse(context, "UNAUTHENTICATED", "UNAUTHENTICATED")

    stand_in.serve(rpc.OPEN_REVERSE_PORT, listen, "unary_stream")
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(sandtree.AuthenticationError):
        server.settimeout(60)
        with far.reverse(80, local_port=server.getsockname()[1], on_error=errors.put), server.accept()[0] as near:
            near.sendall(b"x")
            assert near.recv(1) == b"x"
            served.set()
            assert isinstance(errors.get(timeout=60), sandtree.AuthenticationError)

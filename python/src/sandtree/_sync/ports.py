# Generated from _async/ports.py by scripts/python-generate.sh. Do not edit.
"""A sandbox's calls on its TCP ports. None of them uses its network, so they work under every policy."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sandtree import _bridges
from sandtree import _proto as pb
from sandtree._proto import rpc
from sandtree._tunnel import Link
from sandtree._wire import decode, duration, port_number
from sandtree.errors import ConnectionLostError, InvalidArgumentError
from sandtree.types import Forward, ListeningPort, Preview

from . import runtime
from .connection import Connection


class Tunnel:
    """One TCP connection to a port in a sandbox. One reader and one writer can use it at once."""

    def __init__(self, bridge: _bridges.Single) -> None:
        self._bridge = bridge

    def read(self, size: int = 65_536, *, timeout: float | None = None) -> bytes:
        """Up to `size` bytes as soon as there are any, and none once the server has ended its side.

        After `timeout` seconds it raises TimeoutError, and can be called again.
        """
        if size < 1:
            raise InvalidArgumentError(f"can't read {size} bytes")
        try:
            data = runtime.receive(self._bridge.near, size, timeout)
        except ConnectionError:
            data = b""
        if not data and self._bridge.failure is not None:
            raise self._bridge.failure
        return data

    def write(self, data: runtime.Source) -> None:
        """Answers once the data is on its way, as a socket does."""
        for chunk in runtime.chunks(data):
            try:
                runtime.send(self._bridge.near, chunk)
            except ConnectionError:
                raise self._bridge.failure or ConnectionLostError("the tunnel is closed for writing") from None

    def close_write(self) -> None:
        """Tells the server that no more comes. Reading goes on."""
        self._bridge.close_write()


class PortCalls:
    _connection: Connection
    id: str

    def ports(self) -> list[ListeningPort]:
        """The TCP ports that the guest listens on, in order."""
        response = self._connection.call(rpc.LIST_PORTS, pb.ListPortsRequest(sandbox_id=self.id))
        return [decode(ListeningPort, port) for port in response.ports]

    def preview(self, port: int, *, lifetime: float | None = None) -> Preview:
        """A signed URL with which anybody can reach a port over HTTP and WebSockets, for an hour by default."""
        if lifetime is not None and not 0 < lifetime < math.inf:
            raise InvalidArgumentError(f"a preview has to expire, so its lifetime can't be {lifetime}")
        request = pb.CreatePreviewUrlRequest(sandbox_id=self.id, port=port_number(port), lifetime=duration(lifetime))
        return decode(Preview, self._connection.call(rpc.CREATE_PREVIEW_URL, request))

    @contextmanager
    def tunnel(self, port: int) -> Iterator[Tunnel]:
        """Connects to the server on a port, whichever of the guest's addresses it is bound to.

        The connection survives a snapshot and a pause. A rollback ends it with EpochEndedError.
        """
        bridge = _bridges.Single(self._link(), port_number(port))
        with _running(bridge):
            yield Tunnel(bridge)
            runtime.blocking(bridge.linger)

    @contextmanager
    def forward(
        self,
        port: int,
        *,
        local_port: int = 0,
        local_host: str = "127.0.0.1",
        on_error: Callable[[Exception], object] | None = None,
    ) -> Iterator[Forward]:
        """Listens on this machine, on any free port by default, and carries each connection to the guest's `port`.

        It lasts through rollbacks. A connection that fails is reset, and `on_error` gets the cause, on another thread.
        """
        local = (local_host, port_number(local_port, lowest=0))
        bridge = _bridges.Forwarder(self._link(), port_number(port), local, on_error)
        with _running(bridge):
            yield Forward(host=bridge.address[0], port=bridge.address[1])

    @contextmanager
    def reverse(
        self,
        port: int,
        *,
        local_port: int | None = None,
        local_host: str = "127.0.0.1",
        on_error: Callable[[Exception], object] | None = None,
    ) -> Iterator[None]:
        """Listens on `port` of the guest's loopback, and carries each connection to a server that this machine reaches.

        That is on the same port by default. Forks don't inherit it. Otherwise it is as `forward`, but if the port
        itself is lost, the end of the block raises the cause.
        """
        local = (local_host, port_number(port if local_port is None else local_port))
        bridge = _bridges.Reverser(self._link(), port_number(port), local, on_error)
        with _running(bridge):
            yield
        if bridge.failure is not None:
            raise bridge.failure

    def _link(self) -> Link:
        return Link(self._connection.endpoint, self._connection.retry_for, self._connection.answered, self.id)


@contextmanager
def _running(bridge: _bridges.Bridge) -> Iterator[None]:
    try:
        runtime.blocking(bridge.start)
        yield
    finally:
        runtime.finish(lambda: runtime.blocking(bridge.close))

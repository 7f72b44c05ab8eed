"""One TCP connection between a local socket and the call Tunnel."""

import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from sandtree import _proto as pb
from sandtree._config import Endpoint
from sandtree._proto import rpc
from sandtree._sync.connection import Connection
from sandtree.errors import ConnectionLostError, ProtocolError

_PIECE_BYTES = 256 << 10


class Link:
    """A blocking connection for one sandbox's tunnels alone, and all that waits on it, which `close` wakes."""

    def __init__(self, endpoint: Endpoint, retry_for: float, answered: bool, sandbox_id: str) -> None:
        self.connection = Connection(endpoint, retry_for)
        self.connection.answered = answered
        self.sandbox_id = sandbox_id
        self.closed = False
        self._wakers: dict[object, Callable[[], object]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def waking(self, wake: Callable[[], object]) -> Iterator[None]:
        """Calls `wake` if the link is closed before the block ends."""
        key = object()
        with self._lock:
            self._wakers[key] = wake
            if self.closed:
                wake()
        try:
            yield
        finally:
            with self._lock:
                del self._wakers[key]

    def call(self, start: Callable[[], Any], stack: ExitStack) -> Any:
        """Starts a streaming call, which is cancelled with the stack or the link."""
        with self._lock:
            # The transport would connect again.
            if self.closed:
                raise ConnectionLostError("the tunnel's block has ended")
            call = start()
        stack.callback(call.cancel)
        stack.enter_context(self.waking(call.cancel))
        return call

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self.connection.retry_for = 0
            # In order, so that a call is cancelled before its socket's end could pass for the client's.
            for wake in self._wakers.values():
                wake()
        self.connection.transport.close()


class Pipe:
    """One call. It is opened first, and is then given its socket."""

    def __init__(self, link: Link, target: pb.TunnelRequest.Open, stack: ExitStack) -> None:
        self._link = link
        self._socket: socket.socket | None = None
        self._decided = threading.Event()
        self._reading = threading.Lock()
        self._local_failure: OSError | None = None
        transport = link.connection.transport
        stack.callback(self._decided.set)
        self._call = link.call(lambda: transport.start_duplex(rpc.TUNNEL, self._requests(target)), stack)
        self._responses: Iterator[pb.TunnelResponse] = transport.messages(self._call)
        first = next(self._responses, None)
        if first is None or not first.HasField("opened"):
            raise ProtocolError("the daemon didn't say that the tunnel was open")

    def carry(self, local: socket.socket) -> None:
        """Returns when both sides have closed. If it raises, the guest's side is reset, and `local` is the caller's."""
        self._socket = local
        self._decided.set()
        try:
            with self._link.waking(lambda: shut(local, socket.SHUT_RDWR)):
                for response in self._responses:
                    if response.HasField("closed"):
                        shut(local, socket.SHUT_WR)
                    else:
                        local.sendall(response.data)
        except Exception as error:
            raise self._local_failure or error from None
        finally:
            self._call.cancel()
            self._socket = None

    def release(self, local: socket.socket) -> None:
        """Waits until grpcio's thread has let go of the socket, whose number could otherwise be another's by then."""
        shut(local, socket.SHUT_RD)
        with self._reading:
            pass

    def _requests(self, target: pb.TunnelRequest.Open) -> Iterator[pb.TunnelRequest]:
        """grpcio reads this on a thread of its own, and only as fast as the daemon takes it."""
        yield pb.TunnelRequest(open=target)
        self._decided.wait()
        while True:
            with self._reading:
                if (local := self._socket) is None:
                    return
                try:
                    data = local.recv(_PIECE_BYTES)
                except OSError as error:
                    self._local_failure = error
                    self._call.cancel()
                    return
            if not data:
                yield pb.TunnelRequest(close=pb.TunnelRequest.Close())
                return
            yield pb.TunnelRequest(data=data)


def open_pipe(link: Link, target: pb.TunnelRequest.Open, stack: ExitStack) -> Pipe:
    """Waits for a daemon that is restarting, since no byte has been sent yet."""

    def attempt() -> Pipe:
        with ExitStack() as trial:
            pipe = Pipe(link, target, trial)
            stack.push(trial.pop_all())
            return pipe

    return link.connection.repeat(attempt)


def shut(local: socket.socket, how: int) -> None:
    with suppress(OSError):
        local.shutdown(how)


def reset_on_close(local: socket.socket) -> None:
    """A stream that was cut must not look complete."""
    with suppress(OSError):
        local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

"""What stands behind `tunnel`, `forward` and `reverse`.

Both clients use threads for it, so that a blocking HTTP library can use a port from inside an event loop.
"""

import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial

from sandtree import _proto as pb
from sandtree._proto import rpc
from sandtree._tunnel import Link, Pipe, open_pipe, reset_on_close, shut
from sandtree.errors import (
    LimitReachedError,
    NotFoundError,
    PortTakenError,
    ProtocolError,
    SandtreeError,
)

MAX_CONNECTIONS = 256
_LINGER_SECONDS = 10
_CONNECT_SECONDS = 10
_RETRY_WAIT = 0.2

Address = tuple[str, int]
OnError = Callable[[Exception], object] | None


class Bridge:
    """`start` and `close` block, and `close` may be called while `start` still runs."""

    def __init__(self, link: Link, port: int) -> None:
        self.failure: Exception | None = None
        self._link = link
        self._port = port
        self._threads: set[threading.Thread] = set()
        self._lock = threading.Lock()

    def start(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self._link.close()
        while threads := self._running():
            threads[0].join()

    def _running(self) -> list[threading.Thread]:
        with self._lock:
            self._threads = {thread for thread in self._threads if thread.is_alive()}
            return list(self._threads)

    def _spawn(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, name="sandtree-ports", daemon=True)
        with self._lock:
            thread.start()
            self._threads.add(thread)

    def _to_port(self) -> pb.TunnelRequest.Open:
        return pb.TunnelRequest.Open(sandbox_id=self._link.sandbox_id, port=self._port)


class Single(Bridge):
    """One connection, whose near end is a socket that does not block."""

    def __init__(self, link: Link, port: int) -> None:
        super().__init__(link, port)
        self.near, self._far = socket.socketpair()
        self.near.setblocking(False)
        self._ended = threading.Event()

    def start(self) -> None:
        with ExitStack() as stack:
            pipe = open_pipe(self._link, self._to_port(), stack)
            self._spawn(partial(self._carry, pipe, stack.pop_all()))

    def close_write(self) -> None:
        shut(self.near, socket.SHUT_WR)

    def linger(self) -> None:
        """Closes as a socket does: what was written still goes, unless the server sends more or takes too long."""
        shut(self.near, socket.SHUT_RDWR)
        self._ended.wait(_LINGER_SECONDS)

    def close(self) -> None:
        super().close()
        self.near.close()
        self._far.close()

    def _carry(self, pipe: Pipe, stack: ExitStack) -> None:
        with stack:
            try:
                pipe.carry(self._far)
            except (SandtreeError, OSError) as error:
                # Before the socket ends, which is when a reader or a writer looks.
                self.failure = error
        shut(self._far, socket.SHUT_RDWR)
        pipe.release(self._far)
        self._ended.set()


class Many(Bridge):
    """A thread that waits for connections, and one for each of them."""

    def __init__(self, link: Link, port: int, local: Address, on_error: OnError) -> None:
        super().__init__(link, port)
        self._local = local
        self._on_error = on_error

    def _admit(self, target: pb.TunnelRequest.Open, accepted: socket.socket | None = None) -> None:
        # A guest decides how many connections a reverse port gets.
        if len(self._running()) <= MAX_CONNECTIONS:
            self._spawn(partial(self._serve, target, accepted))
            return
        if accepted is not None:
            with accepted:
                reset_on_close(accepted)
        self._report(LimitReachedError(f"port {self._port} has {MAX_CONNECTIONS} connections already"))

    def _serve(self, target: pb.TunnelRequest.Open, local: socket.socket | None) -> None:
        try:
            with ExitStack() as stack:
                pipe = open_pipe(self._link, target, stack)
                local = local or socket.create_connection(self._local, _CONNECT_SECONDS)
                local.settimeout(None)
                local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                stack.callback(pipe.release, local)
                pipe.carry(local)
        except (SandtreeError, OSError) as error:
            if local is not None:
                reset_on_close(local)
            self._report(error)
        finally:
            if local is not None:
                local.close()

    def _report(self, error: Exception) -> None:
        if self._on_error is not None and not self._link.closed:
            self._on_error(error)


class Forwarder(Many):
    address: Address

    def start(self) -> None:
        # So that a wrong id or token is an error here, and not a reset later.
        self._link.connection.call(rpc.GET_SANDBOX, pb.GetSandboxRequest(sandbox_id=self._link.sandbox_id))
        family = socket.AF_INET6 if ":" in self._local[0] else socket.AF_INET
        listener = socket.create_server(self._local, family=family, backlog=MAX_CONNECTIONS)
        listener.setblocking(False)
        self.address = listener.getsockname()[:2]
        self._spawn(partial(self._listen, listener))

    def _listen(self, listener: socket.socket) -> None:
        bell, ringer = socket.socketpair()
        with listener, bell, ringer, selectors.DefaultSelector() as selector, self._link.waking(ringer.close):
            selector.register(listener, selectors.EVENT_READ)
            selector.register(bell, selectors.EVENT_READ)
            while selector.select() and not self._link.closed:
                try:
                    accepted, _ = listener.accept()
                except (BlockingIOError, ConnectionError):
                    continue
                except OSError as error:
                    # Out of descriptors, which passes.
                    self._report(error)
                    time.sleep(_RETRY_WAIT)
                else:
                    self._admit(self._to_port(), accepted)


class Reverser(Many):
    def start(self) -> None:
        with ExitStack() as stack:
            announced = self._open(stack)
            self._spawn(partial(self._listen, announced, stack.pop_all()))

    def _open(self, stack: ExitStack) -> Iterator[pb.OpenReversePortResponse]:
        request = pb.OpenReversePortRequest(sandbox_id=self._link.sandbox_id, port=self._port)
        transport = self._link.connection.transport

        def attempt() -> Iterator[pb.OpenReversePortResponse]:
            stack.close()
            call = self._link.call(lambda: transport.start_stream(rpc.OPEN_REVERSE_PORT, request), stack)
            responses = transport.messages(call)
            first = next(responses, None)
            if first is None or not first.HasField("listening"):
                raise ProtocolError("the daemon didn't say that the port was open")
            return responses

        return self._link.connection.repeat(attempt)

    def _reopen(self, stack: ExitStack) -> Iterator[pb.OpenReversePortResponse]:
        began = time.monotonic()
        # The daemon may not have noticed yet that the last call is gone.
        while time.monotonic() - began < self._link.connection.retry_for:
            time.sleep(_RETRY_WAIT)
            with suppress(PortTakenError):
                return self._open(stack)
        return self._open(stack)

    def _listen(self, announced: Iterator[pb.OpenReversePortResponse], stack: ExitStack) -> None:
        with stack:
            try:
                while True:
                    self._take(announced)
                    announced = self._reopen(stack)
            except SandtreeError as error:
                # A block may destroy its sandbox.
                if not self._link.closed and not isinstance(error, NotFoundError):
                    self.failure = error
                self._report(error)

    def _take(self, announced: Iterator[pb.OpenReversePortResponse]) -> None:
        """Returns if the daemon has gone away."""
        try:
            for response in announced:
                if id := response.connection_id:
                    self._admit(pb.TunnelRequest.Open(sandbox_id=self._link.sandbox_id, connection_id=id))
        except SandtreeError as error:
            if error.code != "UNAVAILABLE":
                raise
        else:
            raise ProtocolError("the daemon closed the port with no reason")

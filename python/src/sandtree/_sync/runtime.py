"""How the blocking client waits. `_async/runtime.py` has the same names; the rest of this folder is generated."""

import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc

from sandtree import _data
from sandtree._config import Endpoint
from sandtree._status import from_rpc
from sandtree._wire import A, Q, Rpc

T = TypeVar("T")

Source = _data.Source
Lock = threading.Lock
sleep = time.sleep
chunks = _data.chunks
blocking_chunks = _data.chunks


def blocking(work: Callable[[], T]) -> T:
    return work()


def finish(work: Callable[[], object]) -> None:
    """Cleans up. A second Ctrl-C gives up on it."""
    work()


@contextmanager
def beside(work: Callable[[], None]) -> Iterator[None]:
    """Runs `work` while the block does. A thread can't be stopped, so `work` must soon end by itself."""
    threading.Thread(target=work, name="sandtree", daemon=True).start()
    yield


def receive(source: socket.socket, size: int, timeout: float | None) -> bytes:
    """From a socket that does not block."""
    if not _ready(source, selectors.EVENT_READ, timeout):
        raise TimeoutError(f"nothing came for {timeout} s")
    return source.recv(size)


def send(sink: socket.socket, data: bytes) -> None:
    left = memoryview(data)
    while left:
        try:
            left = left[sink.send(left) :]
        except BlockingIOError:
            _ready(sink, selectors.EVENT_WRITE, None)


def _ready(one: socket.socket, event: int, timeout: float | None) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(one, event)
        return bool(selector.select(timeout))


class Transport:
    """Single gRPC calls, with no retries. Connects at the first call, and again after `close`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._channel: grpc.Channel | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def unary(self, rpc: Rpc[Q, A], request: Q, timeout: float | None = None) -> A:
        try:
            response: A = self._method("unary_unary", rpc)(request, timeout, self._endpoint.metadata)
        except grpc.RpcError as error:
            raise from_rpc(error, self._endpoint.url) from None
        return response

    @contextmanager
    def stream(self, rpc: Rpc[Q, A], request: Q) -> Iterator[Iterator[A]]:
        call = self.start_stream(rpc, request)
        try:
            yield self.messages(call)
        finally:
            call.cancel()

    @contextmanager
    def duplex(self, rpc: Rpc[Q, A], requests: Iterable[Q]) -> Iterator[Iterator[A]]:
        """`requests` is read on another thread, and may block. It must end once the block has."""
        call = self.start_duplex(rpc, iter(requests))
        try:
            yield self.messages(call)
        finally:
            call.cancel()

    def download(self, rpc: Rpc[Q, A], request: Q, consume: Callable[[Iterator[A]], T]) -> T:
        """A stream whose reader blocks."""
        with self.stream(rpc, request) as messages:
            return consume(messages)

    def upload(self, rpc: Rpc[Q, A], requests: Iterable[Q]) -> A:
        """A stream whose writer blocks. If `requests` raises, the stream stops short and so does this."""
        call, outcome = self.start_upload(rpc, requests)
        try:
            return outcome()
        finally:
            call.cancel()

    def start_stream(self, rpc: Rpc[Q, A], request: Q) -> Any:
        return self._method("unary_stream", rpc)(request, metadata=self._endpoint.metadata)

    def start_duplex(self, rpc: Rpc[Q, A], requests: Iterator[Q]) -> Any:
        return self._method("stream_stream", rpc)(requests, metadata=self._endpoint.metadata)

    def messages(self, call: Any) -> Iterator[Any]:
        try:
            yield from call
        except grpc.RpcError as error:
            raise from_rpc(error, self._endpoint.url) from None

    def start_upload(self, rpc: Rpc[Q, A], requests: Iterable[Q]) -> tuple["grpc.Future[A]", Callable[[], A]]:
        failures: list[BaseException] = []

        def guarded() -> Iterator[Q]:
            # grpcio reads this on a thread of its own, and would only log the exception.
            try:
                yield from requests
            except GeneratorExit:
                raise
            except BaseException as failure:
                failures.append(failure)

        call: grpc.Future[A] = self._method("stream_unary", rpc).future(guarded(), metadata=self._endpoint.metadata)

        def outcome() -> A:
            try:
                return call.result()
            except grpc.RpcError as error:
                raise (failures[0] if failures else from_rpc(error, self._endpoint.url)) from None

        return call, outcome

    def _method(self, shape: str, rpc: Rpc[Q, A]) -> Any:
        with self._lock:
            if self._channel is None:
                target, tls, options = self._endpoint.target, self._endpoint.tls, self._endpoint.options
                self._channel = (
                    grpc.secure_channel(target, tls, options) if tls else grpc.insecure_channel(target, options)
                )
            return getattr(self._channel, shape)(rpc.path, rpc.request.SerializeToString, rpc.response.FromString)

"""How the asyncio client waits. `_sync/runtime.py` has the same names, so that the rest is written only once."""

import asyncio
import functools
import socket
import threading
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, ParamSpec, TypeVar

import grpc
import grpc.aio

from sandtree import _data
from sandtree._config import Endpoint
from sandtree._status import from_rpc
from sandtree._sync.runtime import Transport as BlockingTransport
from sandtree._wire import A, Q, Rpc

T = TypeVar("T")
C = TypeVar("C", bound=AbstractAsyncContextManager[Any])
P = ParamSpec("P")

FINISH_SECONDS = 120

Source = _data.Source | AsyncIterable[bytes]
Lock = asyncio.Lock
sleep = asyncio.sleep


async def chunks(source: Source) -> AsyncIterator[bytes]:
    if isinstance(source, AsyncIterable):
        async for piece in source:
            for chunk in _data.chunks(piece):
                yield chunk
    elif isinstance(source, _data.Whole):
        for chunk in _data.chunks(source):
            yield chunk
    else:
        pieces = _data.chunks(source)
        while chunk := await blocking(lambda: next(pieces, b"")):
            yield chunk


def blocking_chunks(source: Source) -> Iterator[bytes]:
    """Call it on the event loop, and read it on another thread."""
    if not isinstance(source, AsyncIterable):
        return _data.chunks(source)
    loop, pieces = asyncio.get_running_loop(), chunks(source)

    async def pull() -> bytes:
        return await anext(pieces, b"")

    return iter(lambda: asyncio.run_coroutine_threadsafe(pull(), loop).result(), b"")


def blocking(work: Callable[[], T]) -> "asyncio.Future[T]":
    """On a thread of its own, since long transfers would fill the loop's small pool."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="sandtree", daemon=True).start()
    return asyncio.wrap_future(outcome)


async def finish(work: Callable[[], Awaitable[object]]) -> None:
    """Cleans up, even in a task that is cancelled again and again, as anyio's are.

    A cancellation is put off until the work is done, or for FINISH_SECONDS, after which the work goes on alone.
    """
    loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work())
    _unfinished.add(task)
    task.add_done_callback(_forget)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        deadline = loop.time() + FINISH_SECONDS
        while not task.done() and loop.time() < deadline:
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task], timeout=deadline - loop.time())
        raise
    task.result()


# The loop holds its tasks only weakly.
_unfinished: set["asyncio.Future[object]"] = set()


def _forget(task: "asyncio.Future[object]") -> None:
    _unfinished.discard(task)
    if not task.cancelled():
        task.exception()


@asynccontextmanager
async def beside(work: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Runs `work` while the block does."""
    task = asyncio.create_task(work())
    try:
        yield
    finally:
        task.cancel()


async def receive(source: socket.socket, size: int, timeout: float | None) -> bytes:
    """It waits first and then reads, so that a cancellation loses no data."""
    loop = asyncio.get_running_loop()
    with suppress(BlockingIOError):
        return source.recv(size)
    ready = asyncio.Event()
    loop.add_reader(source, ready.set)
    try:
        await asyncio.wait_for(ready.wait(), timeout)
    except TimeoutError:
        raise TimeoutError(f"nothing came for {timeout} s") from None
    finally:
        loop.remove_reader(source)
    return source.recv(size)


async def send(sink: socket.socket, data: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(sink, data)


class Enterable(Coroutine[Any, Any, C]):
    """A coroutine whose result is a context manager, so that `async with` needs no `await`."""

    def __init__(self, coroutine: Coroutine[Any, Any, C]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, C]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> C:
        self._entered = await self._coroutine
        await self._entered.__aenter__()
        return self._entered

    async def __aexit__(self, *error: Any) -> None:
        await self._entered.__aexit__(*error)


def enterable(function: Callable[P, Coroutine[Any, Any, C]]) -> Callable[P, Enterable[C]]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Enterable[C]:
        return Enterable(function(*args, **kwargs))

    return wrapper


class Transport:
    """Single gRPC calls, with no retries.

    A grpc.aio channel belongs to one event loop, so there is one for each. Transfers read and write local files, so
    they run on threads, over a blocking channel.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._channels: dict[asyncio.AbstractEventLoop, grpc.aio.Channel] = {}
        self._blocking = BlockingTransport(endpoint)

    async def close(self) -> None:
        channel = self._channels.pop(asyncio.get_running_loop(), None)
        if channel is not None:
            await channel.close(None)
        await blocking(self._blocking.close)

    async def unary(self, rpc: Rpc[Q, A], request: Q, timeout: float | None = None) -> A:
        method = self._method("unary_unary", rpc)
        try:
            response: A = await method(request, timeout=timeout, metadata=self._endpoint.metadata)
        except grpc.RpcError as error:
            raise from_rpc(error, self._endpoint.url) from None
        return response

    @asynccontextmanager
    async def stream(self, rpc: Rpc[Q, A], request: Q) -> AsyncIterator[AsyncIterator[A]]:
        call = self._method("unary_stream", rpc)(request, metadata=self._endpoint.metadata)

        async def messages() -> AsyncIterator[A]:
            try:
                while (message := await call.read()) is not grpc.aio.EOF:
                    yield message
            except grpc.RpcError as error:
                raise from_rpc(error, self._endpoint.url) from None

        try:
            yield messages()
        finally:
            call.cancel()

    @asynccontextmanager
    async def duplex(self, rpc: Rpc[Q, A], requests: Iterable[Q]) -> AsyncIterator[AsyncIterator[A]]:
        with self._blocking.duplex(rpc, requests) as responses:

            async def messages() -> AsyncIterator[A]:
                while (message := await blocking(lambda: next(responses, None))) is not None:
                    yield message

            yield messages()

    async def download(self, rpc: Rpc[Q, A], request: Q, consume: Callable[[Iterator[A]], T]) -> T:
        call = self._blocking.start_stream(rpc, request)
        consuming = blocking(lambda: consume(self._blocking.messages(call)))
        try:
            await asyncio.wait([consuming])
        finally:
            call.cancel()
            if not consuming.done():
                # Nothing may be written once this has returned.
                await finish(lambda: asyncio.gather(consuming, return_exceptions=True))
        return consuming.result()

    async def upload(self, rpc: Rpc[Q, A], requests: Iterable[Q]) -> A:
        call, outcome = self._blocking.start_upload(rpc, requests)
        try:
            return await blocking(outcome)
        finally:
            call.cancel()

    def _method(self, shape: str, rpc: Rpc[Q, A]) -> Any:
        loop = asyncio.get_running_loop()
        if loop not in self._channels:
            for closed in [other for other in list(self._channels) if other.is_closed()]:
                self._channels.pop(closed, None)
            target, tls, options = self._endpoint.target, self._endpoint.tls, self._endpoint.options
            self._channels[loop] = (
                grpc.aio.secure_channel(target, tls, options) if tls else grpc.aio.insecure_channel(target, options)
            )
        return getattr(self._channels[loop], shape)(rpc.path, rpc.request.SerializeToString, rpc.response.FromString)

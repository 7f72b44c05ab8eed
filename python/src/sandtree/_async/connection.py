"""When a call is tried again, and what is undone when its caller is interrupted."""

import random
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from sandtree import _proto as pb
from sandtree._config import Endpoint
from sandtree._leases import BLOCK_LIFETIME, Leases
from sandtree._wire import A, Q, Rpc
from sandtree.errors import (
    NotFoundError,
    RateLimitedError,
    SandtreeError,
    TenantNotFoundError,
    TooLargeError,
    UnreachableError,
)

from . import runtime

T = TypeVar("T")

MAX_LIST_ITEMS = 1_000_000


def new_request_id() -> str:
    return uuid.uuid4().hex


def did_nothing(error: SandtreeError) -> bool:
    return isinstance(error, RateLimitedError) or (isinstance(error, UnreachableError) and not error.sent)


class Connection:
    def __init__(self, endpoint: Endpoint, retry_for: float, block_lifetime: float = BLOCK_LIFETIME) -> None:
        self.endpoint = endpoint
        self.transport = runtime.Transport(endpoint)
        self.retry_for = retry_for
        self.block_lifetime = block_lifetime
        self.leases = Leases(endpoint)
        # A daemon that has never answered is not restarting, so it isn't waited for.
        self.answered = False
        # Recipes whose templates are known to be there.
        self.prepared: set[str] = set()

    async def repeat(self, attempt: Callable[[], Awaitable[T]], *, harmless: bool = True) -> T:
        """Makes the attempt until the daemon answers. Unless that is `harmless`, only while it did nothing."""
        retries = Retries(self)
        while True:
            try:
                result = await attempt()
            except SandtreeError as error:
                await retries.after(error, harmless or did_nothing(error))
            else:
                self.answered = True
                return result

    async def call(self, rpc: Rpc[Q, A], request: Q) -> A:
        """For a request that does no harm if the daemon gets it twice. An empty request id is filled in."""
        message: Any = request
        if getattr(message, "request_id", None) == "":
            message.request_id = new_request_id()
        return await self.repeat(lambda: self.transport.unary(rpc, request))

    async def call_once(self, rpc: Rpc[Q, A], request: Q) -> A:
        return await self.repeat(lambda: self.transport.unary(rpc, request), harmless=False)

    async def stream_once(self, rpc: Rpc[Q, A], request: Q) -> AsyncGenerator[A, None]:
        """For a stream that can't carry on after a break."""
        retries = Retries(self)
        while True:
            try:
                async with self.transport.stream(rpc, request) as messages:
                    async for message in messages:
                        yield message
                return
            except SandtreeError as error:
                await retries.after(error, did_nothing(error))

    async def create(self, rpc: Rpc[Q, A], request: Q, undo: Callable[[A], Awaitable[None]]) -> A:
        """For a request with an id that makes something. A caller who is interrupted can't remove it, so this does."""
        try:
            return await self.call(rpc, request)
        except Exception:
            raise
        except BaseException:
            # The repeat must not queue for a full host all over again.
            if isinstance(request, pb.CreateSandboxRequest | pb.ForkSandboxRequest):
                request.max_wait.FromSeconds(0)

            async def find_and_undo() -> None:
                with suppress(SandtreeError):
                    await undo(await self.call(rpc, request))

            await runtime.finish(find_and_undo)
            raise

    async def delete(self, rpc: Rpc[Q, A], request: Q, *, missing_ok: bool) -> None:
        async def attempt() -> None:
            nonlocal missing_ok
            try:
                await self.transport.unary(rpc, request)
            except NotFoundError as error:
                # With a misspelt tenant, the thing may well still exist.
                if not missing_ok or isinstance(error, TenantNotFoundError):
                    raise
            except SandtreeError as error:
                # If the repeat finds nothing, this attempt did the work and its answer was lost.
                missing_ok = missing_ok or not did_nothing(error)
                raise

        await self.repeat(attempt)

    async def pages(
        self, rpc: Rpc[Q, A], request: Q, items: Callable[[A], Iterable[T]], limit: int | None = None
    ) -> list[T]:
        paged: Any = request
        paged.page_size = min(limit or 1000, 1000)
        found: list[T] = []
        while True:
            page: Any = await self.call(rpc, request)
            before = len(found)
            found.extend(items(page))
            stuck = page.next_page_token and (len(found), page.next_page_token) == (before, paged.page_token)
            if len(found) > MAX_LIST_ITEMS or stuck:
                raise TooLargeError(f"the list doesn't end within {MAX_LIST_ITEMS} entries")
            if not page.next_page_token or (limit is not None and len(found) >= limit):
                return found[:limit]
            paged.page_token = page.next_page_token


class Retries:
    """How long one call has waited for the daemon to come back, or for its turn under the tenant's rate."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._first_failure: float | None = None

    async def after(self, error: SandtreeError, repeatable: bool = True) -> None:
        """Waits before the next attempt, or raises the error if there should be none."""
        if not isinstance(error, UnreachableError):
            self._connection.answered = True
        if self._first_failure is None:
            self._first_failure = time.monotonic()
        failing_for = time.monotonic() - self._first_failure
        limited = isinstance(error, RateLimitedError)
        told = error.retry_after if isinstance(error, RateLimitedError) else 0
        transient = limited or (repeatable and error.code == "UNAVAILABLE" and self._connection.answered)
        if not transient or failing_for + told >= self._connection.retry_for:
            raise error
        # Not the shared generator: a retry must not disturb a caller who has seeded it.
        await runtime.sleep(told + min(max(failing_for / 2, 0.05), 1) * random.SystemRandom().uniform(0.5, 1))

    def reset(self) -> None:
        """The call made progress, so the next failure starts a new wait."""
        self._connection.answered = True
        self._first_failure = None

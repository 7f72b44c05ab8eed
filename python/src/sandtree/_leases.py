"""Renews the lifetimes of the sandboxes that `with` blocks hold, so that they last as long as this process does.

Both clients use a thread for it: a busy event loop must not cost a sandbox.
"""

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from sandtree import _proto as pb
from sandtree._config import Endpoint
from sandtree._proto import rpc
from sandtree._sync.runtime import Transport
from sandtree.errors import NotFoundError, SandtreeError

BLOCK_LIFETIME = 300
# Often enough to notice that another client has shortened a long lifetime.
_LONGEST_WAIT = 30
_RETRY_WAIT = 1
_CALL_TIMEOUT = 20


@dataclass(eq=False)
class Block:
    """One sandbox's `with` block."""

    open: bool = True
    raised: bool = False


@dataclass
class Lease:
    blocks: frozenset[Block]
    """The sandbox's own block, and those of the sandboxes that it was forked from."""
    lifetime: float
    lent: bool
    """Whether the lifetime is the SDK's own, and not one that somebody chose."""
    renewed: float

    @property
    def held(self) -> bool:
        return any(block.open for block in self.blocks)

    @property
    def abandoned(self) -> bool:
        """Whether one of its blocks raised, so that the program may have lost track of the sandbox."""
        return any(block.raised for block in self.blocks)

    @property
    def due(self) -> float:
        return self.renewed + min(self.lifetime / 3 or _LONGEST_WAIT, _LONGEST_WAIT)


class Leases:
    """One client's leases, by sandbox id. Its thread and its channel exist only while there are any."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._held: dict[str, Lease] = {}
        self._open: dict[str, Block] = {}
        self._changed = threading.Condition()
        self._running = False

    def begin(self, id: str, lifetime: float, *, lent: bool) -> None:
        """A block has begun, and has just started the sandbox's lifetime."""
        with self._changed:
            lease = self._held.setdefault(id, Lease(frozenset(), lifetime, lent, time.monotonic()))
            lease.blocks |= {self._open.setdefault(id, Block())}
            lease.lifetime, lease.lent = lifetime, lease.lent or lent
            self._wake()

    def end(self, id: str, *, raised: bool = False) -> dict[str, Lease]:
        """A block has ended. Gives the forks that no block holds any more."""
        with self._changed:
            if block := self._open.pop(id, None):
                block.open, block.raised = False, raised
            self.drop(id)
            return {fork: self._held.pop(fork) for fork, lease in list(self._held.items()) if not lease.held}

    def for_forks(self, id: str) -> Lease | None:
        """What forks that are made from now on inherit."""
        with self._changed:
            lease = self._held.get(id)
            return lease and replace(lease, renewed=time.monotonic())

    def adopt(self, forks: Iterable[str], inherited: Lease) -> bool:
        """False if the blocks ended while the forks were being made."""
        with self._changed:
            if inherited.held:
                self._held.update((fork, replace(inherited)) for fork in forks)
                self._wake()
            return inherited.held

    def is_lent(self, id: str) -> bool:
        with self._changed:
            return id in self._held and self._held[id].lent

    def chosen(self, id: str, lifetime: float) -> None:
        """The caller has set a lifetime of their own."""
        with self._changed:
            if lease := self._held.get(id):
                lease.lifetime, lease.lent = lifetime, False
                self._changed.notify()

    def drop(self, id: str) -> None:
        with self._changed:
            self._held.pop(id, None)
            self._changed.notify()

    def _wake(self) -> None:
        if not self._running:
            threading.Thread(target=self._run, name="sandtree-leases", daemon=True).start()
            self._running = True
        self._changed.notify()

    def _run(self) -> None:
        transport = Transport(self._endpoint)
        while due := self._next():
            self._renew(transport, *due)
        transport.close()

    def _next(self) -> tuple[str, Lease] | None:
        with self._changed:
            while self._held:
                id, lease = min(self._held.items(), key=lambda held: held[1].due)
                wait = lease.due - time.monotonic()
                if wait <= 0:
                    return id, lease
                self._changed.wait(wait)
            self._running = False
            return None

    def _renew(self, transport: Transport, id: str, lease: Lease) -> None:
        started, known = time.monotonic(), lease.lifetime
        try:
            sandbox = transport.unary(rpc.RENEW_SANDBOX, pb.RenewSandboxRequest(sandbox_id=id), _CALL_TIMEOUT).sandbox
        except NotFoundError:
            self.drop(id)
        except SandtreeError:
            # The daemon may be restarting. If the sandbox is lost by this, the caller's next call says so.
            with self._changed:
                lease.renewed += time.monotonic() + _RETRY_WAIT - lease.due
        else:
            with self._changed:
                lease.renewed = started
                # Unless the caller chose another meanwhile, which this answer may predate.
                if lease.lifetime == known:
                    lease.lifetime = sandbox.lifecycle.lifetime.ToNanoseconds() / 1e9

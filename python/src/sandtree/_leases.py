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


@dataclass
class Lease:
    blocks: frozenset[str]
    """The sandboxes whose open blocks hold this one: itself, or those that it was forked from."""
    lifetime: float
    lent: bool
    """Whether the lifetime is the SDK's own, and not one that somebody chose."""
    renewed: float

    @property
    def due(self) -> float:
        return self.renewed + min(self.lifetime / 3 or _LONGEST_WAIT, _LONGEST_WAIT)


class Leases:
    """One client's leases, by sandbox id. Its thread and its channel exist only while there are any."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._held: dict[str, Lease] = {}
        self._open: set[str] = set()
        self._changed = threading.Condition()
        self._running = False

    def begin(self, id: str, lifetime: float, *, lent: bool) -> None:
        """A block has begun, and has just started the sandbox's lifetime."""
        with self._changed:
            self._open.add(id)
            lease = self._held.setdefault(id, Lease(frozenset(), lifetime, lent, time.monotonic()))
            lease.blocks |= {id}
            lease.lifetime, lease.lent = lifetime, lease.lent or lent
            self._wake()

    def end(self, id: str) -> dict[str, Lease]:
        """A block has ended. Gives the forks that no block holds any more."""
        with self._changed:
            self._open.discard(id)
            self.drop(id)
            for lease in self._held.values():
                lease.blocks -= {id}
            return {fork: self._held.pop(fork) for fork, lease in list(self._held.items()) if not lease.blocks}

    def for_forks(self, id: str) -> Lease | None:
        """What forks that are made from now on inherit."""
        with self._changed:
            lease = self._held.get(id)
            return lease and replace(lease, renewed=time.monotonic())

    def adopt(self, forks: Iterable[str], inherited: Lease) -> bool:
        """False if the blocks ended while the forks were being made."""
        with self._changed:
            blocks = inherited.blocks & self._open
            if blocks:
                self._held.update((fork, replace(inherited, blocks=blocks)) for fork in forks)
                self._wake()
            return bool(blocks)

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

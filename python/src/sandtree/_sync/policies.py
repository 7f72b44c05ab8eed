# Generated from _async/policies.py by scripts/python-generate.sh. Do not edit.
"""A sandbox's policies, and the lifetime that a `with` block lends it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sandtree import _proto as pb
from sandtree._leases import Lease
from sandtree._proto import rpc
from sandtree._wire import decode, duration, encode, strings
from sandtree.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError, SandtreeError
from sandtree.types import CheckpointPolicy, ExpiryAction, Lifecycle, Network, NetworkMode, NetworkPolicy, SandboxInfo

from .connection import Connection


def changed(lifecycle: Lifecycle, **changes: Any) -> Lifecycle | None:
    """With the changes that are not None. None if there are none, as sending a lifecycle restarts the lifetime."""
    given = {name: value for name, value in changes.items() if value is not None}
    lifecycle = replace(lifecycle, **given)
    for time in ("lifetime", "idle_time"):
        # The daemon forgets an action that has no time.
        if f"after_{time}" in given and not getattr(lifecycle, time):
            raise InvalidArgumentError(f"after_{time} needs {time} too")
    return lifecycle if given else None


def network_policy(network: Network | None, secrets: Sequence[str] | None) -> pb.NetworkPolicy | None:
    """None if neither is given. `secrets` replaces those of a whole policy."""
    if isinstance(network, NetworkPolicy):
        policy = replace(network, allow=strings(network.allow, "allow"), secrets=strings(network.secrets, "secrets"))
    elif network in ("none", "open"):
        policy = NetworkPolicy(mode=NetworkMode(str(network)))
    elif isinstance(network, str):
        raise InvalidArgumentError(f'network is "none", "open" or a list of rules, such as [{network!r}]')
    elif network is not None:
        rules = list(network)
        policy = NetworkPolicy(mode=NetworkMode.ALLOW_LIST if rules else NetworkMode.NONE, allow=rules)
    elif secrets is None:
        return None
    else:
        policy = NetworkPolicy()
    if secrets is not None:
        policy = replace(policy, secrets=strings(secrets, "secrets"))
    return encode(pb.NetworkPolicy, policy)


def info(connection: Connection, id: str) -> SandboxInfo:
    return decode(SandboxInfo, (connection.call(rpc.GET_SANDBOX, pb.GetSandboxRequest(sandbox_id=id))).sandbox)


def update(
    connection: Connection,
    id: str,
    lifecycle: Lifecycle | None,
    checkpoints: CheckpointPolicy | None = None,
    network: Network | None = None,
    secrets: Sequence[str] | None = None,
) -> SandboxInfo:
    request = pb.UpdateSandboxRequest(
        sandbox_id=id,
        lifecycle=encode(pb.Lifecycle, lifecycle) if lifecycle else None,
        checkpoints=encode(pb.CheckpointPolicy, checkpoints) if checkpoints else None,
        network=network_policy(network, secrets),
        keep_network_rules=network is None,
        keep_network_secrets=secrets is None and not isinstance(network, NetworkPolicy),
    )
    return decode(SandboxInfo, (connection.call(rpc.UPDATE_SANDBOX, request)).sandbox)


def renew(connection: Connection, id: str, lifetime: float | None = None) -> SandboxInfo:
    request = pb.RenewSandboxRequest(sandbox_id=id, lifetime=duration(lifetime))
    return decode(SandboxInfo, (connection.call(rpc.RENEW_SANDBOX, request)).sandbox)


def hold(connection: Connection, id: str, *, chosen: bool) -> None:
    """Begins a block. A lifetime of zero stays if the caller has `chosen` it."""
    lifecycle = (info(connection, id)).lifecycle
    lent = not (lifecycle.lifetime or chosen)
    if lent:
        # A token for one sandbox may not set its policies.
        with suppress(PermissionDeniedError):
            lifetime, action = connection.block_lifetime, ExpiryAction.PAUSE_THEN_DELETE
            lifecycle = (update(connection, id, replace(lifecycle, lifetime=lifetime, after_lifetime=action))).lifecycle
    elif lifecycle.lifetime:
        renew(connection, id)
    connection.leases.begin(id, lifecycle.lifetime, lent=lent)


def release(connection: Connection, forks: dict[str, Lease]) -> None:
    """Lets forks outlive their block.

    A lifetime that was lent is taken away, unless the block raised. Any other starts again.
    """
    failures = {}
    for id, lease in forks.items():
        try:
            with suppress(NotFoundError):
                lifecycle = (info(connection, id)).lifecycle
                # Another client may have chosen one since.
                lent = lease.lent and math.isclose(lifecycle.lifetime, connection.block_lifetime, abs_tol=0.001)
                if lent and not lease.abandoned:
                    update(connection, id, replace(lifecycle, lifetime=0))
                elif lifecycle.lifetime:
                    renew(connection, id)
        except SandtreeError as failure:
            failures[id] = failure
    for error in failures.values():
        error.add_note(f"these forks still have the block's lifetime, and go unless renewed: {', '.join(failures)}")
        raise error

# Generated from _async/client.py by scripts/python-generate.sh. Do not edit.
"""Calls that concern no single sandbox."""

import copy
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

from sandtree import _config
from sandtree import _proto as pb
from sandtree._data import MAX_READ_BYTES, Limit
from sandtree._leases import BLOCK_LIFETIME
from sandtree._logins import Logins
from sandtree._proto import rpc
from sandtree._wire import A, Q, Rpc, decode, duration, encode, snapshot_key, wait
from sandtree.errors import InvalidArgumentError, TooLargeError
from sandtree.types import (
    BuildProgress,
    CheckpointPolicy,
    DaemonInfo,
    Diff,
    DiskUsage,
    ExpiryAction,
    Lifecycle,
    Limits,
    Network,
    SandboxInfo,
    Snapshot,
    StoreCheck,
    Template,
)

from . import policies, runtime
from .access import AccessCalls
from .connection import MAX_LIST_ITEMS, Connection
from .files import AnyPath, Files, file_chunks, land
from .operations import OperationsCalls
from .sandbox import Sandbox
from .templates import RECIPES, TemplateCalls
from .tenants import TenantCalls

T = TypeVar("T")

_HEALTH = Rpc("/grpc.health.v1.Health/Check", pb.HealthCheckRequest, pb.HealthCheckResponse)
_SERVING = 1
_MAX_DIFF_BYTES = 256 << 20


class Client(AccessCalls, OperationsCalls, TemplateCalls, TenantCalls):
    """A connection to a daemon, made at the first call.

    `url` is https://HOST:PORT, http://HOST:PORT or unix:///PATH. With a `ca_file`, only its certificates are trusted.
    http:// is refused beyond loopback, unless `allow_cleartext`. An admin can act in another `tenant`. These and
    `token` default to SANDTREE_URL, SANDTREE_CA_FILE and so on, and then to what `sandtree up` left in its home.

    A call waits `retry_for` seconds for a daemon that has answered before, or for its turn under the tenant's rate.
    A sandbox in a `with` block is paused `block_lifetime` seconds after this process stops, and deleted a day later,
    unless it has a lifetime of its own.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        tenant: str | None = None,
        ca_file: AnyPath | None = None,
        allow_cleartext: bool | None = None,
        retry_for: float = 60,
        block_lifetime: float = BLOCK_LIFETIME,
    ) -> None:
        duration(block_lifetime)  # Refused now, and not once a sandbox has been made.
        endpoint = _config.find(url, token, tenant=tenant, ca_file=ca_file, allow_cleartext=allow_cleartext)
        self._connection = Connection(endpoint, retry_for, block_lifetime)

    def __repr__(self) -> str:
        return f"<Client {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        return self._connection.endpoint.url

    def as_tenant(self, tenant: str) -> Self:
        """For admins: a client that acts in another, existing tenant. It has a connection of its own to close."""
        ours, other = self._connection, copy.copy(self)
        other._connection = Connection(ours.endpoint.for_tenant(tenant), ours.retry_for, ours.block_lifetime)
        return other

    def close(self) -> None:
        """Hangs up. Sandboxes and their commands run on, and a later call connects again."""
        self._connection.transport.close()

    def create(
        self,
        template: str | None = None,
        *,
        snapshot: Snapshot | str | None = None,
        image: str | None = None,
        dockerfile: AnyPath | None = None,
        logins: Logins | None = None,
        on_progress: Callable[[BuildProgress], object] | None = None,
        cpus: float | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        network: Network | None = None,
        secrets: Sequence[str] | None = None,
        limits: Limits | None = None,
        max_wait: float | None = None,
        cold: bool = False,
        lifetime: float | None = None,
        after_lifetime: ExpiryAction | str | None = None,
        idle_time: float | None = None,
        after_idle_time: ExpiryAction | str | None = None,
        no_wake: bool | None = None,
        checkpoints: CheckpointPolicy | None = None,
        request_id: str | None = None,
    ) -> Sandbox:
        """A new sandbox from a template, a snapshot, an image or a Dockerfile; with none, from the template `base`.

        The last two are built at their first use, as by `build_template`. A Dockerfile's steps run at the sandbox's
        size and under its network policy. For a recipe's template, such as `python`, see `prepare_template`.

        `cold` boots a snapshot's files with none of its processes. On a full host it waits for room, for `max_wait`
        seconds or as long as the daemon's settings say. For `network`, which is "none" by default, and the other
        policies, see `Sandbox.update`.
        """
        if sum(source is not None for source in (template, snapshot, image, dockerfile)) > 1:
            raise InvalidArgumentError("give only one of a template, a snapshot, an image and a Dockerfile")
        if cold and snapshot is None:
            raise InvalidArgumentError("cold needs a snapshot")
        lifecycle = policies.changed(
            Lifecycle(),
            lifetime=lifetime,
            after_lifetime=after_lifetime,
            idle_time=idle_time,
            after_idle_time=after_idle_time,
            no_wake=no_wake,
        )
        request = pb.CreateSandboxRequest(
            request_id=request_id,
            template=template,
            snapshot=None if snapshot is None else snapshot_key(snapshot),
            size=pb.Size(cpus=cpus, memory_mib=memory_mib, disk_mib=disk_mib),
            env=env,
            labels=labels,
            network=policies.network_policy(network, secrets),
            limits=encode(pb.Limits, limits) if limits else None,
            max_wait=wait(max_wait),
            cold=cold,
            lifecycle=encode(pb.Lifecycle, lifecycle) if lifecycle else None,
            checkpoints=encode(pb.CheckpointPolicy, checkpoints) if checkpoints else None,
        )
        if image is not None:
            request.template = (self.build_template(image=image, logins=logins, on_progress=on_progress)).name
        elif dockerfile is not None:
            built = self.build_template(
                dockerfile=dockerfile,
                network=network,
                secrets=secrets,
                cpus=cpus,
                memory_mib=memory_mib,
                disk_mib=disk_mib,
                logins=logins,
                on_progress=on_progress,
            )
            request.template = built.name
        elif template in RECIPES and template not in self._connection.prepared:
            self.prepare_template(template, on_progress=on_progress)
        response = self._connection.create(
            rpc.CREATE_SANDBOX, request, lambda made: self.sandbox(made.sandbox.id).destroy()
        )
        return Sandbox(self._connection, response.sandbox.id, lifetime_chosen=lifetime is not None)

    def sandbox(self, id: str) -> Sandbox:
        """A handle to a sandbox that exists. Makes no call."""
        return Sandbox(self._connection, id)

    def sandboxes(self, *, labels: Mapping[str, str] | None = None) -> list[SandboxInfo]:
        """Those that have all of these labels, oldest first."""
        request = pb.ListSandboxesRequest(labels=labels)
        found = self._connection.pages(rpc.LIST_SANDBOXES, request, lambda page: page.sandboxes)
        return [decode(SandboxInfo, sandbox) for sandbox in found]

    def snapshot(self, snapshot: Snapshot | str) -> Snapshot:
        """Looks a snapshot up by its id or name."""
        request = pb.GetSnapshotRequest(snapshot=snapshot_key(snapshot))
        return decode(Snapshot, (self._connection.call(rpc.GET_SNAPSHOT, request)).snapshot)

    def snapshots(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        sandbox_id: str | None = None,
        tree_id: str | None = None,
        git_commit: str | None = None,
    ) -> list[Snapshot]:
        """Those that match all that is given, oldest first. `git_commit` is the first 4 or more hex digits."""
        request = pb.ListSnapshotsRequest(labels=labels, sandbox_id=sandbox_id, tree_id=tree_id, git_commit=git_commit)
        found = self._connection.pages(rpc.LIST_SNAPSHOTS, request, lambda page: page.snapshots)
        return [decode(Snapshot, snapshot) for snapshot in found]

    def delete_snapshot(self, snapshot: Snapshot | str, *, missing_ok: bool = False) -> None:
        """Harms no other snapshot and no sandbox."""
        request = pb.DeleteSnapshotRequest(snapshot=snapshot_key(snapshot))
        self._connection.delete(rpc.DELETE_SNAPSHOT, request, missing_ok=missing_ok)

    def snapshot_files(self, snapshot: Snapshot | str) -> Files:
        """A snapshot's files, which can be read, listed and downloaded, but not changed. Makes no call."""
        return Files(self._connection, "", snapshot=snapshot_key(snapshot))

    def diff(self, before: Snapshot | str, after: Snapshot | str, path: AnyPath = "") -> Diff:
        """The files and processes that differ between any two snapshots; with a `path`, only that folder's files."""
        request = pb.DiffSnapshotsRequest(
            from_snapshot=snapshot_key(before), to_snapshot=snapshot_key(after), path=os.fspath(path)
        )

        def collect(messages: Iterator[pb.DiffSnapshotsResponse]) -> Diff:
            whole, size = pb.DiffSnapshotsResponse(), 0
            for message in messages:
                whole.MergeFrom(message)
                size += message.ByteSize()
                if size > _MAX_DIFF_BYTES or len(whole.files) + len(whole.processes) > MAX_LIST_ITEMS:
                    raise TooLargeError("the diff has over a million changes or 256 MiB; compare one folder")
            return decode(Diff, whole)

        return self._download(rpc.DIFF_SNAPSHOTS, request, collect)

    def patch(
        self,
        before: Snapshot | str,
        after: Snapshot | str,
        path: AnyPath = "",
        *,
        track_all: bool = False,
        limit: int = MAX_READ_BYTES,
    ) -> bytes:
        """The changes in a folder, or in the default one, for `git apply`.

        It leaves out the files that git ignores in both snapshots and doesn't track. With `track_all`, every file of
        `before` counts as tracked, which suits a project that was copied without `.git`.
        """
        request = pb.GetPatchRequest(
            from_snapshot=snapshot_key(before),
            to_snapshot=snapshot_key(after),
            path=os.fspath(path),
            track_all=track_all,
        )

        def collect(messages: Iterator[pb.GetPatchResponse]) -> bytes:
            counted = Limit(limit)
            return b"".join(counted.take(message.data) for message in messages)

        return self._download(rpc.GET_PATCH, request, collect)

    def export_snapshot(self, snapshot: Snapshot | str, local: AnyPath) -> None:
        """Writes a snapshot and its image to one file, which lands whole or not at all."""

        def save(messages: Iterator[pb.ExportSnapshotResponse]) -> None:
            # It holds a machine's memory, and so its secrets.
            land(Path(local), (message.data for message in messages), 0o600, time.time())

        self._download(rpc.EXPORT_SNAPSHOT, pb.ExportSnapshotRequest(snapshot=snapshot_key(snapshot)), save)

    def import_snapshot(self, local: AnyPath, *, name: str | None = None, files_only: bool = False) -> Snapshot:
        """Adds an export as the root of a new tree. For one that you don't trust, take its `files_only`.

        Unless the caller is an admin, that is all that is taken.
        """

        def requests() -> Iterator[pb.ImportSnapshotRequest]:
            yield pb.ImportSnapshotRequest(header=pb.ImportSnapshotHeader(name=name, files_only=files_only))
            total = 0
            for chunk in file_chunks(local):
                total += len(chunk)
                yield pb.ImportSnapshotRequest(data=chunk)
            yield pb.ImportSnapshotRequest(total_bytes=total)

        # A repeat would add a second tree.
        response = self._connection.repeat(
            lambda: self._connection.transport.upload(rpc.IMPORT_SNAPSHOT, requests()), harmless=False
        )
        return decode(Snapshot, response.snapshot)

    def export_template(self, name: str, local: AnyPath) -> None:
        """Writes a template, with its image and what runs in it, to one file. It is a snapshot's export."""
        with self.create(name) as sandbox:
            self.export_snapshot((sandbox.info()).snapshot_id, local)

    def import_template(self, name: str, local: AnyPath, *, files_only: bool = False) -> Template:
        """Makes or replaces a template from an export, of a template or of any snapshot.

        Unless its memory is taken and can be restored, its files are booted, and its start command runs again.
        """
        snapshot = self.import_snapshot(local, files_only=files_only)
        try:
            return self.build_template(name, snapshot=snapshot, description=f"imported from {Path(local).name}")
        finally:
            runtime.finish(lambda: self.delete_snapshot(snapshot, missing_ok=True))

    def healthy(self, timeout: float = 20) -> bool:
        """Whether the daemon says that it is serving. Asks once, and raises if there is no answer."""
        return (self._connection.transport.unary(_HEALTH, pb.HealthCheckRequest(), timeout)).status == _SERVING

    def daemon(self) -> DaemonInfo:
        return decode(DaemonInfo, self._connection.call(rpc.GET_DAEMON, pb.GetDaemonRequest()))

    def drain(self) -> int:
        """For operators: pauses every sandbox, has the daemon start no more VMs, and says how many it paused."""
        return (self._connection.call(rpc.DRAIN, pb.DrainRequest())).paused_sandboxes

    def check_store(self) -> StoreCheck:
        """For operators: has the daemon read its whole store against the checksums. Damage is a result."""
        return decode(StoreCheck, self._connection.call(rpc.CHECK_STORE, pb.CheckStoreRequest()))

    def disk_usage(self) -> DiskUsage:
        """For operators: what takes the space of the store's file system."""
        return decode(DiskUsage, self._connection.call(rpc.GET_DISK_USAGE, pb.GetDiskUsageRequest()))

    def prune(self) -> int:
        """For operators: removes what can be made again, such as unused cached templates. Gives the bytes freed."""
        return (self._connection.call(rpc.PRUNE, pb.PruneRequest())).freed_bytes

    def _download(self, call: Rpc[Q, A], request: Q, consume: Callable[[Iterator[A]], T]) -> T:
        return self._connection.repeat(lambda: self._connection.transport.download(call, request, consume))

"""Calls that concern no single sandbox."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Self

from sandtree import _config
from sandtree import _proto as pb
from sandtree._proto import rpc
from sandtree._wire import Rpc, decode, encode, snapshot_key
from sandtree.errors import InvalidArgumentError
from sandtree.types import DaemonInfo, Image, NetworkPolicy, SandboxInfo, Snapshot, Template

from . import runtime
from .connection import Connection
from .files import AnyPath, file_chunks
from .sandbox import AsyncSandbox

_HEALTH = Rpc("/grpc.health.v1.Health/Check", pb.HealthCheckRequest, pb.HealthCheckResponse)
_SERVING = 1


class AsyncClient:
    """A connection to a daemon, made at the first call.

    `url` is http://HOST:PORT or unix:///PATH. It and `token` default to SANDTREE_URL and SANDTREE_TOKEN, and then to
    what `sandtree up` left in SANDTREE_HOME. A call waits `retry_for` seconds for a daemon that has answered before.
    """

    def __init__(self, url: str | None = None, token: str | None = None, *, retry_for: float = 60) -> None:
        self._connection = Connection(_config.find(url, token), retry_for)

    def __repr__(self) -> str:
        return f"<AsyncClient {self.url}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    @property
    def url(self) -> str:
        return self._connection.endpoint.url

    async def close(self) -> None:
        """Hangs up. Sandboxes and their commands run on, and a later call connects again."""
        await self._connection.transport.close()

    @runtime.enterable
    async def create(
        self,
        template: str | None = None,
        *,
        snapshot: Snapshot | str | None = None,
        cpus: float | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        network: NetworkPolicy | None = None,
        request_id: str | None = None,
    ) -> AsyncSandbox:
        """A new sandbox from a template or a snapshot; with neither, from the template `base`."""
        if template is not None and snapshot is not None:
            raise InvalidArgumentError("give a template or a snapshot, not both")
        request = pb.CreateSandboxRequest(
            request_id=request_id,
            template=template,
            snapshot=None if snapshot is None else snapshot_key(snapshot),
            size=pb.Size(cpus=cpus, memory_mib=memory_mib, disk_mib=disk_mib),
            env=env,
            labels=labels,
            network=encode(pb.NetworkPolicy, network) if network else None,
        )
        response = await self._connection.create(
            rpc.CREATE_SANDBOX, request, lambda made: self.sandbox(made.sandbox.id).destroy()
        )
        return self.sandbox(response.sandbox.id)

    def sandbox(self, id: str) -> AsyncSandbox:
        """A handle to a sandbox that exists. Makes no call."""
        return AsyncSandbox(self._connection, id)

    async def sandboxes(self, *, labels: Mapping[str, str] | None = None) -> list[SandboxInfo]:
        """Those that have all of these labels, oldest first."""
        request = pb.ListSandboxesRequest(labels=labels)
        found = await self._connection.pages(rpc.LIST_SANDBOXES, request, lambda page: page.sandboxes)
        return [decode(SandboxInfo, sandbox) for sandbox in found]

    async def snapshot(self, snapshot: Snapshot | str) -> Snapshot:
        """Looks a snapshot up by its id or name."""
        request = pb.GetSnapshotRequest(snapshot=snapshot_key(snapshot))
        return decode(Snapshot, (await self._connection.call(rpc.GET_SNAPSHOT, request)).snapshot)

    async def snapshots(
        self, *, labels: Mapping[str, str] | None = None, sandbox_id: str | None = None
    ) -> list[Snapshot]:
        """Those that have all of these labels and that this sandbox took, oldest first."""
        request = pb.ListSnapshotsRequest(labels=labels, sandbox_id=sandbox_id)
        found = await self._connection.pages(rpc.LIST_SNAPSHOTS, request, lambda page: page.snapshots)
        return [decode(Snapshot, snapshot) for snapshot in found]

    async def delete_snapshot(self, snapshot: Snapshot | str, *, missing_ok: bool = False) -> None:
        """Harms no other snapshot and no sandbox."""
        request = pb.DeleteSnapshotRequest(snapshot=snapshot_key(snapshot))
        await self._connection.delete(rpc.DELETE_SNAPSHOT, request, missing_ok=missing_ok)

    async def template(self, name: str) -> Template:
        response = await self._connection.call(rpc.GET_TEMPLATE, pb.GetTemplateRequest(name=name))
        return decode(Template, response.template)

    async def templates(self) -> list[Template]:
        found = await self._connection.pages(rpc.LIST_TEMPLATES, pb.ListTemplatesRequest(), lambda page: page.templates)
        return [decode(Template, template) for template in found]

    async def put_template(self, template: Template) -> Template:
        """Creates or replaces a template, and answers when it has booted."""
        request = pb.PutTemplateRequest(template=encode(pb.Template, template))
        return decode(Template, (await self._connection.call(rpc.PUT_TEMPLATE, request)).template)

    async def delete_template(self, name: str, *, missing_ok: bool = False) -> None:
        await self._connection.delete(rpc.DELETE_TEMPLATE, pb.DeleteTemplateRequest(name=name), missing_ok=missing_ok)

    async def image(self, digest: str) -> Image:
        return decode(Image, (await self._connection.call(rpc.GET_IMAGE, pb.GetImageRequest(digest=digest))).image)

    async def import_image(self, local: AnyPath) -> Image:
        """Stores a root file system: a file in erofs, squashfs or ext4 format."""

        def requests() -> Iterator[pb.ImportImageRequest]:
            digest = hashlib.sha256()
            for chunk in file_chunks(local):
                digest.update(chunk)
                yield pb.ImportImageRequest(data=chunk)
            yield pb.ImportImageRequest(digest=f"sha256:{digest.hexdigest()}")

        response = await self._connection.repeat(
            lambda: self._connection.transport.upload(rpc.IMPORT_IMAGE, requests())
        )
        return decode(Image, response.image)

    async def healthy(self, timeout: float = 20) -> bool:
        """Whether the daemon says that it is serving. Asks once, and raises if there is no answer."""
        return (await self._connection.transport.unary(_HEALTH, pb.HealthCheckRequest(), timeout)).status == _SERVING

    async def daemon(self) -> DaemonInfo:
        return decode(DaemonInfo, await self._connection.call(rpc.GET_DAEMON, pb.GetDaemonRequest()))

    async def drain(self) -> int:
        """For operators: pauses every sandbox, has the daemon start no more VMs, and says how many it paused."""
        return (await self._connection.call(rpc.DRAIN, pb.DrainRequest())).paused_sandboxes

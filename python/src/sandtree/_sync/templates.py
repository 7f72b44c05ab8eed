# Generated from _async/templates.py by scripts/python-generate.sh. Do not edit.
"""A client's calls on templates and images."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress

from sandtree import _logins
from sandtree import _proto as pb
from sandtree._data import read_document
from sandtree._progress import Display
from sandtree._proto import rpc
from sandtree._source import Answers
from sandtree._wire import decode, duration, encode, snapshot_key
from sandtree.errors import InvalidArgumentError, NotFoundError, ProtocolError
from sandtree.types import BuildProgress, Image, Network, Snapshot, Template

from . import policies, runtime
from .connection import Connection
from .files import AnyPath, file_chunks

RECIPES = ("cpp", "desktop", "go", "java", "node", "postgres", "python", "rust")
LOCAL_IMAGE_KINDS = ("oci", "oci-archive", "docker-archive")


class TemplateCalls:
    _connection: Connection

    def build_template(
        self,
        name: str | None = None,
        *,
        image: str | None = None,
        dockerfile: AnyPath | None = None,
        snapshot: Snapshot | str | None = None,
        context: AnyPath | None = None,
        target: str | None = None,
        args: Mapping[str, str] | None = None,
        no_cache: bool = False,
        network: Network | None = None,
        secrets: Sequence[str] | None = None,
        cpus: float | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        user: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        start: str | Sequence[str] | None = None,
        entrypoint: bool = False,
        ready: str | Sequence[str] | None = None,
        ready_timeout: float | None = None,
        description: str | None = None,
        logins: _logins.Logins | None = None,
        on_progress: Callable[[BuildProgress], object] | None = None,
    ) -> Template:
        """Makes or replaces a template. With no `name` it is a cached one, named after its content.

        `image` is [HOST[:PORT]/]NAME[:TAG][@DIGEST] in a registry, or on this machine oci:PATH[:TAG],
        oci-archive:PATH[:TAG] or docker-archive:PATH[:TAG]. A `dockerfile` copies from its `context`, which is its own
        folder by default, and its steps reach only what `network` allows. The daemon can read that path, and no other.

        `start` is running in each new sandbox, and `ready` succeeds once it is; a string runs under /bin/sh. With
        `entrypoint`, the image's ENTRYPOINT starts, with `start` or else its CMD.

        `logins` has a user and a password for each registry's host, or is a file such as ~/.docker/config.json; it
        defaults to SANDTREE_REGISTRY_AUTH. An interrupted build ends, and what it had finished stays cached.
        """
        if sum(source is not None for source in (image, dockerfile, snapshot)) != 1:
            raise InvalidArgumentError("give one of an image, a Dockerfile and a snapshot")
        steps = {"context": context, "target": target, "args": args, "no_cache": no_cache}
        for option, value in (steps | {"network": network, "secrets": secrets}).items():
            if value and dockerfile is None:
                raise InvalidArgumentError(f"{option} is only for a Dockerfile")
        if name == "" or (name is None and snapshot is not None):
            raise InvalidArgumentError("the template needs a name")
        wanted = pb.Template(
            name=name,
            description=description,
            size=pb.Size(cpus=cpus, memory_mib=memory_mib, disk_mib=disk_mib),
            defaults=pb.Defaults(user=user, cwd=cwd, env=env, timeout=duration(timeout)),
            start=pb.Start(argv=_argv(start), ready_argv=_argv(ready), ready_timeout=duration(ready_timeout)),
        )
        # An empty part would give the same content another name, and so a boot of its own.
        for part in ("size", "defaults", "start"):
            if not getattr(wanted, part).ByteSize():
                wanted.ClearField(part)
        if snapshot is not None:
            if entrypoint:
                raise InvalidArgumentError("a snapshot has no entrypoint")
            wanted.snapshot = snapshot_key(snapshot)
            wanted.description = description or f"the snapshot {wanted.snapshot}"
            return self._replace_template(wanted)

        spec = pb.BuildSpec(
            template=wanted,
            target=target,
            args=args,
            no_cache=no_cache,
            network=policies.network_policy(network, secrets),
            run_entrypoint=entrypoint,
            logins=runtime.blocking(lambda: _logins.find(logins)),
        )
        root = runtime.blocking(lambda: _set_source(spec, image or "", dockerfile, context))
        return decode(Template, (self._connection.repeat(lambda: self._build(spec, root, on_progress))).template)

    def prepare_template(self, name: str, *, on_progress: Callable[[BuildProgress], object] | None = None) -> Template:
        """The template, which is built first if it is missing and a recipe has its name. `create` does this too.

        Without `on_progress`, a build shows on stderr if that is a terminal, and else in the logger "sandtree".
        Callers share one build, which goes on if they are interrupted.
        """
        with closing(Display(name)) as display:
            template = self._connection.repeat(lambda: self._prepare(name, on_progress or display))
        self._connection.prepared.add(name)
        return template

    def template(self, name: str) -> Template:
        response = self._connection.call(rpc.GET_TEMPLATE, pb.GetTemplateRequest(name=name))
        return decode(Template, response.template)

    def templates(self) -> list[Template]:
        found = self._connection.pages(rpc.LIST_TEMPLATES, pb.ListTemplatesRequest(), lambda page: page.templates)
        return [decode(Template, template) for template in found]

    def put_template(self, template: Template) -> Template:
        """Creates or replaces a template, and answers when it has booted."""
        request = pb.PutTemplateRequest(template=encode(pb.Template, template))
        return decode(Template, (self._connection.call(rpc.PUT_TEMPLATE, request)).template)

    def delete_template(self, name: str, *, missing_ok: bool = False) -> None:
        self._connection.delete(rpc.DELETE_TEMPLATE, pb.DeleteTemplateRequest(name=name), missing_ok=missing_ok)
        self._connection.prepared.discard(name)

    def image(self, digest: str) -> Image:
        return decode(Image, (self._connection.call(rpc.GET_IMAGE, pb.GetImageRequest(digest=digest))).image)

    def import_image(self, local: AnyPath) -> Image:
        """Stores a root file system: a file in erofs, squashfs or ext4 format."""

        def requests() -> Iterator[pb.ImportImageRequest]:
            digest = hashlib.sha256()
            for chunk in file_chunks(local):
                digest.update(chunk)
                yield pb.ImportImageRequest(data=chunk)
            yield pb.ImportImageRequest(digest=f"sha256:{digest.hexdigest()}")

        response = self._connection.repeat(lambda: self._connection.transport.upload(rpc.IMPORT_IMAGE, requests()))
        return decode(Image, response.image)

    def _read_compose(self, file: pb.ComposeFile) -> pb.ComposeResult:
        return (self._connection.repeat(lambda: self._build(pb.BuildSpec(compose=file), None, None))).compose

    def _build(
        self, spec: pb.BuildSpec, root: str | None, on_progress: Callable[[BuildProgress], object] | None
    ) -> pb.BuildTemplateResponse:
        """Returns the last response."""
        with closing(Answers(spec, root)) as answers:
            with self._connection.transport.duplex(rpc.BUILD_TEMPLATE, answers) as messages:
                for message in messages:
                    self._connection.answered = True
                    event = message.WhichOneof("event")
                    if event == ("compose" if spec.HasField("compose") else "template"):
                        return message
                    if event in ("list", "read"):
                        answers.ask(getattr(message, event))
                    elif event == "progress" and on_progress:
                        on_progress(decode(BuildProgress, message.progress))
        raise ProtocolError("the build ended with no template")

    def _prepare(self, name: str, on_progress: Callable[[BuildProgress], object]) -> Template:
        request = pb.PrepareTemplateRequest(name=name)
        with self._connection.transport.stream(rpc.PREPARE_TEMPLATE, request) as messages:
            for message in messages:
                self._connection.answered = True
                if message.HasField("template"):
                    return decode(Template, message.template)
                if message.HasField("progress"):
                    on_progress(decode(BuildProgress, message.progress))
        raise ProtocolError("the build ended with no template")

    def _replace_template(self, template: pb.Template) -> Template:
        """As after a build, one that it replaces keeps its sharing and its warm pool."""
        with suppress(NotFoundError):
            old = self.template(template.name)
            if old.tenant == (self._connection.call(rpc.GET_CALLER, pb.GetCallerRequest())).tenant:
                template.shared, template.warm_pool = old.shared, old.warm_pool
        request = pb.PutTemplateRequest(template=template)
        return decode(Template, (self._connection.call(rpc.PUT_TEMPLATE, request)).template)


def _argv(command: str | Sequence[str] | None) -> Sequence[str] | None:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else command


def _set_source(spec: pb.BuildSpec, image: str, dockerfile: AnyPath | None, context: AnyPath | None) -> str | None:
    """Returns all that the daemon may read of this machine."""
    kind, colon, local = image.partition(":")
    if dockerfile is not None:
        spec.dockerfile = read_document(dockerfile)
        with suppress(FileNotFoundError):
            spec.ignore_rules = read_document(f"{os.fspath(dockerfile)}.dockerignore")
        root = os.fspath(context or os.path.dirname(dockerfile) or ".")
        os.scandir(root).close()
    elif colon and kind in LOCAL_IMAGE_KINDS:
        root, _, spec.local_image = (local, "", "") if os.path.exists(local) else local.partition(":")
        os.stat(root)
    else:
        spec.image = image
        return None
    return os.path.realpath(root)

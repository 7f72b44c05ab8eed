"""Has the daemon's builder read a Compose file, and sends it the variables and the files that this needs."""

import codecs
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from sandtree import AsyncClient
from sandtree import _proto as pb
from sandtree._async.templates import LOCAL_IMAGE_KINDS
from sandtree._data import read_document
from sandtree.errors import InvalidArgumentError, ProtocolError

from . import Container, Health, Recipe

# The file alone, then with its `.env`, and then with its `env_file`.
_ROUNDS = 3


async def read(client: AsyncClient, path: str, variables: Mapping[str, str], base: Recipe | None = None) -> Container:
    """`variables` go over the process's. `base` has the image or the Dockerfile of a service that names neither."""
    with _in(path):
        file = pb.ComposeFile(content=read_document(path), image_is_optional=base is not None)
        return await _read(client, _Request(file, os.path.dirname(os.path.abspath(path)), variables), base)


async def parse(client: AsyncClient, content: object, folder: str) -> Container:
    """As `read`, for a file's content. It has no `.env`."""
    with _in("the Compose configuration"):
        file = pb.ComposeFile(content=json.dumps(content, ensure_ascii=False, default=str).encode(), dotenv=b"")
        return await _read(client, _Request(file, folder, {}), None)


async def service_name(client: AsyncClient, path: str) -> str:
    """It needs no variables, so a file can be checked before they are known."""
    with _in(path):
        return (await client._read_compose(pb.ComposeFile(content=read_document(path), name_only=True))).service.name


def decode(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8", errors="replace")


@contextmanager
def _in(place: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{place}: {error}") from None


class _Request:
    """The daemon may be somebody else's, so it gets only named variables, and named paths outside the folder."""

    def __init__(self, file: pb.ComposeFile, folder: str, variables: Mapping[str, str]) -> None:
        self.file = file
        self.folder = folder
        self._variables = {**os.environ, **variables}
        self._written = ""
        self._add_variables(file.content)

    def add_files(self, asked: pb.ComposeResult) -> None:
        if asked.needs_dotenv:
            path = os.path.join(self.folder, ".env")
            self.file.dotenv = read_document(path) if os.path.isfile(path) else b""
            self._add_variables(self.file.dotenv)
        for path in [self.checked(path) for path in asked.needed_env_files]:
            self.file.env_files[path] = read_document(os.path.join(self.folder, path))
            self._add_variables(self.file.env_files[path])

    def checked(self, path: str, *, from_folder: bool = True) -> str:
        """Refuses a path from the daemon unless it lies in the file's folder, or under one that is written down."""
        names = path.split("/")
        if from_folder and ".." not in names and not path.startswith(("/", "~")):
            return path
        for count in range(1, len(names) + 1):
            start, rest = "/".join(names[:count]), names[count:]
            # As a whole path, or before a name that has a variable in it.
            written = rf"(?<![\w/.~]){re.escape(start)}(?:/?(?![\w/.~-])|/[\w.-]*\$)"
            stays_under = ".." not in rest or "/".join(["", *rest]) in self._written
            if start and stays_under and re.search(written, self._written):
                return path
        raise InvalidArgumentError(f"it leads to {path!r}, which neither it nor one of its variables spells out")

    def _add_variables(self, data: bytes) -> None:
        text = decode(data)
        self._written += f"\n{text}"
        for name, value in self._variables.items():
            if name in text and _takes_variable(text, name):
                try:
                    self.file.variables[name] = value
                except ValueError:
                    raise InvalidArgumentError(f"the variable {name} is not UTF-8") from None
                self._written += f"\n{value}"


def _takes_variable(text: str, name: str) -> bool:
    """Whether a file substitutes the variable, or names it with no value of its own, which passes it on."""
    word = rf"(?<!\w){re.escape(name)}(?!\w)"
    its_value = r"""["']?[ \t]*(=|:[ \t]+(?!null\b|Null\b|NULL\b)[^\s~#,}*!&])"""
    return bool(re.search(rf"\$\{{?{word}|^(?![ \t]*#).*{word}(?!{its_value})", text, re.ASCII | re.MULTILINE))


async def _read(client: AsyncClient, request: _Request, base: Recipe | None) -> Container:
    for _ in range(_ROUNDS):
        result = await client._read_compose(request.file)
        if result.HasField("service"):
            return _container(result.service, _recipe(result.service, request, base))
        request.add_files(result)
    raise ProtocolError("the daemon keeps asking for a Compose file's other files")


def _recipe(service: pb.ComposeService, request: _Request, base: Recipe | None) -> Recipe:
    if service.HasField("build"):
        build = service.build
        context = os.path.join(request.folder, os.path.expanduser(request.checked(build.context)))
        return Recipe(
            dockerfile=os.path.join(context, request.checked(build.dockerfile)),
            context=context,
            target=build.target or None,
            args=tuple(sorted(build.args.items())),
            no_cache=build.no_cache,
            network="none" if build.offline else "open",
        )
    kind, colon, local = service.image.partition(":")
    if colon and kind in LOCAL_IMAGE_KINDS:
        request.checked(local, from_folder=False)
    return base if base and not service.image else Recipe(image=service.image)


def _container(service: pb.ComposeService, recipe: Recipe) -> Container:
    size, defaults, check = service.size, service.defaults, service.health_check
    return Container(
        recipe=replace(
            recipe,
            cpus=size.cpus or None,
            memory_mib=size.memory_mib or None,
            user=defaults.user or None,
            cwd=defaults.cwd or None,
        ),
        entrypoint=tuple(service.entrypoint.argv) if service.HasField("entrypoint") else None,
        command=tuple(service.command.argv) if service.HasField("command") else None,
        health=Health(
            argv=tuple(check.command.argv) if check.HasField("command") else None,
            timeout=check.timeout.ToNanoseconds() / 1e9,
            total_timeout=check.total_timeout.ToNanoseconds() / 1e9,
        ),
        env=dict(defaults.env),
        network="none" if service.offline else "open",
        processes=service.limits.processes,
    )

"""Logins to registries: as the caller gives them, or as Docker and Podman keep them in a file."""

import base64
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sandtree import _proto as pb
from sandtree._data import read_document
from sandtree.errors import InvalidArgumentError

Logins = Mapping[str, tuple[str, str]] | str | os.PathLike[str]
"""A user and a password for each registry's host, or a file of them."""


def find(logins: Logins | None) -> dict[str, pb.RegistryLogin]:
    """No file is read unless it is named: the daemon may be somebody else's."""
    if logins is None:
        logins = os.environ.get("SANDTREE_REGISTRY_AUTH") or {}
    pairs = logins if isinstance(logins, Mapping) else _read(logins)
    for host, pair in pairs.items():
        if not _is_pair(pair):
            raise InvalidArgumentError(f"the login for {host} must be a pair of a user and a password")
    return {host: pb.RegistryLogin(username=user, password=password) for host, (user, password) in pairs.items()}


def _is_pair(pair: object) -> bool:
    return isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(part, str) for part in pair)


def _read(path: str | os.PathLike[str]) -> dict[str, tuple[str, str]]:
    data, pairs = read_document(path), {}
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{os.fspath(path)} is not JSON: {error}") from None
    entries = document.get("auths") if isinstance(document, dict) else None
    for host, entry in entries.items() if isinstance(entries, dict) else ():
        if isinstance(entry, dict) and (pair := _pair(entry)):
            pairs[host] = pair
    if not pairs:
        raise InvalidArgumentError(f"{os.fspath(path)} has no login under `auths`; credential helpers are not asked")
    return pairs


def _pair(entry: dict[str, Any]) -> tuple[str, str] | None:
    with suppress(KeyError, TypeError, ValueError):
        user, password = base64.b64decode(entry["auth"], validate=True).decode().split(":", 1)
        return user, password
    pair: Any = (entry.get("username"), entry.get("password"))
    return pair if _is_pair(pair) else None

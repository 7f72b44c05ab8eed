"""Finding the daemon's address and token."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from sandtree.errors import InvalidArgumentError, UnreachableError

_OPTIONS: list[tuple[str, int | str]] = [
    # The token travels in the clear, so it goes to the daemon and never to a proxy from the environment.
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
    # A page of a thousand long paths or command lines is more than the default.
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.max_metadata_size", 64 << 10),
    # Otherwise a new client inherits another's wait to reconnect, which by default grows to two minutes.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Pings bound every wait. A daemon on one emulated CPU can be silent for a long time and still be well.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.ping_timeout_ms", 120_000),
    ("grpc.http2.max_pings_without_data", 0),
]


@dataclass(frozen=True)
class Endpoint:
    url: str
    target: str
    metadata: tuple[tuple[str, str], ...] = field(repr=False)
    options: list[tuple[str, int | str]] = field(repr=False)


def find(url: str | None, token: str | None) -> Endpoint:
    """The arguments, then the environment, then what `sandtree up` left in the home."""
    url = url or os.environ.get("SANDTREE_URL")
    token = token or os.environ.get("SANDTREE_TOKEN")
    if not url:
        url, saved_token = _saved()
        token = token or saved_token
    target = _target(url)
    token = (token or _saved_token_for(url)).strip()
    if not re.fullmatch(r"[ -~]+", token):
        raise InvalidArgumentError("the token has characters that no token has")
    # A socket's path is no valid authority.
    options = [*_OPTIONS, ("grpc.default_authority", "localhost")] if target.startswith("unix:") else _OPTIONS
    return Endpoint(url, target, (("authorization", f"Bearer {token}"),), options)


def _saved() -> tuple[str, str]:
    home = Path(os.environ.get("SANDTREE_HOME") or Path.home() / ".sandtree")
    path = home / "client.json"
    try:
        saved = json.loads(path.read_bytes())
    except FileNotFoundError:
        error = UnreachableError(f"no daemon is set up in {home}; run `sandtree up`")
        error.sent = False
        raise error from None
    except ValueError as cause:
        raise InvalidArgumentError(f"can't understand {path}: {cause}") from None
    match saved:
        case {"url": str(url), "token": str(token)}:
            return url, token
    raise InvalidArgumentError(f"can't understand {path}: it needs a url and a token")


def _saved_token_for(url: str) -> str:
    """The home's token goes only to the home's address."""
    try:
        saved_url, token = _saved()
        if saved_url.rstrip("/") == url.rstrip("/"):
            return token
    except (OSError, InvalidArgumentError):
        pass
    raise InvalidArgumentError(f"there is no token for {url}; pass one, or set SANDTREE_TOKEN")


def _target(url: str) -> str:
    if url.startswith("unix:///"):
        return "unix://" + quote(url.removeprefix("unix://"))
    found = re.fullmatch(r"http://([\w.-]+|\[[0-9a-fA-F:.]+\])(?::([0-9]{1,5}))?/*", url)
    if not found or int(found[2] or 0) > 65535:
        raise InvalidArgumentError(f"the daemon's address must be http://HOST:PORT or unix:///PATH, not {url}")
    return f"dns:///{found[1]}:{found[2] or 80}"

"""Finding the daemon's address, the token, and what vouches for the daemon's certificate."""

import ipaddress
import json
import os
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

import grpc

from sandtree.errors import InvalidArgumentError, UnreachableError

# The home of the daemon that the systemd unit runs, and the socket of the machine's own daemon.
_SYSTEM_HOME = Path("/var/lib/sandtree")
_SYSTEM_SOCKET = Path("/run/sandtree/daemon.sock")

_OPTIONS: list[tuple[str, int | str]] = [
    # The token may travel in the clear, so it goes to the daemon and never to a proxy from the environment.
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
    token: str = field(repr=False)
    options: list[tuple[str, int | str]] = field(repr=False)
    tls: grpc.ChannelCredentials | None = field(repr=False)
    tenant: str = ""

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        token = (("authorization", f"Bearer {self.token}"),) if self.token else ()
        return (*token, ("sandtree-tenant", self.tenant)) if self.tenant else token

    def for_tenant(self, tenant: str) -> "Endpoint":
        # The daemon has the rule for names. This is only what a header can carry.
        if not re.fullmatch(r"[!-~]+", tenant):
            raise InvalidArgumentError(f"{tenant!r} is no tenant's name")
        return replace(self, tenant=tenant)


@dataclass(frozen=True)
class _Saved:
    url: str = ""
    token: str = field(default="", repr=False)
    ca_file: str | None = None


def find(
    url: str | None,
    token: str | None,
    *,
    tenant: str | None = None,
    ca_file: str | os.PathLike[str] | None = None,
    allow_cleartext: bool | None = None,
) -> Endpoint:
    """The arguments, then the environment, then what `sandtree up` left in the home, then the machine's daemon."""
    url = url or os.environ.get("SANDTREE_URL")
    saved = _saved_for(url) if url else _saved()
    url = url or saved.url
    target = _target(url)
    if allow_cleartext is None:
        allow_cleartext = os.environ.get("SANDTREE_ALLOW_CLEARTEXT") == "1"
    if url.startswith("http:") and not allow_cleartext and not _is_loopback(target):
        raise InvalidArgumentError(
            f"the token would travel to {url} in clear text; use https://, or set SANDTREE_ALLOW_CLEARTEXT=1"
        )
    token = (token or os.environ.get("SANDTREE_TOKEN") or saved.token).strip()
    # On a Unix socket, the daemon knows the caller's account.
    if not token and not target.startswith("unix:"):
        raise InvalidArgumentError(f"there is no token for {url}; pass one, or set SANDTREE_TOKEN")
    if not re.fullmatch(r"[ -~]*", token):
        raise InvalidArgumentError("the token has characters that no token has")
    tls = None
    if url.startswith("https:"):
        tls = grpc.ssl_channel_credentials(_roots(ca_file or os.environ.get("SANDTREE_CA_FILE") or saved.ca_file))
    # A socket's path is no valid authority.
    options = [*_OPTIONS, ("grpc.default_authority", "localhost")] if target.startswith("unix:") else _OPTIONS
    endpoint = Endpoint(url, target, token, options, tls)
    tenant = tenant or os.environ.get("SANDTREE_TENANT")
    return endpoint.for_tenant(tenant) if tenant else endpoint


def _default_home() -> Path:
    own = Path.home() / ".sandtree"
    return (
        _SYSTEM_HOME if os.name == "posix" and os.geteuid() == 0 and _SYSTEM_HOME.exists() and not own.exists() else own
    )


def _saved() -> _Saved:
    chosen = os.environ.get("SANDTREE_HOME")
    home = Path(chosen) if chosen else _default_home()
    path = home / "client.json"
    try:
        saved = json.loads(path.read_bytes())
    except FileNotFoundError:
        if not chosen and _SYSTEM_SOCKET.exists():
            return _Saved(f"unix://{_SYSTEM_SOCKET}")
        error = UnreachableError(f"no daemon is set up in {home}; run `sandtree up`")
        error.sent = False
        raise error from None
    except ValueError as cause:
        raise InvalidArgumentError(f"can't understand {path}: {cause}") from None
    match saved:
        case {"url": str(url), "token": str(token)} if isinstance(saved.get("ca_file"), str | None):
            return _Saved(url, token, saved.get("ca_file"))
    raise InvalidArgumentError(f"can't understand {path}: it needs a url and a token, and any ca_file is a path")


def _saved_for(url: str) -> _Saved:
    """The home's token and CA file are only for the home's address."""
    # With no home folder at all, `Path.home` raises RuntimeError.
    with suppress(OSError, RuntimeError, InvalidArgumentError):
        saved = _saved()
        if saved.url.rstrip("/") == url.rstrip("/"):
            return saved
    return _Saved()


def _roots(ca_file: str | os.PathLike[str] | None) -> bytes | None:
    """Only the file's certificates, or else the system's. Where the system has no such file, grpcio has its own."""
    path = ca_file or ssl.get_default_verify_paths().cafile
    if path is None:
        return None
    try:
        roots = Path(path).read_bytes()
    except OSError as cause:
        raise InvalidArgumentError(f"can't read the CA file {os.fspath(path)}: {cause.strerror}") from None
    # For an empty file, grpcio would trust its own roots.
    if b"-----BEGIN CERTIFICATE-----" not in roots:
        raise InvalidArgumentError(f"the CA file {os.fspath(path)} has no certificate in PEM form")
    return roots


def _is_loopback(target: str) -> bool:
    host = target.removeprefix("dns:///").rpartition(":")[0].strip("[]").lower()
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _target(url: str) -> str:
    if url.startswith("unix:///"):
        return "unix://" + quote(url.removeprefix("unix://"))
    found = re.fullmatch(r"(https?)://([\w.-]+|\[[0-9a-fA-F:.]+\])(?::([0-9]{1,5}))?/*", url)
    if not found or int(found[3] or 0) > 65535:
        raise InvalidArgumentError(
            f"the daemon's address must be http://HOST:PORT, https://HOST:PORT or unix:///PATH, not {url}"
        )
    return f"dns:///{found[2]}:{found[3] or (443 if found[1] == 'https' else 80)}"

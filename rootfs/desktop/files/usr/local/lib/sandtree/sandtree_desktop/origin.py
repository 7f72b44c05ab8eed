"""A plugin for websockify."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from websockify.auth_plugins import AuthenticationError, BasePlugin


class SameOrigin(BasePlugin):
    """Or any page that a browser in the sandbox shows could take the keyboard."""

    def authenticate(self, headers: Mapping[str, str], target_host: str, target_port: int) -> None:
        own = f"http://{headers.get('Host')}"
        if urlsplit(own).hostname not in ("localhost", "127.0.0.1", "::1") or headers.get("Origin", own) != own:
            raise AuthenticationError(response_msg="Only the desktop's own page may connect")

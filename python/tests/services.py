"""A front of the tests' own, with a gateway or an agent, for the daemon in SANDTREE_HOME."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
from support import eventually

PROGRAM = os.environ.get("SANDTREE_BIN", "sandtree")
TENANT = "gateway"


def cli(*arguments: str) -> str:
    return subprocess.run([PROGRAM, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def new_token(*flags: str, tenant: str = TENANT) -> str:
    return cli("tokens", "create", "--tenant", tenant, *flags)


def tenant_call(method: str, name: str, **fields: object) -> None:
    """Makes a call of TenantService as the operator."""
    saved = json.loads((Path(os.environ["SANDTREE_HOME"]) / "client.json").read_text())
    flags = ["-plaintext", "-expand-headers", "-H", "authorization: Bearer ${TOKEN}"]
    target = [saved["url"].removeprefix("http://").rstrip("/"), f"sandtree.v1.TenantService/{method}"]
    env = {**os.environ, "TOKEN": saved["token"], "no_proxy": "*", "NO_PROXY": "*"}
    subprocess.run(["grpcurl", *flags, "-d", json.dumps({"name": name, **fields}), *target], check=True, env=env)


def files_with(text: str, folder: Path) -> list[Path]:
    """Those whose name or bytes have it. One that goes meanwhile has neither."""
    found = []
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                if text in str(path) or (path.is_file() and text.encode() in path.read_bytes()):
                    found.append(path)
    return found


class Service:
    """`processes` has the front, and then the worker if there is one."""

    def __init__(self, name: str, home: Path, config: str) -> None:
        self.name, self.home = name, home
        (home / "run").mkdir()
        for each in ("gateway", "agent"):
            (home / f"run/last-{each}-port").write_text("0")
        (home / "config.toml").write_text(config)
        self.start()

    def start(self) -> None:
        shutil.copy(Path(os.environ["SANDTREE_HOME"]) / "client.json", self.home)
        published = self.home / f"run/{self.name}-url"
        published.unlink(missing_ok=True)
        self.processes = [self.spawn(role) for role in ["front", *(["agent-worker"] if self.name == "agent" else [])]]
        eventually(lambda: published.exists() or self.processes[0].poll() is not None)
        self.url = published.read_text()
        if self.name == "agent":
            eventually(lambda: httpx.get(f"{self.url}/jobs", timeout=600).status_code != 503)

    def spawn(self, role: str) -> "subprocess.Popen[bytes]":
        env = {**os.environ, "SANDTREE_HOME": str(self.home)}
        return subprocess.Popen([PROGRAM, "host-role", role], stdin=subprocess.PIPE, env=env)

    def stop(self) -> None:
        for process in self.processes:
            process.kill()
            process.communicate()


class Gateway(Service):
    def __init__(self, home: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        self.arrakis_url = f"http://127.0.0.1:{port}"
        e2b = "[gateway.e2b]\ndomain = 'localhost'\nnetwork = 'pypi.test'\n"
        arrakis = f"[gateway.arrakis]\nenabled = true\nport = {port}\ntenant = '{TENANT}'\n"
        super().__init__("gateway", home, e2b + arrakis)

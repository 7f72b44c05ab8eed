"""A gateway or an agent of the tests' own, in front of the daemon in SANDTREE_HOME."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

from support import eventually

PROGRAM = os.environ.get("SANDTREE_BIN", "sandtree")
TENANT = "faces"


def cli(*arguments: str) -> str:
    return subprocess.run([PROGRAM, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def new_token(*flags: str, tenant: str = TENANT) -> str:
    return cli("tokens", "create", "--tenant", tenant, *flags)


class Service:
    def __init__(self, name: str, command: str, home: Path, config: str) -> None:
        self.name, self.command, self.home = name, command, home
        (home / "run").mkdir()
        (home / f"run/last-{name}-port").write_text("0")
        (home / "config.toml").write_text(config)
        self.start()

    def start(self) -> None:
        shutil.copy(Path(os.environ["SANDTREE_HOME"]) / "client.json", self.home)
        published = self.home / f"run/{self.name}-url"
        published.unlink(missing_ok=True)
        env = {**os.environ, "SANDTREE_HOME": str(self.home)}
        self.process = subprocess.Popen([PROGRAM, self.command], stdin=subprocess.PIPE, env=env)
        eventually(lambda: published.exists() or self.process.poll() is not None)
        self.url = published.read_text()

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()


class Gateway(Service):
    def __init__(self, home: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        self.arrakis_url = f"http://127.0.0.1:{port}"
        e2b = "[gateway.e2b]\ndomain = 'localhost'\nnetwork = 'pypi.test'\n"
        arrakis = f"[gateway.arrakis]\nenabled = true\nport = {port}\ntenant = '{TENANT}'\n"
        super().__init__("gateway", "gateway", home, e2b + arrakis)

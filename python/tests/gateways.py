"""A gateway of the tests' own, in front of the daemon in SANDTREE_HOME."""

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


class Gateway:
    def __init__(self, home: Path) -> None:
        self.home = home
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        self.arrakis_url = f"http://127.0.0.1:{port}"
        (home / "run").mkdir()
        (home / "run/last-gateway-port").write_text("0")
        arrakis = f"[gateway.arrakis]\nenabled = true\nport = {port}\ntenant = '{TENANT}'\n"
        (home / "config.toml").write_text(f"[gateway.e2b]\ndomain = 'localhost'\nnetwork = 'pypi.test'\n{arrakis}")
        self.start()

    def start(self) -> None:
        shutil.copy(Path(os.environ["SANDTREE_HOME"]) / "client.json", self.home)
        published = self.home / "run/gateway-url"
        published.unlink(missing_ok=True)
        env = {**os.environ, "SANDTREE_HOME": str(self.home)}
        self.process = subprocess.Popen([PROGRAM, "gateway"], stdin=subprocess.PIPE, env=env)
        eventually(lambda: published.exists() or self.process.poll() is not None)
        self.url = published.read_text()

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()

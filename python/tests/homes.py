"""A home of a test's own, with an emulated host that either build can start."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from sandtree import Client


class Home:
    def __init__(self, folder: Path, program: str | Path) -> None:
        self.folder, self.program = folder, program
        self.env = {**os.environ, "SANDTREE_HOME": str(folder)}

    def cli(self, *arguments: str | Path, stdin: str = "") -> str:
        argv = [self.program, *arguments]
        done = subprocess.run(argv, env=self.env, input=stdin, stdout=subprocess.PIPE, text=True, timeout=1800)
        assert done.returncode == 0, done.stdout
        return done.stdout.strip()

    def client(self, token: str | None = None, tenant: str | None = None) -> Client:
        saved = json.loads((self.folder / "client.json").read_text())
        return Client(saved["url"], token or saved["token"], tenant=tenant)

    def exports(self, client: str) -> dict[str, str]:
        return dict(re.findall(r"(\w+)='(.*)'", self.cli("env", client)))

    def set_e2b_env(self, patch: pytest.MonkeyPatch) -> None:
        """E2B's client dials from native code, so these variables are all that keeps it on loopback."""
        exports = self.exports("e2b")
        assert exports["E2B_API_URL"].startswith("http://127.0.0.1:") and "E2B_SANDBOX_URL" in exports
        for name, value in exports.items():
            patch.setenv(name, value)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            self.cli("up")
            yield
        finally:
            try:
                self.cli("down", "--force")
            finally:
                self.print_logs()

    def print_logs(self) -> None:
        for log in sorted(self.folder.glob("logs/*.log")):
            print(f"--- the end of {log.name}", *log.read_text(errors="replace").splitlines()[-60:], sep="\n")


@contextmanager
def new_home(config: str = "") -> Iterator[Path]:
    # Not under pytest's own folder: that path is too long for the home's sockets, and is kept after the run.
    with tempfile.TemporaryDirectory(prefix="sandtree-home.") as name:
        folder = Path(name)
        (folder / "run").mkdir(mode=0o700)
        # Any free ports: the default ones may be a real daemon's.
        for file in ("last-port", "last-gateway-port", "last-agent-port"):
            (folder / "run" / file).write_text("0")
        (folder / "config.toml").write_text(f"[host]\nengine = 'emulated'\n{config}")
        yield folder

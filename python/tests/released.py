"""The released commit, and Python processes that have its SDK in place of today's."""

import os
import subprocess
import sys
from pathlib import Path

from support import REPOSITORY

RELEASED = REPOSITORY / "target/released"
SDK = RELEASED / "python/src"
PROGRAM = RELEASED / "bin/sandtree"
# Today's SDK is installed, and would be imported with no error if the released one were missing.
RUN_MODULE = """
import runpy, sys, sandtree
wanted, module = sys.argv.pop(1), sys.argv.pop(1)
assert sandtree.__file__ == wanted, f"{sandtree.__file__} is not the released SDK"
runpy.run_module(module, run_name="__main__", alter_sys=True)
"""


def extract(*flags: str) -> None:
    subprocess.run([REPOSITORY / "scripts/online.sh", REPOSITORY / "scripts/released.sh", *flags], check=True)


def run_module(module: str, *arguments: str | Path, cwd: Path, env: dict[str, str] | None = None) -> None:
    """As `python -m` does. The processes that it starts get the released SDK too."""
    argv = [sys.executable, "-c", RUN_MODULE, SDK / "sandtree/__init__.py", module, *arguments]
    subprocess.run(argv, cwd=cwd, env={**(env or os.environ), "PYTHONPATH": str(SDK)}, check=True)

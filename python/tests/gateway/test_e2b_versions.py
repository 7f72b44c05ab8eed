"""The range of E2B's Python clients that docs/compatibility.md states. The other tests use its newest."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from services import PROGRAM
from support import REPOSITORY

OLDEST, OLDEST_INTERPRETER = "2.7.0", "2.9.0"
TOUR = Path(__file__).with_name("e2b_tour.py")


def test_the_documented_range_is_the_tested_one():
    text = (REPOSITORY / "docs/compatibility.md").read_text()
    assert f"`e2b` {OLDEST} to {version('e2b')}" in text
    assert f"`e2b-code-interpreter` {OLDEST_INTERPRETER} to {version('e2b-code-interpreter')}" in text


@pytest.mark.full
@pytest.mark.slowest
@pytest.mark.usefixtures("e2b_env")
@pytest.mark.parametrize(
    "versions",
    [
        [OLDEST],
        # Its `connect` names the sandbox to the API, and not to the sandbox's own server.
        ["2.21.0"],
        # It checks the key's form.
        ["2.29.5", OLDEST_INTERPRETER],
        [version("e2b"), version("e2b-code-interpreter")],
    ],
    ids="+".join,
)
def test_a_client_in_the_range_works_with_the_exports_of_sandtree_env(versions, tmp_path):
    wanted = [f"{name}=={number}" for name, number in zip(["e2b", "e2b-code-interpreter"], versions, strict=False)]
    pip = [REPOSITORY / "scripts/online.sh", sys.executable, "-m", "pip"]
    install = [*pip, "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
    subprocess.run([*install, "--target", tmp_path, "dockerfile-parse==2.0.1", *wanted], check=True)
    env = {**os.environ, "PYTHONPATH": f"{tmp_path}:{TOUR.parent.parent}", "SANDTREE_TOKEN": os.environ["E2B_API_KEY"]}
    line = 'exports=$("$0" env e2b) && eval "$exports" && exec "$@"'
    ran = subprocess.run(
        ["sh", "-c", line, PROGRAM, sys.executable, TOUR, *versions], env=env, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr

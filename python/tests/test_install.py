"""The package installs with no protoc, and then works."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from support import REPOSITORY

PROBE = "import sandtree; print(sandtree.__file__, sandtree.Client().template('base').name)"


def run(*argv, **options) -> str:
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def checkout(tmp_path):
    """A repository with the SDK as it is now, committed or not, and without proto/."""
    root = tmp_path / "checkout"
    shutil.copytree(REPOSITORY / "python", root / "python", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    shutil.copy(REPOSITORY / ".gitignore", root)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add the SDK"]):
        run(*git, *arguments, cwd=root)
    return root


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
@pytest.mark.usefixtures("daemon")
def test_it_installs_and_reaches_the_daemon(source, checkout, tmp_path):
    pip = [sys.executable, "-m", "pip", "-q"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    requirement = f"git+{checkout.as_uri()}#subdirectory=python"
    if source == "wheel":
        run(*pip, "wheel", *offline, "-w", tmp_path, checkout / "python")
        [requirement] = tmp_path.glob("sandtree-*-py3-none-any.whl")
        with zipfile.ZipFile(requirement) as wheel:
            assert {"sandtree/py.typed", "sandtree/_proto/files_pb2.pyi"} <= set(wheel.namelist())
    run(*pip, "install", *offline, "--target", tmp_path / "site", requirement)
    assert run(sys.executable, "-c", PROBE, cwd=tmp_path / "site") == f"{tmp_path}/site/sandtree/__init__.py base\n"


@pytest.mark.full
@pytest.mark.usefixtures("daemon")
def test_its_declared_dependencies_are_enough_at_their_oldest(checkout, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    (tmp_path / "oldest").write_text("grpcio==1.71.*\nprotobuf==5.29.*\n")
    pip = [REPOSITORY / "scripts/online.sh", python, "-m", "pip"]
    run(*pip, "-q", "install", "-c", tmp_path / "oldest", f"git+{checkout.as_uri()}#subdirectory=python")
    assert run(python, "-W", "error", "-c", PROBE).endswith(" base\n")

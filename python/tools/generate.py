"""Writes the SDK's generated code: `_proto/` from the protocol, and `_sync/` from `_async/`.

Usage: scripts/python-generate.sh [--check]
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

PROJECT = Path(__file__).resolve().parent.parent
PACKAGE = PROJECT / "src/sandtree"
PROTOCOL = PROJECT.parent / "proto"
# An old grpcio-tools, from scripts/python-env.sh: generated code needs a runtime at least as new as its protoc.
PROTOC = Path(sys.prefix) / "protoc"
# The one file of `_async/` and of `_sync/` that is written by hand.
BY_HAND = "runtime.py"

UNASYNC = [
    (r"\basync (def|with|for)\b", r"\1"),
    (r"\bawait ", ""),
    (r"\bAwaitable\[(\w+)\]", r"\1"),
    (r"\bAsync(?=[A-Z])", ""),
    (r"\b__a(enter|exit)__\b", r"__\1__"),
    (r"\ba(close|closing|next)\b", r"\1"),
    (r"\basynccontextmanager\b", "contextmanager"),
    (r"\benter_async_context\b", "enter_context"),
    (r" *@runtime\.enterable\n", ""),
]


def banner(source: str) -> str:
    return f"# Generated from {source} by scripts/python-generate.sh. Do not edit.\n"


def protocol(scratch: Path) -> dict[str, str]:
    sources = sorted(str(path.relative_to(PROTOCOL)) for path in (PROTOCOL / "sandtree/v1").glob("*.proto"))
    (scratch / "sandtree").mkdir()
    shutil.copy(PROJECT / "tools/standard.proto", scratch / "sandtree")
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOCOL}", f"-I{scratch}"]
    outputs = [f"--python_out={scratch}", f"--pyi_out={scratch}", f"--descriptor_set_out={scratch}/set"]
    env = {**os.environ, "PYTHONPATH": str(PROTOC)}
    subprocess.run([*protoc, *outputs, *sources, "sandtree/standard.proto"], check=True, env=env)

    files = {}
    for path in scratch.rglob("*_pb2.py*"):
        text = path.read_text().replace("from sandtree.v1 import", "from sandtree._proto import")
        files[f"_proto/{path.name}"] = re.sub(r"'sandtree\.(?:v1\.)?(\w+_pb2)'", r"'sandtree._proto.\1'", text)

    messages, calls = banner("proto/"), banner("proto/")
    calls += "from sandtree import _proto as pb\nfrom sandtree._wire import Rpc\n\n"
    names = []
    for file in FileDescriptorSet.FromString((scratch / "set").read_bytes()).file:
        defined = [item.name for item in file.message_type] + [item.name for item in file.enum_type]
        messages += f"from .{Path(file.name).stem}_pb2 import {', '.join(defined)}\n"
        names += defined
        for service in file.service:
            for method in service.method:
                request, response = (f"pb.{name.split('.')[-1]}" for name in (method.input_type, method.output_type))
                constant = re.sub(r"(?<=.)(?=[A-Z])", "_", method.name).upper()
                calls += f'{constant} = Rpc("/{file.package}.{service.name}/{method.name}", {request}, {response})\n'
    files["_proto/__init__.py"] = f"{messages}\n__all__ = {sorted(names)}\n"
    files["_proto/rpc.py"] = calls
    return files


def blocking() -> dict[str, str]:
    files = {}
    for path in (PACKAGE / "_async").glob("*.py"):
        if path.name != BY_HAND:
            text = path.read_text()
            for pattern, replacement in UNASYNC:
                text = re.sub(pattern, replacement, text)
            files[f"_sync/{path.name}"] = banner(f"_async/{path.name}") + text
    return files


def tidy(name: str, text: str) -> str:
    if "_pb2" in name:
        return text
    for action in (["check", "--fix-only", "--select=I,F401,RUF022"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *action, "--quiet", f"--stdin-filename={PACKAGE / name}"]
        text = subprocess.run(ruff, input=text, stdout=subprocess.PIPE, text=True, check=True, cwd=PROJECT).stdout
    return text


def main() -> None:
    if sys.argv[1:] not in ([], ["--check"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        wanted = {name: tidy(name, text) for name, text in (protocol(Path(scratch)) | blocking()).items()}
    paths = [*PACKAGE.glob("_proto/*.py*"), *PACKAGE.glob("_sync/*.py")]
    found = {str(path.relative_to(PACKAGE)): path.read_text() for path in paths if path.name != BY_HAND}
    stale = sorted(name for name in wanted | found if wanted.get(name) != found.get(name))
    if sys.argv[1:] and stale:
        sys.exit(f"generated code is out of date ({', '.join(stale)}); run scripts/python-generate.sh")
    for name in stale:
        if name in wanted:
            (PACKAGE / name).write_text(wanted[name])
        else:
            (PACKAGE / name).unlink()


if __name__ == "__main__":
    main()

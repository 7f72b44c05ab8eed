"""One package for pip, one for npm, and one repository for git, each called "greeting"."""

import functools
import io
import json
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

# A test may put files of its own here.
INDEX = Path("/tmp/index")
WHEEL = "greeting-1.0-py3-none-any.whl"


def wheel():
    files = {
        "greeting.py": "print('hello from pip')",
        "greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        "greeting-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greeting-1.0.dist-info/RECORD": "",
    }
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def tarball():
    files = {"package.json": '{"name": "greeting", "version": "1.0.0"}', "index.js": "console.log('hello from npm')"}
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return data.getvalue()


@functools.cache
def repository():
    folder = tempfile.mkdtemp()
    script = """git init -q -b main && echo hello from git > greeting && git add greeting
        git -c user.name=n -c user.email=n@example.com commit -q -m one"""
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
    return folder


def upload_pack(*options, request=b""):
    command = ["git", "upload-pack", "--stateless-rpc", *options, repository()]
    return subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout


def answer(request):
    """The content type, or None where there is no such page, and the body."""
    match request.path.split("/")[1:]:
        case ["pip", "greeting", ""]:
            return "text/html", f'<a href="/pip/{WHEEL}">{WHEEL}</a>'.encode()
        case ["pip", name] if name == WHEEL:
            return "application/zip", wheel()
        case ["index", *_, name] if (INDEX / name).is_file():
            return "text/html" if name.endswith(".html") else "application/octet-stream", (INDEX / name).read_bytes()
        case ["npm", "greeting"]:
            url = f"https://{request.headers['Host']}/npm/greeting.tgz"
            version = {"name": "greeting", "version": "1.0.0", "dist": {"tarball": url}}
            package = {"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
            return "application/json", json.dumps(package).encode()
        case ["npm", "greeting.tgz"]:
            return "application/gzip", tarball()
        case ["git", "info", "refs?service=git-upload-pack"]:
            references = b"001e# service=git-upload-pack\n0000" + upload_pack("--advertise-refs")
            return "application/x-git-upload-pack-advertisement", references
        case ["git", "git-upload-pack"]:
            wants = request.rfile.read(int(request.headers["Content-Length"]))
            return "application/x-git-upload-pack-result", upload_pack(request=wants)
    request.close_connection = True
    return None, b""

"""Stores one of everything in a home. It runs with the released SDK, so it can use nothing newer.

Usage: released_home.py HOME FOLDER         The exports go to FOLDER, and so does stored.json, which says what was made.
"""

import json
import random
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import released
from homes import Home
from images import busybox, oci_layout, write
from support import eventually

from sandtree import CheckpointMode, CheckpointPolicy, Client, Limits, Sandbox

TENANT = "acme"
DAY = 86_400
DATA = random.Random(1).randbytes(1 << 20)
COMMIT = "3f9c2ab71e" * 4
SECRET = "Bearer kept-from-the-guest"
API = "api.test:8443"
# Its sum is in no file.
ADDER = "sum=0; while read number; do sum=$((sum + number)); echo $sum; done"
DOCKERFILE = "FROM scratch\nCOPY root /\nRUN echo by a step >/built\nENV FROM=dockerfile\nUSER app\nWORKDIR /tmp\n"
SMALL = {"memory_mib": 128, "disk_mib": 64}

API_SERVER = """
import socket, ssl
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/tmp/server.pem")
socket.setdefaulttimeout(300)
listener = socket.create_server(("127.0.0.1", 8443))
open("/tmp/ready", "w").close()
with context.wrap_socket(listener.accept()[0], server_side=True) as peer, peer.makefile("rb") as request:
    head = b"".join(iter(request.readline, b"\\r\\n"))
    peer.sendall(b"HTTP/1.1 200 OK\\r\\nconnection: close\\r\\ncontent-length: %d\\r\\n\\r\\n%s" % (len(head), head))
"""
# The emulated host has no Python but the one in the image. The mounts end with the server, so `down` finds none.
START_API_SERVER = """
set -e
mkdir -p /tmp/api/root; cd /tmp/api; rm -f ready
echo '127.0.0.1 api.test' >>/etc/hosts
cat >server.pem <<'END'\n{pem}END
cat >server.py <<'END'\n{server}END
unshare -m sh -ec 'mount -t squashfs -o ro /var/lib/sandtree/blobs/{image} root; mount -o bind . root/tmp
    exec chroot root python3 /tmp/server.py' </dev/null >log 2>&1 &
until [ -e ready ]; do kill -0 $! || {{ cat log >&2; exit 1; }}; sleep 0.1; done
"""


def make_certificates(folder: Path) -> None:
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2"
    for options in (
        "-subj /CN=authority -addext keyUsage=keyCertSign -keyout authority.key -out authority.pem",
        "-subj /CN=server -CA authority.pem -CAkey authority.key -addext basicConstraints=CA:false"
        " -addext subjectAltName=DNS:api.test -keyout server.key -out server.pem",
    ):
        subprocess.run(f"{new} {options}".split(), cwd=folder, check=True)


def headers_that_arrive(home: Home, box: Sandbox) -> list[str]:
    """No call shows a secret's value, so a server on the emulated host's loopback echoes one request of the guest's."""
    with home.client() as client:
        image = client.template("base").image_digests[0].removeprefix("sha256:")
    pem = (home.folder / "server.pem").read_text() + (home.folder / "server.key").read_text()
    home.cli("host-shell", START_API_SERVER.format(pem=pem, server=API_SERVER, image=image))
    return box.run(["curl", "-sS", f"https://{API}/"], timeout=120).check().stdout.splitlines()


def add(box: Sandbox, number: int) -> int:
    """Gives the adder's new sum."""
    adder = box.command("adder")
    offset = adder.info().stdout_bytes
    adder.write(f"{number}\n")

    def line() -> bytes:
        printed = b"".join(output.data for output in adder.output(stdout_offset=offset, follow=False))
        return printed if printed.endswith(b"\n") else b""

    return int(eventually(line))


def plain(value: object):
    """As JSON has it, which both SDKs' processes can read."""
    return json.loads(json.dumps(value, default=lambda one: asdict(one) if hasattr(one, "__dict__") else str(one)))


def records(client: Client) -> dict:
    """What a tenant can list without waking a sandbox."""
    # The daemon collects snapshots of the other kinds when it likes.
    kinds = ("requested", "automatic", "temporary")
    sandboxes = client.sandboxes()
    return plain(
        {
            "templates": {template.name: template for template in client.templates()},
            "snapshots": {snapshot.id: snapshot for snapshot in client.snapshots() if snapshot.kind in kinds},
            "sandboxes": {sandbox.id: sandbox for sandbox in sandboxes},
            "commands": {sandbox.id: plain(client.sandbox(sandbox.id).commands()) for sandbox in sandboxes},
            "tokens": {token.id: token for token in client.tokens()},
            "secrets": client.secrets(),
        }
    )


def create_once(client: Client) -> Sandbox:
    return client.create(
        "built",
        env={"OWN": "variable"},
        labels={"holds": "tree"},
        limits=Limits(processes=99),
        lifetime=DAY,
        after_lifetime="pause",
        request_id="the-tree",
    )


def store_templates(home: Home, client: Client, folder: Path) -> None:
    busybox(folder / "context/root")
    dockerfile = write(folder / "context", {"Dockerfile": DOCKERFILE}) / "Dockerfile"
    start = "echo $$ >pid; mv pid ready; exec sleep 999999"
    client.build_template("built", dockerfile=dockerfile, start=start, ready="test -e ready", timeout=77, **SMALL)
    home.cli("templates", "share", "built")
    client.build_template("private", image=oci_layout(folder / "layout", "--config.env=FROM=image"), **SMALL)
    home.cli("templates", "pool", "private", "1")
    home.cli("templates", "export", "built", folder / "template.export")


def store_tree(home: Home, client: Client, folder: Path) -> dict:
    """`first` has the children `left` and `right`, and the sandbox has gone on from `right`."""
    box = create_once(client)
    box.start(ADDER, open_stdin=True, service="adder")
    box.files.write("data", DATA, mode=0o640)
    box.files.write(".git/HEAD", f"{COMMIT}\n")
    box.run("ln -s data link; echo first >note").check()
    assert add(box, 1) == 1
    home.cli("snapshot", box.id, "--name", "first", "--label", "stage=é 1")

    # Only a deleted snapshot has stored this file.
    box.files.write("inherited", DATA[::-1])
    deleted = box.snapshot("deleted")
    box.files.write("note", "left\n")
    assert add(box, 10) == 11
    box.snapshot("left", labels={"side": "left"}, lifetime=DAY)
    client.delete_snapshot(deleted)
    home.cli("snapshots", "export", "left", folder / "left.export")
    client.build_template("saved", snapshot="left")

    box.rollback("first")
    box.files.write("note", "right\n")
    assert add(box, 100) == 101
    box.snapshot("right", labels={"side": "right"})
    box.files.write("note", "latest\n")
    ended = box.start("echo out; echo err >&2; exit 3")
    ended.wait(120)
    assert add(box, 1000) == 1101
    box.pause()
    return {"tree": box.id, "ended": ended.id}


def store_tenant(home: Home, client: Client) -> dict:
    user = home.cli("tokens", "create", "--tenant", TENANT, "--description", "the user", "--lifetime", "30d")
    revoked = client.create_token(tenant=TENANT)
    client.revoke_token(revoked)
    with home.client(user) as tenant:
        box = tenant.create("built", checkpoints=CheckpointPolicy(CheckpointMode.BEFORE_COMMAND, 5))
        box.files.write("note", "the tenant's\n")
        box.snapshot("first")
        box.run("echo spoilt >note").check()
        box.pause()
        tokens = {
            "operator": (home.folder / "token").read_text(),
            "user": user,
            "revoked": revoked.secret,
            "viewer": tenant.create_token("viewer").secret,
            "sandbox": tenant.create_token(sandbox_id=box.id).secret,
        }
    return {"tenants": box.id, "tokens": tokens}


def store_networked(home: Home, client: Client) -> dict:
    home.cli("secrets", "put", "key", "--host", API, "--header", "x-key", stdin=SECRET)
    box = client.create("python", network=[API], secrets=["key"])
    box.run_code("answer = 6 * 7", check=True)
    box.files.write("site/index.html", "a page")
    box.start("python3 -m http.server 8000 --bind 127.0.0.1 --directory site")
    eventually(lambda: 8000 in [listening.port for listening in box.ports()])
    box.snapshot("unsent")
    assert f"x-key: {SECRET}" in headers_that_arrive(home, box)
    box.pause()
    return {"networked": box.id, "preview": box.preview(8000, lifetime=DAY).path_url}


def main(home: Home, folder: Path) -> None:
    with home.client() as client, home.client(tenant=TENANT) as tenant:
        store_templates(home, client, folder)
        made = store_tree(home, client, folder) | store_tenant(home, client) | store_networked(home, client)
        made["records"] = {"operator": records(client), "tenant": records(tenant)}

        # This one is left for `down` to pause, in a tenant whose records are not compared.
        with home.client(tenant="busy") as busy:
            box = busy.create("built")
            box.start(ADDER, open_stdin=True, service="adder")
            assert add(box, 5) == 5
        made["running"] = box.id
        made["audit"] = plain(client.audit(all_tenants=True).entries)
        made["usage"] = plain(tenant.usage())
    (folder / "stored.json").write_text(json.dumps(made))


if __name__ == "__main__":
    main(Home(Path(sys.argv[1]), released.PROGRAM), Path(sys.argv[2]))

"""What an operator does with a server, in order. Each `follow` runs a section of docs/install.md as it is written."""

import abc
import json
import re
import shlex

from earlier import IMAGE_MARK
from server import Server
from systems import REPOSITORY, System

# Keeps a count in memory only. Each line written to /tmp/ask adds one.
COUNTER = "mkfifo /tmp/ask /tmp/tell; n=0; while read -r _ </tmp/ask; do n=$((n + 1)); echo $$ $n >/tmp/tell; done"
MCP_SESSION = [
    {
        "id": 1,
        "method": "initialize",
        "params": {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}},
    },
    {"method": "notifications/initialized"},
    {"id": 2, "method": "tools/call", "params": {"name": "run_command", "arguments": {"command": "echo $((6 * 7))"}}},
]


def commands_under(heading: str) -> str:
    page = (REPOSITORY / "docs/install.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    [commands] = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    return commands


class Operator(abc.ABC):
    """The steps of both engines. `engines.py` has what differs."""

    engine: str
    doctors_verdict: str

    def __init__(self, server: Server, system: System):
        self.server, self.sh, self.system = server, server.sh, system

    @abc.abstractmethod
    def instances(self) -> set[str]:
        """For each running sandbox, the id of one process that lasts as long as it does."""

    @abc.abstractmethod
    def check_runtime(self, box: str, is_earlier: bool) -> None:
        """Fails unless the sandbox runs on that release's kernel, or on its crun and CRIU."""

    def steps(self):
        return [
            self.boot_a_stock_system,
            self.install_the_package,
            self.run_the_demo_as_a_member_of_the_group,
            self.refuse_a_user_outside_the_group,
            self.use_the_sdk,
            self.start_work,
            self.use_mcp_and_the_gateway,
            self.keep_each_sandbox_in_its_own_cgroup,
            self.upgrade_while_sandboxes_run,
            self.give_new_sandboxes_the_new_image,
            self.reboot_and_find_everything,
            self.pause_at_a_stop_and_start_through_the_unit,
            self.name_each_fault_before_up_meets_it,
            self.remove_the_package,
            self.start_from_the_tarball_with_sudo,
        ]

    def follow(self, heading: str, release: str = "new") -> str:
        return self.sh(f"cd /mnt/{release}\n{commands_under(heading)}")

    def run_in(self, box: str, script: str) -> str:
        return self.sh(f"sandtree exec {box} --timeout 300 -- bash -c {shlex.quote(script)}")

    def count(self, box: str) -> str:
        return self.run_in(box, "until [ -p /tmp/tell ]; do sleep 1; done; echo >/tmp/ask; cat /tmp/tell")

    def listed(self, what: str, key: str) -> dict[str, object]:
        return {each["id"]: each[key] for each in json.loads(self.sh(f"sandtree {what} --json"))}

    def boot_a_stock_system(self):
        self.server.wait_until_booted()
        assert self.sh("findmnt -no FSTYPE /; command -v sandtree mmdebstrap criu crun || true") == "ext4"
        assert (self.server.attempt("test -e /dev/kvm")[0] == 0) == self.system.has_kvm
        # As another program that uses Firecracker leaves it. By default the jailer moves VMs there.
        self.sh("sudo mkdir /sys/fs/cgroup/firecracker")

    def install_the_package(self):
        report = self.follow("Install the package", "earlier")
        assert re.search(rf"{self.doctors_verdict} +engine +{self.engine}", report), report
        assert re.search(r"ok +memory verification", report), report
        assert self.sh("systemctl is-active sandtree; systemctl is-enabled sandtree") == "active\nenabled"
        assert self.server.attempt("sudo test -e /var/cache/sandtree")[0] == 1, "something was downloaded or built"
        offered = "source /usr/share/bash-completion/completions/sandtree; COMP_WORDS=(sandtree roll); COMP_CWORD=1"
        assert self.sh(f"{offered}; _sandtree sandtree roll sandtree; echo $COMPREPLY") == "rollback"

    def run_the_demo_as_a_member_of_the_group(self):
        assert self.follow("Run a sandbox").endswith("ok: none is left")
        caller = json.loads(self.sh("sandtree tokens whoami --json"))
        assert (caller["subject"], caller["tenant"], caller["role"]) == ("unix:alice", "default", "user")
        assert json.loads(self.sh("sudo sandtree tokens whoami --json"))["role"] == "admin"
        assert "already up" in self.sh("sandtree up") and "use sudo" in self.server.fails("sandtree down")

    def refuse_a_user_outside_the_group(self):
        for command in ("ls", "up", "doctor"):
            assert "sudo usermod -aG sandtree bob" in self.server.fails(f"sudo -iu bob sandtree {command}")

    def use_the_sdk(self):
        if self.system.python == "3.10":
            # The page says that the SDK needs a later Python than this system has.
            self.sh("sandtree rm $(sandtree create python)")
        else:
            assert self.follow("Install the Python SDK", "earlier").endswith("\n42")

    def start_work(self):
        self.box = self.sh("sandtree create")
        self.sh(f"sandtree exec {self.box} -d -- bash -c {shlex.quote(COUNTER)}")
        self.pid, count = self.count(self.box).split()
        assert count == "1"
        self.run_in(self.box, "echo first >note")
        self.sh(f"sandtree snapshot {self.box} --name first")
        self.run_in(self.box, "echo second >note")
        self.child = self.sh(f"sandtree fork {self.box}")
        self.python_box = self.sh("sandtree create python")
        self.run_in(self.python_box, f"test -e {IMAGE_MARK}")
        self.check_runtime(self.python_box, is_earlier=True)

    def use_mcp_and_the_gateway(self):
        lines = "\n".join(json.dumps({"jsonrpc": "2.0", **message}) for message in MCP_SESSION)
        answer = self.sh(
            f"coproc sandtree mcp --in {self.box}; echo {shlex.quote(lines)} >&${{COPROC[1]}}\n"
            'mapfile -n 2 -u ${COPROC[0]} answers; echo "${answers[1]}"'
        )
        assert "42" in json.loads(answer)["result"]["content"][0]["text"], answer
        ask = 'curl -sf -H "X-API-Key: $E2B_API_KEY" "$E2B_API_URL/templates/aliases/base"'
        assert "base" in self.sh(f'eval "$(sandtree env e2b)"; {ask}')

    def keep_each_sandbox_in_its_own_cgroup(self):
        self.server.wait_until(lambda: len(self.instances()) == 3, "three sandboxes run")
        groups = {self.sh(f"cut -d: -f3 /proc/{pid}/cgroup").removesuffix("/agent") for pid in self.instances()}
        assert len(groups) == 3 and all(re.fullmatch(r"/sandtree-[\w-]+/vm-\w+", group) for group in groups), groups
        assert all(self.sh(f"cat /sys/fs/cgroup{group}/memory.max").isdigit() for group in groups)

    def upgrade_while_sandboxes_run(self):
        daemon, instances = self.sh("systemctl show -P MainPID sandtree"), self.instances()
        self.sh("echo '# mine' | sudo tee -a /etc/sandtree/config.toml")
        self.follow("Upgrade the package")
        assert "earlier" not in self.sh("dpkg-query --show sandtree sandtree-bundle")
        assert self.sh("systemctl show -P MainPID sandtree") not in (daemon, "0")
        assert instances <= self.instances()
        assert self.count(self.box) == f"{self.pid} 2"
        assert self.sh("sudo tail -n 1 /var/lib/sandtree/config.toml") == "# mine"

    def give_new_sandboxes_the_new_image(self):
        digest = self.sh("cat /usr/lib/sandtree/bundle/image-files-*/sha256")
        self.server.wait_for(f"sandtree templates ls --json | grep {digest}")
        for template in ("base", "python"):
            box = self.sh(f"sandtree create {template}")
            self.run_in(box, f"test ! -e {IMAGE_MARK}")
            self.check_runtime(box, is_earlier=False)
            self.sh(f"sandtree rm {box}")
        self.run_in(self.python_box, f"test -e {IMAGE_MARK}")
        self.check_runtime(self.python_box, is_earlier=True)

    def reboot_and_find_everything(self):
        self.sh(f"sandtree snapshot {self.child}")
        sandboxes = self.listed("ls", "state")
        # The others are the daemon's own, and go when no sandbox needs them.
        snapshots = {each for each in self.listed("snapshots ls", "kind").items() if each[1] == "requested"}
        assert list(sandboxes.values()) == ["running"] * 3 and len(snapshots) == 2
        self.server.reboot()
        assert self.sh("systemctl show -P NRestarts sandtree") == "0"
        assert self.listed("ls", "state") == dict.fromkeys(sandboxes, "paused")
        assert snapshots <= self.listed("snapshots ls", "kind").items()
        assert (self.count(self.box), self.count(self.child)) == (f"{self.pid} 3", f"{self.pid} 2")
        assert self.run_in(self.box, "cat note") == "second"
        self.run_in(self.python_box, f"test -e {IMAGE_MARK}")
        self.sh(f"sandtree rollback {self.box} first")
        assert (self.count(self.box), self.run_in(self.box, "cat note")) == (f"{self.pid} 2", "first")
        self.check_runtime(self.box, is_earlier=True)
        self.sh("sudo sandtree fsck")

    def pause_at_a_stop_and_start_through_the_unit(self):
        self.sh("sudo systemctl stop sandtree")
        assert self.instances() == set()
        self.sh("sudo sandtree up; systemctl is-active sandtree")
        assert self.count(self.box) == f"{self.pid} 3"

    def name_each_fault_before_up_meets_it(self):
        self.sh(
            "truncate -s 8G /var/tmp/xfs; /sbin/mkfs.xfs -q /var/tmp/xfs\n"
            "sudo mkdir /srv/nodev; sudo mount -o nodev /var/tmp/xfs /srv/nodev"
        )
        # The first home's pool has left no room for another.
        for home, fix in (("/srv/second", "set `pool_gib = "), ("/srv/nodev/home", "mount -o remount,dev /srv/nodev")):
            for command in ("doctor", "up"):
                assert fix in self.server.fails(f"sudo SANDTREE_HOME={home} sandtree {command}")
        self.sh("sudo umount /srv/nodev")
        assert "sudo '/usr/bin/sandtree' up" in self.server.attempt("SANDTREE_HOME=~/own sandtree doctor")[1]

    def remove_the_package(self):
        self.follow("Remove the package")
        left = self.sh(
            "ps -eo comm | grep -E 'sandtree|firecracker' || true; grep sandtree /proc/mounts || true\n"
            "/sbin/losetup --list\n"
            "sudo find /etc /usr /run /sys/fs/cgroup -name '*sandtree*' -not -path '/run/systemd/*'"
        )
        assert left == "", left
        self.sh("sudo test -s /var/lib/sandtree/data/pool.xfs")
        self.follow("Delete the data")

    def start_from_the_tarball_with_sudo(self):
        output = self.follow("From the tarball")
        assert f"on the {self.engine} engine" in output and "Added alice to the group" in output, output
        assert self.run_in(self.sh("sandtree create"), "echo $((6 * 7))") == "42"
        assert "1 sandbox was paused" in self.sh("sudo sandtree down")

"""How an operator's steps see each engine."""

from earlier import KERNEL_MARK, TOOLS_MARK
from steps import Operator


class WithFirecracker(Operator):
    engine = "native"
    doctors_verdict = "ok"

    def instances(self):
        # Spare jails hold no VM.
        return set(self.sh("sudo find /proc/[0-9]*/fd -lname '*kvm-vm' 2>/dev/null | cut -d/ -f3 || true").split())

    def check_runtime(self, box, is_earlier):
        assert (KERNEL_MARK if is_earlier else "Debian") in self.run_in(box, "uname -v")


class WithContainers(Operator):
    engine = "container"
    # It warns of the shared kernel.
    doctors_verdict = "warning"

    def instances(self):
        return set(self.sh("cat /sys/fs/cgroup/sandtree-*/*/agent/cgroup.procs 2>/dev/null || true").split())

    def check_runtime(self, box, is_earlier):
        # A sandbox can't see its CRIU, but the daemon unpacks only the builds that it needs.
        files = self.sh("sudo find /var/lib/sandtree/data/pool/run/programs -type f").split()
        marked = [file.removesuffix("criu") + TOOLS_MARK in files for file in files if file.endswith("/criu")]
        assert is_earlier in marked, files

"""A system booted under QEMU, with no route out. For KVM, AMD-V is emulated."""

import shlex
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from systems import run

DEADLINE_SECONDS = 1800
# As in the emulated host: these features and kernel options are slow under emulation.
CPU = "max,erms=off,fsrm=off,la57=off,smap=off,pku=off,mpx=off"
KERNEL_OPTIONS = "root=/dev/vda rw console=ttyS0 quiet mitigations=off init_on_alloc=0 clearcpuid=rep_good"


class Server:
    """`downloads` is its /mnt. Commands run over SSH as alice, who may use sudo."""

    def __init__(self, root: Path, downloads: Path, work: Path, has_kvm: bool):
        self.work = work
        cpu = CPU if has_kvm else f"{CPU},svm=off"
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", work / "key")
        for folder, disk in ((root, "root.img"), (downloads, "downloads.img")):
            run("mkfs.ext4", "-q", "-E", "lazy_journal_init=1", "-N", "400000", "-d", folder, work / disk, "48G")
        debugfs = f"mkdir /home/alice/.ssh\ncd /home/alice/.ssh\nwrite {work}/key.pub authorized_keys\n"
        run("debugfs", "-w", work / "root.img", input=debugfs, stderr=subprocess.DEVNULL)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        [kernel], [initramfs] = root.glob("boot/vmlinuz-*"), root.glob("boot/initrd.img-*")
        self.qemu = subprocess.Popen(
            [
                *["qemu-system-x86_64", "-M", "q35", "-accel", "tcg", "-smp", "1", "-cpu", cpu, "-m", "6144"],
                *["-nodefaults", "-no-user-config", "-display", "none", "-serial", "file:console.log"],
                *["-kernel", kernel, "-initrd", initramfs, "-append", KERNEL_OPTIONS],
                *["-drive", "file=root.img,format=raw,if=virtio,cache=unsafe"],
                *["-drive", "file=downloads.img,format=raw,if=virtio,readonly=on"],
                *["-netdev", f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{self.port}-:22"],
                *["-device", "virtio-net-pci,netdev=net,romfile="],
            ],
            cwd=work,
            stdin=subprocess.DEVNULL,
        )

    def attempt(self, script: str, timeout: float = DEADLINE_SECONDS) -> tuple[int, str]:
        """The exit code, and both outputs."""
        settings = "BatchMode=yes StrictHostKeyChecking=no UserKnownHostsFile=/dev/null LogLevel=ERROR"
        settings += " ConnectTimeout=30 ServerAliveInterval=20 ControlMaster=auto ControlPath=ssh ControlPersist=600"
        argv = ["ssh", "-F", "none", "-i", "key", "-p", str(self.port), *(f"-o{each}" for each in settings.split())]
        argv += ["alice@127.0.0.1", f"exec bash --norc -euo pipefail -c {shlex.quote(script)} 2>&1"]
        result = subprocess.run(
            argv, cwd=self.work, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
        )
        with (self.work / "commands.log").open("a") as log:
            log.write(f"$ {script}\n{result.stdout}{result.stderr}")
        return result.returncode, result.stdout.strip()

    def sh(self, script: str) -> str:
        code, output = self.attempt(script)
        assert code == 0, f"exit code {code} from:\n{script}\n{output}"
        return output

    def fails(self, script: str) -> str:
        code, output = self.attempt(script)
        assert code == 1, f"exit code {code}, not 1, from:\n{script}\n{output}"
        return output

    def wait_until(self, is_true: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not is_true():
            assert self.qemu.poll() is None, "QEMU has ended"
            assert time.monotonic() < deadline, f"still false: {what}"
            time.sleep(5)

    def wait_for(self, script: str) -> None:
        self.wait_until(lambda: self.attempt(script)[0] == 0, script)

    def wait_until_booted(self, earlier_boot: str = "none") -> None:
        self.wait_for(f"! grep -q {earlier_boot} /proc/sys/kernel/random/boot_id")
        assert self.attempt("systemctl is-system-running --wait")[1] == "running", self.sh("systemctl --failed")
        self.sh("sudo mount -o ro /dev/vdb /mnt")

    def reboot(self) -> None:
        boot = self.sh("cat /proc/sys/kernel/random/boot_id")
        # The connection may end before the command does.
        self.attempt("sudo systemctl reboot")
        self.wait_until_booted(boot)

    def close(self) -> None:
        self.qemu.kill()
        self.qemu.wait()

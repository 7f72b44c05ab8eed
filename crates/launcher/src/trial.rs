//! Some machines have a /dev/kvm on which no stock kernel gets far. Only a guest that has booted proves anything.

use std::{
    fs::{self, File},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Result, bail};
use sandtree_home::log;
use sandtree_image::{Debian, Quiet, Runtime, cpio::Archive, tool};

const MARK: &str = "the trial guest reached user space";
const DEADLINE: Duration = Duration::from_secs(60);

/// Boots the sandboxes' kernel under Firecracker, up to a shell script.
pub fn boot(runtime: &Runtime, debian: &Debian) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = |name| folder.path().join(name);
    runtime.write_to(folder.path())?;

    let mut initramfs = Archive::default();
    initramfs.console();
    debian.add_shell(&mut initramfs)?;
    // The kernel's log reaches the console at once; a terminal's output could be cut off by the reboot.
    let script =
        format!("#!/bin/sh\nbusybox mount -t devtmpfs dev /dev\necho '<0>{MARK}' >/dev/kmsg\nbusybox reboot -f\n");
    initramfs.file("/init", 0o755, script);
    fs::write(file("trial.cpio"), initramfs.to_bytes()?)?;
    let machine = serde_json::json!({
        "boot-source": {
            "kernel_image_path": "vmlinux",
            "initrd_path": "trial.cpio",
            "boot_args": fs::read_to_string(file("boot-args"))?,
        },
        "drives": [],
        "machine-config": { "vcpu_count": 1, "mem_size_mib": 256 },
    });
    fs::write(file("machine.json"), machine.to_string())?;

    let mut firecracker = Command::new(file("firecracker"));
    firecracker.args(["--no-api", "--config-file", "machine.json"]).current_dir(folder.path());
    firecracker.stdin(Stdio::null()).stdout(File::create(file("console"))?);
    let ended = tool::run(firecracker, DEADLINE, &Quiet);
    if !String::from_utf8_lossy(&fs::read(file("console"))?).contains(MARK) {
        let how = ended.err().map_or("Firecracker ended early".into(), |error| error.to_string());
        bail!("{}\n{}", how.trim_end(), log::tail(&file("console")));
    }
    Ok(())
}

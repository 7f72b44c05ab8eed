//! Finds out whether a QEMU has the fault that freezes guests in the emulated host.
//!
//! Its emulation of AMD-V delivers an injected interrupt at once, and also leaves it pending. If the emulated CPU is
//! interrupted before the guest next exits, the guest gets that interrupt again, even with interrupts disabled.

use std::{fs, path::Path, process::Command, time::Duration};

use anyhow::{Context, Result};
use sandtree_image::{Quiet, tool};

const DEADLINE: Duration = Duration::from_secs(60);
const PROBE_BYTES: usize = 4096;

#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(include_str!("qemu_probe.s"), size = const PROBE_BYTES, options(att_syntax));

#[cfg(target_arch = "x86_64")]
fn probe() -> Option<&'static [u8]> {
    // SAFETY: the assembly above defines it as this many read-only bytes.
    unsafe extern "C" {
        safe static SANDTREE_QEMU_PROBE: [u8; PROBE_BYTES];
    }
    Some(&SANDTREE_QEMU_PROBE)
}

#[cfg(not(target_arch = "x86_64"))]
fn probe() -> Option<&'static [u8]> {
    None
}

/// Boots a tiny hypervisor, which takes under a second.
pub fn delivers_interrupts_twice(qemu: &Path) -> Result<bool> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("probe"), probe().context("Sandtree runs VMs only on x86-64")?)?;
    let mut command = Command::new(qemu);
    command.args(["-M", "q35", "-accel", "tcg", "-cpu", "max", "-m", "32", "-kernel", "probe"]);
    command.args(["-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-debugcon", "file:verdict"]);
    // Counting instructions makes QEMU interrupt the CPU at each timer tick, in the same places on every run.
    command.args(["-icount", "shift=0,sleep=off"]).current_dir(folder.path());
    tool::run(command, DEADLINE, &Quiet)?;
    match &fs::read(folder.path().join("verdict"))?[..] {
        b"1" => Ok(false),
        b"2" => Ok(true),
        _ => anyhow::bail!("it did not run a guest of its emulated AMD-V"),
    }
}

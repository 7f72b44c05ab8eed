//! The emulated host: QEMU in software mode, running the same daemon and the same Firecracker.
//!
//! Outside, the [`keeper`] is QEMU's parent: it writes the logs, and relays `run/control.sock` to a virtio serial
//! port. Inside, `init.sh` mounts everything, and [`init`] keeps the daemon running and answers that port.

mod control;
pub(crate) mod init;
pub(crate) mod keeper;

use std::{
    fs::{self, File},
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener},
    time::Duration,
};

use anyhow::{Context, Result, bail};
pub use control::ShellOutput;
use control::{Reply, Request};
use sandtree_image::{Report, cpio::Archive, elf, tool, words};

use crate::{
    Configuration, Home, HostSettings, Plan, Restarts,
    home::{DEFAULT_PORT, remove_if_present, write_private},
    supervise::poll,
};

/// Where things are inside the emulated host.
pub const DATA_DIR: &str = "/var/lib/sandtree";
pub const RUNTIME_DIR: &str = "/usr/lib/sandtree";
pub const SOCKET: &str = "/run/sandtree/daemon.sock";
pub const DAEMON_PID_FILE: &str = "/run/daemon.pid";
/// QEMU's address for its first guest, to which it forwards the home's port.
pub const LISTEN: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(10, 0, 2, 15), DEFAULT_PORT));
/// Read at each start of the daemon.
pub const LAUNCH_FILE: &str = "/etc/launch.json";

pub(crate) const QEMU: tool::Tool = tool::Tool { program: "qemu-system-x86_64", package: "qemu-system-x86" };
const BOOT_ARGS: &str = include_str!("../../../../kernels/host-args");
const BOOT_DEADLINE: Duration = Duration::from_secs(300);
/// A host that is silent for this long counts as frozen.
const PING_DEADLINE: Duration = Duration::from_secs(45);
const POWER_OFF_DEADLINE: Duration = Duration::from_secs(180);
const SHELL_DEADLINE: Duration = Duration::from_secs(300);

/// Boots the host with `launch` for its daemon, publishes its port, and returns when its init answers.
/// `trusted` is as for [`Home::publish`].
pub fn start<D: Default, G: Default, A: Default>(
    home: &Home,
    plan: Plan,
    config: &Configuration<D, G, A>,
    launch: impl Fn(u16) -> Result<Vec<u8>>,
    trusted: Option<&str>,
    report: &dyn Report,
) -> Result<()> {
    let IpAddr::V4(address) = config.host.listen else {
        bail!("the emulated host can listen only on an IPv4 address, and `listen` is {}", config.host.listen);
    };
    report.step("Booting the emulated host");
    let grow = prepare_disk(home, &plan, config.emulated.disk_gib, report)?;

    let initramfs_file = home.run_file(keeper::INITRAMFS);
    let mut machine = keeper::Machine {
        kernel: plan.debian.vmlinuz().into(),
        boot_args: format!("{} sandtree.grow={}", words(BOOT_ARGS).join(" "), u8::from(grow)),
        memory_mib: config.emulated.memory_mib,
        address,
        port: home.free_port(&config.host)?,
    };
    let mut initramfs = Archive::default();
    initramfs.console();
    initramfs.file("/init", 0o755, include_str!("init.sh"));
    plan.debian.add_host_files(&mut initramfs)?;
    elf::add_program(&mut initramfs, "/usr/bin/sandtree", &std::env::current_exe()?)?;
    // The benchmark has to run beside the daemon.
    let bench = std::env::current_exe()?.with_file_name("sandtree-bench");
    if bench.is_file() {
        elf::add_program(&mut initramfs, "/usr/bin/sandtree-bench", &bench)?;
    }
    plan.runtime.add_to(&mut initramfs, RUNTIME_DIR);
    let mut boot = |machine: &keeper::Machine| {
        initramfs.file(LAUNCH_FILE, 0o600, launch(machine.port)?);
        let bytes = initramfs.to_bytes()?;
        fs::write(&initramfs_file, bytes).with_context(|| format!("can't write to {:?}", home.root()))?;
        boot(home, machine, &config.host, trusted)
    };
    let mut booted = boot(&machine);
    // Another home may have taken the port between our look and QEMU's.
    if booted.is_err() && config.host.port.is_none() && TcpListener::bind((address, machine.port)).is_err() {
        machine.port = home.free_port(&config.host)?;
        booted = boot(&machine);
    }
    remove_if_present(&initramfs_file)?;
    booted?;
    Ok(remove_if_present(&home.run_file("grow"))?)
}

fn boot(home: &Home, machine: &keeper::Machine, settings: &HostSettings, trusted: Option<&str>) -> Result<()> {
    write_private(&home.run_file(keeper::MACHINE), &serde_json::to_vec(machine)?)?;
    remove_if_present(&home.run_file(control::SOCKET))?;
    // An earlier boot's panic must not be taken for this one's. There may be no log yet.
    let _ = crate::log::rotate(&home.log_file("console"));
    home.publish(settings, machine.port, trusted)?;
    let mut keeper = crate::keeper::detach(home, "emulated-keeper")?;
    let answered = poll(BOOT_DEADLINE, || match keeper.try_wait()? {
        Some(_) => Ok(Some(false)),
        None => Ok(control::call(home, Request::Ping, Duration::from_secs(5)).ok().map(|_| true)),
    })?;
    if answered == Some(true) {
        return Ok(());
    }
    kill(home)?;
    home.unpublish()?;
    let what = if answered.is_some() { "stopped as it booted" } else { "froze as it booted" };
    bail!("the emulated host {what}{}", home.log_ends())
}

/// Makes or enlarges the state disk. Returns whether its file system has to grow.
fn prepare_disk(home: &Home, plan: &Plan, gib: u32, report: &dyn Report) -> Result<bool> {
    let (disk, size) = (home.state_disk(), u64::from(gib) << 30);
    let resize = |file: File| file.set_len(size).with_context(|| format!("can't make {disk:?} {gib} GiB long"));
    if !disk.exists() {
        // Formatted under another name: a disk that exists holds somebody's state, and is never formatted.
        let new = home.run_file("state.new");
        resize(File::create(&new)?)?;
        let mut mkfs = plan.debian.mkfs_xfs();
        mkfs.args(["-q", "-m", "reflink=1", "-s", "size=512"]).arg(&new);
        tool::output(mkfs).context("can't format the state disk")?;
        File::open(&new)?.sync_all()?;
        fs::rename(new, &disk)?;
        File::open(home.root())?.sync_all()?;
    }
    let current = fs::metadata(&disk)?.len();
    if current < size {
        // Stays until a boot has succeeded.
        fs::write(home.run_file("grow"), "")?;
        resize(File::options().write(true).open(&disk)?)?;
    } else if current > size {
        report.note(&format!("The state disk can't shrink to {gib} GiB, and stays at {} GiB.", current >> 30));
    }
    Ok(home.run_file("grow").exists())
}

/// Asks the host's init how the daemon has fared. A frozen host is reported as one.
pub fn ping(home: &Home) -> Result<Restarts> {
    match control::call(home, Request::Ping, PING_DEADLINE) {
        Ok(Reply::Pong(restarts)) => Ok(restarts),
        _ if home.process("qemu").is_some() => bail!(
            "the emulated host is frozen: QEMU runs, but nothing in it has answered for {} s. \
             `sandtree down --force` cuts its power; snapshots survive that, and running sandboxes don't",
            PING_DEADLINE.as_secs()
        ),
        _ => bail!("the emulated host is not running{}", home.log_ends()),
    }
}

/// Runs a busybox shell script as root in the emulated host, for up to five minutes. Callers may overlap.
pub fn shell(home: &Home, script: &str) -> Result<ShellOutput> {
    shell_within(home, script, SHELL_DEADLINE)
}

/// As [`shell`]. At the deadline the script's process group is killed, and the call fails.
pub fn shell_within(home: &Home, script: &str, deadline: Duration) -> Result<ShellOutput> {
    let request = Request::Shell { script: script.into(), deadline };
    match control::call(home, request, deadline.saturating_add(PING_DEADLINE))? {
        Reply::Ran(output) => Ok(output),
        other => bail!("the emulated host answered {other:?}"),
    }
}

/// Stops the daemon, unmounts the state disk and powers off. Sandboxes that still run are lost.
pub fn power_off(home: &Home) -> Result<()> {
    if let Some(qemu) = home.process("qemu") {
        // The host may be gone before its answer is.
        let asked = control::call(home, Request::PowerOff, PING_DEADLINE);
        if !qemu.ends_within(if asked.is_ok() { POWER_OFF_DEADLINE } else { Duration::from_secs(5) }) {
            bail!("the emulated host did not power off; `sandtree down --force` cuts its power");
        }
    }
    power_cut(home)
}

/// Kills this home's QEMU, and returns when it is gone. The state disk keeps what the host had written to it.
pub fn power_cut(home: &Home) -> Result<()> {
    kill(home)?;
    // Left by an `up` that was interrupted.
    Ok(remove_if_present(&home.run_file(keeper::INITRAMFS))?)
}

fn kill(home: &Home) -> Result<()> {
    if let Some(qemu) = home.process("qemu") {
        qemu.kill()?;
    }
    // The keeper follows by itself, once it has written the last of the logs.
    match home.process("emulated-keeper") {
        Some(keeper) if !keeper.ends_within(Duration::from_secs(5)) => keeper.kill(),
        _ => Ok(()),
    }
}

//! The emulated host: QEMU in software mode, running the same daemon and the same Firecracker.
//!
//! Outside, the [`supervisor`] is QEMU's parent: it writes the logs, and relays `run/control.sock` to a virtio serial
//! port. Inside, `init.sh` mounts everything, and [`init`] keeps the daemon running and answers that port.

pub mod init;
pub mod supervisor;

use std::{
    fs::{self, File},
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use sandtree_home::{
    Engine, Home,
    emulated::{
        INITRAMFS, LAUNCH_FILE, RUNTIME_DIR,
        control::{self, Request},
        kill,
    },
    files::{remove_if_present, write_private},
    log,
};
use sandtree_image::{Debian, Report, cpio::Archive, elf, tool, words};
use supervisor::{QEMU_OPTIONS_FILE, QemuOptions};

use crate::{config::Configuration, launch::Launch, plan::Plan, poll::poll, ports, supervisor::spawn_detached};

const BOOT_ARGS: &str = include_str!("../../../../kernels/host-args");
const AUTHORITIES: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Where QEMU shows its guest this machine's loopback, and its name server.
const QEMU_ALIASES: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 0, 2, 2), Ipv4Addr::new(10, 0, 2, 3)];
const BOOT_DEADLINE: Duration = Duration::from_secs(300);

/// Boots the host, publishes its port, and returns when its init answers.
pub fn start(home: &Home, plan: Plan, debian: &Debian, config: &Configuration, report: &dyn Report) -> Result<()> {
    let IpAddr::V4(address) = config.host.listen else {
        bail!("the emulated host can listen only on an IPv4 address, and `listen` is {}", config.host.listen);
    };
    report.step("Booting the emulated host");
    let grow = prepare_disk(home, debian, config.emulated.disk_gib, report)?;

    // Tests turn the route out off.
    let online = std::env::var_os("SANDTREE_EMULATED_OFFLINE").is_none();
    let outer = if online { outer_addresses()? } else { Vec::new() };
    let initramfs_file = home.run_file(INITRAMFS);
    let mut options = QemuOptions {
        kernel: debian.vmlinuz().into(),
        boot_args: format!(
            "{} sandtree.grow={} sandtree.online={}",
            words(BOOT_ARGS).join(" "),
            u8::from(grow),
            u8::from(online)
        ),
        online,
        memory_mib: config.emulated.memory_mib,
        address,
        port: ports::for_daemon(home, &config.host)?,
    };
    let mut initramfs = Archive::default();
    initramfs.console();
    initramfs.file("/init", 0o755, include_str!("init.sh"));
    debian.add_host_files(&mut initramfs)?;
    elf::add_program(&mut initramfs, "/usr/bin/sandtree", &std::env::current_exe()?)?;
    // The benchmark has to run beside the daemon.
    let bench = std::env::current_exe()?.with_file_name("sandtree-bench");
    if bench.is_file() {
        elf::add_program(&mut initramfs, "/usr/bin/sandtree-bench", &bench)?;
    }
    // For the hosts of secrets, which the daemon verifies.
    if online && Path::new(AUTHORITIES).is_file() {
        initramfs.copy(AUTHORITIES, 0o644, AUTHORITIES.as_ref())?;
    }
    plan.runtime.add_to(&mut initramfs, RUNTIME_DIR);
    let mut boot = |options: &QemuOptions| {
        let launch = Launch::emulated(home, config, plan.backend, outer.clone(), options.port)?;
        initramfs.file(LAUNCH_FILE, 0o600, serde_json::to_vec(&launch)?);
        let bytes = initramfs.to_bytes()?;
        fs::write(&initramfs_file, bytes).with_context(|| format!("can't write to {:?}", home.root()))?;
        boot(home, options, config)
    };
    let mut booted = boot(&options);
    // Another home may have taken the port between our look and QEMU's.
    if booted.is_err() && config.host.port.is_none() && TcpListener::bind((address, options.port)).is_err() {
        options.port = ports::for_daemon(home, &config.host)?;
        booted = boot(&options);
    }
    remove_if_present(&initramfs_file)?;
    booted?;
    Ok(remove_if_present(&home.run_file("grow"))?)
}

/// The addresses at which the emulated host reaches this machine. It has no IPv6.
fn outer_addresses() -> Result<Vec<IpAddr>> {
    let own = nix::ifaddrs::getifaddrs()?.filter_map(|link| Some(link.address?.as_sockaddr_in()?.ip()));
    Ok(own.filter(|address| !address.is_loopback()).chain(QEMU_ALIASES).map(IpAddr::from).collect())
}

fn boot(home: &Home, options: &QemuOptions, config: &Configuration) -> Result<()> {
    write_private(&home.run_file(QEMU_OPTIONS_FILE), &serde_json::to_vec(options)?)?;
    remove_if_present(&home.run_file(control::SOCKET))?;
    // An earlier boot's panic must not be taken for this one's. There may be no log yet.
    let _ = log::rotate(&home.log_file("console"));
    home.publish(SocketAddr::new(config.host.listen, options.port), config.host.name.as_deref(), config.ca_pem())?;
    let mut supervisor = spawn_detached(home, Engine::Emulated)?;
    let answered = poll(BOOT_DEADLINE, || match supervisor.try_wait()? {
        Some(_) => Ok(Some(false)),
        None => Ok(control::call(home, Request::Ping, Duration::from_secs(5)).ok().map(|_| true)),
    })?;
    if answered == Some(true) {
        return Ok(());
    }
    kill(home)?;
    home.unpublish()?;
    let what = if answered.is_some() { "stopped as it booted" } else { "froze as it booted" };
    bail!("the emulated host {what}{}", home.log_tails())
}

/// Makes or enlarges the state disk. Returns whether its file system has to grow.
fn prepare_disk(home: &Home, debian: &Debian, gib: u32, report: &dyn Report) -> Result<bool> {
    let (disk, size) = (home.state_disk(), u64::from(gib) << 30);
    let resize = |file: File| file.set_len(size).with_context(|| format!("can't make {disk:?} {gib} GiB long"));
    if !disk.exists() {
        // Formatted under another name: a disk that exists holds somebody's state, and is never formatted.
        let new = home.run_file("state.new");
        resize(File::create(&new)?)?;
        let mut mkfs = debian.mkfs_xfs();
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

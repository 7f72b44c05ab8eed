//! From the initramfs to an ordinary Linux, or the little of that which is left to do in a container.

mod base_system;
pub mod container;
mod disk;
mod image;
mod root;

use std::{
    fs::{self, File},
    io,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use nix::{errno::Errno, kmod::ModuleInitFlags, mount::MsFlags};
use rustix::fs::{Mode, OFlags};

use crate::{
    cgroup::{self, Workload},
    hostname::{DEFAULT_HOSTNAME, HostnameFiles},
    network,
    sys::Context,
    system::{GuestSystem, Isolation},
    trust_store::TrustStore,
};

const DEVICE_DEADLINE: Duration = Duration::from_secs(10);

pub fn boot() -> io::Result<GuestSystem> {
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    mount("devtmpfs", "/dev", "devtmpfs", MsFlags::MS_NOSUID, "mode=755")?;
    attach_console();
    mount("proc", "/proc", "proc", MsFlags::empty(), "")?;
    mount("sysfs", "/sys", "sysfs", MsFlags::empty(), "")?;
    load_modules()?;
    let overlay = Arc::new(root::switch_root()?);
    base_system::set_up()?;
    network::set_up()?;
    let hostname_files = HostnameFiles::mount(overlay.clone());
    nix::unistd::sethostname(DEFAULT_HOSTNAME).context("set the host name")?;
    hostname_files.set(DEFAULT_HOSTNAME);
    Ok(GuestSystem {
        overlay,
        hostname_files,
        trust_store: TrustStore::new("/".into()),
        isolation: Isolation::Vm { random: File::open("/dev/urandom").context("open /dev/urandom")? },
        // Last, since it shares out the memory that is left.
        workload: Workload::create(Path::new(cgroup::ROOT))?,
    })
}

/// Ends the VM: Firecracker exits when its guest reboots.
pub fn halt() {
    let _ = nix::sys::termios::tcdrain(io::stderr());
    let _ = nix::sys::reboot::reboot(nix::sys::reboot::RebootMode::RB_AUTOBOOT);
}

/// The kernel does this only if the initramfs has the device.
fn attach_console() {
    if let Ok(console) = rustix::fs::open("/dev/console", OFlags::RDWR | OFlags::NOCTTY, Mode::empty()) {
        let _ = nix::unistd::dup2_stdout(&console);
        let _ = nix::unistd::dup2_stderr(&console);
    }
}

fn load_modules() -> io::Result<()> {
    let mut paths = match fs::read_dir("/modules") {
        // A kernel with everything built in.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        entries => entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()),
    }
    .context("list /modules")?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "ko"));
    paths.sort();
    for path in paths {
        let module = File::open(&path).context(path.display())?;
        match nix::kmod::finit_module(&module, c"", ModuleInitFlags::empty()) {
            // ENODEV: a faster version of something, for a CPU that this is not.
            Ok(()) | Err(Errno::EEXIST | Errno::ENODEV) => {}
            Err(errno) => return Err(errno).context(format_args!("load {}", path.display())),
        }
    }
    Ok(())
}

fn open_device(path: &str) -> io::Result<File> {
    let deadline = Instant::now() + DEVICE_DEADLINE;
    loop {
        match File::open(path) {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(10)),
            result => return result.context(format_args!("open {path}")),
        }
    }
}

/// Mounts on a folder, which is made if need be.
fn mount(source: &str, target: &str, kind: &str, flags: MsFlags, options: &str) -> io::Result<()> {
    if !Path::new(target).is_dir() {
        // An image may have a file or a dangling link there.
        let _ = fs::remove_file(target);
        fs::create_dir_all(target).context(format_args!("make {target}"))?;
    }
    nix::mount::mount(Some(source), target, Some(kind), flags, Some(options).filter(|options| !options.is_empty()))
        .context(format_args!("mount {source} on {target} as {kind}"))
}

pub fn in_initramfs() -> bool {
    const RAMFS_MAGIC: libc::c_long = 0x8584_58f6;
    rustix::fs::statfs("/").is_ok_and(|root| [RAMFS_MAGIC, libc::TMPFS_MAGIC].contains(&root.f_type))
}

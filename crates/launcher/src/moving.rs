//! Moves an emulated host's state to this machine. Its disk is an XFS file system with the store at its top, just as a
//! storage pool is, so it becomes the pool, and snapshots go on sharing their blocks.

use std::{fs, os::unix::fs::MetadataExt, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::statvfs;
use sandtree_daemon::POOL_FILE;
use sandtree_home::Home;
use sandtree_image::{
    Report,
    tool::{self, Tool},
};

/// A move to another file system copies the disk.
const DEADLINE: Duration = Duration::from_secs(4 * 3600);
/// What else a home holds. The front and the agent's worker run as nobody under root.
const OTHER_STATE: [(&str, &str); 4] =
    [("token", "0:0"), ("config.toml", "0:0"), ("gateway", "65534:65534"), ("agent", "65534:65534")];

/// `from` may be `home` itself.
pub fn move_state(from: &Home, home: &Home, report: &dyn Report) -> Result<()> {
    let (source, target) = (from.root().display(), home.root().display());
    ensure!(nix::unistd::geteuid().is_root(), "only root can move a home to another engine; use sudo");
    let disk = fs::metadata(from.state_disk()).with_context(|| format!("{source} holds no emulated host's state"))?;
    ensure!(from.running().is_none() && home.running().is_none(), "a daemon is running; stop it with `sandtree down`");
    let is_same = fs::canonicalize(from.root())? == fs::canonicalize(home.root())?;
    ensure!(
        !home.data_dir().exists() && (is_same || !home.has_state()),
        "{target} has state of its own; set SANDTREE_HOME to a new folder"
    );
    let stats = statvfs(home.root())?;
    let here_already = if fs::metadata(home.root())?.dev() == disk.dev() { disk.blocks() * 512 } else { 0 };
    let [needed, free] = [disk.len().saturating_sub(here_already), stats.blocks_available() * stats.fragment_size()];
    ensure!(
        needed < free,
        "the state disk becomes a storage pool, all of whose space is reserved: that takes {} GiB more in {target}, and {} \
         are free. Make room, or export the snapshots that you need and import them into a new home",
        needed.div_ceil(1 << 30),
        free >> 30
    );

    report.step("Moving the emulated host's state");
    let run = |program, options: &[&str], paths: &[&Path]| {
        let mut command = Tool { program, package: "coreutils" }.command()?;
        command.args(options).arg("--").args(paths);
        tool::run(command, DEADLINE, report)
    };
    let take = |from: &Path, to: &Path, owner| {
        run("mv", &["-T"], &[from, to]).and_then(|()| run("chown", &["-hR", owner], &[to]))
    };
    for (name, owner) in OTHER_STATE.into_iter().filter(|(name, _)| !is_same && from.root().join(name).exists()) {
        if name != "config.toml" || !home.config_file().exists() {
            take(&from.root().join(name), &home.root().join(name), owner)?;
        }
    }
    // First within the home, where an interrupted copy can't be taken for a pool.
    let staged = home.root().join("data.new");
    fs::create_dir_all(&staged)?;
    take(&from.state_disk(), &staged.join(POOL_FILE), "0:0")?;
    fs::rename(staged, home.data_dir())?;
    report.note(
"Moved. The container engine has this machine's kernel mount these disks, so start only those that you trust. \
         Memory that another engine saved can't be restored: `sandtree resume` boots such a sandbox on its files, \
         and `sandtree create --from SNAPSHOT --cold` a snapshot.",
    );
    Ok(())
}

//! Where a job starts: a sandbox with the project in it.

use std::{net::IpAddr, path::Path};

use anyhow::{Result, anyhow};
use sandtree_client::{CommandOptions, CreateOptions, Network, Sandbox, WriteOptions};
use serde::{Deserialize, Serialize};

use crate::{
    job::Job,
    judge,
    machines::{self, PROJECT, USER, in_project},
    patch,
    score::Score,
};

pub const ARCHIVE: &str = "archive";
const UPLOADED: &str = "/var/tmp/sandtree-project";

const PREPARE: &str = r#"
command -v git >/dev/null || { echo 'the template has no git'; exit 1; }
mkdir -p "$0" && chown "$1" "$0" "${0%/*}" || exit
for program in sandtree-code sandtree-desktop; do command -v $program || true; done"#;
/// In the guest, where a hostile archive can harm only itself.
const UNPACK: &str = r#"
set -e
if [ "$(head -c 4 "$0" | tr '\003\004\005\006' zzzz)" = PKzz ]; then unzip -q -o "$0"; else tar -xf "$0"; fi
rm "$0""#;
const LIST: &str = "find . -mindepth 1 -maxdepth 2 -name '.?*' -prune -o -print | cut -c3- | sort | head -n 60";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Ground {
    /// The snapshot of the project as it was given. Patches are made against it, and finally checked on it.
    pub first: String,
    /// The same after the set-up command.
    pub root: String,
    /// The digests of that command's changes, which are no part of the work.
    pub generated: Vec<String>,
    pub has_interpreter: bool,
    pub has_desktop: bool,
    pub listing: String,
    /// These two are None if there is nothing to check yet.
    pub check: Option<String>,
    pub baseline: Option<Score>,
}

async fn must(sandbox: &Sandbox, what: &str, command: CommandOptions) -> Result<String> {
    machines::run(sandbox, command).await?.map_err(|said| anyhow!("can't {what}: {said}"))
}

/// The job's own policy, and the git server. Only the first sandbox has it, and no model works there.
fn first_network(job: &Job) -> Result<Network> {
    let is_own = |host: &str| {
        let name = host.rsplit_once(':').map_or(host, |(name, _)| name);
        name == "localhost" || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    };
    let mut spec = job.spec.clone();
    match (spec.git_host()?.filter(|host| !is_own(host)), spec.network.trim()) {
        (None, _) | (_, "open") => {}
        (Some(host), "none") => spec.network = host,
        (Some(host), rules) => spec.network = format!("{rules},{host}"),
    }
    spec.policy()
}

async fn bring_project(job: &Job, sandbox: &Sandbox, archive: &Path) -> Result<()> {
    let in_time = |command| in_project(command).timeout(job.check_time());
    if let Some(url) = &job.spec.project.git {
        let branch = job.spec.project.branch.iter().map(|branch| format!("--branch={branch}"));
        let argv = ["git", "clone", "--quiet"]
            .map(String::from)
            .into_iter()
            .chain(branch)
            .chain(["--", url, "."].map(String::from));
        must(sandbox, "clone the project", in_time(CommandOptions::new(argv).env("GIT_TERMINAL_PROMPT", "0"))).await?;
    } else if tokio::fs::try_exists(archive).await? {
        machines::files(sandbox)
            .expecting_bytes(tokio::fs::metadata(archive).await?.len())
            .write_from(UPLOADED, tokio::fs::File::open(archive).await?, WriteOptions::default())
            .await?;
        must(sandbox, "unpack the project's archive", in_time(CommandOptions::new(["sh", "-c", UNPACK, UPLOADED])))
            .await?;
    }
    Ok(())
}

pub async fn prepare(job: &Job) -> Result<Ground> {
    // Python would take a file that is edited within the second, to the same length, for its compiled copy.
    let options = CreateOptions::template(&job.spec.template).env("PYTHONDONTWRITEBYTECODE", "1");
    let sandbox = job.machines.create(options.network(first_network(job)?), "set-up").await?;
    let prepare =
        CommandOptions::new(["sh", "-c", PREPARE, PROJECT, USER]).user("0").cwd("/").timeout(job.check_time());
    let programs = must(&sandbox, "prepare the sandbox", prepare).await?;
    bring_project(job, &sandbox, &job.folder.join(ARCHIVE)).await?;
    let listing = must(&sandbox, "list the project", in_project(CommandOptions::shell(LIST))).await?;
    let first = job.machines.snapshot(&sandbox).await?;
    let mut ground = Ground {
        root: first.clone(),
        first,
        has_interpreter: programs.contains("sandtree-code"),
        has_desktop: programs.contains("sandtree-desktop"),
        listing: sandtree_service::tools::cut(&listing, 1000),
        ..Ground::default()
    };

    sandbox.set_network(job.spec.policy()?).await?;
    if let Some(setup) = &job.spec.setup {
        must(&sandbox, "run the set-up command", judge::command(job, setup)).await?;
        ground.root = job.machines.snapshot(&sandbox).await?;
    }
    // This sandbox is thrown away, so it can be the check's fork.
    ground.check = judge::choose_check(job, &sandbox).await?;
    if ground.check.is_some() {
        ground.baseline = judge::check(job, &ground, &sandbox).await?;
    }
    job.machines.remove(&sandbox).await?;
    if ground.root != ground.first {
        let made = judge::changes_between(job, &ground.first, &ground.root).await?;
        ground.generated = patch::changes(&made).iter().map(patch::Change::digest).collect();
    }
    Ok(ground)
}

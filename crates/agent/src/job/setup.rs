//! Makes a job's workspace: puts the project in a sandbox, sets it up, and runs the check for a baseline.

use std::{net::IpAddr, path::Path};

use anyhow::{Result, anyhow};
use sandtree_client::{CommandOptions, CreateOptions, Network, Sandbox, WriteOptions};

use crate::{
    check::{self, Checker},
    patch,
    roles::Roles,
    sandboxes::{self, PROJECT, Sandboxes, USER, in_project},
    spec::Spec,
    workspace::Workspace,
};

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

async fn run_or_fail(sandbox: &Sandbox, what: &str, command: CommandOptions) -> Result<String> {
    sandboxes::run(sandbox, command).await?.map_err(|output| anyhow!("can't {what}: {output}"))
}

/// The job's own policy, and the git server. Only the first sandbox has it, and no model works there.
fn setup_network(spec: &Spec) -> Result<Network> {
    let is_loopback = |host: &str| {
        let name = host.rsplit_once(':').map_or(host, |(name, _)| name);
        name == "localhost" || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    };
    let mut spec = spec.clone();
    match (spec.git_host()?.filter(|host| !is_loopback(host)), spec.network.trim()) {
        (None, _) | (_, "open") => {}
        (Some(host), "none") => spec.network = host,
        (Some(host), rules) => spec.network = format!("{rules},{host}"),
    }
    spec.policy()
}

async fn copy_project(spec: &Spec, sandbox: &Sandbox, archive: &Path) -> Result<()> {
    let with_timeout = |command| in_project(command).timeout(spec.command_timeout());
    if let Some(url) = &spec.project.git {
        let branch = spec.project.branch.iter().map(|branch| format!("--branch={branch}"));
        let argv = ["git", "clone", "--quiet"]
            .map(String::from)
            .into_iter()
            .chain(branch)
            .chain(["--", url, "."].map(String::from));
        run_or_fail(
            sandbox,
            "clone the project",
            with_timeout(CommandOptions::new(argv).env("GIT_TERMINAL_PROMPT", "0")),
        )
        .await?;
    } else if tokio::fs::try_exists(archive).await? {
        sandboxes::files(sandbox)
            .expecting_bytes(tokio::fs::metadata(archive).await?.len())
            .write_from(UPLOADED, tokio::fs::File::open(archive).await?, WriteOptions::default())
            .await?;
        run_or_fail(
            sandbox,
            "unpack the project's archive",
            with_timeout(CommandOptions::new(["sh", "-c", UNPACK, UPLOADED])),
        )
        .await?;
    }
    Ok(())
}

/// `archive` need not exist.
pub async fn prepare(spec: &Spec, roles: &Roles, sandboxes: &Sandboxes, archive: &Path) -> Result<Workspace> {
    // Python would take a file that is edited within the second, to the same length, for its compiled copy.
    let options = CreateOptions::template(&spec.template).env("PYTHONDONTWRITEBYTECODE", "1");
    let sandbox = sandboxes.create(options.network(setup_network(spec)?), "set-up").await?;
    let prepare =
        CommandOptions::new(["sh", "-c", PREPARE, PROJECT, USER]).user("0").cwd("/").timeout(spec.command_timeout());
    let programs = run_or_fail(&sandbox, "prepare the sandbox", prepare).await?;
    copy_project(spec, &sandbox, archive).await?;
    let listing = run_or_fail(&sandbox, "list the project", in_project(CommandOptions::shell(LIST))).await?;
    let snapshot = sandboxes.snapshot(&sandbox).await?;
    let mut workspace = Workspace {
        root_snapshot: snapshot.clone(),
        original_snapshot: snapshot,
        has_interpreter: programs.contains("sandtree-code"),
        has_desktop: programs.contains("sandtree-desktop"),
        listing: sandtree_service::tools::cut(&listing, 1000),
        ..Workspace::default()
    };

    sandbox.set_network(spec.policy()?).await?;
    if let Some(setup) = &spec.setup {
        run_or_fail(&sandbox, "run the set-up command", check::shell_command(spec, setup)).await?;
        workspace.root_snapshot = sandboxes.snapshot(&sandbox).await?;
    }
    // This sandbox is thrown away, so it can be the check's fork.
    workspace.check = check::choose(spec, roles, &sandbox).await?;
    if workspace.check.is_some() {
        workspace.baseline = Checker { spec, roles, sandboxes, workspace: &workspace }.score(&sandbox).await?;
    }
    sandboxes.delete(&sandbox).await?;
    if workspace.root_snapshot != workspace.original_snapshot {
        let made = sandboxes.patch_between(&workspace.original_snapshot, &workspace.root_snapshot).await?;
        workspace.generated = patch::changes(&made).iter().map(patch::Change::digest).collect();
    }
    Ok(workspace)
}

//! `sandtree sync`: keeps a local folder and one in a sandbox alike.
//!
//! A round scans both sides, merges them against the base (what they last agreed on), and applies the plan. Only the
//! base can justify removing or overwriting a file. So after the loss of a root it is forgotten, and the round keeps
//! all that either side has. After a rollback, only its entries for the user's own work are forgotten.
//!
//! Local file work blocks the main thread, which has nothing else to do. The connection has a thread of its own.

mod apply;
mod contents;
mod guard;
mod limits;
mod listing;
mod origins;
mod plan;
mod pull;
mod push;
mod scan;
mod state;
mod trash;
mod tree;
mod watch;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};
use sandtree_client::{Client, ErrorReason, Fault, Files, LocalFolder, Sandbox, proto::FileKind};
use sandtree_files::rules::Rules;

use self::{
    apply::Applier,
    contents::{Contents, MAX_FILE_BYTES},
    plan::Plan,
    scan::{Listings, Scan, Scanner},
    state::{State, StateStore},
    trash::Trash,
    tree::Entry,
    watch::Watcher,
};
use crate::{
    args::{self, SandboxPath},
    failure, files, print,
};

const CALLS_AT_ONCE: usize = 16;
/// Without `--watch`, how many rounds a path that keeps changing gets.
const ROUNDS: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "DIR")]
    local: PathBuf,
    #[arg(value_name = "ID:PATH", value_parser = args::remote)]
    remote: SandboxPath,
    /// Keep syncing as either side changes
    #[arg(short, long)]
    watch: bool,
    /// Act as this user in the sandbox [default: the template's]
    #[arg(short, long, value_name = "U")]
    user: Option<String>,
}

/// The two folders.
struct FolderPair {
    sandbox: Sandbox,
    files: Files,
    /// These three are absolute.
    remote: String,
    local: PathBuf,
    /// Never synced, even if it is inside: it holds the token.
    home: PathBuf,
    root: LocalFolder,
}

impl FolderPair {
    fn remote_path(&self, path: &str) -> String {
        if path.is_empty() { self.remote.clone() } else { format!("{}/{path}", self.remote.trim_end_matches('/')) }
    }
}

/// What went wrong with single paths, in words.
type Problems = Vec<String>;

struct Syncer {
    pair: FolderPair,
    store: StateStore,
    trash: Trash,
    state: State,
    listings: Listings,
    problems: Problems,
    /// The paths that the last round left because they changed under it.
    stale: Vec<String>,
    /// The paths whose changes the last round did not take, since they would make git ignore less.
    refused: Vec<String>,
}

pub async fn run(client: &Client, args: Args) -> Result<ExitCode> {
    let mut syncer = Syncer::open(client, &args).await?;
    if args.watch {
        return syncer.watch().await;
    }
    for _ in 0..ROUNDS {
        syncer.listings.clear();
        let finished = syncer.round().await?.is_some();
        if finished && syncer.stale.is_empty() {
            break;
        }
    }
    syncer.problems.extend(syncer.stale.iter().map(|path| format!("can't sync {path}: it keeps changing")));
    syncer.problems.iter().for_each(print::note);
    Ok(if syncer.problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Syncer {
    async fn open(client: &Client, args: &Args) -> Result<Self> {
        let sandbox = client.sandbox(&args.remote.sandbox);
        let files = sandbox.files().user(args.user.clone().unwrap_or_default()).limit_bytes(MAX_FILE_BYTES);
        let cwd = sandbox.info().await?.defaults.unwrap_or_default().cwd;
        // One spelling for each folder, so that it has one state.
        let remote: PathBuf = Path::new("/").join(cwd).join(&args.remote.path).components().collect();
        let (remote, shown) = (remote.to_string_lossy().into_owned(), args.local.display());
        let missing = !args.local.exists();
        if missing {
            ensure!(
                files::find(&files, &remote).await?.is_some(),
                "neither {shown} nor {remote} in the sandbox exists"
            );
            fs::create_dir(&args.local).with_context(|| format!("can't make {shown}"))?;
        }
        let local = args.local.canonicalize().with_context(|| format!("can't find {shown}"))?;
        let root = LocalFolder::open(&local).with_context(|| format!("can't open the folder {shown}"))?;
        let home = sandtree_client::home()?;
        let store = StateStore::open(&home, &local, sandbox.id(), &remote)?;
        let home = home.canonicalize()?;
        ensure!(local != home && !local.starts_with(home.join("sync")), "{shown} holds Sandtree's own state");
        let (pair, mut state) = (FolderPair { sandbox, files, remote, local, home, root }, store.load()?);
        if missing {
            // The new folder may have been given the old one's inode.
            state.root_inode = 0;
        }
        note_if_all_is_ignored(&Rules::open(&pair.local)?, &pair.local);
        let (listings, problems, stale, refused) = Default::default();
        Ok(Self { pair, trash: store.trash(), store, state, listings, problems, stale, refused })
    }

    async fn watch(mut self) -> Result<ExitCode> {
        let (mut watcher, mut reported) = (Watcher::default(), None::<Problems>);
        loop {
            match watcher.prepare(&self.pair, &mut self.listings).await {
                Err(error) if failure::reason(&error) == ErrorReason::EpochEnded => continue,
                prepared => prepared?,
            }
            let Some(mut scan) = self.round().await? else {
                watcher.forget();
                continue;
            };
            let new = |problem: &&String| !reported.as_ref().is_some_and(|reported| reported.contains(problem));
            self.problems.iter().filter(new).for_each(print::note);
            if reported.replace(self.problems.clone()).is_none() {
                print::note("watching both sides; Ctrl-C stops");
            }
            scan.unsettled |= !self.stale.is_empty();
            watcher.changed(&self.pair, &scan, &mut self.listings).await;
        }
    }

    /// `None` if a rollback cut it short.
    async fn round(&mut self) -> Result<Option<Scan>> {
        (self.problems, self.stale) = Default::default();
        let scan = match self.try_round().await {
            Err(error) if failure::reason(&error) == ErrorReason::EpochEnded => None,
            scan => scan?,
        };
        if scan.is_none() {
            self.problems.push("the sandbox was rolled back in the middle of the sync; run it again".into());
        }
        Ok(scan)
    }

    async fn try_round(&mut self) -> Result<Option<Scan>> {
        let saved = self.state.clone();
        let epoch = self.check_roots().await?;
        let contents = Contents::new(self.store.scratch())?;
        let rules = &Rules::open(&self.pair.local)?;
        let Self { pair, state, listings, problems, .. } = self;
        let mut scan = Scanner { pair, rules, state, contents: &contents, listings, problems }.scan().await?;
        // A scan that saw two histories would take the older files for new edits.
        let info = self.pair.sandbox.info().await?;
        if info.epoch != epoch {
            return Ok(None);
        }
        // Nobody chose to lose what a crash took, and the local folder may have the only copy.
        if info.recovery_epoch > self.state.epoch {
            self.forget("the sandbox has crashed")?;
        }
        if plan::is_wiped(&self.state.base, &scan.local.tree) {
            self.forget("all the synced files are gone from the local folder")?;
        }
        if epoch != self.state.epoch {
            self.follow_rollback(epoch, &scan)?;
        } else if plan::is_wiped(&self.state.base, &scan.remote.tree) {
            self.forget("all the synced files are gone from the sandbox")?;
        }
        self.state.local = std::mem::take(&mut scan.local.hashes);
        self.state.remote = std::mem::take(&mut scan.remote.hashes);

        let plan = self.plan(rules, &contents, &mut scan).await?;
        let Self { pair, state, listings, problems, trash, .. } = self;
        let (blocked, stale, made, kept) = Default::default();
        let mut applier = Applier {
            pair,
            scan: &scan,
            contents: &contents,
            state,
            listings,
            problems,
            trash,
            blocked,
            stale,
            made,
            kept,
        };
        let lines = applier.apply(&plan).await;
        self.stale = applier.stale.into_iter().collect();
        if self.state != saved {
            self.store.save(&self.state)?;
        }
        lines?.into_iter().try_for_each(print::line)?;
        if let Some(trash) = self.trash.end_round() {
            print::note(format_args!("the files replaced or removed here are kept for a week in {}", trash.display()));
        }
        Ok(Some(scan))
    }

    async fn plan(&mut self, rules: &Rules, contents: &Contents, scan: &mut Scan) -> Result<Plan> {
        let plan = plan::plan(&self.state.base, &scan.local.tree, &scan.remote.tree);
        let refused = guard::refused(&self.pair, rules, contents, &plan).await?;
        for path in &refused {
            // A folder that the sandbox removed lingers here, with its ignored files and their rules.
            let folder = tree::split(path).0;
            if !self.refused.contains(path) && (folder.is_empty() || scan.remote.tree.contains_key(folder)) {
                print::note(format_args!(
                    "the sandbox's change to {} could make git ignore less, so it is not taken; to take it, make the \
                     same change here",
                    print::escape(path)
                ));
            }
            scan.local.tree.insert(path.clone(), Entry::Skipped);
        }
        self.refused = refused;
        Ok(if self.refused.is_empty() {
            plan
        } else {
            plan::plan(&self.state.base, &scan.local.tree, &scan.remote.tree)
        })
    }

    fn follow_rollback(&mut self, epoch: u64, scan: &Scan) -> Result<()> {
        let State { base, origins, .. } = &mut self.state;
        if !base.is_empty() {
            print::note("the sandbox was rolled back, so its changes are undone here too, and yours are sent again");
        }
        origins.protect_local_edits(base, scan);
        self.trash.forget_received();
        self.state.epoch = epoch;
        self.store.save(&self.state)
    }

    /// Makes sure that the base still describes these two folders, and gives the sandbox's epoch.
    async fn check_roots(&mut self) -> Result<u64> {
        let FolderPair { sandbox, files, local, remote, .. } = &self.pair;
        // The epoch first: the check after the scan then covers all that the round has seen.
        let epoch = sandbox.info().await?.epoch;
        let found = files::find(files, remote).await?;
        ensure!(found.as_ref().is_none_or(|found| found.kind() == FileKind::Folder), "{remote} is not a folder");
        let Ok(metadata) = fs::metadata(local) else {
            bail!("{} has gone; nothing was removed from the sandbox", local.display());
        };
        self.pair.root = LocalFolder::open(local).with_context(|| format!("can't open {}", local.display()))?;

        let rolled_back = epoch != self.state.epoch;
        let reset_reason = match found {
            _ if metadata.ino() != self.state.root_inode => Some("the local folder was replaced"),
            None if !rolled_back => Some("the folder is gone from the sandbox"),
            _ => None,
        };
        if rolled_back || reset_reason.is_some() {
            self.state.remote.clear();
            self.listings.clear();
        }
        if let Some(reset_reason) = reset_reason {
            self.state.root_inode = metadata.ino();
            self.forget(reset_reason)?;
        }
        if found.is_none() {
            self.pair.files.make_folder(&self.pair.remote, None).await?;
        }
        Ok(epoch)
    }

    fn forget(&mut self, why: &str) -> Result<()> {
        if !std::mem::take(&mut self.state.base).is_empty() {
            print::note(format_args!("{why}, so this round removes nothing, and keeps both versions of what differs"));
        }
        self.state.origins = Default::default();
        // Saved now: after a crash, a half-refilled side must not be judged by the old base.
        self.store.save(&self.state)
    }
}

/// Or the user would wonder why nothing is sent.
pub fn note_if_all_is_ignored(rules: &Rules, folder: &Path) {
    if rules.ignore_everything() {
        print::note(format_args!("git ignores all that is in {}, so none of it is sent", folder.display()));
    }
}

/// Makes a call for each item, several at once, and gives the results in order.
async fn concurrently<'a, T, F: Future>(items: &'a [T], call: impl Fn(&'a T) -> F) -> Vec<F::Output> {
    stream::iter(items).map(call).buffered(CALLS_AT_ONCE).collect().await
}

/// Whether an error is about more than one path.
fn is_fatal(error: &anyhow::Error) -> bool {
    error.downcast_ref::<sandtree_client::Error>().is_some_and(|error| match error.reason() {
        ErrorReason::EpochEnded
        | ErrorReason::SandboxNotFound
        | ErrorReason::TenantNotFound
        | ErrorReason::Unauthenticated => true,
        _ => error.fault() == Fault::Sandtree,
    })
}

fn record_unless_fatal(problems: &mut Problems, verb: &str, path: &str, error: anyhow::Error) -> Result<()> {
    if is_fatal(&error) {
        return Err(error);
    }
    problems.push(format!("{verb} {}: {}", print::escape(path), failure::causes(&error)));
    Ok(())
}

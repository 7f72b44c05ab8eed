//! `sandtree sync`: keeps a local folder and one in a sandbox alike.
//!
//! A round scans both sides, merges them against the base (what they last agreed on), and applies the plan. Only the
//! base can justify removing or overwriting a file. So when it may no longer describe the two sides, after a rollback
//! or the loss of a root, it is forgotten, and the round keeps all that either side has.
//!
//! Local file work blocks the main thread, which has nothing else to do. The connection has a thread of its own.

mod apply;
mod contents;
mod limits;
mod listing;
mod plan;
mod pull;
mod push;
mod rules;
mod scan;
mod state;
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

use self::{
    apply::Applier,
    contents::{Contents, MAX_FILE_BYTES},
    scan::{Listings, Scan, Scanner},
    state::{State, Store},
    watch::Watcher,
};
use crate::{
    args::{self, Remote},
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
    remote: Remote,
    /// Keep syncing as either side changes
    #[arg(short, long)]
    watch: bool,
    /// Act as this user in the sandbox [default: the template's]
    #[arg(short, long, value_name = "U")]
    user: Option<String>,
}

/// The two folders.
struct Pair {
    sandbox: Sandbox,
    files: Files,
    /// These three are absolute.
    remote: String,
    local: PathBuf,
    /// Never synced, even if it is inside: it holds the token.
    home: PathBuf,
    root: LocalFolder,
}

impl Pair {
    fn remote_path(&self, path: &str) -> String {
        if path.is_empty() { self.remote.clone() } else { format!("{}/{path}", self.remote.trim_end_matches('/')) }
    }
}

/// What went wrong with single paths, in words.
type Problems = Vec<String>;

struct Syncer {
    pair: Pair,
    store: Store,
    state: State,
    listings: Listings,
    problems: Problems,
    /// The paths that the last round left because they changed under it.
    stale: Vec<String>,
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
        let store = Store::open(&home, &local, sandbox.id(), &remote)?;
        let home = home.canonicalize()?;
        ensure!(local != home && !local.starts_with(home.join("sync")), "{shown} holds Sandtree's own state");
        let (pair, mut state) = (Pair { sandbox, files, remote, local, home, root }, store.load()?);
        if missing {
            // The new folder may have been given the old one's inode.
            state.root_inode = 0;
        }
        Ok(Self { pair, store, state, listings: Listings::new(), problems: Vec::new(), stale: Vec::new() })
    }

    async fn watch(mut self) -> Result<ExitCode> {
        let (mut watcher, mut said) = (Watcher::default(), None::<Problems>);
        loop {
            match watcher.prepare(&self.pair, &mut self.listings).await {
                Err(error) if failure::reason(&error) == ErrorReason::EpochEnded => continue,
                prepared => prepared?,
            }
            let Some(mut scan) = self.round().await? else {
                watcher.forget();
                continue;
            };
            let new = |problem: &&String| !said.as_ref().is_some_and(|said| said.contains(problem));
            self.problems.iter().filter(new).for_each(print::note);
            if said.replace(self.problems.clone()).is_none() {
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
        let Self { pair, state, listings, problems, .. } = self;
        let mut scan = Scanner { pair, state, contents: &contents, listings, problems }.scan().await?;
        // A scan that saw two histories would take the older files for new edits.
        if self.pair.sandbox.info().await?.epoch != epoch {
            return Ok(None);
        }
        if plan::is_wiped(&self.state.base, &scan.remote.tree) {
            self.forget("all the synced files are gone from the sandbox")?;
        } else if plan::is_wiped(&self.state.base, &scan.local.tree) {
            self.forget("all the synced files are gone from the local folder")?;
        }
        self.state.local = std::mem::take(&mut scan.local.hashes);
        self.state.remote = std::mem::take(&mut scan.remote.hashes);

        let plan = plan::plan(&self.state.base, &scan.local.tree, &scan.remote.tree);
        let (trash, Self { pair, state, listings, problems, .. }) = (self.store.trash(), &mut *self);
        let (held, stale) = Default::default();
        let mut applier =
            Applier { pair, scan: &scan, contents: &contents, state, listings, problems, trash, held, stale };
        let lines = applier.apply(&plan).await;
        let Applier { trash, stale, .. } = applier;
        self.stale = stale.into_iter().collect();
        if self.state != saved {
            self.store.save(&self.state)?;
        }
        lines?.into_iter().try_for_each(print::line)?;
        if plan.steps.iter().any(|step| step.removes(tree::Side::Local)) && trash.exists() {
            print::note(format_args!("the files removed here are kept for a week in {}", trash.display()));
        }
        Ok(Some(scan))
    }

    /// Makes sure that the base still describes these two folders, and gives the sandbox's epoch.
    async fn check_roots(&mut self) -> Result<u64> {
        let Pair { sandbox, files, local, remote, .. } = &self.pair;
        // The epoch first: the check after the scan then covers all that the round has seen.
        let epoch = sandbox.info().await?.epoch;
        let found = files::find(files, remote).await?;
        ensure!(found.as_ref().is_none_or(|found| found.kind() == FileKind::Folder), "{remote} is not a folder");
        let Ok(metadata) = fs::metadata(local) else {
            bail!("{} has gone; nothing was removed from the sandbox", local.display());
        };
        self.pair.root = LocalFolder::open(local).with_context(|| format!("can't open {}", local.display()))?;

        let doubt = match found {
            _ if epoch != self.state.epoch => Some("the sandbox was rolled back"),
            None => Some("the folder is gone from the sandbox"),
            _ if metadata.ino() != self.state.root_inode => Some("the local folder was replaced"),
            _ => None,
        };
        if let Some(doubt) = doubt {
            (self.state.epoch, self.state.root_inode) = (epoch, metadata.ino());
            self.state.remote.clear();
            self.listings.clear();
            self.forget(doubt)?;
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
        // Saved now: after a crash, a half-refilled side must not be judged by the old base.
        self.store.save(&self.state)
    }
}

/// Makes a call for each item, several at once, and gives the results in order.
async fn several<'a, T, F: Future>(items: &'a [T], call: impl Fn(&'a T) -> F) -> Vec<F::Output> {
    stream::iter(items).map(call).buffered(CALLS_AT_ONCE).collect().await
}

/// Whether an error is about more than one path.
fn is_fatal(error: &anyhow::Error) -> bool {
    error.downcast_ref::<sandtree_client::Error>().is_some_and(|error| match error.reason() {
        ErrorReason::EpochEnded | ErrorReason::SandboxNotFound | ErrorReason::Unauthenticated => true,
        _ => error.fault() == Fault::Sandtree,
    })
}

fn tolerate(problems: &mut Problems, verb: &str, path: &str, error: anyhow::Error) -> Result<()> {
    if is_fatal(&error) {
        return Err(error);
    }
    problems.push(format!("{verb} {}: {}", print::escape(path), failure::causes(&error)));
    Ok(())
}

//! File tasks. Each runs on a thread of its own, which takes its user's credentials and ends with the task.

mod change;
mod context;
mod copy_disk;
mod error;
mod free_space;
mod info;
mod pack;
mod processes;
mod read;
mod rename;
mod replace;
pub mod staged;
mod survey;
mod unpack;
mod walk;
mod watch;

use std::{
    io::{self, PipeReader},
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
};

use sandtree_files::swap;
use sandtree_proto::guest::v1::{Done, FileWork, file_work::Kind, outcome};
use tokio::sync::{Semaphore, oneshot};

use self::{context::FileContext, error::PathContext};
use crate::{
    failure::{Reason, Result, failure, invalid, os_failure},
    overlay::Overlay,
    task::Task,
};

/// Transfers last as long as their clients like, so they queue apart from the calls that end by themselves.
const TRANSFERS_AT_ONCE: usize = 64;
const CALLS_AT_ONCE: usize = 16;
/// A watch never ends by itself, so one too many is refused.
const WATCHES_AT_ONCE: usize = 64;

pub struct Files {
    etc: PathBuf,
    overlay: Option<Arc<Overlay>>,
    transfers: Semaphore,
    calls: Semaphore,
    watches: Semaphore,
}

impl Files {
    pub fn new(etc: PathBuf, overlay: Option<Arc<Overlay>>) -> Self {
        Self {
            etc,
            overlay,
            transfers: Semaphore::new(TRANSFERS_AT_ONCE),
            calls: Semaphore::new(CALLS_AT_ONCE),
            watches: Semaphore::new(WATCHES_AT_ONCE),
        }
    }

    /// Readies `task` for the requests that follow, and returns the work to be done.
    pub fn start(self: &Rc<Self>, task: &Arc<Task>, user: String, work: FileWork) -> impl Future<Output = ()> + use<> {
        task.update(|state| {
            state.started = Some(Ok(0));
            if !matches!(work.kind, Some(Kind::Replace(_) | Kind::Unpack(_))) {
                state.input.abandon();
            }
        });
        let (files, task) = (self.clone(), task.clone());
        async move { task.finish(files.run(&task, user, work).await.unwrap_or_else(outcome::Kind::Failure)) }
    }

    async fn run(&self, task: &Arc<Task>, user: String, work: FileWork) -> Result<outcome::Kind> {
        let kind = work.kind.ok_or_else(|| invalid("this sandbox's agent is too old to know the file call"))?;
        let path = absolute(work.path)?;
        let queue = match kind {
            Kind::Read(_) | Kind::Replace(_) | Kind::Pack(_) | Kind::Unpack(_) | Kind::Survey(_) => &self.transfers,
            Kind::Watch(_) if self.watches.available_permits() == 0 => {
                return Err(failure(
                    Reason::LimitReached,
                    format!("the sandbox already has {WATCHES_AT_ONCE} watches"),
                ));
            }
            Kind::Watch(_) => &self.watches,
            _ => &self.calls,
        };
        let _permit = tokio::select! {
            biased;
            () = task.stopped() => return Err(error::abandoned()).at("start on", &path),
            permit = queue.acquire() => permit,
        };
        let (cancelled, cancel) = io::pipe().at("start on", &path)?;
        let (sender, mut receiver) = oneshot::channel();
        let (etc, overlay, shared) = (self.etc.clone(), self.overlay.clone(), task.clone());
        let work =
            move || perform(&FileContext::act_as(&etc, &user, shared)?, overlay.as_deref(), &path, kind, &cancelled);
        std::thread::Builder::new()
            .spawn(move || drop(sender.send(work())))
            .map_err(|error| os_failure(Reason::GuestExhausted, "start a thread for a file call", error))?;
        let ended = tokio::select! {
            ended = &mut receiver => ended,
            () = task.stopped() => {
                // Wakes a thread that waits in the kernel. It keeps its permit until it has ended.
                drop(cancel);
                receiver.await
            }
        };
        ended.map_err(|_| failure(Reason::Internal, "a file call panicked; the console says where"))?
    }
}

fn perform(
    context: &FileContext,
    overlay: Option<&Overlay>,
    path: &Path,
    kind: Kind,
    cancelled: &PipeReader,
) -> Result<outcome::Kind> {
    let done = |()| outcome::Kind::Done(Done {});
    let info = |path: &Path, follow| info::stat(context, path, follow).map(outcome::Kind::Info);
    match kind {
        Kind::Read(range) => read::read(context, path, &range).at("read", path).map(done),
        Kind::Replace(replace) => {
            let persisted =
                replace::replace(context, path, mode(replace.mode)?, replace.expected_bytes).at("write", path)?;
            Ok(outcome::Kind::Info(info::describe(context, path, &persisted)))
        }
        Kind::Stat(stat) => info(path, stat.follow_links),
        Kind::List(list) => info::list(context, path, &list).at("list", path).map(outcome::Kind::Listing),
        Kind::MakeFolder(make) => {
            change::make_folder(path, mode(make.mode)?).at("make the folder", path)?;
            info(path, true)
        }
        Kind::Move(to) => {
            let destination = absolute(to.destination)?;
            rename::rename(context, path, &destination)?;
            info(&destination, false)
        }
        Kind::Remove(remove) if !remove.expected_sha256.is_empty() => {
            change::remove_expecting(context, path, &remove.expected_sha256).at("remove", path).map(done)
        }
        Kind::Remove(remove) => change::remove(context, path, remove.recursive).map(done),
        Kind::SetAttributes(set) => {
            change::set_attributes(context, path, mode(set.mode)?, &set.owner)?;
            info(path, true)
        }
        Kind::Pack(options) if options.allow_file && !path.is_dir() => pack::pack_file(context, path).map(done),
        Kind::Pack(_) => pack::pack(context, path).map(done),
        Kind::Unpack(options) => unpack::unpack(context, path, options.keep_owners, options.expected_bytes).map(done),
        Kind::Watch(watch) => watch::watch(context, path, watch.recursive, cancelled).at("watch", path).map(done),
        Kind::Survey(survey) => {
            let overlay = overlay.ok_or_else(|| invalid("only the agent of a whole guest can survey it"))?;
            survey::survey(context, overlay, path, survey).map(done)
        }
        Kind::CopyDisk(_) => {
            let overlay = overlay.ok_or_else(|| invalid("only the agent of a whole guest can copy its disk"))?;
            copy_disk::copy_disk(context, overlay).map(done)
        }
    }
}

fn absolute(path: String) -> Result<PathBuf> {
    if path.starts_with('/') && !path.contains('\0') {
        Ok(path.into())
    } else {
        Err(invalid(format!("{path:?} is not an absolute path")))
    }
}

fn mode(mode: Option<u32>) -> Result<Option<u32>> {
    match mode {
        Some(mode @ 0o10000..) => Err(invalid(format!("{mode:#o} is not a file mode"))),
        mode => Ok(mode),
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_call_past_the_limit_waits_its_turn() {
        let (files, task) = (Files::new("/etc".into(), None), Arc::default());
        let work = FileWork { path: "/".into(), kind: Some(Kind::Stat(Default::default())) };
        let stat = || Box::pin(files.run(&task, "0".into(), work.clone()));
        // A call keeps its permit until it is polled to its end, so it is as if each of these took long.
        let mut running = Vec::new();
        while running.len() < 16 {
            let mut call = stat();
            if (&mut call).now_or_never().is_none() {
                running.push(call);
            }
        }
        let mut last = stat();
        assert!(tokio::time::timeout(std::time::Duration::from_millis(100), &mut last).await.is_err());
        running.remove(0).await.unwrap();
        last.await.unwrap();
    }
}

//! Waiting until either side has changed. The sandbox sends events. Local files are polled, which has no limit on
//! the number of folders and works on any file system.

use std::{
    fs,
    future::pending,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{FutureExt, StreamExt};
use sandtree_client::{
    Stream,
    proto::{FileEvent, FileEventKind},
};
use tokio::time::sleep;

use super::{
    FolderPair, is_fatal,
    listing::{self, Item},
    scan::{Listings, Scan},
    state::Stamp,
    tree,
};
use crate::{failure, print};

const LOCAL_POLL: Duration = Duration::from_millis(300);
/// How soon to look again where no event will say when.
const RECHECK: Duration = Duration::from_secs(3);
/// Lets the rest of a burst of changes arrive.
const GATHER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Watcher {
    events: Option<Stream<Vec<FileEvent>>>,
    warned: bool,
}

impl Watcher {
    /// Call this before each round, so that no change falls between the two.
    pub async fn prepare(&mut self, pair: &FolderPair, listings: &mut Listings) -> Result<()> {
        if self.events.is_some() {
            return Ok(());
        }
        listings.clear();
        match pair.files.watch(&pair.remote, true).await.map_err(anyhow::Error::from) {
            Ok(events) => self.events = Some(events),
            Err(error) if is_fatal(&error) => return Err(error),
            // The round will make the folder.
            Err(error) if failure::reason(&error) == sandtree_client::ErrorReason::FileNotFound => {}
            Err(error) if !std::mem::replace(&mut self.warned, true) => {
                print::note(format_args!("can't watch the sandbox, so it is polled: {}", failure::causes(&error)));
            }
            Err(_) => {}
        }
        Ok(())
    }

    pub fn forget(&mut self) {
        self.events = None;
    }

    /// Takes the listings that are out of date away.
    pub async fn changed(&mut self, pair: &FolderPair, scan: &Scan, listings: &mut Listings) {
        let recheck = scan.unsettled || self.events.is_none();
        let remote = async {
            while let Some(events) = &mut self.events {
                let batch = events.next().await;
                if self.take(batch, scan, listings) {
                    return;
                }
            }
            pending().await
        };
        tokio::select! {
            () = remote => {}
            () = local_change(pair, scan) => {}
            () = sleep(RECHECK), if recheck => {}
        }
        sleep(GATHER).await;
        while let Some(batch) = self.events.as_mut().and_then(|events| events.next().now_or_never()) {
            self.take(batch, scan, listings);
        }
    }

    /// Says whether the batch calls for a round.
    fn take(
        &mut self,
        batch: Option<sandtree_client::Result<Vec<FileEvent>>>,
        scan: &Scan,
        listings: &mut Listings,
    ) -> bool {
        // The next round finds out why it ended.
        let Some(Ok(events)) = batch else {
            self.events = None;
            return true;
        };
        let mut matters = false;
        for event in &events {
            if event.kind() == FileEventKind::Overflow || event.path.is_empty() {
                listings.clear();
                matters = true;
                continue;
            }
            listings.remove(tree::split(&event.path).0);
            if event.is_folder {
                listings.retain(|folder, _| !tree::ancestors(folder).any(|above| above == event.path));
            }
            matters |= !tree::ancestors(&event.path).any(|path| scan.remote.items.get(path) == Some(&Item::Special));
        }
        matters
    }
}

async fn local_change(pair: &FolderPair, scan: &Scan) {
    loop {
        let started = Instant::now();
        let folder_changed = |(folder, stamp): &(String, Stamp)| {
            !fs::metadata(pair.local.join(folder)).is_ok_and(|metadata| Stamp::from(&metadata) == *stamp)
        };
        let item_changed = |(path, item): (&String, &Item)| {
            *item != Item::Special
                && listing::local_item(&pair.local.join(path)).is_ok_and(|now| now.as_ref() != Some(item))
        };
        if scan.folders.iter().any(folder_changed) || scan.local.items.iter().any(item_changed) {
            return;
        }
        // A large tree gets a twentieth of a CPU.
        sleep(LOCAL_POLL.max(20 * started.elapsed())).await;
    }
}

//! Keeps `up` and `down` from running at once.

use std::{
    fs::{File, TryLockError},
    time::Duration,
};

use anyhow::{Result, bail};
use sandtree_home::Home;
use sandtree_image::Report;

use crate::poll::poll;

/// Dropping the file releases the lock.
pub fn lock(home: &Home, report: &dyn Report) -> Result<File> {
    let file = File::create(home.run_file("lock"))?;
    let take = || match file.try_lock() {
        Ok(()) => Ok(Some(())),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error.into()),
    };
    if take()?.is_none() {
        report.step("Waiting for another `sandtree up` or `sandtree down`");
        if poll(Duration::from_secs(3600), take)?.is_none() {
            bail!("another `sandtree up` or `sandtree down` has held {} for an hour", home.root().display());
        }
    }
    Ok(file)
}

//! The steps that change the sandbox. All that is new goes in one archive.

use std::{
    collections::BTreeMap,
    io::{BufWriter, Seek, Write},
};

use anyhow::Result;
use sandtree_client::ErrorReason;
use sandtree_files::{
    archive::{self, Content},
    swap::{EXPECTED_KEY, conflict_name},
};
use tar::Builder;

use super::{
    apply::Applier,
    concurrently, is_fatal,
    listing::{self, Item},
    plan::Step,
    state::now_seconds,
    tree::{self, Entry, Side},
};
use crate::failure;

pub async fn push(applier: &mut Applier<'_>, steps: &[&Step]) -> Result<()> {
    let pair = applier.pair;
    // One at a time and never recursively, so that a file made since the scan keeps its folder.
    for level in by_depth(steps.iter().copied().filter(|step| step.removes(Side::Remote))).into_values().rev() {
        each(applier, &level, async |_, step| {
            let expected = step.remote.as_ref().map(Entry::fingerprint).unwrap_or_default();
            match pair.files.remove_expecting(&pair.remote_path(&step.path), &expected).await {
                Err(error) if error.reason() != ErrorReason::FileNotFound => Err(error.into()),
                _ => Ok(()),
            }
        })
        .await?;
    }

    let (modes, new): (Vec<_>, Vec<_>) = (applier.pending_steps(steps, Side::Remote).into_iter())
        .filter(|step| step.want.is_some())
        .partition(|step| step.changes_only_mode(Side::Remote));
    for level in by_depth(modes).into_values() {
        each(applier, &level, async |_, step| {
            let mode = step.want.as_ref().and_then(Entry::mode).unwrap_or_default();
            Ok(pair.files.set_mode(&pair.remote_path(&step.path), mode).await.map(drop)?)
        })
        .await?;
    }

    let (new, now) = (applier.pending_steps(&new, Side::Remote), now_seconds());
    match upload(applier, &new, now).await {
        Ok(()) => {}
        Err(error) if is_fatal(&error) => return Err(error),
        // One bad path must not hold up the others for ever, so find out which it is.
        Err(error) => {
            if failure::reason(&error) == ErrorReason::NoSpace {
                block_new_files(applier, &new, &error);
            }
            for level in by_depth(new.iter().copied()).into_values() {
                each(applier, &level, async |applier, step| upload(applier, &[step], now).await).await?;
            }
        }
    }
    check_after_push(applier, &applier.pending_steps(steps, Side::Remote), now).await
}

/// Sent one by one, they would fill the sandbox's disk. The edits of files that it has are still sent.
fn block_new_files(applier: &mut Applier, steps: &[&Step], error: &anyhow::Error) {
    let new: Vec<_> = steps.iter().filter(|step| step.remote.is_none()).map(|step| step.path.clone()).collect();
    if !new.is_empty() {
        applier.problems.push(format!("can't send the new files: {}", failure::causes(error)));
        applier.blocked.extend(new);
    }
}

/// Lists the folders that have changed, for the new files' stamps and for the versions that the sandbox kept.
async fn check_after_push(applier: &mut Applier<'_>, steps: &[&Step], now: u64) -> Result<()> {
    let (pair, scanned) = (applier.pair, &applier.scan.remote.items);
    let folders = by_folder(steps);
    let listings = concurrently(&folders, |(folder, _)| listing::remote(pair, folder)).await;
    for ((folder, steps), listing) in folders.into_iter().zip(listings) {
        let listing = match listing {
            Err(error) if is_fatal(&error) => return Err(error),
            listing => listing.unwrap_or_default(),
        };
        for step in steps.into_iter().filter(|step| step.changes_content(Side::Remote)) {
            let name = tree::split(&step.path).1;
            let copies = (1..).map(|number| conflict_name(name, number)).take_while(|copy| listing.contains_key(copy));
            for copy in copies.map(|copy| tree::join(folder, &copy)) {
                if !scanned.contains_key(&copy)
                    && !applier.scan.local.items.contains_key(&copy)
                    && !applier.made.contains(&copy)
                {
                    applier.note_kept(&step.path, Side::Remote, copy);
                }
            }
            // A file that still has the size and the time from the archive needn't be read back.
            if let (Some(Entry::File { hash, .. }), Some(Item::File { stamp, .. })) = (&step.want, listing.get(name))
                && stamp.size == applier.contents.open(hash)?.metadata()?.len()
                && stamp.modified == (modified(applier, step, now).try_into()?, 0)
            {
                applier.state.remote.insert(step.path.clone(), (*stamp, hash.clone()));
            }
        }
    }
    Ok(())
}

pub fn by_folder<'a>(steps: &[&'a Step]) -> Vec<(&'a str, Vec<&'a Step>)> {
    let mut folders = BTreeMap::<_, Vec<_>>::new();
    steps.iter().for_each(|&step| folders.entry(tree::split(&step.path).0).or_default().push(step));
    folders.into_iter().collect()
}

fn by_depth<'a>(steps: impl IntoIterator<Item = &'a Step>) -> BTreeMap<usize, Vec<&'a Step>> {
    let mut levels = BTreeMap::<_, Vec<_>>::new();
    steps.into_iter().for_each(|step| levels.entry(tree::ancestors(&step.path).count()).or_default().push(step));
    levels
}

async fn each(
    applier: &mut Applier<'_>,
    steps: &[&Step],
    call: impl AsyncFn(&Applier, &Step) -> Result<()>,
) -> Result<()> {
    let steps = applier.pending_steps(steps, Side::Remote);
    let results = concurrently(&steps, |step| call(applier, step)).await;
    steps.into_iter().zip(results).try_for_each(|(step, result)| applier.record(&step.path, result))
}

/// A new file keeps its local time. One that replaces another is as of now, and always later than that one, or `make`
/// and Python's byte-code cache would take it for the old one.
fn modified(applier: &Applier, step: &Step, now: u64) -> u64 {
    let seconds = |items: &BTreeMap<String, Item>| match items.get(&step.path) {
        Some(Item::File { stamp, .. }) => u64::try_from(stamp.modified.0).ok(),
        _ => None,
    };
    match seconds(&applier.scan.remote.items) {
        Some(old) => old.saturating_add(1).clamp(now, now + 60),
        None => seconds(&applier.scan.local.items).unwrap_or(now),
    }
}

async fn upload(applier: &Applier<'_>, steps: &[&Step], now: u64) -> Result<()> {
    if steps.is_empty() {
        return Ok(());
    }
    let mut file = applier.contents.temporary()?.into_file();
    let mut archive = Builder::new(BufWriter::new(&file));
    for step in steps {
        let content = match &step.want {
            Some(Entry::File { hash, .. }) => Content::File(applier.contents.open(hash)?),
            Some(Entry::Folder { .. }) => Content::Folder,
            Some(Entry::Link { target }) => Content::Link { target: target.as_ref() },
            Some(Entry::Skipped) | None => continue,
        };
        if !step.want.as_ref().is_some_and(Entry::is_folder) {
            // The new content too, since a failed archive may have left it there.
            let expected: Vec<_> = step.remote.iter().chain(&step.want).map(Entry::fingerprint).collect();
            archive.append_pax_extensions([(EXPECTED_KEY, expected.join(" ").as_bytes())])?;
        }
        let mode = step.want.as_ref().and_then(Entry::mode).unwrap_or(0o777);
        archive::append(&mut archive, step.path.as_ref(), mode, modified(applier, step, now), content)?;
    }
    archive.into_inner()?.flush()?;
    file.rewind()?;
    let files = applier.pair.files.expecting_bytes(file.metadata()?.len());
    Ok(files.upload_archive(tokio::fs::File::from(file), &applier.pair.remote).await?)
}

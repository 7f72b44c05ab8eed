//! The steps that change the sandbox. All that is new goes in one archive.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Seek, Write},
};

use anyhow::Result;
use sandtree_client::ErrorReason;
use tar::{Builder, EntryType, Header};

use super::{
    apply::Applier,
    is_fatal,
    listing::Item,
    plan::Step,
    several,
    state::{Stamp, now_seconds},
    tree::{self, Entry, Side},
};

pub async fn push(applier: &mut Applier<'_>, steps: &[&Step]) -> Result<()> {
    let pair = applier.pair;
    // One at a time and never recursively, so that a file made since the scan keeps its folder.
    for level in by_depth(steps.iter().copied().filter(|step| step.removes(Side::Remote))).into_values().rev() {
        each(applier, &level, async |_, step| match pair.files.remove(&pair.remote_path(&step.path)).await {
            Err(error) if error.reason() != ErrorReason::FileNotFound => Err(error.into()),
            _ => Ok(()),
        })
        .await?;
    }

    let (modes, new): (Vec<_>, Vec<_>) = (applier.due(steps, Side::Remote).into_iter())
        .filter(|step| step.want.is_some())
        .partition(|step| step.changes_only_mode(Side::Remote));
    for level in by_depth(modes).into_values() {
        each(applier, &level, async |_, step| {
            let mode = step.want.as_ref().and_then(Entry::mode).unwrap_or_default();
            Ok(pair.files.set_mode(&pair.remote_path(&step.path), mode).await.map(drop)?)
        })
        .await?;
    }

    let (new, now) = (applier.due(&new, Side::Remote), now_seconds());
    match upload(applier, &new, now).await {
        Ok(()) => {}
        Err(error) if is_fatal(&error) => return Err(error),
        // One bad path must not hold up the others for ever, so find out which it is.
        Err(_) => {
            for level in by_depth(new.iter().copied()).into_values() {
                each(applier, &level, async |applier, step| upload(applier, &[step], now).await).await?;
            }
        }
    }
    // The archive sets each file's time, so its stamp is known and it needn't be read back.
    for step in applier.due(&new, Side::Remote) {
        if let Some(hash) = step.want.as_ref().and_then(Entry::hash) {
            let size = applier.contents.open(hash)?.metadata()?.len();
            let stamp = Stamp { size, modified: (modified(applier, step, now).try_into()?, 0), ..Stamp::default() };
            applier.state.remote.insert(step.path.clone(), (stamp, hash.into()));
        }
    }
    Ok(())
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
    let steps = applier.due(steps, Side::Remote);
    let results = several(&steps, |step| call(applier, step)).await;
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
        let mut header = Header::new_gnu();
        header.set_mode(step.want.as_ref().and_then(Entry::mode).unwrap_or(0o777));
        header.set_mtime(modified(applier, step, now));
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        match &step.want {
            Some(Entry::File { hash, .. }) => {
                let content = applier.contents.open(hash)?;
                header.set_entry_type(EntryType::Regular);
                header.set_size(content.metadata()?.len());
                archive.append_data(&mut header, &step.path, content)?;
            }
            Some(Entry::Folder { .. }) => {
                header.set_entry_type(EntryType::Directory);
                archive.append_data(&mut header, &step.path, io::empty())?;
            }
            Some(Entry::Link { target }) => {
                header.set_entry_type(EntryType::Symlink);
                // `append_link` tidies a short target, which would then come back as a change.
                match header.set_link_name_literal(target) {
                    Ok(()) => archive.append_data(&mut header, &step.path, io::empty())?,
                    Err(_) => archive.append_link(&mut header, &step.path, target)?,
                }
            }
            Some(Entry::Skipped) | None => {}
        }
    }
    archive.into_inner()?.flush()?;
    file.rewind()?;
    Ok(applier.pair.files.upload_archive(tokio::fs::File::from(file), &applier.pair.remote).await?)
}

//! The steps that change the local folder. Every write goes through `LocalFolder`, which keeps it inside.

use std::{io, os::fd::OwnedFd, path::Path};

use anyhow::{Context, Result};
use sandtree_files::swap::{self, Displaced};

use super::{
    apply::Applier,
    listing,
    plan::Step,
    tree::{self, Entry, Side},
};

pub fn pull(applier: &mut Applier, steps: &[&Step]) -> Result<()> {
    // Children go before their folder, and come after it. A folder gets its mode last, since that may shut us out.
    for step in steps.iter().rev().filter(|step| step.removes(Side::Local)) {
        attempt(applier, step, remove)?;
    }
    for step in steps {
        attempt(applier, step, put)?;
    }
    for step in steps.iter().rev() {
        attempt(applier, step, |applier, step| match step.want {
            Some(Entry::Folder { mode }) => {
                Ok(applier.pair.root.set_folder_attributes(step.path.as_ref(), mode, None)?)
            }
            _ => Ok(()),
        })?;
    }
    Ok(())
}

fn attempt(applier: &mut Applier, step: &Step, action: fn(&mut Applier, &Step) -> Result<()>) -> Result<()> {
    if applier.is_blocked(&step.path) {
        return Ok(());
    }
    let result = action(applier, step);
    applier.record(&step.path, result)
}

/// Whether the path is as the scan saw it or, if the step has `removed` that, empty. If not, the step is blocked.
fn unchanged(applier: &mut Applier, step: &Step, removed: bool) -> Result<bool> {
    let expected = applier.scan.local.items.get(&step.path).filter(|_| !removed);
    let same = listing::local_item(&applier.pair.local.join(&step.path))?.as_ref() == expected;
    if !same {
        applier.mark_stale(&step.path);
    }
    Ok(same)
}

fn remove(applier: &mut Applier, step: &Step) -> Result<()> {
    let (root, path) = (&applier.pair.root, Path::new(&step.path));
    if let Some(Entry::Folder { .. }) = step.local {
        return Ok(root.remove_folder(path)?);
    }
    if unchanged(applier, step, false)? {
        let (folder, name) = root.parent(path, false)?;
        dispose_of_old(applier, step, &folder, swap::take_out(&folder, name)?)?;
    }
    Ok(())
}

fn put(applier: &mut Applier, step: &Step) -> Result<()> {
    let (root, path) = (&applier.pair.root, Path::new(&step.path));
    let new_name = swap::spare_name();
    let new = path.with_file_name(&new_name);
    match &step.want {
        Some(Entry::Folder { .. }) => return Ok(root.make_folder(path)?),
        Some(Entry::Link { target }) => root.symlink(target.as_ref(), &new)?,
        // For a new mode alone too: a chmod would reach the file's other names, which may be outside.
        Some(Entry::File { mode, hash }) => {
            let pending = root.begin_file(&new)?;
            io::copy(&mut applier.contents.open(hash)?, &mut pending.file())?;
            // Or after a power cut, an empty file would pass for a local edit.
            pending.file().sync_data()?;
            pending.persist(*mode)?;
        }
        Some(Entry::Skipped) | None => return Ok(()),
    }
    let may_replace = unchanged(applier, step, step.removes(Side::Local));
    if !matches!(may_replace, Ok(true)) {
        root.remove_file(&new)?;
        return may_replace.map(drop);
    }
    let (folder, name) = root.parent(path, false)?;
    if let Some(old) = swap::swap_in(&folder, &new_name, name)? {
        dispose_of_old(applier, step, &folder, old)?;
    }
    if let Some(hash) = step.want.as_ref().and_then(Entry::hash).filter(|_| step.changes_content(Side::Local)) {
        applier.trash.note_received(&step.path, hash);
    }
    Ok(())
}

/// What a step has replaced or removed goes to the trash if it is as the scan saw it, and else stays as a conflict.
fn dispose_of_old(applier: &mut Applier, step: &Step, folder: &OwnedFd, old: Displaced) -> Result<()> {
    if !old.is_as_expected(&step.local.as_ref().map(Entry::fingerprint).unwrap_or_default()) {
        let copy = tree::join(tree::split(&step.path).0, &old.keep()?);
        applier.note_kept(&step.path, Side::Local, copy);
        return Ok(());
    }
    if !matches!(step.local, Some(Entry::File { .. })) || step.changes_only_mode(Side::Local) {
        return Ok(old.discard()?);
    }
    applier.trash.put(&applier.pair.root, folder, &old, step).or_else(|error| {
        let name = old.keep()?;
        Err(error).with_context(|| format!("its last version is now {name}, since it can't be kept in the home"))
    })
}

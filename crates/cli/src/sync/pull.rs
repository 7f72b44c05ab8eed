//! The steps that change the local folder. Every write goes through `LocalFolder`, which keeps it inside.

use std::{fs, io, path::Path};

use anyhow::{Context, Result};
use sandtree_client::LocalFolder;

use super::{
    apply::Applier,
    listing,
    plan::Step,
    tree::{Entry, Side},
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
    if applier.is_held(&step.path) {
        return Ok(());
    }
    let result = action(applier, step);
    applier.record(&step.path, result)
}

/// Whether the path is as the scan saw it or, if the step has `removed` that, empty. If not, the step is held.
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
    if !unchanged(applier, step, false)? {
        return Ok(());
    }
    if let Some(Entry::File { mode, .. }) = step.local {
        keep_in_trash(applier, path, mode).with_context(|| format!("can't keep it in {}", applier.trash.display()))?;
    }
    // Again, since the copy took time.
    if unchanged(applier, step, false)? {
        root.remove_file(path)?;
    }
    Ok(())
}

fn keep_in_trash(applier: &Applier, path: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir_all(&applier.trash)?;
    let kept = LocalFolder::open(&applier.trash)?.begin_file(path)?;
    io::copy(&mut applier.pair.root.open_file(path)?, &mut kept.file())?;
    kept.land(mode)
}

fn put(applier: &mut Applier, step: &Step) -> Result<()> {
    let (root, path, removed) = (&applier.pair.root, Path::new(&step.path), step.removes(Side::Local));
    match &step.want {
        Some(Entry::Folder { .. }) => root.make_folder(path)?,
        Some(Entry::Link { target }) if unchanged(applier, step, removed)? => root.symlink(target.as_ref(), path)?,
        // For a new mode alone too: a chmod would reach the file's other names, which may be outside.
        Some(Entry::File { mode, hash }) => {
            let pending = root.begin_file(path)?;
            io::copy(&mut applier.contents.open(hash)?, &mut pending.file())?;
            // Or after a power cut, an empty file would pass for a local edit.
            pending.file().sync_data()?;
            if unchanged(applier, step, removed)? {
                pending.land(*mode)?;
            }
        }
        _ => {}
    }
    Ok(())
}

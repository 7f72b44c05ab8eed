//! Keeps out the sandbox's changes that would make git ignore less here. If it could empty a `.gitignore`, the next
//! round would send it `.env`.

use std::{io::Read, path::Path};

use anyhow::Result;
use sandtree_files::rules::{self, MAX_RULES_BYTES, Rules};

use super::{
    FolderPair,
    contents::Contents,
    plan::{Plan, Step},
    tree::{self, Entry, Side},
};

/// The paths whose steps must not be carried out. `rules` are those of the root.
pub async fn refused(pair: &FolderPair, rules: &Rules, contents: &Contents, plan: &Plan) -> Result<Vec<String>> {
    let mut refused = Vec::new();
    for step in plan.steps.iter().filter(|step| step.changes_content(Side::Local)) {
        let (path, folder) = (Path::new(&step.path), tree::split(&step.path).0);
        let allowed = if rules::is_gitignore(path) && !rules.depend_on(path) {
            // A folder is removed only if no ignored file is in it.
            plan.step(folder).is_some_and(|folder| folder.removes(Side::Local))
                || new_text(pair, contents, step)
                    .await?
                    .is_some_and(|text| rules.descend(Path::new(folder)).is_ok_and(|rules| rules.allow(&text)))
        } else {
            !rules.depend_on(path)
        };
        refused.extend((!allowed).then(|| step.path.clone()));
    }
    Ok(refused)
}

/// What the step would write, or `None` if the sandbox has changed the file again.
async fn new_text(pair: &FolderPair, contents: &Contents, step: &Step) -> Result<Option<Vec<u8>>> {
    let mut text = Vec::new();
    if let Some(hash) = step.want.as_ref().and_then(Entry::hash) {
        if !contents.has(hash)
            && let Some(fatal) = contents.add(pair, Side::Remote, &step.path).await.err().filter(super::is_fatal)
        {
            return Err(fatal);
        }
        let Ok(file) = contents.open(hash) else { return Ok(None) };
        file.take(MAX_RULES_BYTES + 1).read_to_end(&mut text)?;
    }
    Ok(Some(text))
}

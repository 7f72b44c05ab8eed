//! The folder that COPY and ADD read from. Only the folders that a step needs are listed, and only its files are sent.

use std::{collections::BTreeMap, io::Write, path::Path};

use anyhow::{Result, bail, ensure};
use sandtree_client::proto::{FileKind, SourceEntry, SourceRange};

use super::{
    ignore::IgnoreRules,
    payload::{Item, Kind, Payload},
};
use crate::{
    error, limits,
    source::{Source, normalize},
    text::decode,
};

/// Paths in one question, which must fit in one message.
const BATCH: usize = 200;
const LINKS: usize = 40;

pub struct BuildContext<'a> {
    source: &'a dyn Source,
    ignored: IgnoreRules,
    /// Each listed folder's entries, by name.
    folders: BTreeMap<String, BTreeMap<String, SourceEntry>>,
    listed: usize,
    names_bytes: usize,
}

fn parent_and_name(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

pub fn item(entry: &SourceEntry, path: &str) -> Option<Item> {
    let kind = match entry.kind() {
        FileKind::Folder => Kind::Folder,
        FileKind::File => Kind::File(entry.size),
        FileKind::Link => Kind::Link(entry.link_target.clone().into()),
        _ => return None,
    };
    let modified = entry.modify_time.and_then(|time| time.seconds.try_into().ok()).unwrap_or(0);
    Some(Item { path: normalize(path), kind, mode: entry.mode, modified, ..Item::default() })
}

fn whole(entry: &SourceEntry) -> SourceRange {
    SourceRange { path: entry.path.clone(), offset: 0, length: entry.size }
}

impl<'a> BuildContext<'a> {
    /// `own_rules` are the Dockerfile's, which take the place of the context's.
    pub fn open(source: &'a dyn Source, own_rules: Option<&[u8]>) -> Result<Self> {
        let mut context =
            Self { source, ignored: IgnoreRules::default(), folders: BTreeMap::new(), listed: 0, names_bytes: 0 };
        let rules = own_rules.map_or_else(|| context.read_rules(), |rules| Ok(rules.into()))?;
        Ok(Self { ignored: IgnoreRules::parse(&decode(&rules))?, ..context })
    }

    fn read_rules(&mut self) -> Result<Vec<u8>> {
        // The second is Podman's.
        for name in [".dockerignore", ".containerignore"] {
            if let Some(file) = self.find(name)?.filter(|entry| entry.kind() == FileKind::File) {
                return self.source.read_document(&file.path, file.size);
            }
        }
        Ok(Vec::new())
    }

    fn list(&mut self, folders: &[String]) -> Result<()> {
        let unknown: Vec<_> = folders.iter().filter(|folder| !self.folders.contains_key(*folder)).cloned().collect();
        for batch in unknown.chunks(BATCH) {
            self.folders.extend(batch.iter().map(|folder| (folder.clone(), BTreeMap::new())));
            self.source.list(batch.into(), &mut |entry| {
                self.listed += 1;
                self.names_bytes += entry.path.len() + entry.link_target.len();
                ensure!(
                    self.listed <= limits::ENTRIES && self.names_bytes <= limits::NAMES_BYTES,
                    "the context has over {} files, or {} MiB of names; see .dockerignore",
                    limits::ENTRIES,
                    limits::NAMES_BYTES >> 20
                );
                let (parent, name) = parent_and_name(&entry.path);
                let is_valid = entry.path.len().max(entry.link_target.len()) < 4096 && !["", ".", ".."].contains(&name);
                let Some(siblings) = self.folders.get_mut(parent).filter(|_| is_valid) else {
                    bail!(error::invalid("the context is no folder, or its listing is malformed"));
                };
                siblings.insert(name.into(), entry.clone());
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Those that may be wanted.
    fn entries(&self, folder: &str) -> impl Iterator<Item = &SourceEntry> {
        let all = self.folders.get(folder).into_iter().flat_map(BTreeMap::values);
        all.filter(|entry| match entry.kind() {
            FileKind::Folder => !self.ignored.can_skip_folder(&entry.path),
            _ => !self.ignored.is_ignored(&entry.path),
        })
    }

    /// Follows links, as if the context were the root.
    pub fn find(&mut self, path: &str) -> Result<Option<SourceEntry>> {
        let (mut rest, mut links) = (normalize(path), 0);
        let root = || SourceEntry { kind: FileKind::Folder.into(), ..Default::default() };
        let mut at = root();
        while let Some(name) = rest.iter().next().map(|name| name.display().to_string()) {
            rest = rest.iter().skip(1).collect();
            if at.kind() != FileKind::Folder {
                return Ok(None);
            }
            self.list(std::slice::from_ref(&at.path))?;
            let Some(next) = self.entries(&at.path).find(|entry| parent_and_name(&entry.path).1 == name) else {
                return Ok(None);
            };
            if next.kind() == FileKind::Link {
                links += 1;
                ensure!(links <= LINKS, "{path:?} leads through more than {LINKS} links");
                (rest, at) = (normalize(Path::new(&at.path).join(&next.link_target).join(rest)), root());
            } else {
                at = next.clone();
            }
        }
        Ok(Some(at))
    }

    pub fn names(&mut self, folder: &str) -> Result<Vec<String>> {
        let Some(folder) = self.find(folder)?.filter(|entry| entry.kind() == FileKind::Folder) else {
            return Ok(Vec::new());
        };
        self.list(std::slice::from_ref(&folder.path))?;
        Ok(self.entries(&folder.path).map(|entry| parent_and_name(&entry.path).1.into()).collect())
    }

    pub fn read(&self, file: &SourceEntry, out: &mut dyn Write) -> Result<()> {
        self.source.read(vec![whole(file)], out)
    }

    /// Adds what is in a folder, at any depth.
    pub fn add_folder(&mut self, top: &str, payload: &mut Payload) -> Result<()> {
        let (mut level, mut found) = (vec![top.to_owned()], Vec::new());
        while !level.is_empty() {
            self.list(&level)?;
            let entries: Vec<_> = level.iter().flat_map(|folder| self.entries(folder)).cloned().collect();
            level = entries.iter().filter(|it| it.kind() == FileKind::Folder).map(|it| it.path.clone()).collect();
            found.extend(entries.into_iter().filter(|entry| !self.ignored.is_ignored(&entry.path)));
        }
        for item in found.iter().filter_map(|entry| item(entry, &entry.path[top.len()..])) {
            payload.push(item)?;
        }
        let files: Vec<_> = found.iter().filter(|entry| entry.kind() == FileKind::File).map(whole).collect();
        files.chunks(BATCH).try_for_each(|batch| self.source.read(batch.into(), payload))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::tests::MemorySource;

    fn gathered(files: &MemorySource, folder: &str) -> (Vec<String>, String) {
        let (mut context, mut payload) = (
            BuildContext::open(files, None).unwrap(),
            Payload::new(tempfile::tempfile().unwrap(), Box::new(|| Ok(()))),
        );
        let top = context.find(folder).unwrap().unwrap().path;
        context.add_folder(&top, &mut payload).unwrap();
        (payload.items.iter().map(|item| item.path.display().to_string()).collect(), payload.digest())
    }

    #[test]
    fn what_is_ignored_is_neither_copied_nor_asked_for_and_changes_no_digest() {
        let rules = "\u{feff}# why\r\n/.git/\r\n**/*.log\r\n*.md\r\ndocs\r\n!docs/keep\r\n.docker*\r\n";
        let files = |log, code| {
            let fixed =
                [(".dockerignore", rules), (".git/HEAD", ""), ("a.md", ""), ("docs/keep", ""), ("docs/other", "")];
            MemorySource::of(&[&fixed[..], &[("src/b.md", code), ("src/x.log", log), ("src/link", "->/docs")]].concat())
        };
        let source = files("", "");
        let (paths, digest) = gathered(&source, ".");
        assert_eq!(paths, ["src", "docs/keep", "src/b.md", "src/link"]);
        assert_eq!(*source.asked.borrow(), ["", ".dockerignore", "docs", "src", "docs/keep", "src/b.md"]);
        assert_eq!([files("new", ""), files("", "new")].map(|files| gathered(&files, ".").1 == digest), [true, false]);
        assert_eq!(gathered(&source, "../src/link/").0, ["keep"]);
        assert!(BuildContext::open(&source, None).unwrap().find("a.md").unwrap().is_none());
    }

    #[test]
    fn the_dockerfiles_own_rules_take_the_place_of_the_contexts() {
        let copied = |rules_name, own_rules: Option<&str>| {
            let source = MemorySource::of(&[(rules_name, ".*ignore\na"), ("a", ""), (".env", "")]);
            BuildContext::open(&source, own_rules.map(str::as_bytes)).unwrap().names("").unwrap()
        };
        assert_eq!([".dockerignore", ".containerignore"].map(|name| copied(name, None)), [[".env"], [".env"]]);
        assert_eq!(copied(".dockerignore", Some(".env")), [".dockerignore", "a"]);
        assert_eq!(copied(".dockerignore", Some("")), [".dockerignore", ".env", "a"]);
    }

    #[test]
    fn a_loop_of_links_and_a_context_past_its_limit_are_refused() {
        let source = MemorySource::of(&[("a", "->b"), ("b", "->a")]);
        assert!(BuildContext::open(&source, None).unwrap().find("a").unwrap_err().to_string().contains("40 links"));
        let fits = |listed, names_bytes| {
            let (ignored, folders) = (IgnoreRules::default(), BTreeMap::new());
            BuildContext { source: &source, ignored, folders, listed, names_bytes }.names("").is_ok()
        };
        assert_eq!([2, 1].map(|left| fits(limits::ENTRIES - left, 0)), [true, false]);
        assert_eq!([4, 3].map(|left| fits(0, limits::NAMES_BYTES - left)), [true, false]);
    }
}

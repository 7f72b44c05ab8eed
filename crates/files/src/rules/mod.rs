//! Which files git ignores, for `sync` and `agent --dir`. No change that comes from a sandbox may make them fewer.
//!
//! `ignore::WalkBuilder` can't do this: it leaves out tracked files that a pattern matches, reads `{a,b}` as a choice,
//! and judges neither a sandbox's files nor a path that doesn't exist yet.

mod patterns;
mod repository;

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    rc::Rc,
};

use anyhow::{Context, Result, ensure};

use self::{patterns::Patterns, repository::Repository};

pub const MAX_RULES_BYTES: u64 = 1 << 20;

/// The rules for the entries of one local folder, which need not exist.
#[derive(Clone, Default)]
pub struct Rules {
    /// Absolute, with no link in it.
    folder: PathBuf,
    exists: bool,
    /// Whether the folder is ignored, but holds a tracked file.
    only_tracked: bool,
    repository: Rc<Repository>,
    /// The text of the folder's own `.gitignore`.
    own_text: Rc<str>,
    /// The global excludes, `info/exclude` and each `.gitignore`. Unlike in git, those of an outer repository reach into
    /// an inner one, as they do in the sandbox, which gets no `.git`.
    local: Patterns,
    /// `info/exclude` again. What it names is ignored even if it is tracked, or a `.gitignore` says otherwise.
    private: Patterns,
    /// The sandbox's `.gitignore` files, which can only add to the others.
    sandbox: Patterns,
}

impl Rules {
    /// `root` is absolute, with no link in it. The user chose it, so it is entered even if it is ignored.
    pub fn open(root: &Path) -> Result<Self> {
        let top = root.ancestors().find(|folder| Repository::starts_at(folder)).unwrap_or(root);
        let mut rules = Self { folder: top.into(), exists: true, ..Self::default() };
        rules.read_repository()?;
        rules.read_gitignore()?;
        Ok(Self { only_tracked: false, ..rules.descend(root.strip_prefix(top)?)? })
    }

    /// The rules of the folder at a relative path.
    pub fn descend(&self, path: &Path) -> Result<Self> {
        path.iter().try_fold(self.clone(), |rules, name| rules.enter(name))
    }

    fn enter(&self, name: &OsStr) -> Result<Self> {
        let folder = self.folder.join(name);
        let exists = self.exists && fs::symlink_metadata(&folder).is_ok_and(|found| found.is_dir());
        let only_tracked = self.ignore_untracked(&folder, true);
        let mut rules = Self { folder, exists, only_tracked, own_text: Rc::default(), ..self.clone() };
        if exists {
            if rules.folder.join(".git").exists() {
                rules.read_repository()?;
            }
            rules.read_gitignore()?;
        }
        Ok(rules)
    }

    fn read_repository(&mut self) -> Result<()> {
        let repository = Repository::open(&self.folder)?;
        let global = repository.global_excludes.as_deref().map(read).transpose()?.unwrap_or_default();
        let private = read(&repository.info_exclude)?;
        self.local.push(&self.folder, &global, repository.ignore_case).context("can't use the global excludes")?;
        for patterns in [&mut self.local, &mut self.private] {
            patterns.push(&self.folder, &private, repository.ignore_case).context("can't use info/exclude")?;
        }
        self.repository = Rc::new(repository);
        Ok(())
    }

    fn read_gitignore(&mut self) -> Result<()> {
        let path = self.folder.join(".gitignore");
        // Git follows no link here.
        if !path.is_symlink() {
            self.own_text = read(&path)?.into();
        }
        let pushed = self.local.push(&self.folder, &self.own_text, self.repository.ignore_case);
        pushed.with_context(|| format!("can't use {}", path.display()))
    }

    /// Adds the `.gitignore` that the sandbox has in this folder.
    pub fn add_from_sandbox(&mut self, text: &str) -> Result<()> {
        self.sandbox.push(&self.folder, text, false).context("can't use its .gitignore")
    }

    pub fn own_text(&self) -> &str {
        &self.own_text
    }

    /// Whether an entry of the folder stays where it is. A file system that ignores case takes `.GIT` for `.git`.
    pub fn ignore(&self, name: &OsStr, is_folder: bool) -> bool {
        let path = self.folder.join(name);
        name.eq_ignore_ascii_case(".git")
            || self.private.ignore(&path, is_folder)
            || self.ignore_untracked(&path, is_folder) && !self.repository.tracks(&path)
    }

    fn ignore_untracked(&self, path: &Path, is_folder: bool) -> bool {
        self.only_tracked || self.local.ignore(path, is_folder) || self.sandbox.ignore(path, is_folder)
    }

    /// Whether all that is ignored now would still be, with this text in the folder's `.gitignore`.
    pub fn allow(&self, text: &[u8]) -> bool {
        let is_ignored =
            |path: &str| [false, true].iter().any(|&kind| self.local.ignore(&self.folder.join(path), kind));
        text.len() as u64 <= MAX_RULES_BYTES
            && patterns::ignores_no_less(&self.own_text, &String::from_utf8_lossy(text), is_ignored)
    }

    /// Whether a path below the folder is part of git's configuration, such as its file of global excludes.
    pub fn depend_on(&self, path: &Path) -> bool {
        self.repository.was_read_from(&self.folder.join(path))
    }

    /// Whether the folder has entries, and all of them are ignored. A pattern far above the folder can do this.
    pub fn ignore_everything(&self) -> bool {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut entries = entries.filter(|entry| entry.file_name() != ".git").peekable();
        entries.peek().is_some() && entries.all(|entry| self.ignore(&entry.file_name(), entry.path().is_dir()))
    }
}

pub fn is_gitignore(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(".gitignore"))
}

/// Empty unless a file is there.
fn read(path: &Path) -> Result<String> {
    let read = || {
        let mut text = Vec::new();
        if fs::metadata(path)?.is_file() {
            File::open(path)?.take(MAX_RULES_BYTES + 1).read_to_end(&mut text)?;
        }
        io::Result::Ok(text)
    };
    let text = match read() {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Vec::new(),
        text => text.with_context(|| format!("can't read {}", path.display()))?,
    };
    ensure!(text.len() as u64 <= MAX_RULES_BYTES, "{} is larger than 1 MiB", path.display());
    Ok(String::from_utf8_lossy(&text).into())
}

//! The commit that a folder's git repository stands at, read from git's own files.
//!
//! This runs while the workload is frozen, so it never leaves the root's file system: a FUSE server would not answer.

use std::{
    ffi::OsStr,
    fs::File,
    io::{BufRead, BufReader, Read},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, Stat};

const MAX_FOLDERS: usize = 16;
const MAX_PARENTS: usize = 64;
/// Git's own limit on references that name references.
const MAX_SYMBOLIC_REFS: usize = 5;
const MAX_LINE_BYTES: u64 = 4200;
const MAX_PACKED_BYTES: u64 = 32 << 20;

/// HEAD, in hex, of the repository that holds the first of `folders` that is in one.
pub fn commit(root: impl AsFd, folders: &[String]) -> Option<String> {
    let files = RootFolder(root.as_fd());
    let repository = folders.iter().take(MAX_FOLDERS).find_map(|folder| files.repository(folder.into()))?;
    // A worktree has its own HEAD, and shares the branches.
    let common = files.line(&repository.join("commondir"));
    let common = common.map_or_else(|| repository.clone(), |common| repository.join(OsStr::from_bytes(&common)));
    let mut value = files.line(&repository.join("HEAD"))?;
    for _ in 0..MAX_SYMBOLIC_REFS {
        let Some(name) = value.strip_prefix(b"ref:").map(<[u8]>::trim_ascii) else { break };
        let loose = |folder: &Path| files.line(&folder.join(OsStr::from_bytes(name)));
        value = loose(&common).or_else(|| loose(&repository)).or_else(|| files.packed(&common, name))?;
    }
    let is_hash = matches!(value.len(), 40 | 64) && value.iter().all(u8::is_ascii_hexdigit);
    is_hash.then(|| String::from_utf8_lossy(&value).to_ascii_lowercase())
}

struct RootFolder<'a>(BorrowedFd<'a>);

impl RootFolder<'_> {
    /// The `.git` folder, or what a `.git` file names instead.
    fn repository(&self, mut folder: PathBuf) -> Option<PathBuf> {
        let mut previous = None;
        for _ in 0..MAX_PARENTS {
            // The root is its own parent.
            let inode = self.stat(&folder)?.st_ino;
            if previous.replace(inode) == Some(inode) {
                break;
            }
            let git = folder.join(".git");
            if self.stat(&git.join("HEAD")).is_some() {
                return Some(git);
            }
            if let Some(line) = self.line(&git) {
                return Some(folder.join(OsStr::from_bytes(line.strip_prefix(b"gitdir: ")?)));
            }
            // Not `pop`: the folder may have been reached through a link.
            folder.push("..");
        }
        None
    }

    fn packed(&self, repository: &Path, name: &[u8]) -> Option<Vec<u8>> {
        let mut lines = BufReader::new(self.regular(&repository.join("packed-refs"))?.take(MAX_PACKED_BYTES));
        let mut line = Vec::new();
        loop {
            line.clear();
            lines.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).ok()?;
            if let Some(hash) = line.strip_suffix(b"\n")?.strip_suffix(name).and_then(|rest| rest.strip_suffix(b" ")) {
                return Some(hash.to_vec());
            }
        }
    }

    fn line(&self, path: &Path) -> Option<Vec<u8>> {
        let mut bytes = Vec::with_capacity(128);
        self.regular(path)?.take(MAX_LINE_BYTES).read_to_end(&mut bytes).ok()?;
        bytes.truncate(bytes.trim_ascii_end().len());
        Some(bytes)
    }

    /// Merely opening a pipe or a device has effects, so this looks first.
    fn regular(&self, path: &Path) -> Option<File> {
        self.stat(path).filter(|stat| FileType::from_raw_mode(stat.st_mode).is_file())?;
        self.open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY).map(File::from)
    }

    fn stat(&self, path: &Path) -> Option<Stat> {
        rustix::fs::fstat(self.open(path, OFlags::PATH)?).ok()
    }

    fn open(&self, path: &Path, flags: OFlags) -> Option<OwnedFd> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV;
        // The kernel gives up on `..` if anything at all is renamed or mounted meanwhile.
        let mut tries =
            (0..8).map(|_| rustix::fs::openat2(self.0, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve));
        tries.find(|opened| !matches!(opened, Err(rustix::io::Errno::AGAIN)))?.ok()
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    fn run(root: &Path, script: &str) -> String {
        let prelude = "git() { command git -c user.name=t -c user.email=t@example.invalid \"$@\"; }
            repo() { git init -q \"$@\"; git -C \"$1\" commit -q --allow-empty -m \"$1\"; }\n";
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("{prelude}{script}\necho done")]).current_dir(root);
        let mut child = shell.env("GIT_CONFIG_GLOBAL", "/dev/null").stdout(Stdio::piped()).spawn().unwrap();
        let output = std::io::read_to_string(child.stdout.take().unwrap()).unwrap();
        // The agent in other tests reaps every child of this process, so the last word stands in for the status.
        let _ = child.wait();
        output.strip_suffix("done\n").expect("the script failed").trim().to_owned()
    }

    /// What `script` prints is the commit expected for `folders`.
    #[track_caller]
    fn check(script: &str, folders: &[&str]) {
        let top = tempfile::tempdir().unwrap();
        let expected = run(top.path(), script);
        let folders: Vec<_> = folders.iter().map(|&folder| folder.to_owned()).collect();
        assert_eq!(commit(File::open(top.path()).unwrap(), &folders).unwrap_or_default(), expected);
    }

    #[test]
    fn the_commit_is_what_git_says() {
        let head = "git -C a rev-parse HEAD";
        check(&format!("repo a; mkdir -p a/b/c; {head}"), &["/a/b/c"]);
        check(&format!("repo a; git -C a branch aa; git -C a pack-refs --all; {head}"), &["/a"]);
        check(&format!("repo a; git -C a pack-refs --all; git -C a commit -q --allow-empty -m 2; {head}"), &["/a"]);
        check(&format!("repo a; git -C a checkout -q --detach; {head}"), &["/a"]);
        check(&format!("repo a --object-format=sha256; {head}"), &["/a"]);
        check(&format!("repo a; mkdir a/b; ln -s /a/b link; {head}"), &["/link"]);
        check(&format!("repo a; repo b; mkdir plain; {head}"), &["/missing", "/plain", "/a", "/b"]);
    }

    #[test]
    fn a_worktree_has_its_own_commit() {
        let make = "repo a; git -C a worktree add -q ../w; git -C w commit -q --allow-empty -m 2
            git -C a pack-refs --all; git -C w rev-parse HEAD";
        check(&format!("{make}; echo gitdir: /a/.git/worktrees/w > w/.git"), &["/w"]);
        check(&format!("{make}; echo gitdir: ../a/.git/worktrees/w > w/.git"), &["/w"]);
    }

    #[test]
    fn a_repository_that_is_empty_or_broken_has_no_commit() {
        check("mkdir a", &["/a"]);
        check("git init -q a; repo b", &["/a", "/b"]);
        check("mkdir -p a/.git; mkfifo a/.git/HEAD", &["/a"]);
        check("mkdir a; mkfifo a/.git", &["/a"]);
        check("mkdir -p a/.git; echo ref: HEAD > a/.git/HEAD", &["/a"]);
        check("mkdir -p a/.git; echo ref: x > a/.git/HEAD; truncate -s 1T a/.git/packed-refs", &["/a"]);
        check("mkdir -p a/.git; echo not a hash > a/.git/HEAD", &["/a"]);
    }
}

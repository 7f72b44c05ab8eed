//! Watching a folder with inotify. While the reader lags, events queue in the kernel, which reports an overflow.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsStr,
    fs,
    io::{self, PipeReader, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use bytes::BytesMut;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    io::Errno,
};
use sandtree_proto::v1::{FileEvent, FileEventKind as Kind, WatchFolderResponse};

use super::{context::FileContext, staged::TEMPORARY_PREFIX, swap};
use crate::frame::put_frame;

#[cfg(not(test))]
const MAX_FOLDERS: usize = 32_768;
#[cfg(test)]
const MAX_FOLDERS: usize = 100;
/// A path is at most 13 KiB once it is UTF-8, so this many events stay under 1 MiB.
const BATCH_EVENTS: usize = 64;
const EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::EXCL_UNLINK)
    .union(WatchFlags::ONLYDIR);

/// Runs until the folder has gone. `cancelled` is closed when the task is abandoned.
pub fn watch(context: &FileContext, root: &Path, recursive: bool, cancelled: &PipeReader) -> io::Result<()> {
    let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    let root_watch = inotify::add_watch(&inotify, root, EVENTS).map_err(explain)?;
    let mut watcher = Watcher {
        context,
        root,
        recursive,
        inotify: &inotify,
        folders: HashMap::new(),
        batch: Vec::new(),
        own_move_cookie: None,
    };
    watcher.add_tree(PathBuf::new(), false)?;
    watcher.send()?;

    let mut buffer = vec![MaybeUninit::uninit(); 8 << 10];
    let mut reader = inotify::Reader::new(&inotify, &mut buffer);
    loop {
        context.check_stopped()?;
        match reader.next() {
            Ok(event)
                if event.wd() == root_watch && event.events().intersects(ReadFlags::IGNORED | ReadFlags::MOVE_SELF) =>
            {
                return watcher.flush();
            }
            Ok(event) => watcher.handle(&event)?,
            Err(Errno::AGAIN) => {
                watcher.flush()?;
                let mut sources = [inotify.as_fd(), cancelled.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
                match poll(&mut sources, PollTimeout::NONE) {
                    Ok(_) | Err(nix::errno::Errno::EINTR) => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
            Err(errno) => return Err(errno.into()),
        }
    }
}

struct Watcher<'a> {
    context: &'a FileContext,
    root: &'a Path,
    recursive: bool,
    inotify: &'a OwnedFd,
    /// The relative path of each watch.
    folders: HashMap<i32, PathBuf>,
    batch: Vec<FileEvent>,
    /// The cookie of the last move from one of the agent's temporary names.
    own_move_cookie: Option<u32>,
}

impl Watcher<'_> {
    fn handle(&mut self, event: &inotify::Event) -> io::Result<()> {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            // Folders may have come and gone unseen. The root's own end may have been lost too.
            let before: HashSet<_> = self.folders.drain().map(|(watch, _)| watch).collect();
            self.add_tree(PathBuf::new(), false)?;
            for &watch in before.iter().filter(|watch| !self.folders.contains_key(watch)) {
                let _ = inotify::remove_watch(self.inotify, watch);
            }
            return self.report(Kind::Overflow, Path::new(""), true);
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&event.wd());
        }
        let (Some(folder), Some(name)) = (self.folders.get(&event.wd()), event.file_name()) else { return Ok(()) };
        let name = OsStr::from_bytes(name.to_bytes());
        if is_temporary(name) {
            // A swap shows as the removal of the old file, if there is one, and the creation of the new.
            if flags.contains(ReadFlags::MOVED_FROM) && !name.as_bytes().ends_with(swap::SUFFIX.as_bytes()) {
                self.own_move_cookie = Some(event.cookie());
            }
            return Ok(());
        }
        let (path, is_folder) = (folder.join(name), flags.contains(ReadFlags::ISDIR));
        // Until an O_TMPFILE lands, the kernel calls it by its inode number.
        if flags == ReadFlags::ATTRIB && name.as_bytes().starts_with(b"#") && !self.root.join(&path).exists() {
            return Ok(());
        }
        if flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) {
            if is_folder && flags.contains(ReadFlags::MOVED_FROM) {
                for (watch, _) in self.folders.extract_if(|_, folder| folder.starts_with(&path)) {
                    let _ = inotify::remove_watch(self.inotify, watch);
                }
            }
            return self.report(Kind::Removed, &path, is_folder);
        }
        // A Replace renames onto a file only if that exists.
        let replaced = !is_folder && self.own_move_cookie == Some(event.cookie());
        if replaced || !flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
            return self.report(Kind::Modified, &path, is_folder);
        }
        self.report(Kind::Created, &path, is_folder)?;
        if is_folder && self.recursive { self.add_tree(path, true) } else { Ok(()) }
    }

    /// Each folder is watched before it is read, so that a new file may be reported twice, but is never missed.
    fn add_tree(&mut self, top: PathBuf, report: bool) -> io::Result<()> {
        let mut waiting = vec![top];
        while let Some(folder) = waiting.pop() {
            self.context.check_stopped()?;
            // The root's path ends in a slash here, so it alone may be a link.
            let path = self.root.join(&folder);
            match inotify::add_watch(self.inotify, &path, EVENTS | WatchFlags::DONT_FOLLOW) {
                Ok(_) if self.folders.len() >= MAX_FOLDERS => return Err(explain(Errno::NOSPC)),
                Ok(watch) => self.folders.insert(watch, folder.clone()),
                Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) if path != self.root => continue,
                Err(errno) => return Err(explain(errno)),
            };
            if !self.recursive {
                break;
            }
            for entry in fs::read_dir(&path).into_iter().flatten().flatten() {
                let (name, is_folder) = (entry.file_name(), entry.file_type().is_ok_and(|kind| kind.is_dir()));
                if is_temporary(&name) {
                    continue;
                }
                if report {
                    self.report(Kind::Created, &folder.join(&name), is_folder)?;
                }
                waiting.extend(is_folder.then(|| folder.join(name)));
            }
        }
        Ok(())
    }

    fn report(&mut self, kind: Kind, path: &Path, is_folder: bool) -> io::Result<()> {
        self.batch.push(FileEvent { kind: kind.into(), path: path.to_string_lossy().into_owned(), is_folder });
        if self.batch.len() < BATCH_EVENTS { Ok(()) } else { self.send() }
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.batch.is_empty() { Ok(()) } else { self.send() }
    }

    fn send(&mut self) -> io::Result<()> {
        let mut frame = BytesMut::new();
        put_frame(&mut frame, &WatchFolderResponse { events: std::mem::take(&mut self.batch) });
        self.context.write_all(&frame)
    }
}

fn is_temporary(name: &OsStr) -> bool {
    name.as_bytes().starts_with(TEMPORARY_PREFIX.as_bytes())
}

/// inotify says ENOSPC for its own limit, which has nothing to do with the disk.
fn explain(errno: Errno) -> io::Error {
    match errno {
        Errno::NOSPC => io::Error::new(io::ErrorKind::TooManyLinks, "it has more folders than the sandbox can watch"),
        errno => errno.into(),
    }
}

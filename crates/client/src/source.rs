//! Answers a build's questions about its source. The daemon gets nothing from outside that folder or file.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read, Seek},
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use tokio::sync::mpsc;

use crate::{
    proto::{self, FileKind, SourceReply, build_template_request::Part, build_template_response::Event},
    transfer::CHUNK_BYTES,
};

/// With the longest names, these fit in one message.
const ENTRIES: usize = 100;

type SendReply<'a> = &'a mut dyn FnMut(SourceReply) -> io::Result<()>;

/// It blocks.
pub(crate) fn answer(root: Option<&Path>, question: Event, requests: &mpsc::Sender<proto::BuildTemplateRequest>) {
    let mut send = |reply| {
        requests.blocking_send(proto::BuildTemplateRequest { part: Some(Part::Reply(reply)) }).map_err(io::Error::other)
    };
    let answered = match (root, question) {
        (Some(root), Event::List(asked)) => {
            asked.paths.iter().try_for_each(|path| with_source_path(root, path, |at| list(at, path, &mut send)))
        }
        (Some(root), Event::Read(asked)) => {
            asked.ranges.iter().try_for_each(|it| with_source_path(root, &it.path, |at| read(at, it, &mut send)))
        }
        _ => Err("the build has no source".into()),
    };
    // If the call is over, its result says why.
    let _ = send(SourceReply { last: true, error: answered.err().unwrap_or_default(), ..Default::default() });
}

fn with_source_path(root: &Path, path: &str, work: impl FnOnce(&Path) -> io::Result<()>) -> Result<(), String> {
    resolve_inside(root, path)
        .and_then(|place| work(&place))
        .map_err(|error| format!("can't read {:?}: {error}", root.join(path)))
}

fn resolve_inside(root: &Path, path: &str) -> io::Result<PathBuf> {
    Path::new(path).components().try_fold(root.to_owned(), |place, part| match part {
        Component::Normal(name) if !place.join(name).is_symlink() => Ok(place.join(name)),
        _ => Err(io::Error::other("it is a link, or lies outside the build's source")),
    })
}

fn describe(path: String, place: &Path, metadata: &Metadata) -> io::Result<proto::SourceEntry> {
    let kinds = [
        (metadata.is_file(), FileKind::File),
        (metadata.is_dir(), FileKind::Folder),
        (metadata.is_symlink(), FileKind::Link),
    ];
    let kind = kinds.iter().find(|(is, _)| *is).map_or(FileKind::Other, |(_, kind)| *kind);
    let link_target = if metadata.is_symlink() { text(fs::read_link(place)?)? } else { String::new() };
    let modify_time = Some(prost_types::Timestamp { seconds: metadata.mtime(), nanos: 0 });
    Ok(proto::SourceEntry {
        path,
        kind: kind.into(),
        size: metadata.len(),
        mode: metadata.mode() & 0o7777,
        modify_time,
        link_target,
    })
}

fn text(path: PathBuf) -> io::Result<String> {
    path.into_os_string().into_string().map_err(|name| io::Error::other(format!("{name:?} is not UTF-8")))
}

fn list(place: &Path, path: &str, send: SendReply) -> io::Result<()> {
    let (metadata, mut entries) = (fs::metadata(place)?, Vec::new());
    if path.is_empty() && !metadata.is_dir() {
        entries.push(describe(String::new(), place, &metadata)?);
    } else {
        for entry in fs::read_dir(place)? {
            let entry = entry?;
            entries.push(describe(text(Path::new(path).join(entry.file_name()))?, &entry.path(), &entry.metadata()?)?);
            if entries.len() == ENTRIES {
                send(SourceReply { entries: std::mem::take(&mut entries), ..Default::default() })?;
            }
        }
    }
    send(SourceReply { entries, ..Default::default() })
}

fn read(place: &Path, range: &proto::SourceRange, send: SendReply) -> io::Result<()> {
    // Opening a pipe could wait for ever.
    if !fs::metadata(place)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut file = File::open(place)?;
    file.seek(io::SeekFrom::Start(range.offset))?;
    let mut file = file.take(range.length);
    while file.limit() > 0 {
        let mut data =
            Vec::with_capacity(usize::try_from(file.limit()).map_or(CHUNK_BYTES, |left| left.min(CHUNK_BYTES)));
        if (&mut file).take(CHUNK_BYTES as u64).read_to_end(&mut data)? == 0 {
            return Err(io::Error::other("it is shorter than it should be"));
        }
        send(SourceReply { data: data.into(), ..Default::default() })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_daemon_gets_nothing_from_outside_the_source() {
        let top = tempfile::tempdir().unwrap();
        let root = top.path().join("context");
        fs::create_dir(&root).unwrap();
        fs::write(top.path().join("secret"), "secret").unwrap();
        fs::write(root.join("file"), "public").unwrap();
        std::os::unix::fs::symlink("..", root.join("up")).unwrap();
        let read = |root: Option<&Path>, path: &str, length| {
            let (sender, mut replies) = mpsc::channel(4);
            let ranges = vec![proto::SourceRange { path: path.into(), offset: 1, length }];
            answer(root, Event::Read(proto::ReadSource { ranges }), &sender);
            let Some(Part::Reply(first)) = replies.try_recv().unwrap().part else { panic!("no reply") };
            (first.data, first.error.is_empty())
        };
        assert_eq!(read(Some(&root), "file", 3), ("ubl".into(), true));
        for path in ["../secret", "up/secret", top.path().join("secret").to_str().unwrap()] {
            assert_eq!(read(Some(&root), path, 3), ("".into(), false), "{path}");
        }
        assert_eq!(read(None, "file", 3), ("".into(), false));
    }
}

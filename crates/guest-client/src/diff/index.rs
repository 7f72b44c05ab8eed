//! The paths that a git repository tracks, from its index. A guest wrote that file, so nothing is allocated on its word.
//! `gitformat-index(5)` describes it.

/// For SHA-1 and SHA-256. The file doesn't say which it uses.
const HASH_BYTES: [usize; 2] = [20, 32];
/// An entry's times, device, inode, mode, owner and size.
const STAT_BYTES: usize = 40;
const HAS_MORE_FLAGS: u16 = 0x4000;
const LENGTH_BITS: u16 = 0xfff;

#[derive(Debug, Default)]
pub struct Index {
    /// Sorted.
    paths: Vec<Box<[u8]>>,
}

impl Index {
    /// `None` if it is damaged, split over two files or of an unknown version, or if its paths are over `room` bytes.
    pub fn parse(file: &[u8], room: usize) -> Option<Self> {
        let mut paths = HASH_BYTES.into_iter().find_map(|hash_bytes| paths(file, hash_bytes, room))?;
        paths.sort_unstable();
        Some(Self { paths })
    }

    pub fn path_bytes(&self) -> usize {
        self.paths.iter().map(|path| path.len()).sum()
    }

    /// Whether it has this path, or one below it.
    pub fn tracks(&self, path: &[u8]) -> bool {
        let first_from = |start: &[u8]| self.paths.get(self.paths.partition_point(|other| **other < *start));
        let folder = [path, b"/"].concat();
        first_from(path).is_some_and(|found| **found == *path)
            || first_from(&folder).is_some_and(|found| found.starts_with(&folder))
    }
}

fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    rest.split_off(..N)?.try_into().ok()
}

fn paths(file: &[u8], hash_bytes: usize, mut room: usize) -> Option<Vec<Box<[u8]>>> {
    let rest = &mut file.get(..file.len().checked_sub(hash_bytes)?)?.strip_prefix(b"DIRC")?;
    let version = Some(u32::from_be_bytes(take(rest)?)).filter(|version| (2..=4).contains(version))?;
    let (mut paths, mut path) = (Vec::new(), Vec::new());
    for _ in 0..u32::from_be_bytes(take(rest)?) {
        let before = rest.len();
        rest.split_off(..STAT_BYTES + hash_bytes)?;
        let flags = u16::from_be_bytes(take(rest)?);
        if flags & HAS_MORE_FLAGS != 0 {
            take::<2>(rest)?;
        }
        // Version 4 gives each path as a change to the one before it, and pads nothing.
        let shared = if version == 4 { path.len().checked_sub(number(rest)?)? } else { 0 };
        path.truncate(shared);
        path.extend(rest.split_off(..rest.iter().position(|&byte| byte == 0)?)?);
        rest.split_off(..if version == 4 { 1 } else { 8 - (before - rest.len()) % 8 })?;
        if path.len().min(LENGTH_BITS.into()) != usize::from(flags & LENGTH_BITS) {
            return None;
        }
        room = room.checked_sub(path.len())?;
        paths.push(path[..].into());
    }
    while !rest.is_empty() {
        let (extension, length) = (take(rest)?, u32::from_be_bytes(take(rest)?));
        rest.split_off(..usize::try_from(length).ok()?).filter(|_| extension != *b"link")?;
    }
    Some(paths)
}

fn number(rest: &mut &[u8]) -> Option<usize> {
    let mut value = 0_usize;
    loop {
        let [byte] = take(rest)?;
        value |= usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
}

//! Writes an initramfs. The same files always give the same bytes, in whatever order they are added.

use std::{collections::BTreeMap, fs, io::Write, path::Path};

use anyhow::{Context, Result};

const FOLDER: u32 = 0o040_000;
const FILE: u32 = 0o100_000;
const SYMLINK: u32 = 0o120_000;
const CHARACTER_DEVICE: u32 = 0o020_000;

#[derive(Default)]
struct Node {
    mode: u32,
    device: (u32, u32),
    data: Vec<u8>,
}

/// An uncompressed archive in the "newc" format. Root owns everything, and parent folders are implied.
#[derive(Default)]
pub struct Archive {
    // Sorted, which also puts each folder before what it holds.
    nodes: BTreeMap<String, Node>,
}

impl Archive {
    pub fn folder(&mut self, path: &str) {
        self.add(path, Node { mode: FOLDER | 0o755, ..Node::default() });
    }

    pub fn file(&mut self, path: &str, permissions: u32, data: impl Into<Vec<u8>>) {
        self.add(path, Node { mode: FILE | permissions, data: data.into(), ..Node::default() });
    }

    pub fn symlink(&mut self, path: &str, target: &str) {
        self.add(path, Node { mode: SYMLINK | 0o777, data: target.into(), ..Node::default() });
    }

    /// The kernel opens this for the first process, before anything can be mounted on /dev.
    pub fn console(&mut self) {
        self.add("/dev/console", Node { mode: CHARACTER_DEVICE | 0o600, device: (5, 1), ..Node::default() });
    }

    /// Adds a file of this machine.
    pub fn copy(&mut self, path: &str, permissions: u32, source: &Path) -> Result<()> {
        self.file(path, permissions, fs::read(source).with_context(|| format!("can't read {}", source.display()))?);
        Ok(())
    }

    /// Adds the files that are directly in a folder of this machine.
    pub fn copy_folder(&mut self, path: &str, permissions: u32, source: &Path) -> Result<()> {
        self.folder(path);
        for entry in fs::read_dir(source).with_context(|| format!("can't read {}", source.display()))? {
            let entry = entry?;
            self.copy(&format!("{path}/{}", entry.file_name().display()), permissions, &entry.path())?;
        }
        Ok(())
    }

    fn add(&mut self, path: &str, node: Node) {
        let path = path.trim_start_matches('/');
        for (end, _) in path.match_indices('/') {
            self.nodes.entry(path[..end].to_owned()).or_insert(Node { mode: FOLDER | 0o755, ..Node::default() });
        }
        self.nodes.insert(path.to_owned(), node);
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        let trailer = Node::default();
        let nodes = self.nodes.iter().map(|(path, node)| (path.as_str(), node)).chain([("TRAILER!!!", &trailer)]);
        for (inode, (path, node)) in (1..).zip(nodes) {
            let size = u32::try_from(node.data.len()).with_context(|| format!("{path} is too large for cpio"))?;
            let name_size = u32::try_from(path.len() + 1)?;
            out.extend(b"070701");
            for field in [inode, node.mode, 0, 0, 1, 0, size, 0, 0, node.device.0, node.device.1, name_size, 0] {
                write!(out, "{field:08x}")?;
            }
            out.extend(path.as_bytes());
            out.resize((out.len() + 1).next_multiple_of(4), 0);
            out.extend(&node.data);
            out.resize(out.len().next_multiple_of(4), 0);
        }
        Ok(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_adding_does_not_change_the_bytes() {
        let (mut one, mut other) = (Archive::default(), Archive::default());
        one.file("/a/b", 0o644, "1");
        one.symlink("/c", "a");
        other.symlink("c", "a");
        other.folder("/a");
        other.file("a/b", 0o644, "1");
        assert_eq!(one.to_bytes().unwrap(), other.to_bytes().unwrap());
    }

    #[test]
    fn folders_come_first_and_every_record_is_aligned() {
        let mut archive = Archive::default();
        archive.file("/lib/x/odd", 0o755, "12345");
        archive.console();
        let bytes = archive.to_bytes().unwrap();

        let (mut at, mut seen) = (0, Vec::new());
        while at < bytes.len() {
            assert_eq!(&bytes[at..at + 6], b"070701");
            let field =
                |n: usize| usize::from_str_radix(str::from_utf8(&bytes[at + 6 + 8 * n..][..8]).unwrap(), 16).unwrap();
            let name = str::from_utf8(&bytes[at + 110..][..field(11) - 1]).unwrap();
            let data = (at + 110 + field(11)).next_multiple_of(4);
            let text = str::from_utf8(&bytes[data..][..field(6)]).unwrap();
            seen.push(format!("{name} {:o} {}:{} {text}", field(1), field(9), field(10)));
            at = (data + field(6)).next_multiple_of(4);
        }
        let expected = [
            "dev 40755 0:0 ",
            "dev/console 20600 5:1 ",
            "lib 40755 0:0 ",
            "lib/x 40755 0:0 ",
            "lib/x/odd 100755 0:0 12345",
            "TRAILER!!! 0 0:0 ",
        ];
        assert_eq!(seen, expected);
    }
}

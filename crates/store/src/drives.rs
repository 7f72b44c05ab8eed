//! An image of several parts as one drive. A drive shares its parts' blocks, so it takes no room. Drives are a cache,
//! and are never synced: each process starts with none.

use std::collections::HashMap;
use std::io::{self, Seek, SeekFrom};
use std::path::PathBuf;

use parking_lot::Mutex;

use crate::error::Context;
use crate::files::{self, FileVersion, Layout, TempFile};
use crate::{Digest, PAGE, Result};

/// The guest's agent reads this, so it never changes.
const MAGIC: [u8; 8] = *b"SNDTPART";

#[derive(Default)]
pub(crate) struct Drives(Mutex<HashMap<Vec<Digest>, Drive>>);

struct Drive {
    file: TempFile,
    /// A part that has been repaired since has other blocks.
    parts: Vec<FileVersion>,
}

impl Drives {
    /// For blobs that have been removed, whose blocks a drive would keep.
    pub fn evict(&self, blobs: &[Digest]) {
        let has_one = |parts: &Vec<Digest>, _: &mut Drive| parts.iter().any(|part| blobs.contains(part));
        let gone: Vec<_> = self.0.lock().extract_if(has_one).collect();
        // Removing a file is too slow to do under the lock.
        drop(gone);
    }

    /// A table and then each part, made if need be.
    pub fn path(&self, layout: &Layout, parts: &[Digest]) -> Result<PathBuf> {
        let open = |part| files::open_stored(&layout.blob(part));
        let versions = parts.iter().map(|part| FileVersion::of(&open(part)?)).collect::<Result<Vec<_>>>()?;
        let current = |drives: &HashMap<_, Drive>| {
            let drive = drives.get(parts).filter(|drive| drive.parts == versions)?;
            let sealed = std::fs::metadata(&drive.file.path).is_ok_and(|found| files::is_sealed(&found));
            sealed.then(|| drive.file.path.clone())
        };
        if let Some(path) = current(&self.0.lock()) {
            return Ok(path);
        }

        let mut file = layout.temp_file()?;
        let (mut table, mut offset) = ([MAGIC, (parts.len() as u64).to_le_bytes()].concat(), PAGE);
        for (part, version) in parts.iter().zip(&versions) {
            let (mut from, length) = (open(part)?, version.len.next_multiple_of(PAGE));
            // Between aligned places of one file system, the kernel makes this a reflink.
            let copied = file.file.seek(SeekFrom::Start(offset)).and_then(|_| io::copy(&mut from, &mut file.file));
            copied.at("join an image's parts in", &file.path)?;
            table.extend([offset, length].map(u64::to_le_bytes).as_flattened());
            offset += length;
        }
        file.write_at(&table, 0)?;
        file.set_len(offset)?;
        file.set_mode(0o444)?;
        file.seal()?;
        // Another caller may be about to link the one that it has made meanwhile.
        let mut drives = self.0.lock();
        Ok(current(&drives).unwrap_or_else(|| {
            let path = file.path.clone();
            drives.insert(parts.into(), Drive { file, parts: versions.clone() });
            path
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use crate::limits;
    use crate::tests::{collect_after, new_store};

    #[test]
    fn a_drive_lists_its_parts_at_aligned_places_and_goes_with_them() {
        let (_folder, store) = new_store();
        let contents = [vec![1; 5000], vec![2; 4096]];
        let parts = contents.each_ref().map(|bytes| {
            let mut writer = store.blob_writer().unwrap();
            writer.append(bytes).unwrap();
            writer.commit(None).unwrap().digest()
        });
        assert_eq!(store.image_drive(&parts[..1]).unwrap(), store.blob_path(&parts[0]));

        let path = store.image_drive(&parts).unwrap();
        let drive = fs::read(&path).unwrap();
        let words: Vec<_> = drive[8..48].as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
        assert_eq!((&drive[..8], &words[..]), (&b"SNDTPART"[..], &[2, 4096, 8192, 12_288, 4096][..]));
        assert!(drive[4096..][..5000] == contents[0] && drive[12_288..] == contents[1]);
        assert_eq!(store.image_drive(&parts).unwrap(), path);

        fs::write(&path, "spoilt").unwrap();
        let again = store.image_drive(&parts).unwrap();
        assert!(fs::read(&again).unwrap() == drive);
        assert!(store.image_drive(&[parts[0]; limits::IMAGE_PARTS + 1]).is_err());
        collect_after(&store, 2);
        assert!(!path.exists() && !again.exists());
    }
}

//! Exports and imports. The store owns the file's format; this decides what goes in, and believes nothing that comes out.

use std::io::{Read, Write};

use sandtree_store::{Import, ImportOptions, Name, Pin, SnapshotRef, Tenant};

use crate::{
    engine::Engine,
    error::{Error, Result},
    limits,
    model::{self, SizeWish, SnapshotKind, SnapshotMeta},
};

/// Blocks.
pub fn export(engine: &Engine, snapshot: &Pin, out: impl Write) -> Result<()> {
    let meta = for_export(model::decode(&snapshot.snapshot().meta)?);
    engine.runtime.check_disk_is_whole(&meta)?;
    Ok(snapshot.export(out, model::encode(&meta)?, &meta.profile.image)?)
}

/// The guest has its own copy of each running command, so these are only ever listed.
fn for_export(mut meta: SnapshotMeta) -> SnapshotMeta {
    meta.running.iter_mut().for_each(|record| record.spec.redact());
    meta.history.redact();
    meta
}

/// What a caller wants of an import.
#[derive(Debug)]
pub struct Wish {
    pub tenant: Tenant,
    pub name: Option<Name>,
    pub files_only: bool,
    /// What is left of the tenant's quota.
    pub room_bytes: u64,
}

/// Blocks. It stores nothing until the result is committed.
pub fn read(engine: &Engine, source: impl Read, wish: Wish) -> Result<Import> {
    let Wish { tenant, name, files_only, room_bytes } = wish;
    let options = ImportOptions { files_only, max_bytes: limits::IMPORT_BYTES, reserve_bytes: engine.reserve_bytes() };
    let mut import = engine.store.import_within(source, options, room_bytes)?;
    let mut meta =
        checked_meta(&import).map_err(|error| Error::invalid(error.message).context("the export is not valid"))?;
    // It is older than every sandbox that can go back to it, whatever the clock said where it was captured.
    (meta.kind, meta.captured) = (SnapshotKind::Requested, std::time::UNIX_EPOCH);
    import.blobs = meta.profile.image.clone();
    // The programs that an export names are never run: it could name its own image.
    let ours = &engine.runtime.vmm;
    match &mut meta.vmm {
        _ if import.memory_len() == 0 => (meta.vmm, meta.running) = (None, Vec::new()),
        Some(vmm) if vmm.firecracker == ours.firecracker => {
            (vmm.jailer, vmm.release, meta.foreign) = (ours.jailer, ours.release, false);
            import.blobs.extend([ours.firecracker, ours.jailer]);
        }
        _ => meta.foreign = true,
    }
    import.meta = model::encode(&meta)?;
    let is_free = |name: &Name| engine.store.find_snapshot(&tenant, &SnapshotRef::Name(name.clone())).is_err();
    import.name = name.or(import.name.take().filter(is_free));
    (import.tenant, import.expires) = (tenant, None);
    Ok(import)
}

fn checked_meta(import: &Import) -> Result<SnapshotMeta> {
    let meta: SnapshotMeta = model::decode(&import.meta)?;
    let (profile, size) = (&meta.profile, meta.profile.size);
    profile.template.parse::<Name>()?;
    profile.check()?;
    limits::check_labels(&import.labels)?;
    limits::check_size("the git commit", meta.git_commit.len(), 64)?;
    let sound = size.with(SizeWish::default(), u32::MAX)? == size
        && [0, size.memory_bytes()].contains(&import.memory_len())
        && import.disk_len()? == size.disk_bytes()
        && profile.image.iter().all(|part| import.blobs.contains(part))
        && meta.running.len() <= limits::RUNNING_COMMANDS
        && meta.running.iter().all(|record| record.is_plausible_and_running());
    if sound { Ok(meta) } else { Err(Error::invalid("its description does not fit its contents")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_export_of_an_old_snapshot_describes_its_commands_without_credentials() {
        let stored = include_str!("../fixtures/1/snapshot.json")
            .replace(r#"["sleep", "9"]"#, r#"["curl", "-u", "me:hunter2"]"#)
            .replace("sleep 9", "env TOKEN=hunter2 make")
            .replace(r#"{"C": "d"}"#, r#"{"C": "hunter2"}"#);
        assert_eq!(stored.matches("hunter2").count(), 3);
        let exported = model::encode(&for_export(model::decode(&stored).unwrap())).unwrap();
        assert!(!exported.contains("hunter2") && exported.contains("curl"), "{exported}");
    }
}

//! Exports and imports. The store owns the file's format; this decides what goes in, and believes nothing that comes out.

use std::io::{Read, Write};

use sandtree_backend::SizeOptions;
use sandtree_common::{Error, Result, limits};
use sandtree_store::{Import, ImportOptions, Name, SnapshotRef, Tenant};

use crate::{
    host::Host,
    model::{self, SnapshotKind, SnapshotMeta},
    visibility::SnapshotHandle,
};

/// Blocks.
pub fn export(host: &Host, snapshot: &SnapshotHandle, out: impl Write) -> Result<()> {
    let snapshot = snapshot.pin();
    let meta = for_export(model::decode(&snapshot.snapshot().meta)?);
    host.check_disk_is_whole(&meta)?;
    Ok(snapshot.export(out, model::encode(&meta)?, &meta.profile.image)?)
}

/// The guest has its own copy of each running command, so these are only ever listed.
fn for_export(mut meta: SnapshotMeta) -> SnapshotMeta {
    meta.running.iter_mut().for_each(|record| record.spec.redact());
    meta.history.redact();
    meta
}

#[derive(Debug)]
pub struct ImportRequest {
    pub name: Option<Name>,
    pub files_only: bool,
}

/// Blocks. It stores nothing until the result is committed. `room_bytes` is what is left of the tenant's quota.
pub fn read(host: &Host, source: impl Read, tenant: Tenant, request: ImportRequest, room_bytes: u64) -> Result<Import> {
    let ImportRequest { name, files_only } = request;
    let options = ImportOptions { files_only, max_bytes: limits::IMPORT_BYTES, reserve_bytes: host.reserve_bytes() };
    let mut import = host.store.import_within(source, options, room_bytes)?;
    let mut meta =
        checked_meta(&import).map_err(|error| Error::invalid(error.message).context("the export is not valid"))?;
    // It is older than every sandbox that can go back to it, whatever the clock said where it was captured.
    (meta.kind, meta.captured) = (SnapshotKind::Requested, std::time::UNIX_EPOCH);
    import.blobs = meta.profile.image.clone();
    // The programs that an export names are never run: it could name its own image.
    meta.imported = true;
    if import.memory_len() == 0 {
        (meta.runtime, meta.running) = (None, Vec::new());
    } else if let Ok(ours) = host.runtime_for(&meta) {
        (meta.runtime, meta.imported, meta.rate_limited) = (Some(ours), false, true);
        import.blobs.extend(&host.backend.capabilities().programs);
    }
    import.meta = model::encode(&meta)?;
    let is_free = |name: &Name| host.store.find_snapshot(&tenant, &SnapshotRef::Name(name.clone())).is_err();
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
    let sound = size.with(SizeOptions::default(), u32::MAX)? == size
        && [0, size.memory_bytes(), sandtree_store::limits::MEMORY_BYTES].contains(&import.memory_len())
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
        let stored = include_str!("../../fixtures/1/snapshot.json")
            .replace(r#"["sleep", "9"]"#, r#"["curl", "-u", "me:hunter2"]"#)
            .replace("sleep 9", "env TOKEN=hunter2 make")
            .replace(r#"{"C": "d"}"#, r#"{"C": "hunter2"}"#);
        assert_eq!(stored.matches("hunter2").count(), 3);
        let exported = model::encode(&for_export(model::decode(&stored).unwrap())).unwrap();
        assert!(!exported.contains("hunter2") && exported.contains("curl"), "{exported}");
    }
}

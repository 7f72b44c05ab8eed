//! Takes a snapshot in two steps, so that the VM is paused only for the cloning of its disk.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use rusqlite::Connection;

use crate::artifacts::{self, Artifacts};
use crate::catalog::may_have_committed;
use crate::error::Context;
use crate::files::{self, FileVersion, TempFile};
use crate::layer::LayerWriter;
use crate::node::Index;
use crate::pack::Packer;
use crate::pin::PinGuard;
use crate::records::snapshots::{self, SnapshotAttributes};
use crate::records::{requests, sandboxes, templates};
use crate::{
    Digest, Durability, Error, Labels, Name, PAGE, PackStats, Pin, Request, Result, SandboxChange, SandboxId,
    SandboxState, Snapshot, SnapshotId, Store, TemplateRoot, Tenant, disk, durable, folder, limits,
};

#[derive(Debug, Clone, Copy)]
pub enum Memory<'a> {
    /// Firecracker's Diff, in which a hole means unchanged, or a Full file, and its size. Its offset is moved.
    Pages(&'a File, u64),
    /// Regular files, named as artifacts are. Only the pages that the parent has nowhere are stored.
    Folder(&'a Path),
}

/// Start from [`NewSnapshot::new`].
#[derive(Debug)]
pub struct NewSnapshot<'a> {
    pub parent: Option<&'a Pin>,
    pub memory: Memory<'a>,
    /// The VM was booted on the parent's files and not restored, so a hole means zero and any size will do.
    pub booted: bool,
    pub artifacts: &'a Artifacts,
    /// Its owner, who need not be its parent's.
    pub tenant: Tenant,
    pub name: Option<Name>,
    pub labels: Labels,
    pub sandbox: Option<SandboxId>,
    pub implicit: bool,
    pub expires: Option<SystemTime>,
    /// All that it needs: none is inherited.
    pub blobs: Vec<Digest>,
    pub meta: String,
    /// Updates a sandbox's row in the same transaction. It may name [`Draft::id`].
    pub advance: Option<SandboxState>,
    /// With `advance`, replaces the snapshots that the sandbox keeps. It may name [`Draft::id`] too.
    pub keeps: Option<Vec<SnapshotId>>,
    /// Recorded in the same transaction.
    pub request: Option<Request>,
    /// Set in the same transaction. A root is always implicit: its template holds it.
    pub template_root: Option<TemplateRoot>,
}

impl<'a> NewSnapshot<'a> {
    pub fn new(parent: Option<&'a Pin>, memory: Memory<'a>, artifacts: &'a Artifacts) -> Self {
        Self {
            parent,
            memory,
            booted: false,
            artifacts,
            tenant: Tenant::default(),
            name: None,
            labels: Labels::new(),
            sandbox: None,
            implicit: false,
            expires: None,
            blobs: Vec::new(),
            meta: String::new(),
            advance: None,
            keeps: None,
            request: None,
            template_root: None,
        }
    }

    /// The memory that is built on: what a file's holes stand for, or where a folder's pages are looked for.
    fn base(&self, store: &Store) -> Result<Index> {
        if let Some(parent) = self.parent.filter(|parent| !Arc::ptr_eq(&parent.store().0, &store.0)) {
            return Err(Error::Invalid(format!("{} belongs to another store", parent.id())));
        }
        let inherited = self.parent.filter(|_| !self.booted).map(|parent| parent.record().memory);
        let Memory::Pages(file, bytes) = self.memory else {
            let empty = Index::zeros(limits::MEMORY_BYTES);
            return Ok(inherited.filter(|index| index.bytes == empty.bytes).unwrap_or(empty));
        };
        check_size("memory", bytes, limits::MEMORY_BYTES)?;
        let file_bytes = file.metadata().doing("look at the memory file")?.len();
        match inherited.unwrap_or(Index::zeros(bytes)) {
            _ if file_bytes != bytes => {
                Err(Error::Invalid(format!("the memory file has {file_bytes} bytes, not {bytes}")))
            }
            base if base.bytes != bytes => {
                Err(Error::Invalid(format!("the memory has {bytes} bytes, but its parent's has {}", base.bytes)))
            }
            base => Ok(base),
        }
    }
}

impl Memory<'_> {
    /// Without its holes.
    fn data_bytes(self) -> std::io::Result<u64> {
        let blocks = match self {
            Self::Pages(file, _) => file.metadata()?.blocks(),
            Self::Folder(folder) => {
                folder.read_dir()?.map(|entry| Ok(entry?.metadata()?.blocks())).sum::<std::io::Result<u64>>()?
            }
        };
        Ok(blocks * 512)
    }
}

pub(crate) fn check_size(what: &str, bytes: u64, limit: u64) -> Result<()> {
    if bytes == 0 || !bytes.is_multiple_of(PAGE) {
        return Err(Error::Invalid(format!("the {what} has {bytes} bytes, which is no positive multiple of {PAGE}")));
    }
    limits::check(&format!("the size of the {what}"), bytes, limit)
}

/// A snapshot in the making. Dropping it leaves nothing.
pub struct Draft {
    store: Store,
    id: SnapshotId,
    disk: TempFile,
    has_disk: bool,
    disk_extents: Option<disk::ExtentLists>,
    reserve_bytes: u64,
}

impl Store {
    /// Call before pausing the VM. Fails with [`Error::NoSpace`] if less than `reserve_bytes` is free.
    pub fn begin_snapshot(&self, reserve_bytes: u64) -> Result<Draft> {
        self.check_space(reserve_bytes)?;
        Ok(Draft {
            store: self.clone(),
            id: SnapshotId::random(),
            disk: self.0.layout.temp_file()?,
            has_disk: false,
            disk_extents: None,
            reserve_bytes,
        })
    }
}

impl Draft {
    /// The id that the snapshot will have.
    pub fn id(&self) -> &SnapshotId {
        &self.id
    }

    /// Call once, while the VM is paused.
    pub fn clone_disk(&mut self, disk: &File) -> Result<()> {
        if self.has_disk {
            return Err(Error::Invalid("the snapshot has a disk already".into()));
        }
        match self.store.0.spares.take(disk) {
            Some((spare, changes)) => (self.disk, self.disk_extents) = (spare, Some(changes)),
            None => disk::clone_into(disk, &self.disk).inspect_err(|_| drop(self.disk.set_len(0)))?,
        }
        self.has_disk = true;
        Ok(())
    }

    /// Call after resuming the VM. The snapshot is durable when this returns. On failure nothing has changed.
    pub fn commit(self, new: NewSnapshot<'_>) -> Result<(Snapshot, Pin, PackStats)> {
        let store = &self.store;
        if !self.has_disk {
            return Err(Error::Invalid("the snapshot has no disk".into()));
        }
        let base = new.base(store)?;
        // The layer is no larger than the file's data, and running guests need the reserve while it is written.
        let max_bytes = new.memory.data_bytes().doing("look at the memory file")?;
        store.check_space(self.reserve_bytes.saturating_add(max_bytes))?;
        let attributes = SnapshotAttributes {
            id: self.id,
            tenant: new.tenant,
            name: new.name,
            labels: new.labels,
            sandbox: new.sandbox,
            implicit: new.implicit || new.template_root.is_some(),
            expires: new.expires,
            blobs: new.blobs,
            meta: new.meta,
        };
        store.0.catalog.read(|db| attributes.check(db))?;

        // The number is drawn only now that the parent exists, so it is above the parent's. Collection relies on that.
        let seq = store.next_seq();
        let mut layer = LayerWriter::create(&store.0.layout, seq, new.parent.map_or(0, Pin::seq))?;
        let mut artifacts = new.artifacts.clone();
        let (memory, stats) = match new.memory {
            Memory::Pages(file, _) => {
                let mut packer = Packer::new(&store.0.layers, base);
                packer.add_file(file, &mut layer)?;
                packer.finish(&mut layer)?
            }
            Memory::Folder(path) => {
                let (memory, stats, listing) = folder::pack(&store.0.layers, base, path, &mut layer)?;
                artifacts.insert(folder::LISTING.into(), listing);
                (memory, stats)
            }
        };
        let artifacts = artifacts::Encoded::new(&artifacts)?;

        let staged = StagedSnapshot {
            layer,
            memory,
            artifacts,
            disk: self.disk,
            disk_extents: self.disk_extents,
            parent: new.parent,
        };
        let pin = store.publish(staged, &attributes, &|_| Ok(()), |db| {
            if let Some(state) = new.advance {
                let keep = new.keeps.map(|keeps| SandboxChange::Keep(state.id.clone(), keeps));
                for change in [SandboxChange::Update(state)].into_iter().chain(keep) {
                    sandboxes::apply(db, &store.0.pins, &change)?;
                }
            }
            new.request.iter().try_for_each(|request| requests::put(db, request))?;
            new.template_root.iter().try_for_each(|root| templates::set_root(db, root, seq))
        })?;
        Ok((pin.snapshot().clone(), pin, stats))
    }

    /// As [`Self::commit`], for an implicit snapshot that has only the disk, and starts a tree of its own.
    pub fn commit_files(self, tenant: Tenant, labels: Labels, blobs: Vec<Digest>, meta: String) -> Result<Pin> {
        let Self { store, id, disk, .. } = self;
        let attributes = SnapshotAttributes {
            id,
            tenant,
            name: None,
            labels,
            sandbox: None,
            implicit: true,
            expires: None,
            blobs,
            meta,
        };
        let layer = LayerWriter::create(&store.0.layout, store.next_seq(), 0)?;
        let artifacts = artifacts::Encoded::new(&Artifacts::new())?;
        let staged =
            StagedSnapshot { layer, memory: Index::zeros(0), artifacts, disk, disk_extents: None, parent: None };
        store.publish(staged, &attributes, &|_| Ok(()), |_| Ok(()))
    }
}

/// A snapshot whose memory is packed and whose disk is written.
pub(crate) struct StagedSnapshot<'a> {
    pub layer: LayerWriter,
    pub memory: Index,
    pub artifacts: artifacts::Encoded,
    pub disk: TempFile,
    pub disk_extents: Option<disk::ExtentLists>,
    pub parent: Option<&'a Pin>,
}

impl Store {
    /// Makes the files durable, then commits the row between `before` and `after`.
    pub(crate) fn publish(
        &self,
        staged: StagedSnapshot<'_>,
        attributes: &SnapshotAttributes,
        before: &dyn Fn(&Connection) -> Result<()>,
        after: impl FnOnce(&Connection) -> Result<()>,
    ) -> Result<Pin> {
        let StagedSnapshot { mut layer, memory, artifacts, mut disk, disk_extents, parent } = staged;
        let (shared, seq) = (&self.0, layer.number());
        disk.seal()?;
        let version = FileVersion::of(&disk.file)?;
        check_size("disk", version.len, limits::DISK_BYTES)?;

        // The parent's disk only saves reading. If it was lost or written to, this snapshot need not suffer.
        let theirs = parent.and_then(|parent| {
            let file = files::open_stored(&parent.disk_path()).ok()?;
            let version = FileVersion::of(&file).ok()?;
            let verified = shared.verified_disks.get(&parent.seq()) == Some(version);
            (verified || version.is_sealed()).then_some((file, parent.record().disk, verified))
        });
        let base = theirs.as_ref().map(|(file, index, _)| (file, *index));
        let known = disk_extents.filter(|it| Some(it.since) == parent.map(Pin::seq));
        let (disk_index, disk_use) = disk::index(&shared.layers, &disk, version.len, base, known, &mut layer)?;
        let (layer, header) = layer.finish(&artifacts, memory, disk_index)?;
        disk.rename(shared.layout.disk(seq))?;

        // With all changes made before the first fsync, one flush of the journal serves all three.
        layer.sync()?;
        disk.sync()?;
        durable::sync(&shared.data_folder, &shared.layout.data)?;

        // Pinned before the row exists, or an implicit snapshot could be collected at once.
        let guard = PinGuard::take(self, seq).ok_or_else(|| Error::not_found("snapshot", &attributes.id))?;
        let result = shared.catalog.write(Durability::Synced, |db| {
            before(db)?;
            snapshots::insert(db, attributes, &header, disk_use)?;
            after(db)?;
            snapshots::load(db, seq)
        });
        if may_have_committed(&result) {
            layer.keep();
            disk.keep();
        }
        let record = result?;
        if theirs.is_none_or(|(_, _, verified)| verified) {
            shared.verified_disks.insert(seq, version);
        }
        Ok(Pin::new(guard, record))
    }
}

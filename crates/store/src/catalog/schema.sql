-- Format 2 of the catalog. Times are milliseconds since 1970.

CREATE TABLE counters (
    name  TEXT PRIMARY KEY,
    value INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
INSERT INTO counters VALUES ('syncs', 0);

CREATE TABLE blobs (
    digest TEXT PRIMARY KEY,
    bytes  INTEGER NOT NULL,
    xxh3   INTEGER NOT NULL,
    added  INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- Who brought a blob's bytes, and when it last did.
CREATE TABLE images (
    tenant TEXT NOT NULL,
    digest TEXT NOT NULL REFERENCES blobs ON DELETE CASCADE,
    added  INTEGER NOT NULL,
    PRIMARY KEY (tenant, digest)
) STRICT, WITHOUT ROWID;
CREATE INDEX images_by_digest ON images (digest);

-- A row stays, with `deleted` set, for as long as something holds the snapshot.
CREATE TABLE snapshots (
    seq          INTEGER PRIMARY KEY AUTOINCREMENT, -- also names its layer and its disk; above its parent's
    id           TEXT NOT NULL UNIQUE,
    tenant       TEXT NOT NULL,
    name         TEXT,
    tree         TEXT NOT NULL,
    parent       INTEGER REFERENCES snapshots, -- the nearest ancestor that isn't deleted
    stored_on    INTEGER REFERENCES snapshots, -- the nearest ancestor that still has a row
    branch       INTEGER NOT NULL,             -- itself, or the oldest of the collected ancestors just above it
    sandbox      TEXT,
    implicit     INTEGER NOT NULL,
    deleted      INTEGER NOT NULL,
    created      INTEGER NOT NULL,
    expires      INTEGER,
    memory_index BLOB NOT NULL,                -- length in bytes and root entry
    disk_index   BLOB NOT NULL,
    memory_bytes INTEGER NOT NULL,
    disk_bytes   INTEGER NOT NULL,
    disk_data    INTEGER NOT NULL,             -- all of its disk but the holes
    disk_charge  INTEGER NOT NULL,             -- what it adds to its tenant's stored bytes; see charges.rs
    meta         TEXT NOT NULL
) STRICT;
CREATE INDEX snapshots_by_tenant ON snapshots (tenant, seq, disk_charge);
CREATE UNIQUE INDEX snapshots_by_name ON snapshots (tenant, name) WHERE name IS NOT NULL;
CREATE INDEX snapshots_by_parent ON snapshots (parent);
CREATE INDEX snapshots_by_stored_on ON snapshots (stored_on);
CREATE INDEX snapshots_by_branch ON snapshots (branch) WHERE branch != seq;
CREATE INDEX snapshots_by_sandbox ON snapshots (sandbox);
CREATE INDEX snapshots_by_expiry ON snapshots (expires) WHERE expires IS NOT NULL;
CREATE INDEX snapshots_loose ON snapshots (seq) WHERE implicit OR deleted;

-- The other tenants whose sandboxes have started from a snapshot, which is a shared template's root. They see it too.
CREATE TABLE snapshot_readers (
    tenant   TEXT NOT NULL,
    snapshot INTEGER NOT NULL REFERENCES snapshots ON DELETE CASCADE,
    PRIMARY KEY (tenant, snapshot)
) STRICT, WITHOUT ROWID;
CREATE INDEX snapshot_readers_by_snapshot ON snapshot_readers (snapshot);

CREATE TABLE snapshot_labels (
    snapshot INTEGER NOT NULL REFERENCES snapshots ON DELETE CASCADE,
    key      TEXT NOT NULL,
    value    TEXT NOT NULL,
    PRIMARY KEY (snapshot, key)
) STRICT, WITHOUT ROWID;
CREATE INDEX snapshot_labels_by_value ON snapshot_labels (key, value);

CREATE TABLE snapshot_blobs (
    snapshot INTEGER NOT NULL REFERENCES snapshots ON DELETE CASCADE,
    position INTEGER NOT NULL,
    digest   TEXT NOT NULL REFERENCES blobs,
    PRIMARY KEY (snapshot, position)
) STRICT, WITHOUT ROWID;
CREATE INDEX snapshot_blobs_by_digest ON snapshot_blobs (digest);

-- A layer outlives its snapshot while descendants use its slots.
CREATE TABLE layers (
    seq        INTEGER PRIMARY KEY,
    tenant     TEXT NOT NULL,
    tree       TEXT NOT NULL,
    page_slots INTEGER NOT NULL,
    node_slots INTEGER NOT NULL,
    file_bytes INTEGER NOT NULL,
    dead_bytes INTEGER NOT NULL, -- the part of the file that a rewrite would drop
    live       BLOB              -- a bit per slot, pages first; NULL while its snapshot has a row
) STRICT;
CREATE INDEX layers_by_tenant ON layers (tenant, file_bytes, dead_bytes);
CREATE INDEX layers_by_tree ON layers (tree);
CREATE INDEX layers_by_waste ON layers (dead_bytes * 1000 / file_bytes) WHERE dead_bytes > 0;

CREATE TABLE templates (
    revision INTEGER PRIMARY KEY AUTOINCREMENT,
    tenant   TEXT NOT NULL,
    name     TEXT NOT NULL,
    shared   INTEGER NOT NULL,
    created  INTEGER NOT NULL,
    meta     TEXT NOT NULL,
    options  TEXT NOT NULL,
    UNIQUE (tenant, name)
) STRICT;
CREATE UNIQUE INDEX templates_shared ON templates (name) WHERE shared;

CREATE TABLE template_blobs (
    template INTEGER NOT NULL REFERENCES templates ON DELETE CASCADE,
    position INTEGER NOT NULL,
    digest   TEXT NOT NULL REFERENCES blobs,
    PRIMARY KEY (template, position)
) STRICT, WITHOUT ROWID;
CREATE INDEX template_blobs_by_digest ON template_blobs (digest);

-- The row with the empty key is no root: it holds the snapshot that the template was made from.
CREATE TABLE template_roots (
    template INTEGER NOT NULL REFERENCES templates ON DELETE CASCADE,
    key      TEXT NOT NULL,
    snapshot INTEGER NOT NULL REFERENCES snapshots,
    PRIMARY KEY (template, key)
) STRICT, WITHOUT ROWID;
CREATE INDEX template_roots_by_snapshot ON template_roots (snapshot);

CREATE TABLE sandboxes (
    seq     INTEGER PRIMARY KEY AUTOINCREMENT,
    id      TEXT NOT NULL UNIQUE,
    tenant  TEXT NOT NULL,
    head    INTEGER REFERENCES snapshots,
    base    INTEGER REFERENCES snapshots,
    created INTEGER NOT NULL,
    meta    TEXT NOT NULL
) STRICT;
CREATE INDEX sandboxes_by_head ON sandboxes (head);
CREATE INDEX sandboxes_by_base ON sandboxes (base);

-- Further snapshots that a sandbox holds, such as its last few automatic ones.
CREATE TABLE sandbox_keeps (
    sandbox  INTEGER NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    snapshot INTEGER NOT NULL REFERENCES snapshots,
    PRIMARY KEY (sandbox, snapshot)
) STRICT, WITHOUT ROWID;
CREATE INDEX sandbox_keeps_by_snapshot ON sandbox_keeps (snapshot);

CREATE TABLE requests (
    seq     INTEGER PRIMARY KEY,
    tenant  TEXT NOT NULL,
    number  INTEGER NOT NULL, -- counts the tenant's own
    key     TEXT NOT NULL,
    created INTEGER NOT NULL,
    result  TEXT NOT NULL,
    UNIQUE (tenant, key),
    UNIQUE (tenant, number)
) STRICT;

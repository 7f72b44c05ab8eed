-- Format 1 of audit.db.

CREATE TABLE entries (
    -- Microseconds since 1970, moved on where needed to be above all earlier ids.
    id INTEGER PRIMARY KEY,
    -- Empty for a call with no valid token.
    tenant TEXT NOT NULL,
    -- '*' for a gap that may concern any of the tenant's sandboxes.
    sandbox TEXT,
    -- 1 for connections, which have a shelf of their own.
    guests INTEGER NOT NULL,
    -- What the row and its index entries take.
    bytes INTEGER NOT NULL,
    -- sandtree.v1.AuditEntry
    entry BLOB NOT NULL
) STRICT;
CREATE INDEX entries_by_tenant ON entries (tenant);
CREATE INDEX entries_by_sandbox ON entries (sandbox) WHERE sandbox IS NOT NULL;

-- When the log is full, the largest shelf loses its oldest entries.
CREATE TABLE shelves (
    tenant TEXT NOT NULL,
    guests INTEGER NOT NULL,
    bytes INTEGER NOT NULL,
    pushed_out INTEGER NOT NULL DEFAULT 0,
    -- The id of the last that was pushed out.
    pushed_through INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (tenant, guests)
) STRICT, WITHOUT ROWID;

-- Totals for each tenant, and how much of each running VM they include. Both are JSON.
CREATE TABLE totals (tenant TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT, WITHOUT ROWID;
CREATE TABLE readings (vm TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT, WITHOUT ROWID;

//! The tables.

/// The schema version that the first release wrote. No release has used a lower one.
pub(super) const FIRST_VERSION: u32 = 5;

/// Each entry takes the schema one version further, the first from nothing to [`FIRST_VERSION`]. They are
/// never edited, only added.
pub(super) const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;

    CREATE TABLE snapshots (id TEXT PRIMARY KEY, manifest TEXT NOT NULL) STRICT;
    CREATE TABLE files (
        name TEXT NOT NULL,
        snapshot TEXT NOT NULL REFERENCES snapshots ON DELETE CASCADE,
        PRIMARY KEY (name, snapshot)
    ) STRICT;
    CREATE INDEX files_by_snapshot ON files (snapshot);

    CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY,
        record TEXT NOT NULL,
        head TEXT NOT NULL REFERENCES snapshots,
        origin TEXT REFERENCES snapshots,
        last_event INTEGER NOT NULL DEFAULT 0,
        durable TEXT REFERENCES snapshots
    ) STRICT;
    CREATE INDEX sandboxes_by_head ON sandboxes (head);
    CREATE INDEX sandboxes_by_origin ON sandboxes (origin);
    CREATE INDEX sandboxes_by_durable ON sandboxes (durable);

    CREATE TABLE endings (
        id TEXT PRIMARY KEY,
        at INTEGER NOT NULL,
        ending TEXT NOT NULL,
        console TEXT NOT NULL,
        durable TEXT REFERENCES snapshots,
        final_disk TEXT REFERENCES snapshots
    ) STRICT;
    CREATE INDEX endings_by_age ON endings (at, id);
    CREATE INDEX endings_by_durable ON endings (durable) WHERE durable IS NOT NULL;
    CREATE INDEX endings_by_final_disk ON endings (final_disk) WHERE final_disk IS NOT NULL;
    CREATE TRIGGER restored AFTER INSERT ON sandboxes BEGIN DELETE FROM endings WHERE id = NEW.id; END;

    CREATE TABLE logs (
        number INTEGER PRIMARY KEY,
        sandbox TEXT NOT NULL,
        entry TEXT NOT NULL,
        of_guest INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX logs_by_sandbox ON logs (sandbox);

    CREATE TABLE published (
        sandbox TEXT PRIMARY KEY,
        begun INTEGER NOT NULL,
        finished INTEGER NOT NULL
    ) STRICT;

    CREATE TABLE receipts (
        key TEXT PRIMARY KEY,
        digest TEXT NOT NULL,
        outcome TEXT,
        created_at INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX receipts_by_age ON receipts (created_at);

    CREATE TABLE builds (
        id TEXT PRIMARY KEY,
        template TEXT NOT NULL,
        record TEXT NOT NULL,
        updated_at INTEGER NOT NULL,
        log TEXT NOT NULL
    ) STRICT;
    CREATE INDEX builds_by_template ON builds (template);
    CREATE INDEX builds_by_age ON builds (updated_at);
"];

//! The node's SQLite database: its sandboxes, living and ended, their logs, which files each snapshot in the store
//! needs, its builds, and the receipts of repeatable requests.
//!
//! Every write survives a crash of the process. Only [`Database::sync`] makes writes survive the
//! host's.

mod builds;
mod copies;
mod endings;
mod health;
mod logs;
mod published;
mod receipts;
mod repair;
mod schema;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OptionalExtension, Params, params};
use rustix::fs::{FallocateFlags, fallocate};
use snapshot_repo::{Manifest, SnapshotId};

pub(crate) use self::endings::BATCH;
pub(crate) use self::published::Epochs;
pub use self::repair::Repaired;
use self::schema::{FIRST_VERSION, MIGRATIONS};
pub(crate) use self::{copies::Copies, health::check, repair::repair};
use crate::error::{Error, Result, cannot};
use crate::sandbox::Record;

/// Space that is set aside for each of the database's two files, so that sandboxes can still be
/// killed when the disk is full.
const RESERVE: u64 = 8 << 20;

pub(crate) struct Database {
    connection: Connection,
    /// Closing this would drop SQLite's locks, so it lasts as long as the connection.
    file: File,
    log: PathBuf,
}

impl Database {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        // It holds tokens. SQLite gives its other files the mode of this one.
        let created = File::options().append(true).create(true).mode(0o600).open(path);
        let file = created.map_err(cannot("create", path))?;
        let connection = Connection::open(path).map_err(failed)?;
        let settings =
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON";
        connection.execute_batch(settings).map_err(failed)?;

        let version: u32 = connection
            .pragma_query_value(None, "user_version", |row| row.get(0))
            .map_err(failed)?;
        health::check_version(path, version)?;
        for (next, migration) in
            (FIRST_VERSION..).zip(MIGRATIONS).filter(|(next, _)| *next > version)
        {
            let step = format!("BEGIN; {migration} PRAGMA user_version = {next}; COMMIT");
            connection.execute_batch(&step).map_err(failed)?;
        }
        let mut log = path.as_os_str().to_owned();
        log.push("-wal");
        let database = Self { connection, file, log: log.into() };
        database.reserve();
        Ok(database)
    }

    /// Renews the [`RESERVE`], where the filesystem can and has the room.
    pub(crate) fn reserve(&self) {
        let set_aside =
            |file: &File, from| _ = fallocate(file, FallocateFlags::KEEP_SIZE, from, RESERVE);
        if let (Ok(main), Ok(log)) =
            (self.file.metadata(), File::options().write(true).open(&self.log))
        {
            set_aside(&self.file, main.len());
            // It starts over after each checkpoint.
            set_aside(&log, 0);
        }
    }

    /// Gives the work that makes every write so far durable, to be done without the database.
    ///
    /// A write is either in the log, or was moved from there by a checkpoint, which syncs.
    pub(crate) fn sync(&self) -> impl FnOnce() -> Result<()> + use<> {
        let log = self.log.clone();
        move || File::open(&log).and_then(|file| file.sync_all()).map_err(cannot("sync", &log))
    }

    pub(crate) fn put_sandbox(&self, record: &Record) -> Result<()> {
        let json = serde_json::to_string(record).map_err(failed)?;
        let origin = record.placement.as_ref().map(|placement| placement.origin.to_string());
        let durable = record.durable.map(|durable| durable.snapshot.to_string());
        let row = params![record.sandbox.id, json, record.head.to_string(), origin, durable];
        let statement = "INSERT INTO sandboxes (id, record, head, origin, durable)
            VALUES (?1, ?2, ?3, ?4, ?5)
            ON CONFLICT DO UPDATE SET record = ?2, head = ?3, origin = ?4, durable = ?5";
        self.execute(statement, row)
    }

    /// Forgets all of a sandbox, living or ended, that has gone to another node.
    pub(crate) fn disown(&self, id: &str) -> Result<()> {
        let transaction = self.connection.unchecked_transaction().map_err(failed)?;
        self.execute("DELETE FROM sandboxes WHERE id = ?", [id])?;
        self.execute("DELETE FROM endings WHERE id = ?", [id])?;
        self.execute("DELETE FROM logs WHERE sandbox = ?", [id])?;
        transaction.commit().map_err(failed)
    }

    pub(crate) fn sandboxes(&self) -> Result<Vec<Record>> {
        let rows = self.column("SELECT record FROM sandboxes", [])?;
        rows.iter().map(|json| serde_json::from_str(json).map_err(failed)).collect()
    }

    pub(crate) fn sandbox(&self, id: &str) -> Result<Option<Record>> {
        let rows = self.column("SELECT record FROM sandboxes WHERE id = ?", [id])?;
        rows.first().map(|json| serde_json::from_str(json).map_err(failed)).transpose()
    }

    /// Something that the node knows of itself, such as its id.
    pub(crate) fn fact(&self, name: &str) -> Result<Option<String>> {
        Ok(self.column("SELECT value FROM facts WHERE name = ?", [name])?.pop())
    }

    pub(crate) fn put_fact(&self, name: &str, value: &str) -> Result<()> {
        self.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", [name, value])?;
        self.sync()()
    }

    pub(crate) fn put_snapshot(&self, manifest: &Manifest) -> Result<()> {
        let (id, json) =
            (manifest.id.to_string(), serde_json::to_string(manifest).map_err(failed)?);
        let transaction = self.connection.unchecked_transaction().map_err(failed)?;
        self.execute("INSERT OR IGNORE INTO snapshots VALUES (?, ?)", [&id, &json])?;
        for file in manifest.file_names() {
            self.execute("INSERT OR IGNORE INTO files VALUES (?, ?)", [&file, &id])?;
        }
        transaction.commit().map_err(failed)
    }

    pub(crate) fn snapshot(&self, id: SnapshotId) -> Result<Option<Manifest>> {
        let query = "SELECT manifest FROM snapshots WHERE id = ?";
        let json =
            self.connection.query_row(query, [id.to_string()], |row| row.get::<_, String>(0));
        json.optional()
            .map_err(failed)?
            .map(|json| serde_json::from_str(&json).map_err(failed))
            .transpose()
    }

    /// The snapshots that no sandbox stands on, or could go back to.
    pub(crate) fn unused_snapshots(&self) -> Result<Vec<SnapshotId>> {
        let query = "SELECT id FROM snapshots
            WHERE NOT EXISTS (SELECT 1 FROM sandboxes WHERE head = snapshots.id)
              AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE origin = snapshots.id)
              AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE durable = snapshots.id)
              AND NOT EXISTS (SELECT 1 FROM endings WHERE durable = snapshots.id)
              AND NOT EXISTS (SELECT 1 FROM endings WHERE final_disk = snapshots.id)";
        self.column(query, [])?.iter().map(|id| id.parse().map_err(failed)).collect()
    }

    /// Forgets a snapshot, and gives the files that it needed.
    pub(crate) fn delete_snapshot(&self, id: SnapshotId) -> Result<Vec<String>> {
        let files = self.column("SELECT name FROM files WHERE snapshot = ?", [id.to_string()])?;
        self.execute("DELETE FROM snapshots WHERE id = ?", [id.to_string()])?;
        Ok(files)
    }

    pub(crate) fn needs_file(&self, name: &str) -> Result<bool> {
        Ok(!self.column("SELECT name FROM files WHERE name = ? LIMIT 1", [name])?.is_empty())
    }

    fn execute(&self, statement: &str, parameters: impl Params) -> Result<()> {
        self.connection.execute(statement, parameters).map(drop).map_err(failed)
    }

    fn column(&self, query: &str, parameters: impl Params) -> Result<Vec<String>> {
        let mut statement = self.connection.prepare(query).map_err(failed)?;
        let rows = statement.query_map(parameters, |row| row.get(0)).map_err(failed)?;
        rows.collect::<Result<_, _>>().map_err(failed)
    }
}

fn failed(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Database(error.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first release made it, with one paused sandbox. It is never rewritten.
    #[test]
    fn a_database_of_version_five_opens_whole() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("node.db");
        std::fs::write(&path, include_bytes!("../tests/fixtures/node-v5.db")).unwrap();
        let database = Database::open(&path).unwrap();

        let [record] = &database.sandboxes().unwrap()[..] else { panic!("not one sandbox") };
        let (sandbox, head) = (&record.sandbox, database.snapshot(record.head).unwrap().unwrap());
        assert_eq!(
            (sandbox.lifecycle.state, sandbox.metadata["run"].as_str()),
            (crate::State::Paused, "7")
        );
        assert_eq!((record.env_vars["TASK"].as_str(), sandbox.egress.internet), ("one", false));
        assert!(head.has_memory() && head.file_names().all(|it| database.needs_file(&it).unwrap()));
        assert_eq!(database.log(&sandbox.id).unwrap().last().unwrap().message, "paused");
        assert_eq!(database.epochs(&sandbox.id).unwrap().unwrap().finished, record.epoch);
        assert!(database.fact("node").unwrap().is_some());

        let columns = "SELECT t.name || '.' || c.name || ' ' || c.type || c.cid
            FROM sqlite_schema t, pragma_table_info(t.name) c UNION SELECT name FROM sqlite_schema";
        let new = Database::open(&dir.path().join("new.db")).unwrap();
        assert_eq!(new.column(columns, []).unwrap(), database.column(columns, []).unwrap());
    }

    #[test]
    fn a_database_from_a_later_release_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("node.db");
        Database::open(&path).unwrap().connection.pragma_update(None, "user_version", 99).unwrap();
        assert!(matches!(Database::open(&path), Err(Error::TooNew { version: 99, .. })));
    }
}

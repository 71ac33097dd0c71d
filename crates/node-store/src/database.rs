//! The node's SQLite database. Every call blocks, so once the node has opened, calls go through [`DatabaseThread`].
//!
//! Every write survives a crash of the process. A write survives a power cut only after a
//! [sync](DatabaseThread::sync).

mod copies;
mod endings;
mod epochs;
mod health;
mod repair;
mod sandboxes;
mod schema;
mod snapshots;
mod thread;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, Params};
use rustix::fs::{FallocateFlags, fallocate};
use sandbox_model::cannot;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::copies::Copies;
pub(crate) use self::endings::BATCH;
pub use self::epochs::Epochs;
pub(crate) use self::health::check;
pub use self::repair::Repaired;
pub(crate) use self::repair::repair;
use self::schema::{FIRST_VERSION, MIGRATIONS};
pub(crate) use self::thread::DatabaseThread;
use crate::error::{Result, failed};

/// Space that is set aside for each of the database's two files, so that sandboxes can still be
/// killed when the disk is full.
const RESERVED_BYTES: u64 = 8 << 20;
/// Room for every statement that this crate has. Compiling one takes longer than running it.
const CACHED_STATEMENTS: usize = 128;

pub(crate) struct Database {
    pub(crate) connection: Connection,
    /// The database's main file. Closing any descriptor of it would drop SQLite's locks, so this field is dropped
    /// after the connection.
    file: File,
    write_ahead_log: PathBuf,
}

impl Database {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        // The database holds tokens. SQLite gives its other files the mode of this one.
        let created = File::options().append(true).create(true).mode(0o600).open(path);
        let file = created.map_err(cannot("create", path))?;
        let connection = Connection::open(path).map_err(failed)?;
        connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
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
        let database = Self { connection, file, write_ahead_log: with_suffix(path, "-wal") };
        database.reserve_space();
        Ok(database)
    }

    /// Sets aside [`RESERVED_BYTES`] again, if the filesystem can and has the space.
    pub(crate) fn reserve_space(&self) {
        let set_aside = |file: &File, from| {
            _ = fallocate(file, FallocateFlags::KEEP_SIZE, from, RESERVED_BYTES)
        };
        if let Ok(main) = self.file.metadata()
            && let Ok(log) = File::options().write(true).open(&self.write_ahead_log)
        {
            set_aside(&self.file, main.len());
            // The log is written from its start again after each checkpoint.
            set_aside(&log, 0);
        }
    }

    pub(crate) fn fact(&self, name: &str) -> Result<Option<String>> {
        Ok(self.column("SELECT value FROM facts WHERE name = ?", [name])?.pop())
    }

    pub(crate) fn put_fact(&self, name: &str, value: &str) -> Result<()> {
        self.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", [name, value])
    }

    /// Runs `work` as one transaction.
    pub(crate) fn transaction<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let transaction = self.connection.unchecked_transaction().map_err(failed)?;
        let outcome = work()?;
        transaction.commit().map_err(failed)?;
        Ok(outcome)
    }

    pub(crate) fn execute(&self, statement: &str, parameters: impl Params) -> Result<()> {
        let mut statement = self.connection.prepare_cached(statement).map_err(failed)?;
        statement.execute(parameters).map(drop).map_err(failed)
    }

    /// Runs a query that selects one column of text.
    pub(crate) fn column(&self, query: &str, parameters: impl Params) -> Result<Vec<String>> {
        let mut statement = self.connection.prepare_cached(query).map_err(failed)?;
        let rows = statement.query_map(parameters, |row| row.get(0)).map_err(failed)?;
        rows.collect::<Result<_, _>>().map_err(failed)
    }

    /// Runs a query that selects one column of JSON.
    pub(crate) fn documents<T: DeserializeOwned>(
        &self,
        query: &str,
        parameters: impl Params,
    ) -> Result<Vec<T>> {
        let rows = self.column(query, parameters)?;
        rows.iter().map(|json| serde_json::from_str(json).map_err(failed)).collect()
    }
}

pub(crate) fn to_json(document: &(impl Serialize + ?Sized)) -> Result<String> {
    serde_json::to_string(document).map_err(failed)
}

/// The path of one of the files that SQLite keeps beside a database.
fn with_suffix(database: &Path, suffix: &str) -> PathBuf {
    let mut path = database.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

#[cfg(test)]
mod tests {
    use sandbox_model::State;

    use super::*;
    use crate::error::Error;

    /// The first release wrote the fixture, with one paused sandbox. It is never rewritten.
    #[test]
    fn a_database_of_version_five_opens_whole() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("node.db");
        std::fs::write(&path, include_bytes!("../tests/fixtures/node-v5.db")).unwrap();
        let database = Database::open(&path).unwrap();

        let [record] = &database.sandboxes().unwrap()[..] else { panic!("not one sandbox") };
        let sandbox = &record.sandbox;
        assert_eq!(sandbox.lifecycle.state, State::Paused);
        assert_eq!(sandbox.metadata["run"], "7");
        assert_eq!(record.env_vars["TASK"], "one");
        assert!(!sandbox.egress.internet);
        let head = database.snapshot(record.head).unwrap().unwrap();
        assert!(head.has_memory() && head.file_names().all(|it| database.needs_file(&it).unwrap()));
        assert_eq!(database.log(&sandbox.id).unwrap().last().unwrap().message, "paused");
        assert_eq!(database.epochs(&sandbox.id).unwrap().unwrap().finished, record.epoch);
        assert!(database.fact("node").unwrap().is_some());

        // No field was lost or renamed on the way through `Record`.
        let stored = database.documents::<serde_json::Value>("SELECT record FROM sandboxes", []);
        let rewritten = serde_json::to_value(record).unwrap();
        for (name, value) in stored.unwrap()[0].as_object().unwrap() {
            assert_eq!(rewritten.get(name), Some(value), "{name}");
        }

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

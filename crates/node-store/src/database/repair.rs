//! Makes a new database of what can still be read of a damaged one, and of the [copies](super::copies).
//!
//! It deletes nothing. The damaged database, and the files that no row accounts for, are set aside in a
//! folder of the home. The new database takes the old one's place last, so a repair can be repeated.

use std::collections::HashSet;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rusqlite::types::Value;
use rusqlite::{Connection, OpenFlags, params_from_iter};
use sandbox_model::{Ending, Record, cannot};
use snapshot_repo::{Manifest, SnapshotId, Staging};

use super::{Copies, Database, Epochs, with_suffix};
use crate::error::{Result, failed};
use crate::files::{self, remove_if_present};
use crate::home::Home;

/// The suffixes of a database's files: none for the main file, and then those of the two that SQLite keeps beside it.
const SUFFIXES: [&str; 3] = ["", "-wal", "-shm"];

/// What came of a [repair](Home::repair_database).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Repaired {
    /// How many running or paused sandboxes the new database has.
    pub sandboxes: usize,
    /// The ids of the sandboxes that could not be recovered. The next server to start ends any VM that they have.
    pub missing: Vec<String>,
    /// The folder with the damaged database, and with the files that nothing accounts for.
    pub set_aside: PathBuf,
    /// How many files of the store were moved into `set_aside`, because no recovered snapshot lists them.
    pub stray_files: usize,
}

pub(crate) fn repair(home: &Home) -> Result<Repaired> {
    let set_aside = home.path().join(format!("damaged-{}", Timestamp::now().as_millisecond()));
    let strays = set_aside.join("store");
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&strays)
        .map_err(cannot("create", &strays))?;
    let old = home.database();
    let kept = set_aside.join("node.db");
    for suffix in SUFFIXES.into_iter().filter(|suffix| with_suffix(&old, suffix).exists()) {
        let file = with_suffix(&old, suffix);
        fs::copy(&file, with_suffix(&kept, suffix)).map_err(cannot("copy", &file))?;
    }

    let draft = set_aside.join("new.db");
    let new = Database::open(&draft)?;
    let staging = Staging::new(home.store_dir(), String::new());
    new.fill(&DamagedDatabase::open(&kept), &Copies(home.records_dir()), &staging)?;
    new.put_fact("home", home.instance())?;
    let sandboxes = new.sandboxes()?.len();
    let mut missing = Vec::new();
    for id in files::list(&home.records_dir())? {
        if new.sandbox(&id)?.is_none() && new.ending(&id)?.is_none() {
            let record = home.records_dir().join(&id);
            fs::copy(&record, set_aside.join(&id)).map_err(cannot("copy", &record))?;
            missing.push(id);
        }
    }
    let mut stray_files = 0;
    for name in files::list(&home.store_dir())? {
        if !new.needs_file(name.trim_end_matches(".blob"))? {
            let file = home.store_dir().join(&name);
            fs::rename(&file, strays.join(&name)).map_err(cannot("move", &file))?;
            stray_files += 1;
        }
    }
    // Closing the database moves its write-ahead log into its main file, and syncs that.
    drop(new);
    SUFFIXES[1..].iter().try_for_each(|suffix| remove_if_present(&with_suffix(&old, suffix)))?;
    fs::rename(&draft, &old).map_err(cannot("replace", &old))?;
    files::sync(home.path())?;
    Ok(Repaired { sandboxes, missing, set_aside, stray_files })
}

/// A damaged database, if it opens at all.
struct DamagedDatabase(Option<Connection>);

impl DamagedDatabase {
    fn open(path: &Path) -> Self {
        let has_content = path.metadata().is_ok_and(|found| found.len() > 0);
        let open = || Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY).ok();
        Self(has_content.then(open).flatten())
    }

    /// Reads a table forwards and then backwards, each time until the first error. So a row may be returned twice.
    fn rows(&self, table: &str, columns: &str) -> Vec<Vec<Value>> {
        let read = |order| {
            let query = format!("SELECT {columns} FROM {table} ORDER BY rowid {order}");
            let mut statement = self.0.as_ref()?.prepare(&query).ok()?;
            let count = statement.column_count();
            let rows = statement.query_map([], |row| (0..count).map(|at| row.get(at)).collect());
            Some(Vec::from_iter(rows.ok()?.map_while(Result::ok)))
        };
        ["ASC", "DESC"].into_iter().filter_map(read).flatten().collect()
    }

    /// Returns the JSON documents in one column that can still be read and parsed. A document may be returned twice.
    fn documents<T: serde::de::DeserializeOwned>(&self, table: &str, column: &str) -> Vec<T> {
        self.rows(table, column).iter().filter_map(|row| parse(&row[0])).collect()
    }
}

fn parse<T: serde::de::DeserializeOwned>(value: &Value) -> Option<T> {
    let Value::Text(json) = value else { return None };
    serde_json::from_str(json).ok()
}

impl Database {
    fn fill(&self, old: &DamagedDatabase, copies: &Copies, staging: &Staging) -> Result<()> {
        let copies = copies.read_all()?;
        let manifests: Vec<Manifest> = old.documents("snapshots", "manifest");
        let mut whole = HashSet::<SnapshotId>::new();
        for manifest in manifests.iter().chain(copies.iter().flat_map(|it| &it.snapshots)) {
            if manifest.file_names().all(|file| staging.has(&file)) && whole.insert(manifest.id) {
                self.put_snapshot(manifest)?;
            }
        }
        for table in ["facts", "published", "logs", "receipts", "builds"] {
            self.insert_valid(table, old.rows(table, "*"))?;
        }
        let mut endings = old.rows("endings", "*");
        endings.retain(|row| parse::<Ending>(&row[2]).is_some());
        self.insert_valid("endings", endings)?;
        self.execute("DELETE FROM logs WHERE NOT json_valid(entry)", [])?;
        if let Some(copy) = copies.first() {
            self.execute("INSERT OR IGNORE INTO facts VALUES ('node', ?)", [&copy.node])?;
        }

        let records: Vec<Record> = old.documents("sandboxes", "record");
        for mut record in records.into_iter().chain(copies.into_iter().map(|it| it.record)) {
            let id = record.sandbox.id.clone();
            let origin = record.placement.as_ref().map(|placement| placement.origin);
            let is_whole = origin.iter().chain([&record.head]).all(|it| whole.contains(it));
            if !is_whole || self.sandbox(&id)?.is_some() || self.ending(&id)?.is_some() {
                continue;
            }
            record.restore_point.take_if(|point| !whole.contains(&point.snapshot));
            // The repository may have any version (epoch) of this record so far. Noting an unfinished upload has the
            // sandbox committed again, and removed from the repository when it ends.
            if self.epochs(&id)?.is_none() && record.epoch > 0 {
                self.put_epochs(&id, Epochs { begun: record.epoch, finished: 0 })?;
                record.epoch += 1;
            }
            self.put_sandbox(&record)?;
        }
        // A `published` row of an unknown sandbox would make the next server delete that sandbox from the repository,
        // which has the only copy left.
        let forget_unknown = "DELETE FROM published
            WHERE sandbox NOT IN (SELECT id FROM sandboxes UNION SELECT id FROM endings)";
        self.execute(forget_unknown, [])
    }

    /// Leaves out each row that is there already, has a value of the wrong type, or names a lost snapshot.
    fn insert_valid(&self, table: &str, rows: Vec<Vec<Value>>) -> Result<()> {
        let transaction = self.connection.unchecked_transaction().map_err(failed)?;
        for row in rows {
            let insert =
                format!("INSERT INTO {table} VALUES ({})", vec!["?"; row.len()].join(", "));
            match self.connection.execute(&insert, params_from_iter(row)) {
                Err(error)
                    if error.sqlite_error_code()
                        != Some(rusqlite::ErrorCode::ConstraintViolation) =>
                {
                    return Err(failed(error));
                }
                _ => {}
            }
        }
        transaction.commit().map_err(failed)
    }
}

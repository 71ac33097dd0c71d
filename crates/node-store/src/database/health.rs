//! Finds out, before anything is changed, whether a home's database can be trusted.
//!
//! A node deletes the files that its database does not know of. So a database that has lost its rows
//! must never pass for a new one.

use std::path::Path;

use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::schema::{FIRST_VERSION, MIGRATIONS};
use crate::error::{Error, Result, failed};

/// Fails if the database at `path` is damaged, or of a version that this release cannot open. A missing or empty
/// database counts as damaged only with `is_needed`, which says that the home has files for it to account for.
pub(crate) fn check(path: &Path, is_needed: bool) -> Result<()> {
    let damaged =
        |cause: &str| Error::DamagedDatabase { path: path.to_owned(), cause: cause.into() };
    // An empty database is not opened: SQLite would delete its write-ahead log, which a repair may still need.
    if path.metadata().map_or(0, |found| found.len()) == 0 {
        return if is_needed { Err(damaged("it is empty or missing")) } else { Ok(()) };
    }
    match examine(path) {
        Ok((0, _)) if is_needed => Err(damaged("it has no tables")),
        Ok((version, verdict)) if verdict == "ok" => check_version(path, version),
        Ok((_, verdict)) => Err(damaged(verdict.lines().last().unwrap_or_default())),
        Err(error) => match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                Err(damaged(&error.to_string()))
            }
            _ => Err(failed(error)),
        },
    }
}

/// Returns the database's schema version, and either the first fault that SQLite finds or `ok`.
fn examine(path: &Path) -> rusqlite::Result<(u32, String)> {
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let version = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    Ok((version, connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?))
}

/// Fails if this release cannot open a database of this schema version. Version 0, that of a new database, passes.
pub(super) fn check_version(path: &Path, version: u32) -> Result<()> {
    let path = path.to_owned();
    match version.checked_sub(FIRST_VERSION) {
        None if version > 0 => Err(Error::TooOld { path, version }),
        Some(steps) if steps as usize >= MIGRATIONS.len() => Err(Error::TooNew { path, version }),
        _ => Ok(()),
    }
}

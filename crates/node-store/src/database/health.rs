//! Finds out, before anything is changed, whether a home's database can be trusted.
//!
//! A node deletes the files that its database does not know of. So a database that has lost its rows
//! must never pass for a new one.

use std::path::Path;

use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::schema::{FIRST_VERSION, MIGRATIONS};
use crate::error::{Error, Result, failed};

/// `is_needed` says whether the home has files that only the database can account for.
pub(crate) fn check(path: &Path, is_needed: bool) -> Result<()> {
    let damaged =
        |cause: &str| Error::DamagedDatabase { path: path.to_owned(), cause: cause.into() };
    // SQLite would delete the log of an empty database, in which a repair may still find something.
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

/// Its version, and the first fault that SQLite finds in it, or `ok`.
fn examine(path: &Path) -> rusqlite::Result<(u32, String)> {
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let version = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    Ok((version, connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?))
}

/// A new database has the version 0.
pub(super) fn check_version(path: &Path, version: u32) -> Result<()> {
    let path = path.to_owned();
    match version.checked_sub(FIRST_VERSION) {
        None if version > 0 => Err(Error::TooOld { path, version }),
        Some(steps) if steps as usize >= MIGRATIONS.len() => Err(Error::TooNew { path, version }),
        _ => Ok(()),
    }
}

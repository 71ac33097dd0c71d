//! A copy of each living sandbox's rows, in a file of its own, from which a [repair](super::repair) gets
//! back what a damaged database has lost.
//!
//! Only a repair reads the copies, so they are not synced, and a failure to write one is ignored.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use sandbox_model::Record;
use serde::Deserialize;
use snapshot_repo::Manifest;

use super::Database;
use crate::error::Result;
use crate::files;

/// The folder of the copies, each named for its sandbox.
pub(crate) struct Copies(pub(crate) PathBuf);

#[derive(Deserialize)]
pub(super) struct Rows {
    /// The id of the node.
    pub(super) node: String,
    pub(super) record: Record,
    /// The snapshots that the record names.
    pub(super) snapshots: Vec<Manifest>,
}

const ROWS: &str = "SELECT json_object(
        'node', (SELECT value FROM facts WHERE name = 'node'),
        'record', json(record),
        'snapshots', json((SELECT json_group_array(json(manifest)) FROM snapshots
            WHERE snapshots.id IN (head, origin, durable)))
    ) FROM sandboxes WHERE id = ?";

impl Copies {
    /// Brings the copy of one sandbox up to date. If that fails, or the sandbox has ended, its copy is removed.
    pub(crate) fn update(&self, database: &Database, id: &str) {
        let path = self.0.join(id);
        let write = |json: String| {
            // ext4 starts to write a file out when it is truncated to nothing, so that is avoided.
            let file = File::options().write(true).create(true).truncate(false).open(&path)?;
            file.write_all_at(json.as_bytes(), 0)?;
            file.set_len(json.len() as u64)
        };
        let json = database.column(ROWS, [id]).ok().and_then(|mut rows| rows.pop());
        if json.is_none_or(|json| write(json).is_err()) {
            let _ = fs::remove_file(&path);
        }
    }

    pub(crate) fn update_all(&self, database: &Database) -> Result<()> {
        let mut ids = database.column("SELECT id FROM sandboxes", [])?;
        ids.extend(files::list(&self.0)?);
        ids.sort();
        ids.dedup();
        ids.iter().for_each(|id| self.update(database, id));
        Ok(())
    }

    /// Returns the copies that can be read.
    pub(super) fn read_all(&self) -> Result<Vec<Rows>> {
        let read = |id: &String| serde_json::from_slice(&fs::read(self.0.join(id)).ok()?).ok();
        Ok(files::list(&self.0)?.iter().filter_map(read).collect())
    }
}

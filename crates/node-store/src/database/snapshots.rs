//! The tables of the snapshots on this node, and of the files that each needs.

use snapshot_repo::{Manifest, SnapshotId};

use super::{Database, to_json};
use crate::error::{Result, failed};

impl Database {
    pub(crate) fn put_snapshot(&self, manifest: &Manifest) -> Result<()> {
        let id = manifest.id.to_string();
        self.transaction(|| {
            self.execute(
                "INSERT OR IGNORE INTO snapshots VALUES (?, ?)",
                [&id, &to_json(manifest)?],
            )?;
            for file in manifest.file_names() {
                self.execute("INSERT OR IGNORE INTO files VALUES (?, ?)", [&file, &id])?;
            }
            Ok(())
        })
    }

    pub(crate) fn snapshot(&self, id: SnapshotId) -> Result<Option<Manifest>> {
        Ok(self.documents("SELECT manifest FROM snapshots WHERE id = ?", [id.to_string()])?.pop())
    }

    /// The snapshots that no sandbox, living or ended, refers to.
    pub(crate) fn unused_snapshots(&self) -> Result<Vec<SnapshotId>> {
        let query = "SELECT id FROM snapshots
            WHERE NOT EXISTS (SELECT 1 FROM sandboxes WHERE head = snapshots.id)
              AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE origin = snapshots.id)
              AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE durable = snapshots.id)
              AND NOT EXISTS (SELECT 1 FROM endings WHERE durable = snapshots.id)
              AND NOT EXISTS (SELECT 1 FROM endings WHERE final_disk = snapshots.id)";
        self.column(query, [])?.iter().map(|id| id.parse().map_err(failed)).collect()
    }

    /// Deletes a snapshot's rows, and returns the names of the files that it needed. Other snapshots may still
    /// need them.
    pub(crate) fn delete_snapshot(&self, id: SnapshotId) -> Result<Vec<String>> {
        let files = self.column("SELECT name FROM files WHERE snapshot = ?", [id.to_string()])?;
        self.execute("DELETE FROM snapshots WHERE id = ?", [id.to_string()])?;
        Ok(files)
    }

    /// Whether any snapshot needs the file.
    pub(crate) fn needs_file(&self, name: &str) -> Result<bool> {
        Ok(!self.column("SELECT name FROM files WHERE name = ? LIMIT 1", [name])?.is_empty())
    }
}

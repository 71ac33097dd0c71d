//! Frees what no name refers to.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::PathBuf;

use crate::Repository;
use crate::error::{Error, cannot};
use crate::files::{self, read_document};
use crate::repository::{BLOBS, FILES, SNAPSHOTS};

impl Repository {
    /// Deletes every snapshot, layer and unfinished file that no name refers to. If any document
    /// that is in use cannot be read, it deletes nothing.
    pub fn sweep(&self) -> Result<(), Error> {
        let _exclusive = self.lock(File::lock)?;
        let live = self.live_paths()?;
        // What refers goes before what it refers to, so an interrupted sweep leaves no dangling
        // document for a later commit to trust.
        for folder in [SNAPSHOTS, FILES, BLOBS].map(|name| self.root.join(name)) {
            for path in files::list(&folder)?.into_iter().filter(|path| !live.contains(path)) {
                fs::remove_file(&path).map_err(cannot("remove", &path))?;
            }
            File::open(&folder).and_then(|dir| dir.sync_all()).map_err(cannot("sync", &folder))?;
        }
        Ok(())
    }

    fn live_paths(&self) -> Result<HashSet<PathBuf>, Error> {
        let mut live = HashSet::new();
        for tag in self.tags()? {
            live.insert(self.manifest_path(tag.snapshot));
            for file in self.manifest(tag.snapshot)?.file_names() {
                if live.insert(self.file_path(&file)) {
                    live.insert(self.blob_path(&read_document(&self.file_path(&file))?));
                }
            }
        }
        Ok(live)
    }
}

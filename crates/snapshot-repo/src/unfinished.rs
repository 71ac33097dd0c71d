//! Removes the temporary files and empty folders that crashed writers leave in a repository on a filesystem.
//!
//! `object_store` writes to `<name>#<number>`, and hides such files from its own lists.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use crate::Repository;
use crate::error::blocking;

impl Repository {
    /// Removes the temporary files and empty folders under `folder` for which `is_abandoned` returns true.
    /// `is_abandoned` gets the name without its `#<number>`, and the modification time. Whatever cannot be removed is
    /// left for the next garbage collection.
    pub(crate) async fn remove_unfinished(
        &self,
        folder: &str,
        is_abandoned: impl Fn(&str, SystemTime) -> bool + Send + 'static,
    ) {
        let Some(root) = &self.folder else { return };
        let dir = root.join(object_store::path::Path::from(folder).as_ref());
        blocking(move || remove_under(&dir, &is_abandoned)).await;
    }
}

fn remove_under(dir: &Path, is_abandoned: &impl Fn(&str, SystemTime) -> bool) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let should_remove = |name: &str| {
            entry.metadata().and_then(|it| it.modified()).is_ok_and(|time| is_abandoned(name, time))
        };
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            // Check the folder's age first, because removing a file from it updates its modification time.
            let goes_if_empty = should_remove(&name);
            remove_under(&entry.path(), is_abandoned);
            if goes_if_empty {
                let _ = fs::remove_dir(entry.path());
            }
        } else if name.rsplit_once('#').is_some_and(|(intended, _)| should_remove(intended)) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

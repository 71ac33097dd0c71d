//! The files and empty folders that writers who died have left in a repository that is a folder.
//!
//! `object_store` writes to `<name>#<number>`, and hides such files from its own lists.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use crate::Repository;
use crate::error::blocking;

impl Repository {
    /// Removes the `doomed` ones in or under `folder`, given each one's intended name and the time
    /// of its last write. What cannot be removed is left for the next collection.
    pub(crate) async fn remove_unfinished(
        &self,
        folder: &str,
        doomed: impl Fn(&str, SystemTime) -> bool + Send + 'static,
    ) {
        let Some(root) = &self.folder else { return };
        let dir = root.join(object_store::path::Path::from(folder).as_ref());
        blocking(move || remove_under(&dir, &doomed)).await;
    }
}

fn remove_under(dir: &Path, doomed: &impl Fn(&str, SystemTime) -> bool) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let is_doomed = |name: &str| {
            entry.metadata().and_then(|it| it.modified()).is_ok_and(|time| doomed(name, time))
        };
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            // Removing a file from it changes its time.
            let goes_if_empty = is_doomed(&name);
            remove_under(&entry.path(), doomed);
            if goes_if_empty {
                let _ = fs::remove_dir(entry.path());
            }
        } else if name.rsplit_once('#').is_some_and(|(intended, _)| is_doomed(intended)) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

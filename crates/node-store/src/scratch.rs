//! Temporary folders on the same filesystem as the node's snapshots.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use node_tasks::{Tasks, warn_if_failed};
use sandbox_model::{IoError, cannot, random};

use crate::error::Error;
use crate::files;

/// A folder in which a snapshot's files are prepared. Dropping it removes the folder in the background.
///
/// It lies in `slots/`, beside the folder of each VM, so after a crash the next server clears it away with those.
pub struct Scratch {
    dir: PathBuf,
    tasks: Tasks,
}

impl Scratch {
    pub(crate) fn create(slots_dir: &Path, tasks: Tasks) -> Result<Self, IoError> {
        let dir = slots_dir.join(random::id());
        fs::create_dir(&dir).map_err(cannot("create", &dir))?;
        Ok(Self { dir, tasks })
    }

    /// The last component of the folder's path. It is random, so it differs from the name of every VM's folder.
    pub fn name(&self) -> &str {
        self.dir.file_name().and_then(|name| name.to_str()).expect("the name is a random id")
    }
}

impl Deref for Scratch {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.dir
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let dir = std::mem::take(&mut self.dir);
        let tasks = self.tasks.clone();
        self.tasks.spawn(async move {
            let remove = move || files::remove_folder_if_present(&dir).map_err(Error::from);
            warn_if_failed("remove a scratch folder", tasks.blocking(remove).await);
        });
    }
}

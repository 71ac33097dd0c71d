//! The extra handling for a repository in a folder, which may be on a network share.
//!
//! There are two hazards. An unmounted share leaves an empty mount point, in which everything looks deleted
//! and every write succeeds. And an NFS client caches a failed lookup for up to a minute.

use std::fs::{DirBuilder, DirEntry, File, read_dir};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;

use crate::error::{Error, Result, blocking, cannot};
use crate::layout::{FOLDERS, MARKER};

#[derive(Clone, Debug)]
pub(crate) struct Folder {
    pub(crate) root: PathBuf,
    /// Whether the folder is known to hold a repository. If so, a missing marker file means that it is
    /// unmounted.
    pub(crate) is_pinned: bool,
}

impl Folder {
    /// Resolves `root` without creating it, because it may be on a share that is not mounted at the moment.
    pub(crate) fn new(root: &Path) -> Result<Self> {
        let resolved = std::path::absolute(root).and_then(|root| resolve(&root));
        Ok(Self { root: resolved.map_err(cannot("find", root))?, is_pinned: false })
    }

    pub(crate) fn store(&self) -> Result<Arc<dyn ObjectStore>> {
        let prefix = object_store::path::Path::from_absolute_path(&self.root);
        let prefix = prefix.map_err(|error| Error::Settings(error.to_string()))?;
        Ok(Arc::new(PrefixStore::new(LocalFileSystem::new().with_fsync(true), prefix)))
    }

    /// Creates the repository's folders. Only their owner may enter them, as snapshots hold all of a guest's
    /// memory.
    pub(crate) async fn create_folders(&self) -> Result<()> {
        let folders = FOLDERS.map(|name| self.root.join(name));
        let create = |folder: PathBuf| {
            let created = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
            created.map_err(cannot("create", &folder))
        };
        blocking(move || folders.into_iter().try_for_each(create)).await
    }

    pub(crate) async fn check_mounted(&self) -> Result<()> {
        if self.is_pinned && tokio::fs::metadata(self.root.join(MARKER)).await.is_err() {
            return Err(Error::Replaced);
        }
        Ok(())
    }

    /// Reads the names in one of the repository's folders, without looking at the files. A missing folder has none.
    pub(crate) async fn file_names(&self, folder: &str) -> Result<Vec<String>> {
        let object = object_store::path::Path::from(folder);
        self.revalidate(&object).await;
        let path = self.root.join(object.as_ref());
        let read = move || {
            let name_of =
                |entry: io::Result<DirEntry>| Ok(entry?.file_name().display().to_string());
            match read_dir(&path).and_then(|entries| entries.map(name_of).collect()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
                names => names.map_err(cannot("list", &path)),
            }
        };
        let names = blocking(read).await;
        self.check_mounted().await.and(names)
    }

    /// Makes an NFS client drop its cached failed lookup of `object`. It opens each folder on the path, which
    /// makes the client ask the server whether that folder has changed.
    pub(crate) async fn revalidate(&self, object: &object_store::path::Path) {
        let mut folder = self.root.clone();
        let parts = Vec::from_iter(object.parts().map(|part| part.as_ref().to_owned()));
        blocking(move || {
            for part in parts {
                let _ = File::open(&folder);
                folder.push(part);
            }
        })
        .await;
    }
}

/// Resolves the symbolic links in the part of an absolute path that exists.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|error| match path.parent().zip(path.file_name()) {
        Some((parent, name)) => Ok(resolve(parent)?.join(name)),
        None => Err(error),
    })
}

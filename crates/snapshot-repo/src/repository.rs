//! A repository on a POSIX filesystem.
//!
//! ```text
//! repository.json               says that this is one, and of which version
//! blobs/<sha256>                the content of a layer or a device state
//! files/<file name>.json        which blob that file is
//! snapshots/<id>.json           a manifest
//! names/<template>@<tag>.json   which snapshot a name refers to
//! ```
//!
//! A commit writes the last four in that order, each durably, so whatever can be found is complete. Commits
//! and fetches share a lock that a sweep takes for itself.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::blobs::Blob;
use crate::error::{Error, cannot, if_found};
use crate::files::{self, Nothing, read_document, write_document};
use crate::{Manifest, Name, SnapshotId};

const MARKER: &str = "repository.json";
pub(crate) const BLOBS: &str = "blobs";
pub(crate) const FILES: &str = "files";
pub(crate) const SNAPSHOTS: &str = "snapshots";
pub(crate) const NAMES: &str = "names";

/// The committed snapshots in one folder.
#[derive(Clone, Debug)]
pub struct Repository {
    pub(crate) root: PathBuf,
}

/// A name, and the snapshot that it refers to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tag {
    /// The name.
    pub name: Name,
    /// The snapshot.
    pub snapshot: SnapshotId,
    /// The sandbox that the snapshot was taken of, if any.
    pub sandbox: Option<String>,
    /// When the name was given to this snapshot.
    pub created_at: Timestamp,
}

impl Repository {
    /// Opens the repository in `root`, creating it if need be. Snapshots hold all of a guest's
    /// memory, so its folders are for their owner alone.
    pub fn open(root: &Path) -> Result<Self, Error> {
        let (marker, folders) =
            (root.join(MARKER), [BLOBS, FILES, SNAPSHOTS, NAMES].map(|name| root.join(name)));
        let repository = Self { root: root.to_owned() };
        // Looked at first: by the time that another node has stored anything, the marker is there.
        let in_use =
            folders.iter().find(|folder| files::list(folder).is_ok_and(|files| !files.is_empty()));
        if if_found(read_document::<Nothing>(&marker))?.is_some() {
            return Ok(repository);
        }
        // A sweep deletes whatever it does not know in these folders.
        if let Some(folder) = in_use {
            return Err(Error::NotARepository(folder.clone()));
        }
        for folder in &folders {
            let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
            let private =
                created.and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o700)));
            private.map_err(cannot("create", folder))?;
        }
        write_document(&marker, &Nothing {}).map(|()| repository)
    }

    /// Stores a snapshot whose [files](Manifest::file_names) are in `dir`, and points `name` at it.
    /// Files that the repository has already are not read.
    pub fn commit(
        &self,
        manifest: &Manifest,
        dir: &Path,
        name: Name,
        sandbox: Option<String>,
    ) -> Result<Tag, Error> {
        let _shared = self.lock(File::lock_shared)?;
        for file in manifest.file_names().filter(|file| !self.file_path(file).exists()) {
            let blob = Blob::of(&dir.join(&file))?;
            files::share(&dir.join(&file), &self.blob_path(&blob))?;
            write_document(&self.file_path(&file), &blob)?;
        }
        write_document(&self.manifest_path(manifest.id), manifest)?;
        let tag = Tag { name, snapshot: manifest.id, sandbox, created_at: Timestamp::now() };
        write_document(&self.name_path(&tag.name), &tag)?;
        Ok(tag)
    }

    /// Puts in `dir` those of a snapshot's files that it lacks, checking each against its digest.
    pub fn fetch(&self, manifest: &Manifest, dir: &Path) -> Result<(), Error> {
        let _shared = self.lock(File::lock_shared)?;
        for file in manifest.file_names().filter(|file| !dir.join(file).exists()) {
            let blob: Blob = read_document(&self.file_path(&file))?;
            let path = self.blob_path(&blob);
            if Blob::of(&path)? != blob {
                return Err(Error::Corrupt(path));
            }
            files::share(&path, &dir.join(file))?;
        }
        Ok(())
    }

    /// Reads a committed snapshot's manifest.
    pub fn manifest(&self, id: SnapshotId) -> Result<Manifest, Error> {
        read_document(&self.manifest_path(id))
    }

    /// Whether a snapshot is committed.
    pub fn contains(&self, id: SnapshotId) -> bool {
        self.manifest_path(id).exists()
    }

    /// Looks up a name.
    pub fn resolve(&self, name: &Name) -> Result<Option<Tag>, Error> {
        if_found(read_document(&self.name_path(name)))
    }

    /// Every name, in no particular order.
    pub fn tags(&self) -> Result<Vec<Tag>, Error> {
        let paths = files::list(&self.root.join(NAMES))?;
        let documents = paths.iter().filter(|path| files::is_document(path));
        documents.filter_map(|path| if_found(read_document(path)).transpose()).collect()
    }

    /// Removes a name, and says whether there was one. [`Repository::sweep`] frees the space.
    pub fn untag(&self, name: &Name) -> Result<bool, Error> {
        let path = self.name_path(name);
        let removed = fs::remove_file(&path).and_then(|()| files::sync_parent(&path));
        Ok(if_found(removed.map_err(cannot("remove", &path)))?.is_some())
    }

    pub(crate) fn lock(&self, how: fn(&File) -> std::io::Result<()>) -> Result<File, Error> {
        let path = self.root.join("lock");
        let file = File::options().read(true).append(true).create(true).open(&path);
        file.and_then(|file| how(&file).map(|()| file)).map_err(cannot("lock", &path))
    }

    pub(crate) fn blob_path(&self, blob: &Blob) -> PathBuf {
        self.root.join(BLOBS).join(blob.file_name())
    }

    pub(crate) fn file_path(&self, file: &str) -> PathBuf {
        self.root.join(FILES).join(format!("{file}.json"))
    }

    pub(crate) fn manifest_path(&self, id: SnapshotId) -> PathBuf {
        self.root.join(SNAPSHOTS).join(format!("{id}.json"))
    }

    pub(crate) fn name_path(&self, name: &Name) -> PathBuf {
        self.root.join(NAMES).join(format!("{}@{}.json", name.template(), name.tag()))
    }
}

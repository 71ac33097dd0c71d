//! A pointer: the small file in the staging folder that stands for a committed file.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Blob;
use crate::error::{Result, cannot};
use crate::objects::{decode, encode};

pub(super) const POINTER: &str = ".blob";
const UNFINISHED: &str = ".new";

/// Where a file of a [`Staging`](super::Staging) folder is to be read.
#[derive(Debug)]
pub enum FileLocation {
    /// The file is on this node, and has been opened.
    Staged(File),
    /// The file is in the repository.
    Committed(Blob),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Pointer {
    #[serde(flatten)]
    pub(super) blob: Blob,
    pub(super) hold: Uuid,
}

impl FileLocation {
    /// Returns the blob that `file` in the staging folder `dir` was committed as, even if the local copy is still
    /// there. Returns `None` if the folder has no pointer for the file.
    pub fn blob_of(dir: &Path, file: &str) -> Result<Option<Blob>> {
        Ok(read_pointer(dir, file)?.map(|pointer| pointer.blob))
    }

    /// Finds `file` in the staging folder `dir`, and prefers its local copy to its pointer. Fails if there is neither.
    /// Any process may call this.
    pub fn of(dir: &Path, file: &str) -> Result<Self> {
        let path = dir.join(file);
        match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => match read_pointer(dir, file)? {
                Some(pointer) => Ok(Self::Committed(pointer.blob)),
                None => Err(cannot("find", &path)(error)),
            },
            opened => opened.map(Self::Staged).map_err(cannot("open", &path)),
        }
    }
}

pub(super) fn read_pointer(dir: &Path, file: &str) -> Result<Option<Pointer>> {
    let path = dir.join(format!("{file}{POINTER}"));
    match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => decode(&bytes.map_err(cannot("read", &path))?, &path.to_string_lossy()).map(Some),
    }
}

/// Writes and syncs the pointer for `file`, unless one exists.
pub(super) fn write_pointer(dir: &Path, file: &str, pointer: &Pointer) -> Result<()> {
    let path = dir.join(format!("{file}{POINTER}"));
    let new = dir.join(format!("{file}.{}{UNFINISHED}", pointer.hold));
    let written = fs::write(&new, encode(pointer))
        .and_then(|()| File::open(&new)?.sync_all())
        .and_then(|()| ignore(ErrorKind::AlreadyExists, fs::hard_link(&new, &path)));
    let _ = fs::remove_file(&new);
    written.and_then(|()| File::open(dir)?.sync_all()).map_err(cannot("write", &path))
}

pub(super) fn ignore(kind: ErrorKind, outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })
}

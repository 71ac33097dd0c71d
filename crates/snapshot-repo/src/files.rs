//! Files that appear whole and durable, or not at all, and versioned JSON documents in them.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::FORMAT_VERSION;
use crate::error::{Error, cannot};

/// Starts the name of a file that is still being written.
const UNFINISHED: &str = ".new-";

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

/// The content of a document of which only the version matters.
#[derive(Serialize, Deserialize)]
pub(crate) struct Nothing {}

pub(crate) fn read_document<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let bytes = fs::read(path).map_err(cannot("read", path))?;
    let malformed = |source| Error::Malformed { path: path.to_owned(), source };
    let Versioned::<Nothing> { version, .. } = serde_json::from_slice(&bytes).map_err(malformed)?;
    if version > FORMAT_VERSION {
        return Err(Error::TooNew { path: path.to_owned(), version });
    }
    serde_json::from_slice(&bytes).map_err(malformed)
}

pub(crate) fn write_document(path: &Path, content: &impl Serialize) -> Result<(), Error> {
    let document = Versioned { version: FORMAT_VERSION, content };
    publish(path, |new| fs::write(new, serde_json::to_vec_pretty(&document)?))
}

/// Gives `to` the content of `from`, which never changes. On one filesystem nothing is copied.
pub(crate) fn share(from: &Path, to: &Path) -> Result<(), Error> {
    publish(to, |new| fs::hard_link(from, new).or_else(|_| fs::copy(from, new).map(drop)))
}

fn publish(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<(), Error> {
    let new = path.with_file_name(format!("{UNFINISHED}{}", uuid::Uuid::new_v4()));
    let outcome = make(&new)
        .and_then(|()| File::open(&new)?.sync_all())
        .and_then(|()| fs::rename(&new, path))
        .and_then(|()| sync_parent(path));
    // It is left by a failure, and by renaming it onto another link to the same file.
    let _ = fs::remove_file(&new);
    outcome.map_err(cannot("write", path))
}

pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// Everything in `dir`, unfinished files included.
pub(crate) fn list(dir: &Path) -> Result<Vec<PathBuf>, Error> {
    let paths =
        fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    paths.map_err(cannot("list", dir))
}

pub(crate) fn is_document(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "json")
}

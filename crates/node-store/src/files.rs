//! Blocking file operations. Each error names the file that it is about.

use std::fs::{self, DirEntry};
use std::io;
use std::path::Path;

use sandbox_model::{IoError, cannot};

/// Returns the names in the folder `dir`.
pub fn list(dir: &Path) -> Result<Vec<String>, IoError> {
    let name = |entry: io::Result<DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    fs::read_dir(dir).and_then(|entries| entries.map(name).collect()).map_err(cannot("list", dir))
}

/// Removes a file, if it exists.
pub fn remove_if_present(path: &Path) -> Result<(), IoError> {
    ignore_absence(fs::remove_file(path)).map_err(cannot("remove", path))
}

/// Removes a folder and all that is in it, if it exists.
pub fn remove_folder_if_present(path: &Path) -> Result<(), IoError> {
    ignore_absence(fs::remove_dir_all(path)).map_err(cannot("remove", path))
}

/// Makes a file, or the names in a folder, survive a power cut.
pub(crate) fn sync(path: &Path) -> Result<(), IoError> {
    fs::File::open(path).and_then(|file| file.sync_all()).map_err(cannot("sync", path))
}

fn ignore_absence(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

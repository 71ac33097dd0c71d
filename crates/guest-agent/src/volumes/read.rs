//! The operations that read a volume. Each runs with that volume as its root.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use envd_proto::volume::{Entry, MAX_ENTRIES};
use walkdir::{DirEntry, WalkDir};

use crate::error::{Context, Result, invalid};

const TAR_BLOCK: u64 = 512;
/// The name of an archive's first entry. All others are inside it.
const ARCHIVE_ROOT: &str = "root";

pub(super) fn describe(path: &Path) -> Result<Entry> {
    let metadata = fs::symlink_metadata(path).at("find", path)?;
    let target = metadata.is_symlink().then(|| fs::read_link(path)).transpose().at("read", path)?;
    let time = |seconds, nanoseconds: i64| {
        jiff::Timestamp::new(seconds, nanoseconds.try_into().unwrap_or(0)).unwrap_or_default()
    };
    Ok(Entry {
        path: path.to_string_lossy().into_owned(),
        mode: metadata.mode(),
        size: metadata.len(),
        uid: metadata.uid(),
        gid: metadata.gid(),
        accessed: time(metadata.atime(), metadata.atime_nsec()),
        modified: time(metadata.mtime(), metadata.mtime_nsec()),
        changed: time(metadata.ctime(), metadata.ctime_nsec()),
        target: target.map(|target| target.to_string_lossy().into_owned()),
    })
}

pub(super) fn list(folder: &Path, depth: usize) -> Result<Vec<Entry>> {
    if !fs::metadata(folder).at("find", folder)?.is_dir() {
        return Err(ErrorKind::NotADirectory).at("list", folder);
    }
    let mut entries = Vec::new();
    for entry in WalkDir::new(folder).min_depth(1).max_depth(depth).sort_by_file_name() {
        if entries.len() == MAX_ENTRIES {
            return Err(invalid(format!(
                "{folder:?} has over {MAX_ENTRIES} entries at that depth"
            )));
        }
        entries.push(describe(entry.at("list", folder)?.path())?);
    }
    Ok(entries)
}

pub(super) fn file_length(path: &Path) -> Result<u64> {
    let metadata = fs::metadata(path).at("find", path)?;
    if !metadata.is_file() {
        return Err(invalid(format!("{path:?} is not a file")));
    }
    Ok(metadata.len())
}

pub(super) fn copy_file(path: &Path, output: &mut dyn Write) -> Result<()> {
    File::open(path).and_then(|mut file| io::copy(&mut file, output)).map(drop).at("read", path)
}

pub(super) fn archive_length(path: &Path) -> Result<u64> {
    fs::symlink_metadata(path).at("find", path)?;
    let length_of = |it: Metadata| if it.is_file() { it.len() } else { 0 };
    packed_entries(path)
        .map(|entry| Ok(TAR_BLOCK + length_of(entry?.metadata()?).next_multiple_of(TAR_BLOCK)))
        .sum::<io::Result<u64>>()
        .at("read", path)
}

pub(super) fn pack(path: &Path, output: &mut dyn Write) -> Result<()> {
    let mut archive = tar::Builder::new(output);
    archive.follow_symlinks(false);
    archive.sparse(false);
    for entry in packed_entries(path) {
        let entry = entry.at("read", path)?;
        let inside = entry.path().strip_prefix(path).expect("the walk began there");
        let name: std::path::PathBuf = Path::new(ARCHIVE_ROOT).join(inside).components().collect();
        archive.append_path_with_name(entry.path(), name).at("pack", entry.path())?;
    }
    archive.finish().doing("end the archive")
}

/// The files, folders and symbolic links at and under `path`, with each folder before its own entries.
fn packed_entries(path: &Path) -> impl Iterator<Item = walkdir::Result<DirEntry>> {
    let is_packed = |entry: &DirEntry| {
        let kind = entry.file_type();
        kind.is_file() || kind.is_dir() || kind.is_symlink()
    };
    WalkDir::new(path).follow_root_links(false).into_iter().filter_entry(is_packed)
}

//! Gives a file the content of an upload that has arrived whole.
//!
//! An existing file keeps its inode, so its mode, its hard links and open descriptors stay valid, and
//! watchers see a write. Its space is reserved before its first byte changes, and uploads to one file
//! take turns. So a file has either its old content or one whole new one. Everything here blocks.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;
use std::sync::{Mutex, MutexGuard};
use std::time::SystemTime;

use rustix::fs::{AtFlags, CWD, FallocateFlags, fallocate, linkat};
use rustix::io::Errno;
use tempfile::{SpooledData, SpooledTempFile};

use super::metadata::{self, Metadata};
use super::operations::where_owners_exist;
use super::transfer;
use crate::accounts::User;
use crate::error::{Context, Result};
use crate::runtime::lock;

/// A larger upload waits in a file without a name.
const MAX_IN_MEMORY: usize = 1 << 20;

/// The locks that uploads take to change a file. Files share them by their inode numbers.
#[derive(Default)]
pub(crate) struct Commits([Mutex<()>; 32]);

/// A place for an upload to `path` to wait in, on the filesystem that it is meant for.
pub(super) fn staging_for(path: &Path) -> SpooledTempFile {
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    tempfile::spooled_tempfile_in(MAX_IN_MEMORY, target.parent().unwrap_or(&target))
}

impl Commits {
    /// Waits until no file is half written, and keeps it so for as long as the result is held.
    pub(crate) fn hold_back(&self) -> Vec<MutexGuard<'_, ()>> {
        self.0.iter().map(lock).collect()
    }

    pub(super) fn commit(
        &self,
        mut staged: SpooledTempFile,
        path: &Path,
        owner: &User,
        metadata: &Metadata,
    ) -> Result<()> {
        let size = staged.stream_position().at("write", path)?;
        staged.rewind().at("write", path)?;
        let mut content = staged.into_inner();
        let is_linked = matches!(&content, SpooledData::OnDisk(file) if link(file, path));
        let is_new = fs::symlink_metadata(path).is_err();
        let (mut file, _turn) = self.open(path)?;
        if is_linked {
            // This raises the event of a write, which a link alone does not.
            file.set_modified(SystemTime::now()).at("write", path)?;
        } else {
            if let Err(error) = reserve(&file, size) {
                if is_new && file.metadata().is_ok_and(|found| found.len() == 0) {
                    let _ = fs::remove_file(path);
                }
                return Err(error).at("write", path);
            }
            overwrite(&mut file, &mut content).at("write", path)?;
        }
        where_owners_exist(fchown(&file, Some(owner.uid), Some(owner.gid)))
            .at("give away", path)?;
        metadata::replace(path, metadata).at("store the metadata of", path)
    }

    /// Opens or creates a file, and waits for the turn to change it.
    fn open(&self, path: &Path) -> Result<(File, MutexGuard<'_, ()>)> {
        loop {
            let (file, found) = transfer::open(path, File::options().write(true).create(true))?;
            let index = usize::try_from(found.ino() % self.0.len() as u64).unwrap_or_default();
            let turn = lock(&self.0[index]);
            // The upload that had the turn before may have failed, and removed the file that it made.
            if found.nlink() == 0 || file.metadata().at("inspect", path)?.nlink() > 0 {
                return Ok((file, turn));
            }
        }
    }
}

/// Names a staged file, which saves copying it. Returns false if the name is taken.
fn link(staged: &File, path: &Path) -> bool {
    linkat(staged, "", CWD, path, AtFlags::EMPTY_PATH).is_ok()
}

/// Fails only if the disk lacks the room. Some filesystems cannot reserve any.
fn reserve(file: &File, size: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::KEEP_SIZE, 0, size) {
        Err(full @ (Errno::NOSPC | Errno::DQUOT)) => {
            // Frees what was reserved past the end.
            file.set_len(file.metadata()?.len())?;
            Err(full.into())
        }
        _ => Ok(()),
    }
}

fn overwrite(file: &mut File, content: &mut SpooledData) -> io::Result<()> {
    let size = match content {
        SpooledData::InMemory(bytes) => {
            // In one piece, as the kernel's files under /proc and /sys need it.
            io::Write::write_all(file, bytes.get_ref())?;
            bytes.get_ref().len() as u64
        }
        SpooledData::OnDisk(staged) => io::copy(staged, file)?,
    };
    if size == 0 || file.metadata()?.len() > size {
        file.set_len(size)?;
    }
    Ok(())
}

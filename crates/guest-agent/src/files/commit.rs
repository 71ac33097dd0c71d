//! Writes a completely received upload to its target file.
//!
//! An existing file keeps its inode, so its mode, its hard links and open descriptors stay valid, and watchers
//! see a write. Disk space is reserved before the file's first byte changes, if the filesystem supports that,
//! and uploads to the same file are serialised. So unless the write itself fails, the file ends up with either
//! its old content or the whole content of one upload. Every function here blocks.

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
use super::operations::ignore_unsupported_chown;
use super::transfer;
use crate::accounts::User;
use crate::error::{Context, Result};
use crate::runtime::lock;

/// The largest upload that is staged (buffered until it is complete) in memory. A larger one is staged in an
/// unnamed temporary file.
const MAX_IN_MEMORY: usize = 1 << 20;

/// The locks that uploads hold while they change a file. A file's inode number selects its lock, so several
/// files may share one.
#[derive(Default)]
pub(crate) struct CommitLocks([Mutex<()>; 32]);

/// Returns the buffer in which an upload to `path` is collected. If the buffer spills to disk, it does so on
/// the same filesystem as `path`.
pub(super) fn staging_for(path: &Path) -> SpooledTempFile {
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    tempfile::spooled_tempfile_in(MAX_IN_MEMORY, target.parent().unwrap_or(&target))
}

impl CommitLocks {
    /// Waits until no upload is half written, and keeps uploads from writing to their target files until the
    /// guards are dropped.
    pub(crate) fn lock_all(&self) -> Vec<MutexGuard<'_, ()>> {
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
        let (mut file, _guard) = self.open(path)?;
        if is_linked {
            // Setting the time raises a write event for watchers, which linking the file does not.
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
        ignore_unsupported_chown(fchown(&file, Some(owner.uid), Some(owner.gid)))
            .at("give away", path)?;
        metadata::replace(path, metadata).at("store the metadata of", path)
    }

    /// Opens or creates a file, and takes the lock for changing it.
    fn open(&self, path: &Path) -> Result<(File, MutexGuard<'_, ()>)> {
        loop {
            let (file, found) = transfer::open(path, File::options().write(true).create(true))?;
            let index = usize::try_from(found.ino() % self.0.len() as u64).unwrap_or_default();
            let guard = lock(&self.0[index]);
            // The upload that held the lock before may have failed and removed the file that it had created.
            // In that case, open the path again.
            if found.nlink() == 0 || file.metadata().at("inspect", path)?.nlink() > 0 {
                return Ok((file, guard));
            }
        }
    }
}

/// Links an upload's unnamed temporary file at `path`, which avoids copying it. Returns false if that fails, as
/// it does when `path` exists.
fn link(staged: &File, path: &Path) -> bool {
    linkat(staged, "", CWD, path, AtFlags::EMPTY_PATH).is_ok()
}

/// Reserves `size` bytes for `file`. Fails only if the disk or the quota is full. Other errors are ignored,
/// because some filesystems cannot reserve space at all.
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
            // Write everything in one call, which the files under /proc and /sys require.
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

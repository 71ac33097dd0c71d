//! Describing what is at a path. Names that are not UTF-8 get replacement characters.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use envd_proto::filesystem::{Entry, FileType};
use rustix::fs::FileType as Kind;

use super::metadata;
use crate::accounts::Accounts;

/// Describes `path`. If `legacy` is true, the client is an old SDK that rejects unknown fields, so only the
/// name, the type and the path are filled in.
pub(super) fn describe(path: &Path, accounts: &Accounts, legacy: bool) -> io::Result<Entry> {
    let own = fs::symlink_metadata(path).map_err(enotdir_as_not_found)?;
    let target = own.is_symlink().then(|| fs::metadata(path).ok()).flatten();
    let resolved = target.as_ref().unwrap_or(&own);
    let mut entry = Entry::default();
    entry.name = name_of(path);
    entry.kind = kind_of(resolved);
    entry.path = text(path);
    if legacy {
        return Ok(entry);
    }
    let destination = || fs::canonicalize(path).or_else(|_| fs::read_link(path)).ok();
    entry.size = own.len();
    entry.mode = resolved.mode() & 0o777;
    entry.permissions = permissions(own.mode());
    entry.owner = accounts.user_name(own.uid());
    entry.group = accounts.group_name(own.gid());
    entry.modified_time = own.modified().ok().and_then(|time| time.try_into().ok());
    entry.symlink_target = own.is_symlink().then(destination).flatten().as_deref().map(text);
    entry.metadata = metadata::read(path);
    entry.is_symlink = own.is_symlink();
    Ok(entry)
}

/// Turns `ENOTDIR` into "not found". For a lookup, a path that goes through a regular file simply does not
/// exist.
pub(super) fn enotdir_as_not_found(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::NotADirectory => io::Error::new(ErrorKind::NotFound, error),
        _ => error,
    }
}

pub(super) fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

pub(super) fn name_of(path: &Path) -> String {
    text(path.file_name().map_or(path, Path::new))
}

fn kind_of(metadata: &Metadata) -> FileType {
    match Kind::from_raw_mode(metadata.mode()) {
        Kind::RegularFile => FileType::File,
        Kind::Directory => FileType::Directory,
        Kind::Symlink => FileType::Symlink,
        _ => FileType::Other,
    }
}

/// A mode as `ls -l` shows it.
fn permissions(mode: u32) -> String {
    let mut shown = String::from(match Kind::from_raw_mode(mode) {
        Kind::Directory => 'd',
        Kind::Symlink => 'l',
        Kind::Fifo => 'p',
        Kind::Socket => 's',
        Kind::CharacterDevice => 'c',
        Kind::BlockDevice => 'b',
        _ => '-',
    });
    for (shift, special, marks) in
        [(6, 0o4000, b"-xSs"), (3, 0o2000, b"-xSs"), (0, 0o1000, b"-xTt")]
    {
        let bits = mode >> shift;
        shown.push(if bits & 4 == 0 { '-' } else { 'r' });
        shown.push(if bits & 2 == 0 { '-' } else { 'w' });
        shown.push(marks[usize::from(bits & 1 != 0) + 2 * usize::from(mode & special != 0)].into());
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_read_as_in_ls() {
        assert_eq!(permissions(0o100_644), "-rw-r--r--");
        assert_eq!(permissions(0o106_744), "-rwsr-Sr--");
        assert_eq!(permissions(0o041_777), "drwxrwxrwt");
    }
}

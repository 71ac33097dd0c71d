//! Unpacks an archive that a guest made, and that is therefore untrusted.
//!
//! The first entry becomes the target, whatever its name is. Each later entry must be a plain name inside a
//! folder that is still open, which means a folder that came earlier in the archive and is a real folder on
//! this host. Folders are never replaced, and everything else is replaced rather than opened. So no write
//! passes through a link or leaves the target. Memory use grows only with the depth of the tree.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf, is_separator};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use tar::{Archive, Entry, EntryType};

use crate::output::note;

/// The most bytes of headers between the contents of two files. The `tar` crate holds them all in memory.
const MAX_HEADERS: u64 = 64 << 10;

/// A folder whose entries are still arriving.
struct OpenFolder {
    /// The folder's path in the archive.
    name: PathBuf,
    path: PathBuf,
    /// The mode to set once all its entries are unpacked. `None` for a folder that already existed, which
    /// keeps its mode.
    mode: Option<u32>,
}

/// Only the mode bits that are in `mask` are kept.
pub(super) fn unpack(stream: impl Read, target: &Path, mask: u32, bar: &ProgressBar) -> Result<()> {
    let remaining = Cell::new(MAX_HEADERS);
    let mut archive = Archive::new(LimitedReader { stream, remaining: &remaining });
    let mut open = Vec::new();
    let mut started = false;
    for entry in archive.entries()? {
        let mut entry = entry.context("the sandbox sent a bad archive")?;
        let name = entry.path()?.into_owned();
        let path = if started { place(&mut open, &name)? } else { target.to_owned() };
        remaining.set(entry.size());
        let failed = || format!("cannot write {path:?}");
        match entry.header().entry_type() {
            EntryType::Regular => write_file(&mut entry, &path, mask).with_context(failed)?,
            EntryType::Symlink => write_link(&entry, &path).with_context(failed)?,
            EntryType::Directory => {
                let mode = entry.header().mode()? & mask;
                let is_new = make_folder(&path).with_context(failed)?;
                open.push(OpenFolder { name, path, mode: is_new.then_some(mode) });
            }
            EntryType::Fifo | EntryType::Char | EntryType::Block if started => bar.suspend(|| {
                note(format_args!("left out {name:?}: not a file, a folder or a link"));
            }),
            _ => bail!("{name:?} is not a file, a folder or a link"),
        }
        remaining.set(MAX_HEADERS);
        started = true;
    }
    ensure!(started, "the sandbox sent nothing to copy");
    open.into_iter().rev().try_for_each(close)?;
    // Read to the end of the stream, because the sender's exit status comes after the archive's padding.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(())
}

/// Returns the local path for the entry `name`. Fails unless the entry is a plain name directly inside one of
/// the `open` folders. The open folders that do not contain the entry are closed, which sets their modes: tar
/// works depth first, so they are complete.
fn place(open: &mut Vec<OpenFolder>, name: &Path) -> Result<PathBuf> {
    while let Some(full) = open.pop_if(|folder| name.parent() != Some(&folder.name)) {
        close(full)?;
    }
    match (open.last(), name.components().next_back()) {
        (Some(folder), Some(Component::Normal(last))) if is_plain(&last.to_string_lossy()) => {
            Ok(folder.path.join(last))
        }
        _ => bail!("the sandbox sent {name:?}, which has no place in the copy"),
    }
}

/// Whether `name`, a single path component, is safe as a file name. Only Windows has unsafe ones: it reads a
/// colon as a drive or a stream, and trims trailing dots and spaces.
fn is_plain(name: &str) -> bool {
    !cfg!(windows) || !(name.contains(':') || name.ends_with(['.', ' ']))
}

/// Creates a folder unless it exists. Returns true if it was created. Fails if a file or a link is at `path`.
fn make_folder(path: &Path) -> Result<bool> {
    match fs::symlink_metadata(path) {
        Ok(it) if it.is_dir() => Ok(false),
        Ok(_) => bail!("a file or a link is in the way of a folder"),
        Err(_) => {
            fs::create_dir(path)?;
            set_mode(path, 0o700)?;
            Ok(true)
        }
    }
}

fn close(OpenFolder { path, mode, .. }: OpenFolder) -> Result<()> {
    let set = mode.map_or(Ok(()), |mode| set_mode(&path, mode));
    set.with_context(|| format!("cannot set the mode of {path:?}"))
}

/// Writes a file atomically, so that it appears whole or not at all.
fn write_file(entry: &mut Entry<impl Read>, path: &Path, mask: u32) -> Result<()> {
    let mut draft = tempfile::Builder::new().prefix(".aenv-").tempfile_in(folder_of(path)?)?;
    let file: &mut File = draft.as_file_mut();
    ensure!(io::copy(entry, file)? == entry.size(), "only a part of it arrived");
    let modified = entry.header().mtime().map(Duration::from_secs).ok();
    if let Some(time) = modified.and_then(|it| SystemTime::UNIX_EPOCH.checked_add(it)) {
        file.set_modified(time)?;
    }
    set_mode(draft.path(), entry.header().mode()? & mask)?;
    Ok(draft.into_temp_path().persist(path).map_err(io::Error::from)?)
}

fn write_link(entry: &Entry<impl Read>, path: &Path) -> Result<()> {
    #[cfg(unix)]
    use std::os::unix::fs::symlink;
    #[cfg(windows)]
    use std::os::windows::fs::symlink_file as symlink;

    let target = entry.link_name()?.context("the link has no target")?;
    let draft = tempfile::Builder::new().make_in(folder_of(path)?, |it| symlink(&target, it))?;
    Ok(draft.persist(path).map_err(io::Error::from)?)
}

fn folder_of(file: &Path) -> Result<&Path> {
    ensure!(!file.to_string_lossy().ends_with(is_separator), "there is no such folder");
    file.parent().context("it is a folder")
}

/// Sets only the permission bits, so that a guest cannot create set-user-id programs on this host.
#[cfg(unix)]
fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode & 0o777))
}

#[cfg(not(unix))]
fn set_mode(_: &Path, _: u32) -> io::Result<()> {
    Ok(())
}

/// A reader that fails once it has read the number of bytes in `remaining`.
struct LimitedReader<'a, R> {
    stream: R,
    remaining: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.remaining.get() == 0 {
            return Err(io::Error::other("its headers are too long"));
        }
        let mut limited = self.stream.by_ref().take(self.remaining.get());
        let len = limited.read(buffer)?;
        self.remaining.set(limited.limit());
        Ok(len)
    }
}

#[cfg(all(test, unix))]
mod tests {
    use tar::EntryType::{Directory, Link, Regular, Symlink};

    use super::*;

    /// Builds an archive. Each entry is a kind, a name, and either a link's target or a file's content.
    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for &(kind, name, text) in entries {
            let (link, content) =
                if kind == Symlink || kind == Link { (text, "") } else { ("", text) };
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(link).unwrap();
            header.set_entry_type(kind);
            header.set_mode(0o755);
            header.set_size(content.len() as u64);
            header.set_cksum();
            archive.append(&header, content.as_bytes()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    /// Unpacks `archive` beside a file named `kept`, and checks that nothing outside the target was changed.
    /// Returns the error message, which is empty on success.
    fn unpack_error(archive: &[u8]) -> String {
        let outside = tempfile::tempdir().unwrap();
        let kept = outside.path().join("kept");
        let target = outside.path().join("target");
        fs::write(&kept, "mine").unwrap();
        let outcome = unpack(archive, &target, 0o777, &ProgressBar::hidden());
        assert_eq!(fs::read_to_string(kept).unwrap(), "mine");
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 1 + usize::from(target.exists()));
        outcome.err().map(|error| format!("{error:#}")).unwrap_or_default()
    }

    #[test]
    fn nothing_is_written_outside_the_target() {
        let root = (Directory, "a/", "");
        let up = (Symlink, "a/up", "..");
        for (entries, expected) in [
            (&[root, (Regular, "a/../kept", "x")][..], "no place"),
            (&[root, (Directory, "a/..", "")], "no place"),
            (&[root, (Regular, "kept", "x")], "no place"),
            (&[root, up, (Regular, "a/up/kept", "x")], "no place"),
            (&[root, up, (Directory, "a/up", "")], "in the way"),
            (&[root, (Directory, "a/up", ""), up], "cannot write"),
            (&[(Symlink, "a", "."), (Regular, "a/kept", "x")], "no place"),
            (&[root, (Link, "a/b", "../kept")], "is not a file"),
        ] {
            let said = unpack_error(&archive(entries));
            assert!(said.contains(expected), "{entries:?}: {said}");
        }
        let over_a_link = [root, (Symlink, "a/b", "../kept"), (Regular, "a/b", "x")];
        assert_eq!(unpack_error(&archive(&over_a_link)), "");
    }

    #[test]
    fn a_short_file_and_an_endless_name_are_refused() {
        let long = "x".repeat(100_000);
        assert!(unpack_error(&archive(&[(Regular, "a", &long)])[..2000]).contains("only a part"));
        assert!(
            unpack_error(&archive(&[(EntryType::GNULongName, "a", &long)])).contains("too long")
        );
    }
}

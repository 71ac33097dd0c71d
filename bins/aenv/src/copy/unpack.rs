//! Unpacks an archive that a guest made, and so may hold anything.
//!
//! The first entry becomes the target, whatever it is called. Each later one must be a plain name
//! in a folder that is still open: one that came before it, and is a real folder here. Folders are
//! never replaced, and all else is replaced rather than opened. So no write passes through a link
//! or leaves the target. Memory grows only with depth.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf, is_separator};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use tar::{Archive, Entry, EntryType};

use crate::output::note;

/// The most that may come between two files' contents. The `tar` crate holds all of it in memory.
const MAX_HEADERS: u64 = 64 << 10;

/// A folder whose entries are still arriving.
struct Open {
    /// Its path in the archive.
    name: PathBuf,
    path: PathBuf,
    /// The mode to give it once it is full. One that was here already keeps its own.
    mode: Option<u32>,
}

pub(super) fn unpack(stream: impl Read, target: &Path, bar: &ProgressBar) -> Result<()> {
    let ration = Cell::new(MAX_HEADERS);
    let mut archive = Archive::new(Rationed { stream, ration: &ration });
    let (mut open, mut started) = (Vec::new(), false);
    for entry in archive.entries()? {
        let mut entry = entry.context("the sandbox sent a bad archive")?;
        let name = entry.path()?.into_owned();
        let path = if started { place(&mut open, &name)? } else { target.to_owned() };
        ration.set(entry.size());
        let failed = || format!("cannot write {path:?}");
        match entry.header().entry_type() {
            EntryType::Regular => write_file(&mut entry, &path).with_context(failed)?,
            EntryType::Symlink => write_link(&entry, &path).with_context(failed)?,
            EntryType::Directory => {
                let mode = entry.header().mode()?;
                let is_new = make_folder(&path).with_context(failed)?;
                open.push(Open { name, path, mode: is_new.then_some(mode) });
            }
            EntryType::Fifo | EntryType::Char | EntryType::Block if started => bar.suspend(|| {
                note(format_args!("left out {name:?}: not a file, a folder or a link"));
            }),
            _ => bail!("{name:?} is not a file, a folder or a link"),
        }
        ration.set(MAX_HEADERS);
        started = true;
    }
    ensure!(started, "the sandbox sent nothing to copy");
    open.into_iter().rev().try_for_each(close)?;
    // The sender's verdict comes after the archive's padding.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(())
}

/// Where the entry `name` goes. tar works depth first, so the folders that it has left are full.
fn place(open: &mut Vec<Open>, name: &Path) -> Result<PathBuf> {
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

/// Windows finds drives and streams in some names, and trims others.
fn is_plain(name: &str) -> bool {
    !cfg!(windows) || !(name.contains(':') || name.ends_with(['.', ' ']))
}

/// Tells whether it is new.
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

fn close(Open { path, mode, .. }: Open) -> Result<()> {
    let set = mode.map_or(Ok(()), |mode| set_mode(&path, mode));
    set.with_context(|| format!("cannot set the mode of {path:?}"))
}

/// The file appears whole or not at all.
fn write_file(entry: &mut Entry<impl Read>, path: &Path) -> Result<()> {
    let mut draft = tempfile::Builder::new().prefix(".aenv-").tempfile_in(folder_of(path)?)?;
    let file: &mut File = draft.as_file_mut();
    ensure!(io::copy(entry, file)? == entry.size(), "only a part of it arrived");
    let modified = entry.header().mtime().map(Duration::from_secs).ok();
    if let Some(time) = modified.and_then(|it| SystemTime::UNIX_EPOCH.checked_add(it)) {
        file.set_modified(time)?;
    }
    set_mode(draft.path(), entry.header().mode()?)?;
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

/// A guest does not get to make set-user-id programs here.
#[cfg(unix)]
fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode & 0o777))
}

#[cfg(not(unix))]
fn set_mode(_: &Path, _: u32) -> io::Result<()> {
    Ok(())
}

/// A stream that fails once it has given its ration.
struct Rationed<'a, R> {
    stream: R,
    ration: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.ration.get() == 0 {
            return Err(io::Error::other("its headers are too long"));
        }
        let mut rationed = self.stream.by_ref().take(self.ration.get());
        let len = rationed.read(buffer)?;
        self.ration.set(rationed.limit());
        Ok(len)
    }
}

#[cfg(all(test, unix))]
mod tests {
    use tar::EntryType::{Directory, Link, Regular, Symlink};

    use super::*;

    /// Each entry is a kind, a name, and a link's target or a file's content.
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

    /// Unpacks beside the file `kept`, which must come to no harm, and gives any complaint.
    fn complaint(archive: &[u8]) -> String {
        let outside = tempfile::tempdir().unwrap();
        let (kept, target) = (outside.path().join("kept"), outside.path().join("target"));
        fs::write(&kept, "mine").unwrap();
        let outcome = unpack(archive, &target, &ProgressBar::hidden());
        assert_eq!(fs::read_to_string(kept).unwrap(), "mine");
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 1 + usize::from(target.exists()));
        outcome.err().map(|error| format!("{error:#}")).unwrap_or_default()
    }

    #[test]
    fn nothing_is_written_outside_the_target() {
        let (root, up) = ((Directory, "a/", ""), (Symlink, "a/up", ".."));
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
            let said = complaint(&archive(entries));
            assert!(said.contains(expected), "{entries:?}: {said}");
        }
        let over_a_link = [root, (Symlink, "a/b", "../kept"), (Regular, "a/b", "x")];
        assert_eq!(complaint(&archive(&over_a_link)), "");
    }

    #[test]
    fn a_short_file_and_an_endless_name_are_refused() {
        let long = "x".repeat(100_000);
        assert!(complaint(&archive(&[(Regular, "a", &long)])[..2000]).contains("only a part"));
        assert!(complaint(&archive(&[(EntryType::GNULongName, "a", &long)])).contains("too long"));
    }
}

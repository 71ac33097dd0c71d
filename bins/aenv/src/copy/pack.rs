//! Makes an archive of a local file or folder. Links are stored, and never followed.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use tar::{Builder, Header};

use crate::output::note;

const BLOCK: u64 = 512;

/// Whether this kind of file is copied. Devices, pipes and sockets are not.
pub(crate) fn is_copied(it: &Metadata) -> bool {
    it.is_file() || it.is_dir() || it.is_symlink()
}

/// Returns the metadata of what is to be uploaded. Fails if that is missing, or of a kind that is not copied.
pub(super) fn check_source(path: &Path) -> Result<Metadata> {
    let source = fs::symlink_metadata(path).with_context(|| format!("cannot read {path:?}"))?;
    ensure!(is_copied(&source), "{path:?} is not a file, a folder or a link");
    Ok(source)
}

/// Estimates the size of an archive of `path`.
pub(super) fn size(path: &Path) -> u64 {
    let content = match fs::symlink_metadata(path) {
        Ok(it) if it.is_dir() => {
            fs::read_dir(path).into_iter().flatten().flatten().map(|it| size(&it.path())).sum()
        }
        Ok(it) if it.is_file() => it.len().next_multiple_of(BLOCK),
        _ => 0,
    };
    BLOCK + content
}

/// Writes an archive that stores `path` under `name`. If `name` is empty, only the folder's contents are
/// stored.
pub(super) fn pack(path: &Path, name: &Path, stream: impl Write, bar: &ProgressBar) -> Result<()> {
    let mut archive = Builder::new(stream);
    add_tree(&mut archive, path, name, bar)?;
    Ok(archive.finish()?)
}

fn add_tree(
    archive: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    bar: &ProgressBar,
) -> Result<()> {
    let failed = || format!("cannot upload {path:?}");
    let metadata = fs::symlink_metadata(path).with_context(failed)?;
    if !is_copied(&metadata) {
        bar.suspend(|| note(format_args!("left out {path:?}: not a file, a folder or a link")));
    } else if !name.as_os_str().is_empty() {
        add(archive, path, name, &metadata, 0o777).with_context(failed)?;
    }
    if metadata.is_dir() {
        for child in fs::read_dir(path).with_context(failed)? {
            let child = child.with_context(failed)?;
            add_tree(archive, &child.path(), &name.join(child.file_name()), bar)?;
        }
    }
    Ok(())
}

/// Adds one file, folder or link to the archive. Only the mode bits that are in `mask` are kept.
pub(crate) fn add(
    archive: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    it: &Metadata,
    mask: u32,
) -> Result<()> {
    let mut header = Header::new_gnu();
    header.set_metadata(it);
    header.set_mode(header.mode()? & mask);
    if it.is_file() {
        // The header already states the file's length, so exactly that many bytes must follow, even if the file
        // changes.
        let mut content = File::open(path)?.take(it.len());
        archive.append_data(&mut header, name, &mut content)?;
        ensure!(content.limit() == 0, "it shrank while it was read");
        return Ok(());
    }
    if it.is_symlink() {
        let target = fs::read_link(path)?;
        // Set the target literally if it fits in the header, because `append_link` would normalise it.
        if header.set_link_name_literal(target.as_os_str().as_encoded_bytes()).is_err() {
            return Ok(archive.append_link(&mut header, name, target)?);
        }
    }
    Ok(archive.append_data(&mut header, name, io::empty())?)
}

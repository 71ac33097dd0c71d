//! Packs the part of a build context that a Dockerfile can use. The same files, with the same modes, owners and
//! modification times, always give the same archive.

use std::fs::{self, File};
use std::io::{BufWriter, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dockerfile::{Ignore, Pattern};

use crate::copy::pack;

/// Returns the archive as a temporary file, positioned at its start.
pub(super) fn pack(folder: &Path, ignore: &Ignore, needed: &[Pattern]) -> Result<File> {
    let mut names = Vec::new();
    list(folder, Path::new(""), ignore, needed, &mut names)?;
    // If a source of a COPY or ADD is a symlink, pack the whole context, because the link may point anywhere in
    // the context.
    if names.iter().any(|name| {
        folder.join(name).is_symlink() && needed.iter().any(|it| it.matches(&text(name)))
    }) {
        names.clear();
        list(folder, Path::new(""), ignore, &[Pattern::new("")], &mut names)?;
    }
    let mut archive = tar::Builder::new(BufWriter::new(
        tempfile::tempfile().context("cannot make a temporary file")?,
    ));
    for name in names {
        let path = folder.join(&name);
        let added = fs::symlink_metadata(&path)
            .map_err(Into::into)
            .and_then(|it| pack::add(&mut archive, &path, &name, &it, 0o7777));
        added.with_context(|| format!("cannot read {}", path.display()))?;
    }
    let mut file = archive.into_inner()?.into_inner()?;
    file.rewind()?;
    Ok(file)
}

fn list(
    root: &Path,
    folder: &Path,
    ignore: &Ignore,
    needed: &[Pattern],
    names: &mut Vec<PathBuf>,
) -> Result<()> {
    let path = root.join(folder);
    let entries = fs::read_dir(&path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut entries = entries.with_context(|| format!("cannot read {}", path.display()))?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let name = folder.join(entry.file_name());
        let it = entry.metadata()?;
        let text = text(&name);
        let before = names.len();
        let is_ignored = ignore.ignores(&text);
        if it.is_dir()
            && needed.iter().any(|it| it.reaches_into(&text))
            && (!is_ignored || ignore.has_exception_in(&text))
        {
            list(root, &name, ignore, needed, names)?;
        }
        if names.len() > before
            || (pack::is_copied(&it) && !is_ignored && needed.iter().any(|it| it.covers(&text)))
        {
            names.insert(before, name);
        }
    }
    Ok(())
}

fn text(name: &Path) -> String {
    Vec::from_iter(name.iter().map(|part| part.to_string_lossy())).join("/")
}

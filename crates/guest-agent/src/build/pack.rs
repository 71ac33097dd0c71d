//! Packs the files that a build's `COPY --from` step copies out of this guest.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use super::place::attribute_names;
use crate::error::{Code, Context, Result, invalid};

/// Returns the paths that match `patterns`. Relative patterns start at `/`. Fails with `NotFound` if nothing
/// matches, or if a pattern without wildcards names a missing file.
pub(super) fn find(patterns: &[String]) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for pattern in patterns {
        let path = Path::new("/").join(pattern);
        if path.exists() {
            found.push(path);
        } else if pattern.contains(['*', '?', '[']) {
            found.extend(glob::glob(&path.to_string_lossy()).map_err(invalid)?.flatten());
        } else {
            return Err(Code::NotFound.because(format!("{pattern:?} is not in that stage")));
        }
    }
    if found.is_empty() {
        Err(Code::NotFound.because(format!("nothing in that stage matches {patterns:?}")))
    } else {
        Ok(found)
    }
}

/// Writes `sources` as a tar archive. For a folder, its contents are packed and not the folder itself. A
/// source that is a symbolic link is followed.
pub(super) fn pack(sources: &[PathBuf], output: impl Write) -> Result<()> {
    let root = fs::metadata("/").doing("find the root")?;
    let mut packer =
        Packer { archive: Builder::new(output), linked: HashMap::new(), device: root.dev() };
    if sources.len() > 1 || sources.iter().any(|source| source.is_dir()) {
        packer.add(Path::new("/"), Path::new("."), &root).doing("start the archive")?;
    }
    for source in sources {
        let packed = match fs::canonicalize(source) {
            Ok(real) if real.is_dir() => packer.add_within(&real, Path::new("")),
            real => {
                let name = Path::new(source.file_name().unwrap_or_default());
                packer.add_tree(real.as_deref().unwrap_or(source), name)
            }
        };
        packed.at("pack", source)?;
    }
    packer.archive.finish().doing("end the archive")
}

struct Packer<W: Write> {
    archive: Builder<W>,
    /// For each inode with several hard links, the name under which it was first packed.
    linked: HashMap<u64, PathBuf>,
    /// The device number of the root disk. Files on other mounts are not part of the build stage, and are
    /// skipped.
    device: u64,
}

impl<W: Write> Packer<W> {
    fn add_within(&mut self, folder: &Path, name: &Path) -> io::Result<()> {
        fs::read_dir(folder)?.try_for_each(|entry| {
            let entry = entry?;
            self.add_tree(&entry.path(), &name.join(entry.file_name()))
        })
    }

    fn add_tree(&mut self, path: &Path, name: &Path) -> io::Result<()> {
        let it = fs::symlink_metadata(path)?;
        if it.dev() != self.device || it.file_type().is_socket() {
            return Ok(());
        }
        self.add(path, name, &it)?;
        if it.is_dir() { self.add_within(path, name) } else { Ok(()) }
    }

    fn add(&mut self, path: &Path, name: &Path, it: &Metadata) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_metadata(it);
        header.set_device_major(rustix::fs::major(it.rdev()))?;
        header.set_device_minor(rustix::fs::minor(it.rdev()))?;
        let mut records = attributes(path)?;
        let first = (it.is_file() && it.nlink() > 1)
            .then(|| self.linked.entry(it.ino()).or_insert_with(|| name.into()));
        let link = match first.filter(|first| *first != name) {
            Some(first) => {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                Some(first.clone())
            }
            None => it.is_symlink().then(|| fs::read_link(path)).transpose()?,
        };
        // Store the link target in a PAX record, because the `tar` crate would normalise its spelling.
        records.extend(
            link.map(|link| ("linkpath".into(), link.into_os_string().into_encoded_bytes())),
        );
        self.archive
            .append_pax_extensions(records.iter().map(|(key, value)| (&**key, &**value)))?;
        if header.entry_type().is_file() {
            self.archive.append_data(&mut header, name, File::open(path)?.take(it.len()))
        } else {
            self.archive.append_data(&mut header, name, io::empty())
        }
    }
}

fn attributes(path: &Path) -> io::Result<Vec<(String, Vec<u8>)>> {
    let record = |name: Vec<u8>| {
        let mut value = vec![0; rustix::fs::lgetxattr_query(path, &name[..])?];
        rustix::fs::lgetxattr(path, &name[..], &mut value[..])?;
        Ok((format!("SCHILY.xattr.{}", String::from_utf8_lossy(&name)), value))
    };
    attribute_names(path)?.into_iter().map(record).collect()
}

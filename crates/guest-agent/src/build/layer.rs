//! Applies an OCI layer to this thread's root directory.
//!
//! A whiteout (a `.wh.` entry, which marks a deletion) hides only files from lower layers. It never hides a
//! file of its own layer, whether that file comes before or after it in the archive.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::archive::Archive;
use super::place::{Placer, make_folders, remove};
use crate::error::{Context, Result, invalid};

const WHITEOUT: &[u8] = b".wh.";
/// The name that follows [`WHITEOUT`] in an opaque whiteout, which hides all the contents of its folder.
const OPAQUE: &[u8] = b".wh..opq";

pub(super) fn apply(input: impl Read) -> Result<()> {
    let root = Path::new("/");
    let mut archive = Archive::new(input);
    let mut placer = Placer::new(root.into());
    // The paths that whiteouts must not remove: those that this layer has created, and all their parent
    // folders. `lost+found` is included because e2fsck expects it.
    let mut own = HashSet::from([root.join("lost+found")]);
    let mut last_folder = PathBuf::new();
    while let Some(member) = archive.next().doing("read the layer")? {
        let path = root.join(&member.path);
        let folder = path.parent().unwrap_or(root);
        let name = path.file_name().unwrap_or_default();
        match name.as_bytes().strip_prefix(WHITEOUT) {
            Some(OPAQUE) => hide_within(folder, &own).at("empty", folder)?,
            Some(b"" | b"." | b"..") => return Err(invalid(format!("{path:?} hides no file"))),
            Some(name) => {
                let hidden = folder.join(OsStr::from_bytes(name));
                hide(&hidden, &own).at("remove", &hidden)?;
                continue;
            }
            None if folder.iter().any(|part| part.as_bytes().starts_with(WHITEOUT)) => continue,
            None if path == root && !member.kind.is_dir() => {
                return Err(invalid("the layer's root is not a folder"));
            }
            None => {
                if folder != last_folder {
                    make_folders(folder, None).at("make", folder)?;
                    folder.clone_into(&mut last_folder);
                }
                placer.place(&path, &member, archive.content()).at("unpack", &path)?;
            }
        }
        let _ = path.ancestors().find(|it| !own.insert(it.to_path_buf()));
    }
    placer.finish();
    Ok(())
}

fn hide(path: &Path, own: &HashSet<PathBuf>) -> io::Result<()> {
    if !own.contains(path) {
        return remove(path);
    }
    if path.is_symlink() { Ok(()) } else { hide_within(path, own) }
}

fn hide_within(folder: &Path, own: &HashSet<PathBuf>) -> io::Result<()> {
    match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(())
        }
        entries => entries?.try_for_each(|entry| hide(&entry?.path(), own)),
    }
}

//! The root disk of the `base` template: a small Debian in a large, sparse ext4 image.

use std::fs::File;
use std::path::Path;

use crate::error::{Error, IoContext};
use crate::store::{BuildDirs, Part, Store};
use crate::{recipe, tool};

const KIND: &str = "base";
pub(crate) const IMAGE: &str = "root.ext4";
const SIZE: u64 = 16 << 30;

/// The image starts as one hole and reads as zeros, so neither mke2fs nor any guest has to zero the journal
/// or the inode tables. There are no backup superblocks and no blocks reserved for resizing, so the unused
/// part of the image stays a hole.
const MKE2FS_OPTIONS: &str = "-q -t ext4 -b 4096 -m 0 -O has_journal,^resize_inode,sparse_super2 \
                              -E assume_storage_prezeroed=1,num_backup_sb=0,root_owner=0:0";

pub(crate) fn ensure(store: &Store, progress: &mut dyn FnMut(&str)) -> Result<Part, Error> {
    match Part::find(store.root(), KIND, &key(), IMAGE)? {
        Some(part) => Ok(part),
        None => make(store, progress),
    }
}

pub(crate) fn make(store: &Store, progress: &mut dyn FnMut(&str)) -> Result<Part, Error> {
    tool::MKE2FS.command()?;
    store.add(KIND, &key(), |BuildDirs { out, scratch }| {
        progress("Installing Debian for the base root, which takes a minute or so");
        tool::bootstrap(scratch, bootstrap_options())?;

        progress("Writing the base root's filesystem");
        make_filesystem(&out.join(IMAGE), SIZE, Some(&scratch.join("tree")))
    })
}

/// Creates `image` as a sparse file with an ext4 filesystem of `size` bytes. The filesystem holds a copy of
/// `tree` if that is given, and is empty otherwise.
pub fn make_filesystem(image: &Path, size: u64, tree: Option<&Path>) -> Result<(), Error> {
    File::create(image).and_then(|file| file.set_len(size)).cannot("create", image)?;
    let mut mke2fs = tool::MKE2FS.command()?;
    mke2fs
        .args(MKE2FS_OPTIONS.split(' '))
        .args(tree.iter().flat_map(|tree| ["-d".as_ref(), *tree]));
    tool::MKE2FS.run(mke2fs.arg(image)).map(drop)
}

fn bootstrap_options() -> Vec<String> {
    let mut options =
        vec!["--variant=minbase".into(), format!("--customize-hook={}", recipe::BASE_CUSTOMIZE)];
    options.extend(recipe::entries(recipe::BASE_PACKAGES).map(|name| format!("--include={name}")));
    options.extend(recipe::entries(recipe::BASE_DPKG).map(|line| format!("--dpkgopt={line}")));
    options
}

fn key() -> String {
    let fixed = [recipe::SUITE.into(), MKE2FS_OPTIONS.into(), SIZE.to_string()];
    recipe::key(bootstrap_options().into_iter().chain(fixed))
}

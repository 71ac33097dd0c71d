//! What a storage process saves so that the next one can take over its exports.
//!
//! It is kept in a tmpfs that is mounted nowhere. So it never waits for a disk, no other process can read the
//! credentials in it, and it goes when the [holder](crate::holder) does.
//!
//! ```text
//! id                      a random name for this set of exports
//! remote                  where committed files are read from
//! requests/               the FUSE requests that have not been answered
//! exports/<name>/export   what is exported under this name
//! exports/<name>/journal  a disk's unsealed changes
//! exports/<name>/fault    the last I/O error that its guest was given
//! exports/<name>/lost     exists if a write or a discard has failed
//! ```
//!
//! A later release reads what an earlier one saved, so fields are only ever added.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::protocol::{Image, Remote};

/// A disk, a memory file, or a snapshot's memory.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedExport {
    /// For a disk, this includes the layers that it has sealed itself.
    pub(crate) image: Image,
    /// The folder of a disk's own layers. A memory file has none.
    pub(crate) scratch: Option<PathBuf>,
    /// A disk's block device, unless the disk is a FUSE file.
    pub(crate) device: Option<PathBuf>,
    /// The names of a snapshot's [memory files](crate::memories). A disk or a file has none.
    #[serde(default)]
    pub(crate) files: Vec<String>,
}

impl SavedExport {
    pub(crate) fn of(image: &Image) -> Self {
        Self { image: image.clone(), scratch: None, device: None, files: Vec::new() }
    }
}

/// One file of the saved state. Without a path, as in a storage process that has no holder, nothing is saved.
#[derive(Clone, Default)]
pub(crate) struct SavedFile(Option<PathBuf>);

impl SavedFile {
    pub(crate) fn path(&self) -> Option<&Path> {
        self.0.as_deref()
    }

    /// Replaces the file's content in a single step.
    pub(crate) fn save(&self, value: &impl Serialize) -> io::Result<()> {
        let Some(path) = &self.0 else { return Ok(()) };
        let new_path = path.with_added_extension(format!("{:?}", std::thread::current().id()));
        fs::write(&new_path, serde_json::to_vec(value)?)?;
        fs::rename(new_path, path)
    }

    pub(crate) fn load<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&fs::read(self.0.as_ref()?).ok()?).ok()
    }
}

/// The saved files of one export.
#[derive(Clone, Default)]
pub(crate) struct ExportFiles {
    pub(crate) export: SavedFile,
    pub(crate) journal: SavedFile,
    pub(crate) fault: SavedFile,
    pub(crate) lost: SavedFile,
}

#[derive(Default)]
pub(crate) struct SavedState(Option<OwnedFd>);

impl SavedState {
    pub(crate) fn new_filesystem() -> io::Result<OwnedFd> {
        let tmpfs = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&tmpfs, "huge", "never")?;
        mount::fsconfig_set_string(&tmpfs, "mode", "0700")?;
        mount::fsconfig_create(&tmpfs)?;
        Ok(mount::fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
    }

    pub(crate) fn on(filesystem: OwnedFd) -> io::Result<Self> {
        let state = Self(Some(filesystem));
        if state.id().is_none() {
            state.file("id").save(&overlaybd_lite::LayerId::random().to_string())?;
        }
        Ok(state)
    }

    fn file(&self, name: &str) -> SavedFile {
        SavedFile(
            self.0.as_ref().map(|root| format!("/proc/self/fd/{}/{name}", root.as_raw_fd()).into()),
        )
    }

    pub(crate) fn id(&self) -> Option<String> {
        self.file("id").load()
    }

    pub(crate) fn requests(&self) -> SavedFile {
        self.file("requests")
    }

    pub(crate) fn remote(&self) -> Option<Remote> {
        self.file("remote").load()
    }

    pub(crate) fn save_remote(&self, remote: &Remote) -> io::Result<()> {
        self.file("remote").save(remote)
    }

    /// Returns the files of an export, and makes their folder.
    pub(crate) fn files_of(&self, name: &str) -> io::Result<ExportFiles> {
        self.file(&format!("exports/{name}")).path().map_or(Ok(()), fs::create_dir_all)?;
        let [export, journal, fault, lost] = ["export", "journal", "fault", "lost"]
            .map(|file| self.file(&format!("exports/{name}/{file}")));
        Ok(ExportFiles { export, journal, fault, lost })
    }

    pub(crate) fn names(&self) -> Vec<String> {
        let entries = self.file("exports").path().and_then(|folder| fs::read_dir(folder).ok());
        entries
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect()
    }

    pub(crate) fn forget(&self, name: &str) {
        // The file that makes the export exist goes first.
        let _ = self.file(&format!("exports/{name}/export")).path().map(fs::remove_file);
        let _ = self.file(&format!("exports/{name}")).path().map(fs::remove_dir_all);
    }
}

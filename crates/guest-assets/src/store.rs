//! The assets folder: parts that never change, and one file that says which of them are in use.
//!
//! ```text
//! current                  the names of the selected kernel, initramfs and base root
//! <kind>-<key>-<serial>/   a part; the key stands for its inputs, the serial for the time it was made
//! .staging/                work in progress
//! ```
//!
//! A part gets its final name, and `current` gets its new content, by a rename after a sync. So readers need
//! no lock and never see anything half written. Writers hold a lock on the folder itself.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{self, Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::error::{Error, IoContext};
use crate::recipe;

const CURRENT: &str = "current";
const STAGING: &str = ".staging";

/// How many unselected parts of each kind are kept, because servers that were started with them may still be
/// running.
const SPARES: usize = 2;

/// A finished part: a folder that holds one asset, such as a kernel, and never changes.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Part {
    root: PathBuf,
    name: String,
}

impl Part {
    /// The parts in `root` whose names start with `prefix`, the newest first.
    pub(crate) fn list(root: &Path, prefix: &str) -> Result<Vec<Self>, Error> {
        let root = path::absolute(root).cannot("find", root)?;
        let entries = match fs::read_dir(&root) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.cannot("list", &root)?,
        };
        let mut parts: Vec<_> = entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .filter(|name| name.starts_with(prefix))
            .map(|name| Self { root: root.clone(), name })
            .filter(|part| part.serial().is_some())
            .collect();
        parts.sort_by_key(|part| std::cmp::Reverse(part.serial()));
        Ok(parts)
    }

    /// Returns the newest part of this `kind` that was made from inputs with the digest `key`, and still has
    /// `file`.
    pub(crate) fn find(
        root: &Path,
        kind: &str,
        key: &str,
        file: &str,
    ) -> Result<Option<Self>, Error> {
        let parts = Self::list(root, &format!("{kind}-{key}-"))?;
        Ok(parts.into_iter().find(|part| part.dir().join(file).is_file()))
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn dir(&self) -> PathBuf {
        self.root.join(&self.name)
    }

    /// Returns the path of this part's file `name`. If there is no such file, it fails with an error that calls
    /// the asset `part`.
    pub(crate) fn file(&self, part: &'static str, name: &str) -> Result<PathBuf, Error> {
        let path = self.dir().join(name);
        if path.is_file() { Ok(path) } else { Err(Error::Missing { part, path }) }
    }

    fn kind(&self) -> &str {
        self.name.split_once('-').map_or(&self.name, |(kind, _)| kind)
    }

    fn serial(&self) -> Option<u128> {
        let [_kind, _key, serial] = self.name.split('-').collect::<Vec<_>>()[..] else {
            return None;
        };
        if serial.len() >= 16 { u128::from_str_radix(serial, 16).ok() } else { None }
    }
}

/// The parts that are in use.
#[derive(Debug, PartialEq)]
pub(crate) struct Selection {
    pub(crate) kernel: Part,
    pub(crate) initramfs: Part,
    pub(crate) base_root: Part,
}

impl Selection {
    /// Reads the `current` file. Returns `None` if it is missing or damaged, since a build repairs both.
    pub(crate) fn read(root: &Path) -> Result<Option<Self>, Error> {
        let root = path::absolute(root).cannot("find", root)?;
        let path = root.join(CURRENT);
        let text = match fs::read_to_string(&path) {
            Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::InvalidData) => {
                return Ok(None);
            }
            text => text.cannot("read", &path)?,
        };
        let parts: Vec<_> =
            text.lines().map(|name| Part { root: root.clone(), name: name.into() }).collect();
        let parts = <[Part; 3]>::try_from(parts).ok();
        Ok(parts.map(|[kernel, initramfs, base_root]| Self { kernel, initramfs, base_root }))
    }

    pub(crate) fn required(root: &Path) -> Result<Self, Error> {
        Self::read(root)?.ok_or(Error::Missing { part: "set of guest assets", path: root.into() })
    }

    /// Returns the paths of the selected parts, and of the `current` file that names them.
    pub(crate) fn entries(&self) -> Vec<PathBuf> {
        self.parts().map(Part::dir).into_iter().chain([self.kernel.root.join(CURRENT)]).collect()
    }

    pub(crate) fn fingerprint(&self) -> String {
        recipe::key(self.parts().map(Part::name))
    }

    fn parts(&self) -> [&Part; 3] {
        [&self.kernel, &self.initramfs, &self.base_root]
    }
}

/// Where a part is put together.
pub(crate) struct BuildDirs {
    /// The folder that becomes the part.
    pub(crate) out: PathBuf,
    /// A folder for temporary files, which is removed afterwards.
    pub(crate) scratch: PathBuf,
}

/// The assets folder, locked for writing.
pub(crate) struct Store {
    root: PathBuf,
    lock: File,
}

impl Store {
    pub(crate) fn lock(root: &Path, progress: &mut dyn FnMut(&str)) -> Result<Self, Error> {
        let root = path::absolute(root).cannot("find", root)?;
        if !root.is_dir() {
            fs::create_dir_all(&root).cannot("create", &root)?;
            publish(&root).cannot("create", &root)?;
        }
        let lock = File::open(&root).cannot("open", &root)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                progress("Waiting for another build of the assets");
                lock.lock().cannot("lock", &root)?;
            }
            Err(TryLockError::Error(error)) => return Err(error).cannot("lock", &root),
        }
        Ok(Self { root, lock })
    }

    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    /// Adds a part whose files `fill` creates. If `fill` fails, nothing is added.
    pub(crate) fn add(
        &self,
        kind: &str,
        key: &str,
        fill: impl FnOnce(&BuildDirs) -> Result<(), Error>,
    ) -> Result<Part, Error> {
        let staging = self.staging()?;
        let dirs =
            BuildDirs { out: staging.path().join("out"), scratch: staging.path().join("scratch") };
        for dir in [&dirs.out, &dirs.scratch] {
            fs::create_dir(dir).cannot("create", dir)?;
        }
        fill(&dirs)?;
        let serial = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let part = Part { root: self.root.clone(), name: format!("{kind}-{key}-{serial:016x}") };
        self.install(&dirs.out, &part.dir())?;
        Ok(part)
    }

    /// Makes `selection` the current one, and removes all but the newest [`SPARES`] unselected parts of each
    /// kind that it uses. Does nothing if `selection` is already current.
    pub(crate) fn select(&self, selection: &Selection) -> Result<(), Error> {
        if Selection::read(&self.root)?.as_ref() == Some(selection) {
            return Ok(());
        }
        let staging = self.staging()?;
        let draft = staging.path().join(CURRENT);
        let text = selection.parts().map(|part| format!("{}\n", part.name)).concat();
        fs::write(&draft, text).cannot("write", &draft)?;
        self.install(&draft, &self.root.join(CURRENT))?;

        for selected in selection.parts() {
            let same_kind = Part::list(&self.root, &format!("{}-", selected.kind()))?;
            for old in same_kind.iter().filter(|part| *part != selected).skip(SPARES) {
                // Move the part into the staging folder, which is deleted afterwards. That way an
                // interruption cannot leave a half-removed part under its name.
                fs::rename(old.dir(), staging.path().join(&old.name))
                    .cannot("remove", &old.dir())?;
            }
        }
        Ok(())
    }

    /// An empty private folder, removed when dropped.
    fn staging(&self) -> Result<tempfile::TempDir, Error> {
        let parent = self.root.join(STAGING);
        // The lock is held, so anything in the folder is left from an interrupted run. Whatever cannot be
        // removed now is tried again next time.
        let _ = fs::remove_dir_all(&parent);
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&parent)
            .cannot("write in", &self.root)?;
        tempfile::tempdir_in(&parent).cannot("write in", &parent)
    }

    fn install(&self, from: &Path, to: &Path) -> Result<(), Error> {
        publish(from).and_then(|()| fs::rename(from, to)).cannot("install", to)?;
        self.lock.sync_all().cannot("sync", &self.root)
    }
}

/// Makes a tree readable by everybody, whatever the umask, and durable.
fn publish(path: &Path) -> io::Result<()> {
    let metadata = fs::symlink_metadata(path)?;
    if metadata.is_symlink() {
        return Ok(());
    }
    if metadata.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| publish(&entry?.path()))?;
    }
    let executable = metadata.permissions().mode() & 0o100 != 0;
    fs::set_permissions(path, Permissions::from_mode(if executable { 0o755 } else { 0o644 }))?;
    File::open(path)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(store: &Store, kind: &str, key: &str) -> Part {
        let fill =
            |dirs: &BuildDirs| fs::write(dirs.out.join("file"), key).cannot("write", &dirs.out);
        store.add(kind, key, fill).unwrap()
    }

    #[test]
    fn a_part_that_fails_half_way_is_not_kept() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::lock(dir.path(), &mut |_| ()).unwrap();
        let result = store.add("base", "1", |dirs| {
            fs::write(dirs.out.join("file"), "half").unwrap();
            Err(Error::NeedsRoot)
        });
        assert!(matches!(result, Err(Error::NeedsRoot)));
        assert_eq!(Part::find(dir.path(), "base", "1", "file").unwrap(), None);
        assert_eq!(fs::read_dir(dir.path().join(STAGING)).unwrap().count(), 0);
    }

    #[test]
    fn a_part_is_found_by_its_key_and_the_newest_wins() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::lock(dir.path(), &mut |_| ()).unwrap();
        let [_, newest, _] = ["1", "1", "2"].map(|key| add(&store, "base", key));
        assert_eq!(Part::find(dir.path(), "base", "1", "file").unwrap(), Some(newest));
        assert_eq!(Part::find(dir.path(), "base", "3", "file").unwrap(), None);
    }

    #[test]
    fn selecting_keeps_the_selected_parts_and_a_few_spares() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::lock(dir.path(), &mut |_| ()).unwrap();
        let foreign = dir.path().join("initramfs-of-1");
        fs::create_dir(&foreign).unwrap();
        let made = ["1", "2", "3", "4", "5"].map(|key| add(&store, "initramfs", key));
        let kernel = add(&store, "kernel", "1");
        let base_root = add(&store, "base", "1");
        let selection = Selection { kernel, initramfs: made[0].clone(), base_root };
        store.select(&selection).unwrap();

        assert_eq!(Selection::read(dir.path()).unwrap(), Some(selection));
        assert_eq!(made.map(|part| part.dir().exists()), [true, false, false, true, true]);
        assert!(foreign.exists());
    }

    #[test]
    fn a_second_writer_waits_for_the_first() {
        let dir = tempfile::tempdir().unwrap();
        let mut first = Some(Store::lock(dir.path(), &mut |_| ()).unwrap());
        Store::lock(dir.path(), &mut |_waiting| first = None).unwrap();
        assert!(first.is_none());
    }
}

//! A node's local folder of snapshot files, and the commits and links between that folder and the repository.
//!
//! A file is in the folder in one of two forms, and briefly in both:
//!
//! - as itself, until it is committed;
//! - as a pointer, `<name>.blob`, which names its blob, the copy in the repository. The node
//!   [holds](crate::holds) that blob against garbage collection for as long as the pointer exists.
//!
//! The pointer is written before the file is removed. So a reader that looks for the file first, and then for
//! the pointer, always finds one of them.

mod pointer;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use uuid::Uuid;

pub use self::pointer::FileLocation;
use self::pointer::{POINTER, Pointer, ignore, read_pointer, write_pointer};
use crate::error::{Error, Result, blocking, cannot};
use crate::holds::{hold_path, parse_hold};
use crate::layout::HOLDS;
use crate::objects::encode_as;
use crate::repository::{name_path, sandbox_path, step_path};
use crate::{Blob, Committed, Manifest, Named, Paused, Repository, Step, Tag};

const UPLOADS_AT_ONCE: usize = 4;

/// A node's local folder of snapshot files. The caller must not remove a file while the caller itself, or any
/// method of this type, is using it.
pub struct Staging {
    dir: PathBuf,
    node: String,
    /// A lock for each file that is being committed, so that concurrent commits that share a file upload it
    /// once.
    uploads: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    /// The tokens (random ids) of the holds whose pointers may not be written yet. Those holds must not be released.
    pending: Mutex<HashMap<Uuid, Weak<Uuid>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("not poisoned")
}

impl Staging {
    /// Uses `dir` as the staging folder of the node with the id `node`. No other node may ever have that id.
    pub fn new(dir: PathBuf, node: String) -> Self {
        Self { dir, node, uploads: Mutex::default(), pending: Mutex::default() }
    }

    /// The folder, into which the caller puts new files.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The names of everything in the folder. A pointer is listed under the name of the file that it stands for.
    pub fn files(&self) -> Result<HashSet<String>> {
        let name = |entry: io::Result<fs::DirEntry>| {
            let name = entry?.file_name().to_string_lossy().into_owned();
            Ok(name.strip_suffix(POINTER).map_or(name.clone(), str::to_owned))
        };
        fs::read_dir(&self.dir)
            .and_then(|entries| entries.map(name).collect())
            .map_err(cannot("list", &self.dir))
    }

    /// Whether `file` is in the folder, as itself or as a pointer to the repository.
    pub fn has(&self, file: &str) -> bool {
        self.dir.join(file).exists() || self.is_committed(file)
    }

    /// Whether the folder has a pointer for `file`, which means that the file is in the repository.
    pub fn is_committed(&self, file: &str) -> bool {
        self.dir.join(format!("{file}{POINTER}")).exists()
    }

    /// The size of `file` in bytes.
    pub fn size(&self, file: &str) -> Result<u64> {
        match FileLocation::of(&self.dir, file)? {
            FileLocation::Committed(blob) => Ok(blob.size()),
            FileLocation::Staged(opened) => {
                opened.metadata().map(|it| it.len()).map_err(cannot("read", &self.dir.join(file)))
            }
        }
    }

    /// Removes the local copy of `file` if the file is committed. Its pointer stays.
    pub fn unstage(&self, file: &str) -> Result<()> {
        let path = self.dir.join(file);
        if self.is_committed(file) {
            ignore(ErrorKind::NotFound, fs::remove_file(&path)).map_err(cannot("remove", &path))
        } else {
            Ok(())
        }
    }

    /// Removes `file` and its pointer from the folder. Its copy in the repository stays protected from garbage
    /// collection until the next [`release`](Self::release).
    pub fn remove(&self, file: &str) -> Result<()> {
        [file.to_owned(), format!("{file}{POINTER}")].iter().try_for_each(|name| {
            let path = self.dir.join(name);
            ignore(ErrorKind::NotFound, fs::remove_file(&path)).map_err(cannot("remove", &path))
        })
    }

    /// Commits a snapshot under the name in `tag`, replacing any snapshot that had that name. Returns the tag, with
    /// `created_at` set to the time of the commit.
    pub async fn commit(
        &self,
        repository: &Repository,
        manifest: &Manifest,
        tag: Tag,
    ) -> Result<Tag> {
        let snapshot = self.commit_files(repository, manifest).await?;
        let named = Named { tag: Tag { created_at: Timestamp::now(), ..tag }, snapshot };
        let document = encode_as(manifest.format_version(), &named);
        repository.objects.put(&name_path(&named.tag.name), document).await?;
        Ok(named.tag)
    }

    /// Commits a snapshot as the build step `key`. Garbage collection keeps the step for as long as the
    /// [build](crate::Built) of any name lists it.
    pub async fn commit_step(
        &self,
        repository: &Repository,
        manifest: &Manifest,
        key: &str,
    ) -> Result<()> {
        let step =
            Step { key: key.to_owned(), snapshot: self.commit_files(repository, manifest).await? };
        repository.objects.put(&step_path(key), encode_as(manifest.format_version(), &step)).await
    }

    /// Commits a paused sandbox's snapshot, and its `record` as version `epoch`. Fails with [`Error::Superseded`] if
    /// that version has already been written with other content.
    pub async fn commit_paused(
        &self,
        repository: &Repository,
        manifest: &Manifest,
        sandbox: &str,
        epoch: u64,
        record: serde_json::Value,
    ) -> Result<()> {
        let snapshot = self.commit_files(repository, manifest).await?;
        let path = sandbox_path(sandbox, epoch);
        let paused =
            Paused { sandbox: sandbox.into(), node: self.node.clone(), epoch, record, snapshot };
        let document = encode_as(manifest.format_version(), &paused);
        let created = repository.objects.create(&path, document).await?;
        created.then_some(()).ok_or_else(|| Error::Superseded(path.into()))
    }

    /// Adds a pointer for each file of a snapshot that was just [looked up](Repository::resolve). Returns
    /// `false` if the name has changed since the lookup, because the files may then have been deleted.
    pub async fn link(&self, repository: &Repository, named: &Named) -> Result<bool> {
        let is_unchanged = async {
            let now = repository.resolve(&named.tag.name).await?;
            Ok(now.is_some_and(|now| now.snapshot.files == named.snapshot.files))
        };
        self.link_if(repository, &named.snapshot, is_unchanged).await
    }

    /// Like [`link`](Self::link), for any other snapshot, such as a [step](Repository::step)'s. Returns
    /// `false` if one of its files has been deleted from the repository.
    pub async fn link_files(&self, repository: &Repository, snapshot: &Committed) -> Result<bool> {
        let paths = Vec::from_iter(snapshot.files.values().map(Blob::path));
        let is_whole = async {
            let sizes =
                try_join_all(paths.iter().map(|path| repository.objects.size(path))).await?;
            Ok(sizes.iter().all(Option::is_some))
        };
        self.link_if(repository, snapshot, is_whole).await
    }

    /// Protects the snapshot's files that are not here yet with holds, and writes their pointers if `is_there` then
    /// returns true. Returns whether all the files are now here. If none was lacking, `is_there` is not awaited.
    async fn link_if(
        &self,
        repository: &Repository,
        snapshot: &Committed,
        is_there: impl Future<Output = Result<bool>>,
    ) -> Result<bool> {
        let mut lacking = snapshot.files.clone();
        lacking.retain(|file, _| !self.has(file));
        if lacking.is_empty() {
            return Ok(true);
        }
        let token = self.new_token();
        repository.hold(&self.node, &Vec::from_iter(lacking.values().copied()), *token).await?;
        if !is_there.await? {
            return Ok(false);
        }
        let writes = lacking.into_iter().map(|(file, blob)| self.add_pointer(file, blob, &token));
        try_join_all(writes).await.map(|_| true)
    }

    /// Releases this node's holds (markers that protect a blob from garbage collection) whose pointers are gone, and
    /// returns whether there were any. It also writes again any hold that a pointer needs but the repository has lost.
    pub async fn release(&self, repository: &Repository) -> Result<bool> {
        repository.confirm().await?;
        let holds = repository.objects.list(&format!("{HOLDS}/{}", self.node)).await?;
        let mut holds: Vec<_> = holds.into_iter().map(|hold| hold.location).collect();
        let listed: HashSet<_> = holds.iter().cloned().collect();
        // Read the pending tokens before the pointers. A token stays pending until its pointers are written,
        // so in this order a hold in use is always seen in one of the two.
        let pending: HashSet<_> =
            lock(&self.pending).values().filter_map(Weak::upgrade).map(|it| *it).collect();
        holds.retain(|path| parse_hold(path).is_some_and(|(_, token)| !pending.contains(&token)));

        let dir = self.dir.clone();
        let files = self.files()?;
        let read = move || {
            files
                .iter()
                .filter_map(|file| read_pointer(&dir, file).transpose())
                .collect::<Result<Vec<_>>>()
        };
        let pointers = blocking(read).await?;
        let needed: HashSet<_> =
            pointers.iter().map(|it| hold_path(&self.node, &it.blob, it.hold)).collect();
        for path in needed.difference(&listed) {
            repository.objects.put(path, Vec::new()).await?;
        }
        holds.retain(|path| !needed.contains(path));
        let any = !holds.is_empty();
        repository.objects.delete_all(holds).await.map(|()| any)
    }

    /// Commits a snapshot's files without a name. The repository keeps them while their pointers are in this
    /// folder.
    pub async fn commit_files(
        &self,
        repository: &Repository,
        manifest: &Manifest,
    ) -> Result<Committed> {
        let names: Vec<_> = manifest.file_names().collect();
        let uploads = stream::iter(names).map(|file| async move {
            self.upload_file(repository, &file).await.map(|blob| (file, blob))
        });
        let files: BTreeMap<_, _> = uploads.buffer_unordered(UPLOADS_AT_ONCE).try_collect().await?;
        // Check that every blob still exists. A hold can be lost, for example by an operator's mistake, and a
        // name's old snapshot must not then be replaced by an incomplete one.
        let find = async |(file, blob): (&String, &Blob)| {
            let missing = || Error::Missing(format!("{file}, which is {},", blob.path()));
            repository.objects.size(&blob.path()).await?.ok_or_else(missing)
        };
        let found = try_join_all(files.iter().map(find)).await;
        repository.confirm().await.and(found)?;
        Ok(Committed { manifest: manifest.clone(), files })
    }

    async fn upload_file(&self, repository: &Repository, file: &str) -> Result<Blob> {
        let upload_lock = {
            let mut uploads = lock(&self.uploads);
            uploads.retain(|_, upload_lock| upload_lock.strong_count() > 0);
            let upload_lock = uploads.get(file).and_then(Weak::upgrade).unwrap_or_default();
            uploads.insert(file.to_owned(), Arc::downgrade(&upload_lock));
            upload_lock
        };
        let _guard = upload_lock.lock().await;
        if let Some(pointer) = read_pointer(&self.dir, file)? {
            return Ok(pointer.blob);
        }
        let path = self.dir.join(file);
        let token = self.new_token();
        let (blob, table) = blocking({
            let path = path.clone();
            move || Blob::of(&path)
        })
        .await?;
        repository.hold(&self.node, &[blob], *token).await?;
        blob.upload(&repository.objects, &path, table).await?;
        // Once the pointer exists the local file will be removed, so first confirm that the upload went to
        // the right repository.
        repository.confirm().await?;
        self.add_pointer(file.to_owned(), blob, &token).await.map(|()| blob)
    }

    /// Writes the pointer for `file`. The write continues if this future is dropped, so the write has its own clone of
    /// `token`, which keeps the hold from being released meanwhile.
    async fn add_pointer(&self, file: String, blob: Blob, token: &Arc<Uuid>) -> Result<()> {
        let dir = self.dir.clone();
        let token = Arc::clone(token);
        blocking(move || write_pointer(&dir, &file, &Pointer { blob, hold: *token })).await
    }

    /// Makes a token for new holds. The token is pending for as long as a clone of the `Arc` exists.
    fn new_token(&self) -> Arc<Uuid> {
        let token = Arc::new(Uuid::new_v4());
        let mut pending = lock(&self.pending);
        pending.retain(|_, token| token.strong_count() > 0);
        pending.insert(*token, Arc::downgrade(&token));
        token
    }
}

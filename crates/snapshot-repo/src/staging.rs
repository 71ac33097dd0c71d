//! A node's own folder of snapshot files, and the way from there to the repository and back.
//!
//! A file is there in one of two forms, and for a moment in both:
//!
//! - as itself, until it is committed;
//! - as a pointer, `<name>.blob`, which says which blob it is. The node [holds](crate::holds) that
//!   blob for as long as the pointer exists.
//!
//! The pointer comes before the file goes, so whoever looks for the file first finds one of them.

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

pub use self::pointer::Whereabouts;
use self::pointer::{POINTER, Pointer, ignore, read_pointer, write_pointer};
use crate::error::{Error, Result, blocking, cannot};
use crate::holds::{hold_path, parse_hold};
use crate::objects::encode;
use crate::repository::{HOLDS, name_path, sandbox_path, step_path};
use crate::{Blob, Committed, Manifest, Named, Paused, Repository, Step, Tag};

const UPLOADS_AT_ONCE: usize = 4;

/// A node's own folder of snapshot files. The caller keeps each file there for as long as it, or
/// any call here, uses it.
pub struct Staging {
    dir: PathBuf,
    node: String,
    /// A lock for each file that is being committed, so that those who share it upload it once.
    uploads: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    /// The tokens of holds that may have no pointer yet.
    pending: Mutex<HashMap<Uuid, Weak<Uuid>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("not poisoned")
}

impl Staging {
    /// The folder `dir`, of the node whose id is `node`. No other node may ever have that id.
    pub fn new(dir: PathBuf, node: String) -> Self {
        Self { dir, node, uploads: Mutex::default(), pending: Mutex::default() }
    }

    /// The folder, into which the caller puts new files.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The names of the files, in either form, and of whatever else lies in the folder.
    pub fn files(&self) -> Result<HashSet<String>> {
        let name = |entry: io::Result<fs::DirEntry>| {
            let name = entry?.file_name().to_string_lossy().into_owned();
            Ok(name.strip_suffix(POINTER).map_or(name.clone(), str::to_owned))
        };
        fs::read_dir(&self.dir)
            .and_then(|entries| entries.map(name).collect())
            .map_err(cannot("list", &self.dir))
    }

    /// Whether `file` is here, in either form.
    pub fn has(&self, file: &str) -> bool {
        self.dir.join(file).exists() || self.is_committed(file)
    }

    /// Whether `file` has a pointer.
    pub fn is_committed(&self, file: &str) -> bool {
        self.dir.join(format!("{file}{POINTER}")).exists()
    }

    /// The size of `file` in bytes.
    pub fn size(&self, file: &str) -> Result<u64> {
        match Whereabouts::of(&self.dir, file)? {
            Whereabouts::Committed(blob) => Ok(blob.size()),
            Whereabouts::Staged(opened) => {
                opened.metadata().map(|it| it.len()).map_err(cannot("read", &self.dir.join(file)))
            }
        }
    }

    /// Frees the space of `file`, if it is committed.
    pub fn unstage(&self, file: &str) -> Result<()> {
        let path = self.dir.join(file);
        match self.is_committed(file) {
            true => {
                ignore(ErrorKind::NotFound, fs::remove_file(&path)).map_err(cannot("remove", &path))
            }
            false => Ok(()),
        }
    }

    /// Removes `file` in both forms. Its hold stays until the next [`release`](Self::release).
    pub fn remove(&self, file: &str) -> Result<()> {
        [file.to_owned(), format!("{file}{POINTER}")].iter().try_for_each(|name| {
            let path = self.dir.join(name);
            ignore(ErrorKind::NotFound, fs::remove_file(&path)).map_err(cannot("remove", &path))
        })
    }

    /// Commits a snapshot under a name, in place of whatever had that.
    pub async fn commit(
        &self,
        repository: &Repository,
        manifest: &Manifest,
        tag: Tag,
    ) -> Result<Tag> {
        let snapshot = self.commit_files(repository, manifest).await?;
        let named = Named { tag: Tag { created_at: Timestamp::now(), ..tag }, snapshot };
        repository.objects.put(&name_path(&named.tag.name), encode(&named)).await?;
        Ok(named.tag)
    }

    /// Commits a snapshot as the step `key`. It lasts while a [build](crate::Built) lists it.
    pub async fn commit_step(
        &self,
        repository: &Repository,
        manifest: &Manifest,
        key: &str,
    ) -> Result<()> {
        let step =
            Step { key: key.to_owned(), snapshot: self.commit_files(repository, manifest).await? };
        repository.objects.put(&step_path(key), encode(&step)).await
    }

    /// Commits a paused sandbox's snapshot, with its `record` for an `epoch` that nobody has written.
    pub async fn commit_paused(
        &self,
        repository: &Repository,
        manifest: &Manifest,
        sandbox: &str,
        epoch: u64,
        record: serde_json::Value,
    ) -> Result<()> {
        let snapshot = self.commit_files(repository, manifest).await?;
        let (path, paused) = (
            sandbox_path(sandbox, epoch),
            Paused { sandbox: sandbox.into(), node: self.node.clone(), epoch, record, snapshot },
        );
        let created = repository.objects.create(&path, encode(&paused)).await?;
        created.then_some(()).ok_or_else(|| Error::Superseded(path.into()))
    }

    /// Puts here a pointer to each file of a snapshot that was just [looked up](Repository::resolve).
    /// It says `false` if the name has changed since then, as its files may be gone.
    pub async fn link(&self, repository: &Repository, named: &Named) -> Result<bool> {
        let is_unchanged = async {
            let now = repository.resolve(&named.tag.name).await?;
            Ok(now.is_some_and(|now| now.snapshot.files == named.snapshot.files))
        };
        self.link_if(repository, &named.snapshot, is_unchanged).await
    }

    /// The same for any other snapshot, such as a [step](Repository::step)'s. It says `false` if a file is gone.
    pub async fn link_files(&self, repository: &Repository, snapshot: &Committed) -> Result<bool> {
        let paths = Vec::from_iter(snapshot.files.values().map(Blob::path));
        let is_whole = async {
            let sizes =
                try_join_all(paths.iter().map(|path| repository.objects.size(path))).await?;
            Ok(sizes.iter().all(Option::is_some))
        };
        self.link_if(repository, snapshot, is_whole).await
    }

    /// `is_there` is asked once the files are held.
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
        let writes = lacking.into_iter().map(|(file, blob)| self.point(file, blob, &token));
        try_join_all(writes).await.map(|_| true)
    }

    /// Gives up the holds whose pointers are gone, and says whether there were any. It also puts back
    /// those that a pointer lacks.
    pub async fn release(&self, repository: &Repository) -> Result<bool> {
        repository.confirm().await?;
        let holds = repository.objects.list(&format!("{HOLDS}/{}", self.node)).await?;
        let mut holds: Vec<_> = holds.into_iter().map(|hold| hold.location).collect();
        let listed: HashSet<_> = holds.iter().cloned().collect();
        // A token is pending until its pointers are written, so this must come before reading those.
        let pending: HashSet<_> =
            lock(&self.pending).values().filter_map(Weak::upgrade).map(|it| *it).collect();
        holds.retain(|path| parse_hold(path).is_some_and(|(_, token)| !pending.contains(&token)));

        let (dir, files) = (self.dir.clone(), self.files()?);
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

    /// Commits a snapshot's files under no name. They last for as long as they are here.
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
        // A hold can be lost, as to an operator's mistake. That must not cost the name its old snapshot too.
        let find = async |(file, blob): (&String, &Blob)| {
            let missing = || Error::Missing(format!("{file}, which is {},", blob.path()));
            repository.objects.size(&blob.path()).await?.ok_or_else(missing)
        };
        let found = try_join_all(files.iter().map(find)).await;
        repository.confirm().await.and(found)?;
        Ok(Committed { manifest: manifest.clone(), files })
    }

    async fn upload_file(&self, repository: &Repository, file: &str) -> Result<Blob> {
        let turn = {
            let mut uploads = lock(&self.uploads);
            uploads.retain(|_, turn| turn.strong_count() > 0);
            let turn = uploads.get(file).and_then(Weak::upgrade).unwrap_or_default();
            uploads.insert(file.to_owned(), Arc::downgrade(&turn));
            turn
        };
        let _turn = turn.lock().await;
        if let Some(pointer) = read_pointer(&self.dir, file)? {
            return Ok(pointer.blob);
        }
        let (path, token) = (self.dir.join(file), self.new_token());
        let (blob, table) = blocking({
            let path = path.clone();
            move || Blob::of(&path)
        })
        .await?;
        repository.hold(&self.node, &[blob], *token).await?;
        blob.upload(&repository.objects, &path, table).await?;
        // With its pointer, the file will be dropped here.
        repository.confirm().await?;
        self.point(file.to_owned(), blob, &token).await.map(|()| blob)
    }

    /// The write goes on if its caller is dropped, so it keeps the token pending itself.
    async fn point(&self, file: String, blob: Blob, token: &Arc<Uuid>) -> Result<()> {
        let (dir, token) = (self.dir.clone(), Arc::clone(token));
        blocking(move || write_pointer(&dir, &file, &Pointer { blob, hold: *token })).await
    }

    /// It is pending for as long as it is held.
    fn new_token(&self) -> Arc<Uuid> {
        let (token, mut pending) = (Arc::new(Uuid::new_v4()), lock(&self.pending));
        pending.retain(|_, token| token.strong_count() > 0);
        pending.insert(*token, Arc::downgrade(&token));
        token
    }
}

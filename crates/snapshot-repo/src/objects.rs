//! A wrapper around an object store that returns this crate's errors, and handles versioned JSON documents.

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{
    GetOptions, GetResultPayload, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode,
};
use rustix::fs::{Advice, fadvise};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, blocking, if_found};
use crate::folder::Folder;
use crate::{FIRST_VERSION, FORMAT_VERSION};

/// How many small requests are under way at once.
pub(crate) const FAN_OUT: usize = 32;

#[derive(Clone, Debug)]
pub(crate) struct Objects {
    pub(crate) store: Arc<dyn ObjectStore>,
    /// A second client for the same store, whose writes never overwrite. It is set for stores on which
    /// [`PutMode::Create`] does not work.
    pub(crate) creator: Option<Arc<dyn ObjectStore>>,
    /// The store's folder, if it is on a filesystem.
    pub(crate) folder: Option<Folder>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

pub(crate) fn encode(content: &impl Serialize) -> Vec<u8> {
    encode_as(FIRST_VERSION, content)
}

pub(crate) fn encode_as(version: u32, content: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { version, content }).expect("documents are JSON")
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8], object: &str) -> Result<T> {
    #[derive(Deserialize)]
    struct Anything {}
    let malformed = |source| Error::Malformed { object: object.to_owned(), source };
    let Versioned::<Anything> { version, .. } = serde_json::from_slice(bytes).map_err(malformed)?;
    if version > FORMAT_VERSION {
        return Err(Error::TooNew { object: object.to_owned(), version });
    }
    serde_json::from_slice(bytes).map_err(malformed)
}

pub(crate) fn failed(
    action: &'static str,
    path: &Path,
) -> impl FnOnce(object_store::Error) -> Error {
    move |error| match error {
        // On a write, "not found" means that the bucket is missing, not the object.
        object_store::Error::NotFound { .. } if action != "write" => {
            Error::Missing(path.to_string())
        }
        object_store::Error::NotFound { .. } => Error::Settings("the bucket does not exist".into()),
        object_store::Error::PermissionDenied { source, .. }
        | object_store::Error::Unauthenticated { source, .. } => {
            let cause = format!(
                "access is denied, so check the AWS_* credentials and the region: {source}"
            )
            .into();
            Error::Store { action, object: path.to_string(), cause }
        }
        other => Error::Store { action, object: path.to_string(), cause: other.into() },
    }
}

impl Objects {
    pub(crate) fn new(store: Arc<dyn ObjectStore>) -> Self {
        Self { store, creator: None, folder: None }
    }

    pub(crate) async fn check_mounted(&self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        folder.check_mounted().await
    }

    /// Runs `look`. If the store is a [`Folder`] and the object is missing, it checks the mount, revalidates
    /// the NFS cache and runs `look` once more.
    async fn look_for<T, F: Future<Output = Result<T>>>(
        &self,
        path: &Path,
        look: impl Fn() -> F,
    ) -> Result<T> {
        match (look().await, &self.folder) {
            (Err(Error::Missing(_)), Some(folder)) => {
                folder.check_mounted().await?;
                folder.revalidate(path).await;
                let second = look().await;
                folder.check_mounted().await.and(second)
            }
            (outcome, _) => outcome,
        }
    }

    pub(crate) async fn bytes(&self, path: &Path) -> Result<Bytes> {
        let read = || async { self.store.get(path).await?.bytes().await };
        self.look_for(path, || read().map_err(failed("read", path))).await
    }

    /// Reads a range of an object. If the object is a file, the range is then dropped from the page cache,
    /// because the caller keeps its own copy.
    pub(crate) async fn range(&self, path: &Path, range: Range<u64>) -> Result<Bytes> {
        let read = || async {
            let options = GetOptions::new().with_range(Some(range.clone()));
            let found = self.store.get_opts(path, options).await?;
            let GetResultPayload::File(file, _) = &found.payload else {
                return found.bytes().await;
            };
            // Both `fadvise` calls are only hints, so their failures are ignored.
            let _ = fadvise(file, 0, None, Advice::Random);
            let file = file.try_clone();
            let Range { start, end } = found.range.clone();
            let bytes = found.bytes().await;
            let length = NonZeroU64::new(end - start);
            blocking(move || drop(file.map(|it| fadvise(it, start, length, Advice::DontNeed))))
                .await;
            bytes
        };
        self.look_for(path, || read().map_err(failed("read", path))).await
    }

    pub(crate) async fn size(&self, path: &Path) -> Result<Option<u64>> {
        let head = || self.store.head(path).map_err(failed("find", path));
        if_found(self.look_for(path, head).await.map(|meta| meta.size))
    }

    pub(crate) async fn read<T: DeserializeOwned>(&self, path: &Path) -> Result<Option<T>> {
        if_found(self.bytes(path).await)?.map(|bytes| decode(&bytes, path.as_ref())).transpose()
    }

    /// Reads every document in `folder`, each with its own outcome. It leaves out stray files, and also any document
    /// that is deleted meanwhile.
    pub(crate) async fn read_all<T: DeserializeOwned>(
        &self,
        folder: &str,
    ) -> Result<Vec<Result<T>>> {
        let found = self.list_documents(folder).await?;
        let reads = stream::iter(found).map(|meta| async move { self.read(&meta.location).await });
        let documents: Vec<_> = reads.buffer_unordered(FAN_OUT).collect().await;
        Ok(documents.into_iter().filter_map(Result::transpose).collect())
    }

    pub(crate) async fn put(&self, path: &Path, bytes: Vec<u8>) -> Result<()> {
        self.check_mounted().await?;
        self.store.put(path, bytes.into()).await.map(drop).map_err(failed("write", path))
    }

    /// Writes an object unless it exists. Returns whether the object now has these bytes.
    pub(crate) async fn create(&self, path: &Path, bytes: Vec<u8>) -> Result<bool> {
        let bytes = Bytes::from(bytes);
        // An existing object may come from this same request, if its response was lost and it was retried.
        Ok(self.put_unless_present(path, bytes.clone()).await? || self.bytes(path).await? == bytes)
    }

    /// Writes an object unless it exists. Returns false if the store refused because the object exists.
    pub(crate) async fn put_unless_present(&self, path: &Path, bytes: Bytes) -> Result<bool> {
        self.check_mounted().await?;
        let outcome = match &self.creator {
            Some(creator) => creator.put(path, bytes.into()).await,
            None => self.store.put_opts(path, bytes.into(), PutMode::Create.into()).await,
        };
        match outcome {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            outcome => outcome.map(|_| true).map_err(failed("write", path)),
        }
    }

    pub(crate) async fn list(&self, folder: &str) -> Result<Vec<ObjectMeta>> {
        let path = Path::from(folder);
        if let Some(folder) = &self.folder {
            folder.check_mounted().await?;
            folder.revalidate(&path).await;
        }
        let found = self.store.list(Some(&path)).try_collect().await;
        self.check_mounted().await.and(found.map_err(failed("list", &path)))
    }

    /// Lists the names of the files in a small folder, as they were at one instant. On a filesystem,
    /// [`list`](Self::list) can miss both a file that is being removed and the one that was added just before that.
    pub(crate) async fn file_names(&self, path: &str) -> Result<Vec<String>> {
        match &self.folder {
            Some(folder) => folder.file_names(path).await,
            None => {
                let found = self.list(path).await?;
                Ok(found.iter().filter_map(|it| Some(it.location.filename()?.to_owned())).collect())
            }
        }
    }

    /// Lists the JSON documents in `folder`, leaving out hidden and other stray files.
    pub(crate) async fn list_documents(&self, folder: &str) -> Result<Vec<ObjectMeta>> {
        let mut found = self.list(folder).await?;
        found.retain(|it| {
            it.location.extension() == Some("json")
                && it.location.filename().is_some_and(|it| !it.starts_with('.'))
        });
        Ok(found)
    }

    pub(crate) async fn delete(&self, path: &Path) -> Result<()> {
        let delete = || self.store.delete(path).map_err(failed("delete", path));
        if_found(self.look_for(path, delete).await).map(drop)
    }

    pub(crate) async fn delete_all(&self, paths: Vec<Path>) -> Result<()> {
        let deletions = stream::iter(paths).map(|path| async move { self.delete(&path).await });
        deletions.buffer_unordered(FAN_OUT).try_collect().await
    }
}

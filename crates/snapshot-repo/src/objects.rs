//! An object store, in this crate's terms: its errors, and versioned JSON documents.

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{
    GetOptions, GetResultPayload, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode,
};
use rustix::fs::{Advice, fadvise};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::FORMAT_VERSION;
use crate::error::{Error, Result, blocking, if_found};

/// How many small requests are under way at once.
pub(crate) const FAN_OUT: usize = 32;

#[derive(Clone, Debug)]
pub(crate) struct Objects(pub(crate) Arc<dyn ObjectStore>);

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

pub(crate) fn encode(content: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { version: FORMAT_VERSION, content }).expect("documents are JSON")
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
        // A write's "not found" is about the bucket.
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
    pub(crate) async fn bytes(&self, path: &Path) -> Result<Bytes> {
        async { self.0.get(path).await?.bytes().await }.await.map_err(failed("read", path))
    }

    /// The caller keeps a copy, so a folder's file is not left in the page cache as well.
    pub(crate) async fn range(&self, path: &Path, range: Range<u64>) -> Result<Bytes> {
        let read = async {
            let found = self.0.get_opts(path, GetOptions::new().with_range(Some(range))).await?;
            let GetResultPayload::File(file, _) = &found.payload else {
                return found.bytes().await;
            };
            // The read does not depend on either advice.
            let _ = fadvise(file, 0, None, Advice::Random);
            let (file, Range { start, end }) = (file.try_clone(), found.range.clone());
            let bytes = found.bytes().await;
            let length = NonZeroU64::new(end - start);
            blocking(move || drop(file.map(|it| fadvise(it, start, length, Advice::DontNeed))))
                .await;
            bytes
        };
        read.await.map_err(failed("read", path))
    }

    pub(crate) async fn size(&self, path: &Path) -> Result<Option<u64>> {
        if_found(self.0.head(path).await.map(|meta| meta.size).map_err(failed("find", path)))
    }

    pub(crate) async fn read<T: DeserializeOwned>(&self, path: &Path) -> Result<Option<T>> {
        if_found(self.bytes(path).await)?.map(|bytes| decode(&bytes, path.as_ref())).transpose()
    }

    /// Each document in `folder`. One that goes meanwhile is left out, and so is a stray file.
    pub(crate) async fn read_all<T: DeserializeOwned>(
        &self,
        folder: &str,
    ) -> Result<Vec<Result<T>>> {
        let mut found = self.list(folder).await?;
        found.retain(|it| {
            it.location.extension() == Some("json")
                && it.location.filename().is_some_and(|it| !it.starts_with('.'))
        });
        let reads = stream::iter(found).map(|meta| async move { self.read(&meta.location).await });
        let documents: Vec<_> = reads.buffer_unordered(FAN_OUT).collect().await;
        Ok(documents.into_iter().filter_map(Result::transpose).collect())
    }

    pub(crate) async fn put(&self, path: &Path, bytes: Vec<u8>) -> Result<()> {
        self.0.put(path, bytes.into()).await.map(drop).map_err(failed("write", path))
    }

    /// Writes an object unless there is one, and says whether it now has these bytes.
    pub(crate) async fn create(&self, path: &Path, bytes: Vec<u8>) -> Result<bool> {
        let bytes = Bytes::from(bytes);
        match self.0.put_opts(path, bytes.clone().into(), PutMode::Create.into()).await {
            // It may be this very request's, whose first answer was lost.
            Err(object_store::Error::AlreadyExists { .. }) => Ok(self.bytes(path).await? == bytes),
            outcome => outcome.map(|_| true).map_err(failed("write", path)),
        }
    }

    pub(crate) async fn list(&self, folder: &str) -> Result<Vec<ObjectMeta>> {
        let folder = Path::from(folder);
        self.0.list(Some(&folder)).try_collect().await.map_err(failed("list", &folder))
    }

    pub(crate) async fn delete(&self, path: &Path) -> Result<()> {
        if_found(self.0.delete(path).await.map_err(failed("delete", path))).map(drop)
    }

    pub(crate) async fn delete_all(&self, paths: Vec<Path>) -> Result<()> {
        let deletions = stream::iter(paths).map(|path| async move { self.delete(&path).await });
        deletions.buffer_unordered(FAN_OUT).try_collect().await
    }
}

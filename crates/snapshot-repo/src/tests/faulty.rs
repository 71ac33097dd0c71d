//! An object store that delays requests by seeded random times, and can fail all requests after a given
//! number.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::*;

#[derive(Debug)]
pub(super) struct Faulty {
    inner: Arc<dyn ObjectStore>,
    pub(super) faults: Arc<Faults>,
    pub(super) blob_reads: AtomicU64,
    pub(super) blob_writes: AtomicU64,
}

#[derive(Debug)]
pub(super) struct Faults {
    random: AtomicU64,
    /// The longest delay, in milliseconds.
    pub(super) jitter: AtomicU64,
    /// How many more requests go through.
    pub(super) allowance: AtomicI64,
}

impl Faults {
    pub(super) fn random(&self, below: u64) -> u64 {
        let state = self.random.fetch_add(0x9e37_79b9_7f4a_7c15, SeqCst);
        ((state ^ (state >> 31)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 33) % below
    }

    async fn meet(&self) -> Result<()> {
        // Most requests get no delay, so that one node often does a lot while one request of another is
        // delayed.
        if let (jitter @ 1.., 0) = (self.jitter.load(SeqCst), self.random(6)) {
            tokio::time::sleep(Duration::from_millis(self.random(jitter))).await;
        }
        match self.allowance.fetch_sub(1, SeqCst) {
            1.. => Ok(()),
            _ => Err(Error::Generic { store: "faulty", source: "cut off".into() }),
        }
    }
}

impl Faulty {
    pub(super) fn new(inner: Arc<dyn ObjectStore>, seed: u64) -> Self {
        let faults = Faults { random: seed.into(), jitter: 0.into(), allowance: i64::MAX.into() };
        Self { inner, faults: faults.into(), blob_reads: 0.into(), blob_writes: 0.into() }
    }

    async fn meet(&self, path: &Path, counter: &AtomicU64) -> Result<()> {
        counter.fetch_add(path.as_ref().starts_with("blobs/").into(), SeqCst);
        self.faults.meet().await
    }
}

impl fmt::Display for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("faulty")
    }
}

#[async_trait]
impl ObjectStore for Faulty {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.meet(path, &self.blob_writes).await?;
        self.inner.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.meet(path, &self.blob_writes).await?;
        self.inner.put_multipart_opts(path, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let uncounted = AtomicU64::new(0);
        self.meet(path, if options.head { &uncounted } else { &self.blob_reads }).await?;
        self.inner.get_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let faults = self.faults.clone();
        let paths = paths.and_then(move |path| {
            let faults = faults.clone();
            async move { faults.meet().await.map(|()| path) }
        });
        self.inner.delete_stream(paths.boxed())
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let faults = self.faults.clone();
        let inner = self.inner.clone();
        let prefix = prefix.cloned();
        let list = async move { faults.meet().await.map(|()| inner.list(prefix.as_ref())) };
        stream::once(list).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}

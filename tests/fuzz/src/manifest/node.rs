//! A repository, a staging folder and a cache in a temporary folder, with one document of each kind.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use overlaybd_lite::Source;
use snapshot_repo::{Blob, Cache, Foreign, Location, Repository, Result, Staging};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

use super::samples::{self, KEY, SANDBOX};
use super::{Kind, oci};

const CACHE_LIMIT: u64 = 4 << 20;

pub(super) struct Node {
    pub(super) repository: Repository,
    pub(super) staging: Staging,
    cache: Cache,
    runtime: Runtime,
    dir: TempDir,
}

impl Node {
    pub(super) fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let [repository, staging, cache] =
            ["repository", "staging", "cache"].map(|name| dir.path().join(name));
        fs::create_dir(&staging).unwrap();
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_time().build().unwrap();
        let repository = Repository::new(&Location::folder(repository), Duration::ZERO).unwrap();
        let cache =
            Cache::open(&cache, CACHE_LIMIT, repository.clone(), runtime.handle().clone()).unwrap();
        let staging = Staging::new(staging, "node".into());
        let node = Self { repository, staging, cache, runtime, dir };
        node.runtime.block_on(node.commit_samples()).unwrap();
        fs::write(node.path(&Kind::Image.path()), oci::sample()).unwrap();
        node
    }

    async fn commit_samples(&self) -> Result<()> {
        let Self { repository, staging, .. } = self;
        let manifest = samples::manifest();
        for file in manifest.file_names() {
            fs::write(staging.dir().join(&file), &file).unwrap();
        }
        repository.identify().await?;
        staging.commit(repository, &manifest, samples::tag()).await?;
        staging.commit_step(repository, &manifest, KEY).await?;
        let record = serde_json::json!({"timeout": 1.5, "metadata": [null]});
        staging.commit_paused(repository, &manifest, SANDBOX, 1, record).await?;
        repository.put_working_set(manifest.id, &samples::working_set()).await
    }

    pub(super) fn path(&self, file: &str) -> PathBuf {
        self.dir.path().join(file)
    }

    /// In place, since emptying a file first makes some filesystems write it out.
    pub(super) fn overwrite(&self, file: &str, bytes: &[u8]) {
        let file = File::options().write(true).open(self.path(file)).unwrap();
        file.write_all_at(bytes, 0).and_then(|()| file.set_len(bytes.len() as u64)).unwrap();
    }

    /// Reads a committed file as the storage process does, whatever a document says of it.
    pub(super) fn open(&self, blob: Blob) {
        self.cache.expect_layer(blob);
        self.cache.prefetch([(blob, 0..blob.size())]);
        if let Ok(file) = self.cache.file("file", blob, false) {
            read_last_byte(&file);
        }
    }

    /// The same for a layer in a registry.
    pub(super) fn open_remote(&self, size: u64) {
        if let Ok(file) = self.cache.foreign(Zeros { name: size.to_string(), size }) {
            file.expect_layer();
            read_last_byte(&file);
        }
    }
}

fn read_last_byte(file: &impl Source) {
    let _ = file.read_exact_at(&mut [0], file.size().saturating_sub(1));
}

/// A registry's blob that is as large as it is said to be.
struct Zeros {
    name: String,
    size: u64,
}

#[async_trait]
impl Foreign for Zeros {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(vec![0; usize::try_from(range.end - range.start).unwrap()].into())
    }
}

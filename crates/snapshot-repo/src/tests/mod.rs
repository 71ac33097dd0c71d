//! The repository in a real folder, behind a wrapper that delays, counts and fails its requests.

mod cache;
mod commit;
mod faulty;
mod formats;
mod race;
mod untrusted;

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use overlaybd_lite::{LayerId, Source};
use tempfile::TempDir;
use tokio::runtime::Handle;
use vmm::{EngineInfo, Machine};

use self::faulty::Faulty;
use crate::error::blocking;
use crate::objects::Objects;
use crate::*;

/// Returns bytes that depend on their offset and on `seed`.
fn content(seed: u64, length: usize) -> Vec<u8> {
    let word =
        |index: u64| (index ^ (seed << 40)).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    (1..).flat_map(word).take(length).collect()
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

struct Node {
    home: TempDir,
    store: Arc<Faulty>,
    repository: Repository,
    staging: Staging,
}

impl Node {
    async fn join(shared: &TempDir, seed: u64) -> Self {
        let mut repository =
            Repository::new(&Location::folder(shared.path()), Duration::ZERO).unwrap();
        repository.identify().await.unwrap();
        let store = Arc::new(Faulty::new(repository.objects.store, seed));
        repository.objects = Objects::new(store.clone());
        let home = tempfile::tempdir().unwrap();
        fs::create_dir(home.path().join("store")).unwrap();
        let staging = Staging::new(home.path().join("store"), format!("node{seed}"));
        Self { home, store, repository, staging }
    }

    /// Makes a snapshot with the layers of `parent` and one new layer, which holds `bytes`.
    fn capture(&self, parent: Option<&Manifest>, bytes: &[u8]) -> Manifest {
        let provenance = Provenance::of_this_host(EngineInfo::new("qemu", "7.2.0", false));
        let guest = Guest { assets: "test".into(), ..Guest::default() };
        let mut manifest = Manifest::new(Machine::new(1, 256), 1 << 30, guest, provenance);
        manifest.disk = parent.map(|it| it.disk.clone()).unwrap_or_default();
        manifest.disk.push(LayerId::random());
        fs::write(self.staging.dir().join(top(&manifest)), bytes).unwrap();
        for file in manifest.guest.boot_file_names().iter().filter(|it| !self.staging.has(it)) {
            fs::write(self.staging.dir().join(file), file).unwrap();
        }
        manifest
    }

    async fn commit(&self, manifest: &Manifest, text: &str) -> Result<()> {
        self.staging.commit(&self.repository, manifest, crate::Tag::new(name(text))).await?;
        manifest.file_names().try_for_each(|file| self.staging.unstage(&file))
    }

    async fn check_out(&self, text: &str) -> Option<Manifest> {
        let named = self.repository.resolve(&name(text)).await.unwrap()?;
        self.staging
            .link(&self.repository, &named)
            .await
            .unwrap()
            .then_some(named.snapshot.manifest)
    }

    async fn drop_everything(&self) {
        self.staging.files().unwrap().iter().for_each(|file| self.staging.remove(file).unwrap());
        self.staging.release(&self.repository).await.unwrap();
    }

    fn cache(&self, limit: u64) -> Cache {
        Cache::open(
            &self.home.path().join("cache"),
            limit,
            self.repository.clone(),
            Handle::current(),
        )
        .unwrap()
    }

    fn blob(&self, file: &str) -> Blob {
        match FileLocation::of(self.staging.dir(), file).unwrap() {
            FileLocation::Committed(blob) => blob,
            FileLocation::Staged(_) => panic!("{file} is still staged"),
        }
    }

    /// Reads a whole committed file straight from the repository.
    async fn read(&self, file: &str) -> std::io::Result<Vec<u8>> {
        let cache = self.cache(0);
        let blob = self.blob(file);
        let file = file.to_owned();
        blocking(move || read_all(&cache.file(&file, blob, false)?)).await
    }
}

fn read_all(file: &CachedFile) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; crate::blob::to_usize(file.size())];
    file.read_exact_at(&mut bytes, 0).map(|()| bytes)
}

fn top(manifest: &Manifest) -> String {
    manifest.disk.last().unwrap().file_name()
}

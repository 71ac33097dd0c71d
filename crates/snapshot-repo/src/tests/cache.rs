use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use super::*;

const MIB: usize = 1 << 20;

/// A node that has committed one file. It has its own runtime, so the test's thread is free to block.
struct Scene {
    shared: TempDir,
    node: Node,
    file: String,
    bytes: Vec<u8>,
    runtime: tokio::runtime::Runtime,
}

impl Scene {
    fn new(length: usize) -> Self {
        let shared = tempfile::tempdir().unwrap();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let node = runtime.block_on(Node::join(&shared, 1));
        let bytes = content(7, length);
        let manifest = node.capture(None, &bytes);
        runtime.block_on(node.commit(&manifest, "it")).unwrap();
        Self { shared, node, file: top(&manifest), bytes, runtime }
    }

    fn open(&self, limit: usize) -> (Cache, CachedFile) {
        let _inside = self.runtime.enter();
        let cache = self.node.cache(limit as u64);
        let file = cache.file(&self.file, self.node.blob(&self.file), false).unwrap();
        (cache, file)
    }

    /// The number of blob reads since the last call.
    fn requests(&self) -> u64 {
        self.node.store.blob_reads.swap(0, SeqCst)
    }

    fn chunks(&self) -> Vec<PathBuf> {
        fs::read_dir(self.node.home.path().join("cache"))
            .unwrap()
            .map(|it| it.unwrap().path())
            .collect()
    }

    fn check(&self, file: &CachedFile, offset: usize, length: usize) {
        let mut bytes = vec![0; length];
        file.read_exact_at(&mut bytes, offset as u64).unwrap();
        assert!(bytes == self.bytes[offset..][..length], "{length} bytes at {offset}");
    }
}

fn flip(path: &Path, offset: u64) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 4], offset).unwrap();
}

#[test]
fn any_range_reads_right_and_the_cache_keeps_to_its_limit() {
    let scene = Scene::new(4 * MIB + 12_345);
    for limit in [MIB, 0] {
        let (_, file) = scene.open(limit);
        for _ in 0..100 {
            let random =
                |below: usize| crate::blob::to_usize(scene.node.store.faults.random(below as u64));
            let offset = random(scene.bytes.len());
            scene.check(&file, offset, random(MIB).min(scene.bytes.len() - offset));
            let on_disk: u64 = scene
                .chunks()
                .iter()
                .filter_map(|it| it.metadata().ok())
                .map(|it| it.blocks() * 512)
                .sum();
            assert!(on_disk <= limit as u64);
        }
    }
}

#[test]
fn readers_share_a_fetch_and_the_next_process_finds_it() {
    let scene = Scene::new(4 * MIB);
    let (_, file) = scene.open(8 * MIB);
    scene.requests();
    std::thread::scope(|scope| {
        (0..16).for_each(|_| drop(scope.spawn(|| scene.check(&file, MIB, 4096))))
    });
    assert_eq!(scene.requests(), 1);
    scene.check(&scene.open(8 * MIB).1, MIB, 4096);
    assert_eq!(scene.requests(), 0);
}

#[test]
fn what_is_in_use_outlasts_what_is_not() {
    let scene = Scene::new(8 * MIB);
    let (_, file) = scene.open(MIB);
    scene.check(&file, 0, 1);
    for offset in (1..8).map(|index| index * MIB) {
        scene.check(&file, offset, 1);
        scene.requests();
        scene.check(&file, 0, 1);
        assert_eq!(scene.requests(), 0);
    }
    scene.check(&file, MIB, 1);
    assert_eq!(scene.requests(), 1);
}

#[test]
fn a_stream_and_a_prefetch_take_few_requests_and_a_seeded_file_none() {
    let scene = Scene::new(32 * MIB);
    let blob = scene.node.blob(&scene.file);
    let stream =
        |file: &CachedFile| (0..256).for_each(|index| scene.check(file, index * MIB / 8, MIB / 8));
    stream(&scene.open(1024 * MIB).1);
    assert!(scene.requests() <= 16);

    let (cache, _) = scene.open(0);
    cache.reconfigure(1 << 30, scene.node.repository.clone());
    scene.requests();
    cache.prefetch((0..64).map(|index| (blob, index << 19..(index << 19) + 1)));
    assert_eq!(scene.requests(), 4);

    let (cache, file) = scene.open(0);
    cache.reconfigure(1 << 30, scene.node.repository.clone());
    let copy = scene.node.home.path().join("copy");
    fs::write(&copy, &scene.bytes).unwrap();
    cache.seed(blob, &File::open(copy).unwrap()).unwrap();
    scene.requests();
    stream(&file);
    scene.open(1024 * MIB);
    assert_eq!(scene.requests(), 0);
}

#[test]
fn damage_in_the_cache_is_fetched_again() {
    let scene = Scene::new(MIB);
    let (_, file) = scene.open(8 * MIB);
    let harms: [fn(&PathBuf); 3] = [
        |path| flip(path, 100),
        |path| fs::write(path, "torn").unwrap(),
        |path| fs::remove_file(path).unwrap(),
    ];
    for harm in harms {
        scene.check(&file, 0, MIB);
        scene.chunks().iter().for_each(harm);
        scene.check(&file, 0, MIB);
        scene.chunks().iter().for_each(harm);
        scene.check(&scene.open(8 * MIB).1, 0, MIB);
    }
}

#[test]
fn damage_in_the_repository_is_an_error_that_names_the_layer() {
    let scene = Scene::new(MIB);
    let blob = scene.node.blob(&scene.file);
    let object = scene.shared.path().join(blob.path().as_ref());
    flip(&object, 500_000);
    let (cache, file) = scene.open(8 * MIB);
    scene.check(&file, 0, 400_000);
    let error = read_all(&file).unwrap_err().to_string();
    assert!(error.starts_with(&format!("{} is damaged in the repository", scene.file)), "{error}");

    // The cache kept no damaged bytes, so reads succeed once the object is repaired.
    flip(&object, 500_000);
    scene.check(&file, 0, MIB);
    flip(&object, blob.size());
    cache.reconfigure(0, scene.node.repository.clone());
    assert!(
        cache
            .file(&scene.file, blob, false)
            .is_err_and(|error| error.to_string().contains("damaged"))
    );
}

#[test]
fn a_read_fails_rather_than_hangs_once_the_runtime_has_ended() {
    let scene = Scene::new(MIB);
    let (_, file) = scene.open(0);
    drop(scene.runtime);
    assert!(read_all(&file).unwrap_err().to_string().ends_with("runtime has ended"));
}

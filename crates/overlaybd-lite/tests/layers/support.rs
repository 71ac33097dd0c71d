//! What the tests share.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use overlaybd_lite::{Disk, Layer, LayerWriter, Sealed, Source, Stack};
use proptest::test_runner::{Config, RngSeed, contextualize_config};
use tempfile::TempDir;

use crate::reference;

pub(crate) const PAGE: u64 = 4096;
pub(crate) const MIB: u64 = 1 << 20;

/// A fixed seed and `cases` cases, unless the environment says otherwise.
pub(crate) fn seeded(cases: u32) -> Config {
    let rng_seed = RngSeed::Fixed(0x4c53_4d54);
    contextualize_config(Config { cases, rng_seed, failure_persistence: None, ..Config::default() })
}

/// A source in memory, which panics if it is asked for bytes that it does not have.
pub(crate) struct Bytes(pub(crate) Vec<u8>);

impl Bytes {
    pub(crate) const NAME: &str = "the-layer-under-test";
}

impl Source for Bytes {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        buf.copy_from_slice(&self.0[offset as usize..][..buf.len()]);
        Ok(())
    }
}

/// Bytes that are never zero, and differ from sector to sector and from seed to seed.
pub(crate) fn pattern(seed: u8, len: u64) -> Vec<u8> {
    let mut bytes = vec![seed | 1; len as usize];
    for (number, sector) in bytes.chunks_mut(512).enumerate() {
        let stamp = format!("{seed}:{number}");
        sector[..stamp.len()].copy_from_slice(stamp.as_bytes());
    }
    bytes
}

pub(crate) fn temp_dir() -> TempDir {
    tempfile::tempdir().unwrap()
}

pub(crate) fn empty_disk(size: u64, dir: impl AsRef<Path>) -> Disk {
    Disk::new(Stack::new(size, Vec::new()).unwrap(), dir).unwrap()
}

pub(crate) fn capture(disk: &Disk) -> Vec<Arc<Layer>> {
    disk.freeze().unwrap();
    disk.seal().unwrap()
}

/// Opens a layer that this crate wrote, after checking it against the requirements of overlaybd's own reader.
pub(crate) fn open_checked(path: impl AsRef<Path>) -> Arc<Layer> {
    let path = path.as_ref();
    reference::check(path);
    let layer = Layer::open_file(path).unwrap();
    assert!(path.ends_with(layer.id().file_name()));
    Arc::new(layer)
}

pub(crate) fn open_all(sealed: &[Sealed]) -> Vec<Arc<Layer>> {
    sealed.iter().map(|sealed| open_checked(&sealed.path)).collect()
}

/// The image that the files of `layers` hold, read afresh.
pub(crate) fn reopen(size: u64, layers: &[Arc<Layer>]) -> Stack {
    Stack::new(size, layers.iter().map(|layer| open_checked(layer.name())).collect()).unwrap()
}

/// The file of a `size`-byte layer, as `fill` writes it.
pub(crate) fn layer_bytes(size: u64, fill: impl FnOnce(&mut LayerWriter)) -> Vec<u8> {
    let dir = temp_dir();
    let mut writer = LayerWriter::new(&dir, size);
    fill(&mut writer);
    fs::read(&writer.finish().unwrap()[0].path).unwrap()
}

// The next two functions start from a buffer of garbage, to check that a read fills all of it.
pub(crate) fn stack_content(stack: &Stack) -> Vec<u8> {
    let mut buf = vec![0xee; stack.size() as usize];
    stack.read_at(&mut buf, 0).unwrap();
    buf
}

pub(crate) fn disk_content(disk: &Disk) -> Vec<u8> {
    let mut buf = vec![0xee; disk.size() as usize];
    disk.read_at(&mut buf, 0).unwrap();
    buf
}

#[track_caller]
pub(crate) fn assert_same(actual: &[u8], expected: &[u8]) {
    if actual != expected {
        let at = actual.iter().zip(expected).position(|(a, b)| a != b);
        panic!("{} bytes differ from the {} expected, at {at:?}", actual.len(), expected.len());
    }
}

pub(crate) fn files(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The bytes that a file takes on its filesystem.
pub(crate) fn allocated(path: impl AsRef<Path>) -> u64 {
    fs::metadata(path).unwrap().blocks() * 512
}

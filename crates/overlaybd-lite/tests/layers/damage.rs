//! Damaged layers give an error that names the file, and never a panic.

use std::sync::{Arc, LazyLock};

use overlaybd_lite::{Error, Layer, SECTOR, Stack};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::reference::word;
use crate::support::*;
use crate::wrappers::{ZFile, pax_tar, plain_tar};

const SIZE: u64 = 8 * PAGE;

static LAYER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    layer_bytes(SIZE, |writer| {
        writer.write(SECTOR, &pattern(1, PAGE)).unwrap();
        writer.zero(2 * PAGE, PAGE).unwrap();
        writer.write(5 * PAGE, &pattern(2, 3 * SECTOR)).unwrap();
    })
});

/// The layer in each wrapping, and whether checksums cover all that a reader uses of it.
static BLOBS: LazyLock<[(Vec<u8>, bool); 7]> = LazyLock::new(|| {
    [
        (LAYER.clone(), false),
        (plain_tar(&LAYER), false),
        (ZFile::LZ4.unchecked().wrap(&LAYER), false),
        (ZFile::ZSTD.unchecked().wrap(&LAYER), false),
        (ZFile::LZ4.wrap(&LAYER), true),
        (ZFile::ZSTD.wrap(&LAYER), true),
        (pax_tar(&ZFile::LZ4.wrap(&LAYER)), true),
    ]
});

/// Reads the start of the image in `blob`. An error must report damage to this file, and its message is
/// returned.
fn read(blob: Vec<u8>) -> Result<Vec<u8>, String> {
    let mut buf = vec![0xee; SIZE as usize];
    let result = Layer::open(Bytes(blob)).and_then(|layer| {
        Stack::new(layer.size().max(SIZE), vec![Arc::new(layer)])?.read_at(&mut buf, 0)
    });
    result.map(|()| buf).map_err(|error| {
        assert!(matches!(error, Error::Damaged { .. }), "{error:?}");
        assert!(error.to_string().contains(Bytes::NAME), "{error}");
        assert_eq!(error.raw_os_error(), libc::EIO);
        error.to_string()
    })
}

/// For each blob, the offsets to corrupt: those of meaningful bytes, and not of the padding between them.
static TARGETS: LazyLock<[Vec<usize>; 7]> = LazyLock::new(|| {
    BLOBS.each_ref().map(|(blob, _)| {
        let varied = |&at: &usize| blob[at.saturating_sub(8)..at].iter().any(|&b| b != blob[at]);
        (0..blob.len()).filter(varied).collect()
    })
});

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn corruption_never_panics_and_never_gets_past_a_checksum(
        wrapping in 0..BLOBS.len(),
        changes in prop::collection::vec(
            (any::<Index>(), 1..=8usize, prop_oneof![any::<u8>(), Just(0), Just(0xff)]),
            1..4,
        ),
    ) {
        let (mut blob, checked) = BLOBS[wrapping].clone();
        for (target, len, byte) in changes {
            blob[*target.get(&TARGETS[wrapping])..].iter_mut().take(len).for_each(|b| *b = byte);
        }
        if let (Ok(content), true) = (read(blob), checked) {
            assert_same(&content, &read(LAYER.clone()).unwrap());
        }
    }

    #[test]
    fn truncation_is_an_error_unless_all_that_is_lost_is_unused(
        wrapping in 0..BLOBS.len(),
        len in any::<Index>(),
    ) {
        let blob = &BLOBS[wrapping].0;
        if let Ok(content) = read(blob[..len.index(blob.len())].to_vec()) {
            prop_assert_ne!(wrapping, 0, "a bare layer needs its last byte");
            assert_same(&content, &read(LAYER.clone()).unwrap());
        }
    }
}

#[track_caller]
fn assert_refused(blob: &[u8], at: usize, value: u64, reason: &str) {
    let mut blob = blob.to_vec();
    blob[at..at + 8].copy_from_slice(&value.to_le_bytes());
    let message = read(blob).map(drop).expect_err(reason);
    assert!(message.contains(reason), "{message}");
}

#[test]
fn each_fault_in_a_layer_is_named() {
    let trailer = LAYER.len() - 4096;
    let index = word(&LAYER, trailer + 32) as usize;
    for (at, value, reason) in [
        (8, 0, "no LSMT, ZFile or tar header"),
        (28, 6, "header has flags 0x6"),
        (trailer, 0, "no trailer"),
        (trailer + 28, 2, "trailer has flags 0x2"),
        (trailer + 32, u64::MAX - 511, "cannot be at"),
        (trailer + 32, 0, "cannot be at 0"),
        (trailer + 40, u64::MAX, "more than 1000000"),
        (trailer + 40, 1000, "an index of 1000 entries"),
        (trailer + 48, u64::MAX, "cannot address"),
        (trailer + 48, PAGE, "entry 0 passes the end"),
        (trailer + 56, u64::MAX, "not a UUID"),
        (index, 1, "entry 0 is empty"),
        (index + 8, 7, "entry 0 points outside"),
        (index + 8, (1 << 55) - 1, "entry 0 points outside"),
        (index + 16, 1 << 50, "entry 1 starts before"),
    ] {
        assert_refused(&LAYER, at, value, reason);
    }
}

#[test]
fn each_fault_in_a_wrapper_is_named() {
    let old = ZFile::LZ4.unchecked().wrap(&LAYER);
    let trailer = old.len() - 512;
    assert_refused(&old, trailer, 0, "ZFile trailer");
    assert_refused(&old, trailer + 40, u64::MAX, "cut short");
    assert_refused(&old, trailer + 48, u64::MAX, "disagree");
    assert_refused(&old, trailer + 72, 1 << 32, "cannot be 0 bytes");
    assert_refused(&old, trailer + 76, 0, "codec 0");
    assert_refused(&old, word(&old, trailer + 40) as usize, u64::MAX, "impossible length");

    let modern = ZFile::LZ4.wrap(&LAYER);
    assert_refused(&modern, 200, 1, "ZFile header");
    assert_refused(&modern, 520, 1, "block 0 fails its checksum");
    assert_refused(&modern, word(&modern, 40) as usize, 1 << 32 | 1, "table fails its checksum");

    let tar = pax_tar(&LAYER);
    assert_refused(&tar, 512, 0, "gives no size");
    assert_refused(&tar, 512 + 19, u64::from_le_bytes(*b"99999999"), "cut short");
    assert_refused(&tar, 1024, 0, "regular file");
}

#[test]
fn a_missing_file_is_named() {
    let path = temp_dir().path().join("absent.lsmt");
    assert!(Layer::open_file(path).unwrap_err().to_string().ends_with("absent.lsmt"));
}

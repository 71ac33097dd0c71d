//! Layers made by overlaybd's own tools, from the folder that `OVERLAYBD_SAMPLES` names.
//!
//! Each sample is read twice: by the crate, and by a naive decoder whose output is checked against known
//! figures and a known SHA-256. The two must agree on the start of every entry and on all its non-zero data.

use std::io::{Write, stderr};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::{env, fs};

use overlaybd_lite::{Layer, Stack};

use crate::reference::word;
use crate::support::*;

static ZEROS: [u8; 65536] = [0; 65536];

struct Figures {
    blocks: u64,
    lsmt_len: usize,
    lsmt_sha256: &'static str,
    /// The counts of all entries, of those that are not padding, and of those that are zeroed.
    entries: (usize, usize, usize),
}

#[expect(clippy::explicit_write, reason = "the test harness would swallow `eprintln!`")]
fn sample(name: &str) -> Option<PathBuf> {
    let why = match env::var_os("OVERLAYBD_SAMPLES").map(|dir| Path::new(&dir).join(name)) {
        Some(path) if path.exists() => return Some(path),
        Some(path) => format!("{} does not exist", path.display()),
        None => "OVERLAYBD_SAMPLES is not set".to_owned(),
    };
    writeln!(stderr(), "SKIPPED the upstream sample {name}: {why}").unwrap();
    None
}

#[test]
fn the_upstream_empty_filesystem_is_read_exactly() {
    let Some(archive) = sample("ext4_64.tar.gz") else { return };
    let tar = Command::new("tar").arg("-xzOf").arg(archive).arg("ext4_64").output().unwrap();
    assert_eq!(tar.stdout.len(), 4_737_695, "{}", String::from_utf8_lossy(&tar.stderr));
    let figures = Figures {
        blocks: 132_309,
        lsmt_len: 541_937_664,
        lsmt_sha256: "799dbd74cbcfbd7f37611057130b20fda0e1e671280df97cc3a05d73620d5ac7",
        entries: (8448, 8323, 8209),
    };
    check(Layer::open(Bytes(tar.stdout.clone())).unwrap(), &tar.stdout, &figures);
}

#[test]
fn the_upstream_hello_world_layer_is_read_exactly() {
    let name = "022231c3f1af70e0cc42f0c3781eabf174cff608210585bf93fc83e16d33672d";
    let Some(path) = sample(name) else { return };
    let blob = fs::read(&path).unwrap();
    assert_eq!(blob.len(), 642_560);
    let figures = Figures {
        blocks: 17_463,
        lsmt_len: 71_528_448,
        lsmt_sha256: "39195424aa10572fe002262190877b4306a66be9c62c8f1594141b01dc79c2ea",
        entries: (768, 515, 0),
    };
    check(Layer::open_file(path).unwrap(), &blob[1536..][..639_491], &figures);
}

fn check(layer: Layer, zfile: &[u8], figures: &Figures) {
    let lsmt = decompress(zfile, figures.blocks);
    assert_eq!(lsmt.len(), figures.lsmt_len);
    assert_eq!(sha256(&lsmt), figures.lsmt_sha256);

    let trailer = &lsmt[lsmt.len() - 4096..];
    let index = &lsmt[word(trailer, 32) as usize..][..16 * word(trailer, 40) as usize];
    let real: Vec<_> = index.chunks(16).filter(|entry| word(entry, 0) != (1 << 50) - 1).collect();
    let is_zeroed = |entry: &[u8]| entry[14] >> 7 == 1;
    let zeroed = real.iter().filter(|entry| is_zeroed(entry)).count();
    assert_eq!((index.len() / 16, real.len(), zeroed), figures.entries);

    assert_eq!(layer.size(), 64 << 30);
    let mut unaccounted = layer.data_bytes();
    let stack = Stack::new(layer.size(), vec![Arc::new(layer)]).unwrap();
    let read = |offset: u64, len: u64| {
        let mut buf = vec![0xee; len as usize];
        stack.read_at(&mut buf, offset).unwrap();
        buf
    };
    for entry in real {
        let offset = (word(entry, 0) << 14 >> 14) * 512;
        let len = (word(entry, 0) >> 50) * 512;
        if is_zeroed(entry) {
            assert_eq!(read(offset, 512), [0; 512]);
        } else {
            let place = (word(entry, 8) << 9 >> 9) * 512;
            let pieces = lsmt[place as usize..][..len as usize].chunks(ZEROS.len());
            for (at, piece) in (offset..).step_by(ZEROS.len()).zip(pieces) {
                if at == offset || piece != ZEROS {
                    assert_same(&read(at, piece.len() as u64), piece);
                }
            }
            unaccounted -= len;
        }
    }
    assert_eq!(unaccounted, 0);
    assert_eq!(read(1024 + 56, 2), [0x53, 0xef], "the magic of an ext4 superblock");
}

/// Both samples have LZ4 blocks of 4 KiB, each with a checksum.
fn decompress(zfile: &[u8], blocks: u64) -> Vec<u8> {
    let trailer = &zfile[zfile.len() - 512..];
    assert_eq!(word(trailer, 48), blocks);
    let table = zfile[word(trailer, 40) as usize..].as_chunks().0;
    let mut lsmt = vec![0; word(trailer, 56) as usize];
    let mut rest = &zfile[512..];
    // Most blocks repeat the one before, and a debug build is slow to decompress them.
    let mut previous = &[][..];
    let mut decoded = [0; 4096];
    for (block, len) in lsmt.chunks_mut(4096).zip(table) {
        let stored = rest.split_off(..u32::from_le_bytes(*len) as usize).unwrap();
        if stored != previous {
            lz4_flex::block::decompress_into(&stored[..stored.len() - 4], &mut decoded).unwrap();
            previous = stored;
        }
        block.copy_from_slice(&decoded[..block.len()]);
    }
    lsmt
}

/// Hashes with coreutils' `sha256sum`, since a debug build is slow to hash half a gigabyte.
fn sha256(bytes: &[u8]) -> String {
    let mut child =
        Command::new("sha256sum").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(bytes).unwrap();
    String::from_utf8_lossy(&child.wait_with_output().unwrap().stdout[..64]).into_owned()
}

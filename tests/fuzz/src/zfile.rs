//! Compressed layers. They are read as any layer is, so this target differs in its seeds alone.

use std::fs;

use ruzstd::encoding::{CompressionLevel, compress_to_vec};

use crate::checksums::{self, HEADER_IS_FINAL, RECORD, at, number};
use crate::{Target, layer};

pub(crate) const TARGET: Target = Target { name: "zfile", run: layer::run, seeds };

fn seeds() -> Vec<Vec<u8>> {
    let forms = |layer: Vec<u8>| {
        let file = tempfile::NamedTempFile::new().unwrap();
        overlaybd_lite::wrap(&layer[..], file.as_file()).unwrap();
        let archived = fs::read(file).unwrap();
        let lz4 = &archived[3 * RECORD..];
        let table_end = number(&lz4[at::TABLE_OFFSET..][..8]) + 4 * layer.len().div_ceil(4096);
        let lz4 = lz4[..table_end + RECORD].to_vec();

        let mut with_trailer = lz4.clone();
        with_trailer[at::FLAGS] &= !HEADER_IS_FINAL;
        checksums::repair(&mut with_trailer);
        [zstd(&layer, &lz4, 4096), zstd(&layer, &lz4, 65536), with_trailer, lz4, archived]
    };
    layer::samples().into_iter().flat_map(forms).collect()
}

/// The product reads zstd and does not write it, so this borrows the header of an LZ4 file.
fn zstd(layer: &[u8], lz4: &[u8], block_len: usize) -> Vec<u8> {
    let mut file = lz4[..RECORD].to_vec();
    let mut table = Vec::<u8>::new();
    for block in layer.chunks(block_len) {
        let stored = compress_to_vec(block, CompressionLevel::Fastest);
        table.extend(&stored.len().to_le_bytes()[..4]);
        file.extend(stored);
    }
    for (at, len, value) in [
        (at::TABLE_OFFSET, 8, file.len()),
        (at::BLOCK_COUNT, 8, table.len() / 4),
        (at::BLOCK_LEN, 4, block_len),
        (at::CODEC, 1, 2),
        (at::HAS_BLOCK_CRCS, 1, 0),
    ] {
        file[at..][..len].copy_from_slice(&value.to_le_bytes()[..len]);
    }
    file.extend(table);
    checksums::repair(&mut file);
    file
}

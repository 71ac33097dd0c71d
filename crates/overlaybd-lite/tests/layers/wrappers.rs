//! Layers inside ZFile and tar. The tests have a writer of their own, for the forms that the crate only reads.

use std::sync::Arc;

use overlaybd_lite::{Layer, Stack};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};

use crate::support::*;

fn crc(seed: u32, bytes: &[u8]) -> [u8; 4] {
    let mut digest =
        crc_fast::Digest::new_with_init_state(crc_fast::CrcAlgorithm::Crc32Iscsi, seed.into());
    digest.update(bytes);
    u32::try_from(digest.get_state()).unwrap().to_le_bytes()
}

type Compress = fn(&[u8]) -> Vec<u8>;

#[derive(Clone, Copy)]
pub(crate) struct ZFile {
    /// The algorithm's number, and a function that compresses a block with it.
    codec: (u8, Compress),
    block_len: u32,
    /// Whether the file has checksums and a final header. Files from the oldest writers have neither.
    modern: bool,
}

impl ZFile {
    pub(crate) const LZ4: Self =
        Self { codec: (1, lz4_flex::block::compress), block_len: 4096, modern: true };
    pub(crate) const ZSTD: Self =
        Self { codec: (2, |block| compress_to_vec(block, CompressionLevel::Fastest)), ..Self::LZ4 };

    pub(crate) fn unchecked(self) -> Self {
        Self { modern: false, ..self }
    }

    pub(crate) fn wrap(self, layer: &[u8]) -> Vec<u8> {
        let mut blocks = Vec::new();
        let mut table = Vec::new();
        for block in layer.chunks(self.block_len as usize) {
            let mut stored = self.codec.1(block);
            if self.modern {
                stored.extend(crc(100_007, &stored));
            }
            table.extend((stored.len() as u32).to_le_bytes());
            blocks.extend(stored);
        }
        let record = |flags: u64, is_final: bool| {
            let mut record = b"ZFile\0\x01\0tuji.yyf@Alibaba\x60\0\0\0\0\0\0\0".to_vec();
            record.extend(flags.to_le_bytes());
            for value in [512 + blocks.len(), table.len() / 4, layer.len()] {
                record.extend(if is_final { value as u64 } else { u64::MAX }.to_le_bytes());
            }
            record.extend(if self.modern { crc(0, &table) } else { [0xcc; 4] });
            record.resize(512, 0);
            record[72..76].copy_from_slice(&self.block_len.to_le_bytes());
            record[76] = self.codec.0;
            record[88] = self.modern.into();
            let digest = if self.modern { crc(0, &record) } else { [0xcc; 4] };
            record[28..32].copy_from_slice(&digest);
            record
        };
        let (header, trailer) = if self.modern { (0x1b, 0x16) } else { (0xcc03, 0xcc06) };
        let header = record(header, self.modern);
        let trailer = record(trailer, true);
        [header, blocks, table, trailer].concat()
    }
}

fn tar_member(name: &str, kind: u8, stated_len: usize, content: &[u8]) -> Vec<u8> {
    let mut member = vec![0; 512];
    member[..name.len()].copy_from_slice(name.as_bytes());
    member[124..135].copy_from_slice(format!("{stated_len:11o}").as_bytes());
    member[148..156].fill(b' ');
    member[156] = kind;
    member[257..265].copy_from_slice(b"ustar\x0000");
    let sum: u32 = member.iter().copied().map(u32::from).sum();
    member[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    member.extend(content);
    member.resize(member.len().next_multiple_of(512), 0);
    member
}

pub(crate) fn plain_tar(payload: &[u8]) -> Vec<u8> {
    [tar_member("overlaybd.commit", b'0', payload.len(), payload), vec![0; 1024]].concat()
}

pub(crate) fn pax_tar(payload: &[u8]) -> Vec<u8> {
    let records = format!("11 mtime=0\n19 size={:010}\n", payload.len());
    let pax = tar_member("overlaybd.pax", b'x', records.len(), records.as_bytes());
    [pax, tar_member("overlaybd.commit", b'0', 0, payload), vec![0; 1024]].concat()
}

fn stack_of(blob: Vec<u8>) -> Stack {
    let layer = Layer::open(Bytes(blob)).unwrap();
    Stack::new(layer.size(), vec![Arc::new(layer)]).unwrap()
}

#[test]
fn every_wrapping_reads_as_the_bare_layer() {
    let data = pattern(1, MIB + 3 * PAGE);
    let layer = layer_bytes(data.len() as u64, |writer| writer.write(0, &data).unwrap());
    let lz4 = ZFile::LZ4.wrap(&layer);
    for blob in [
        plain_tar(&layer),
        pax_tar(&layer),
        plain_tar(&lz4),
        pax_tar(&lz4),
        lz4,
        ZFile { block_len: 65536, ..ZFile::LZ4.unchecked() }.wrap(&layer),
        ZFile { block_len: 32768, ..ZFile::ZSTD }.wrap(&layer),
    ] {
        let stack = stack_of(blob);
        assert_same(&stack_content(&stack), &data);
        for (offset, len) in [(1, 1), (4095, 2), (70_001, 100_000), (data.len() - 7, 7)] {
            let mut buf = vec![0; len];
            stack.read_at(&mut buf, offset as u64).unwrap();
            assert_same(&buf, &data[offset..][..len]);
        }
    }
}

#[test]
fn a_wrapped_layer_is_what_the_other_writer_makes_and_is_not_wrapped_twice() {
    let wrapped = |bytes: &[u8]| {
        let file = tempfile::NamedTempFile::new().unwrap();
        overlaybd_lite::wrap(bytes, file.as_file()).unwrap();
        std::fs::read(file).unwrap()
    };
    let data = pattern(1, MIB + 3 * PAGE);
    let layer = layer_bytes(data.len() as u64, |writer| writer.write(0, &data).unwrap());
    let blob = wrapped(&layer);
    let zfile = ZFile::LZ4.wrap(&layer);
    assert_same(&blob[1536..][..zfile.len()], &zfile);
    assert_same(&wrapped(&blob), &blob);

    let mut archive = tar::Archive::new(&blob[..]);
    let sizes = Vec::from_iter(archive.entries().unwrap().map(|member| member.unwrap().size()));
    assert_eq!(sizes, [zfile.len() as u64]);
    assert!([&layer, &zfile, &blob].into_iter().all(|it| overlaybd_lite::is_layer(&it[..512])));
    assert_same(&stack_content(&stack_of(blob)), &data);
}

#[test]
fn a_block_from_the_zstd_library_is_decoded() {
    /// The page below, through `zstd -3 --no-check`.
    const FRAME: &str = "\
        28b52ffd60000fc50200a208110bb0b50d64d2d6fa0d6e40074f8660b764bbb35d149bd23aa21e69\
        52b824dcd0477ac35c3293f8c823f80aa6808be48e3c22b77675937bb223f668f6e2058fdc5df31d\
        01050063ef98931c7cd358e38a55785b8319";
    let squares: String = (0..40).map(|n| format!("{}\n", n * n)).collect();
    let page = &squares.repeat(99).into_bytes()[..4096];
    let layer = layer_bytes(PAGE, |writer| writer.write(0, page).unwrap());
    let compress = |block: &[u8]| match block {
        [b'0', b'\n', ..] => hex::decode(FRAME).unwrap(),
        _ => ZFile::ZSTD.codec.1(block),
    };
    let blob = ZFile { codec: (2, compress), ..ZFile::ZSTD }.wrap(&layer);
    assert_same(&stack_content(&stack_of(blob)), page);
}

//! ZFile, a file compressed in blocks: `header | dictionary | blocks | jump table | trailer`.
//!
//! Old writers left uninitialised memory in the fields that they did not use, so unknown flags and reserved
//! bytes are ignored. The jump table is checked piece by piece as it is read, so a false block count cannot
//! cause a huge allocation.

use std::io::{self, Read, Write};
use std::ops::Range;

use ruzstd::decoding::FrameDecoder;

use super::Window;
use crate::format::field;
use crate::range::{self, in_buffer, to_usize};
use crate::{CHUNK, Result};

pub(super) const MAGIC: &[u8; 24] = b"ZFile\0\x01\0tuji.yyf@Alibaba";
const HEADER_LEN: u64 = 512;
const BLOCK_LENS: Range<u64> = 4096..65536 + 1;
const BLOCK_CRC_SEED: u32 = 100_007;

/// The largest zstd window that a block may ask for, and so the most that it can make us allocate.
const MAX_ZSTD_WINDOW: u64 = 8 << 20;

/// Offsets within the header and the trailer.
mod at {
    pub(super) const STRUCT_LEN: usize = 24;
    pub(super) const DIGEST: usize = 28;
    pub(super) const FLAGS: usize = 32;
    pub(super) const TABLE_OFFSET: usize = 40;
    pub(super) const BLOCK_COUNT: usize = 48;
    pub(super) const LEN: usize = 56;
    pub(super) const TABLE_CRC: usize = 64;
    pub(super) const BLOCK_LEN: usize = 72;
    pub(super) const CODEC: usize = 76;
    pub(super) const USES_DICTIONARY: usize = 78;
    pub(super) const DICTIONARY_LEN: usize = 84;
    pub(super) const HAS_BLOCK_CRCS: usize = 88;
}

const IS_HEADER: u8 = 1 << 0;
const IS_DATA: u8 = 1 << 1;
const IS_SEALED: u8 = 1 << 2;
const HEADER_IS_FINAL: u8 = 1 << 3;
const HAS_DIGESTS: u8 = 1 << 4;

enum Codec {
    Lz4,
    Zstd,
}

pub(super) struct ZFile {
    codec: Codec,
    len: u64,
    block_len: u64,
    has_block_crcs: bool,
    /// Block `i` is stored at `bounds[i]..bounds[i + 1]`.
    bounds: Vec<u64>,
}

impl ZFile {
    /// Loads the jump table, or gives `None` if `file` is not a ZFile.
    pub(super) fn detect(file: &Window) -> Result<Option<Self>> {
        let header = file.record(0)?;
        if !header.starts_with(MAGIC) {
            return Ok(None);
        }
        let record = final_record(file, header)?;
        let codec = match record[at::CODEC] {
            1 => Codec::Lz4,
            2 => Codec::Zstd,
            other => return Err(file.damaged(format!("ZFile codec {other} is not LZ4 or zstd"))),
        };
        if record[at::USES_DICTIONARY] != 0 {
            return Err(file.damaged("ZFile dictionaries are not supported"));
        }
        let block_len = u64::from(u32_at(&record, at::BLOCK_LEN));
        if !block_len.is_power_of_two() || !BLOCK_LENS.contains(&block_len) {
            return Err(file.damaged(format!("ZFile blocks cannot be {block_len} bytes long")));
        }
        let len = u64_at(&record, at::LEN);
        if u64_at(&record, at::BLOCK_COUNT) != len.div_ceil(block_len) {
            return Err(file.damaged("its ZFile length and block count disagree"));
        }
        let has_block_crcs = record[at::HAS_BLOCK_CRCS] != 0;
        let bounds = read_table(file, &record, block_len)?;
        Ok(Some(Self { codec, len, block_len, has_block_crcs, bounds }))
    }

    /// The uncompressed length.
    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// Reads uncompressed bytes, fetching the blocks of up to a [`CHUNK`] at once.
    pub(super) fn read_at(&self, file: &Window, buf: &mut [u8], offset: u64) -> Result<()> {
        let mut stored = Vec::new();
        let mut partial = Vec::new();
        let mut zstd = None;
        for chunk in range::split(offset..offset + buf.len() as u64, CHUNK) {
            let base = self.place(chunk.start).start;
            stored.resize(to_usize(self.place(chunk.end - 1).end - base), 0);
            file.read_at(&mut stored, base)?;

            for wanted in range::split(chunk, self.block_len) {
                let number = wanted.start / self.block_len;
                let block = number * self.block_len..self.len.min((number + 1) * self.block_len);
                let input = &stored[in_buffer(&self.place(block.start), base)];
                let output = &mut buf[in_buffer(&wanted, offset)];
                let damaged = |why| file.damaged(format!("ZFile block {number} {why}"));
                if wanted == block {
                    self.decode(input, output, &mut zstd).map_err(damaged)?;
                } else {
                    partial.resize(to_usize(block.end - block.start), 0);
                    self.decode(input, &mut partial, &mut zstd).map_err(damaged)?;
                    output.copy_from_slice(&partial[in_buffer(&wanted, block.start)]);
                }
            }
        }
        Ok(())
    }

    /// Where the block that holds uncompressed byte `offset` is stored.
    fn place(&self, offset: u64) -> Range<u64> {
        let number = to_usize(offset / self.block_len);
        self.bounds[number]..self.bounds[number + 1]
    }

    fn decode(
        &self,
        mut input: &[u8],
        output: &mut [u8],
        zstd: &mut Option<FrameDecoder>,
    ) -> Result<(), &'static str> {
        if self.has_block_crcs {
            let (body, sum) = input.split_last_chunk().ok_or("is shorter than its checksum")?;
            if crc(BLOCK_CRC_SEED, body) != u32::from_le_bytes(*sum) {
                return Err("fails its checksum");
            }
            input = body;
        }
        let len = match self.codec {
            Codec::Lz4 => lz4_flex::block::decompress_into(input, output).ok(),
            Codec::Zstd => {
                let decoder = zstd.get_or_insert_with(FrameDecoder::new);
                decoder.set_max_window_size(MAX_ZSTD_WINDOW);
                decoder.decode_all(input, output).ok()
            }
        };
        if len == Some(output.len()) { Ok(()) } else { Err("does not decompress to a block") }
    }
}

/// Returns the authoritative record: the header if the writer rewrote it with final values, else the trailer.
fn final_record(file: &Window, header: [u8; 512]) -> Result<[u8; 512]> {
    if header[at::FLAGS] & IS_HEADER == 0 || !digest_holds(header) {
        return Err(file.damaged("its ZFile header is corrupt"));
    }
    if header[at::FLAGS] & HEADER_IS_FINAL != 0 {
        return Ok(header);
    }
    let trailer = file.record(file.len - HEADER_LEN)?;
    let kind = trailer[at::FLAGS] & (IS_HEADER | IS_DATA | IS_SEALED);
    if !trailer.starts_with(MAGIC) || kind != IS_DATA | IS_SEALED || !digest_holds(trailer) {
        return Err(file.damaged("its ZFile trailer is missing or corrupt"));
    }
    Ok(trailer)
}

fn digest_holds(mut record: [u8; 512]) -> bool {
    let digest = u32_at(&record, at::DIGEST);
    record[at::DIGEST..][..4].fill(0);
    record[at::FLAGS] & HAS_DIGESTS == 0 || crc(0, &record) == digest
}

/// Turns the table of stored lengths into the bounds of the blocks.
fn read_table(file: &Window, record: &[u8; 512], block_len: u64) -> Result<Vec<u64>> {
    let start = u64_at(record, at::TABLE_OFFSET);
    let len = 4 * u64_at(record, at::BLOCK_COUNT);
    file.check(start, len)?;
    let mut end = HEADER_LEN + u64::from(u32_at(record, at::DICTIONARY_LEN));
    let mut bounds = vec![end];
    let mut bytes = Vec::new();
    let mut sum = 0;
    for chunk in range::split(0..len, CHUNK) {
        bytes.resize(to_usize(chunk.end - chunk.start), 0);
        file.read_at(&mut bytes, start + chunk.start)?;
        sum = crc(sum, &bytes);
        for entry in bytes.chunks_exact(4) {
            let stored_len = u64::from(u32_at(entry, 0));
            end += stored_len;
            if stored_len == 0 || stored_len > 2 * block_len || end > start {
                let number = bounds.len() - 1;
                return Err(file.damaged(format!("ZFile block {number} has an impossible length")));
            }
            bounds.push(end);
        }
    }
    if record[at::FLAGS] & HAS_DIGESTS != 0 && sum != u32_at(record, at::TABLE_CRC) {
        return Err(file.damaged("its ZFile jump table fails its checksum"));
    }
    bounds.shrink_to_fit();
    Ok(bounds)
}

/// Compresses `input` as overlaybd's own tools do by default: LZ4, in checksummed blocks of 4 KiB. It writes
/// a blank header, and returns the output's length and the real header for the caller to put in its place.
pub(super) fn compress(
    mut input: impl Read,
    output: &mut impl Write,
) -> io::Result<(u64, [u8; 512])> {
    const BLOCK_LEN: u32 = 4096;
    let mut block = Vec::new();
    let mut table = Vec::new();
    let mut len = 0;
    let mut end = HEADER_LEN;
    output.write_all(&[0; 512])?;
    while input.by_ref().take(BLOCK_LEN.into()).read_to_end(&mut block)? > 0 {
        let mut stored = lz4_flex::block::compress(&block);
        stored.extend(crc(BLOCK_CRC_SEED, &stored).to_le_bytes());
        output.write_all(&stored)?;
        table.extend(u32::try_from(stored.len()).map_err(io::Error::other)?.to_le_bytes());
        len += block.len() as u64;
        end += stored.len() as u64;
        block.clear();
    }
    let record = |flags: u8| {
        let mut record = [0; 512];
        let fields: [(usize, &[u8]); 10] = [
            (0, MAGIC),
            (at::STRUCT_LEN, &96_u32.to_le_bytes()),
            (at::FLAGS, &[flags | IS_DATA | HAS_DIGESTS]),
            (at::TABLE_OFFSET, &end.to_le_bytes()),
            (at::BLOCK_COUNT, &(table.len() as u64 / 4).to_le_bytes()),
            (at::LEN, &len.to_le_bytes()),
            (at::TABLE_CRC, &crc(0, &table).to_le_bytes()),
            (at::BLOCK_LEN, &BLOCK_LEN.to_le_bytes()),
            (at::CODEC, &[1]),
            (at::HAS_BLOCK_CRCS, &[1]),
        ];
        fields
            .into_iter()
            .for_each(|(at, bytes)| record[at..][..bytes.len()].copy_from_slice(bytes));
        let digest = crc(0, &record);
        record[at::DIGEST..][..4].copy_from_slice(&digest.to_le_bytes());
        record
    };
    output.write_all(&table)?;
    output.write_all(&record(IS_SEALED))?;
    Ok((end + table.len() as u64 + HEADER_LEN, record(IS_HEADER | HEADER_IS_FINAL)))
}

/// CRC-32C without the usual inversion before and after.
fn crc(seed: u32, bytes: &[u8]) -> u32 {
    let mut digest =
        crc_fast::Digest::new_with_init_state(crc_fast::CrcAlgorithm::Crc32Iscsi, seed.into());
    digest.update(bytes);
    u32::try_from(digest.get_state()).expect("a CRC-32 has 32 bits")
}

fn u32_at(record: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(field(record, at))
}

fn u64_at(record: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(field(record, at))
}

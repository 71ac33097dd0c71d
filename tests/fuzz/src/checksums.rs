//! Puts right the checksums of a layer's wrappers, so that a mutation reaches what they guard.
//!
//! It follows the formats as far as the bytes allow, and leaves the rest as it is.

/// The length of a tar header, and of a ZFile's header and trailer.
pub(crate) const RECORD: usize = 512;

/// Offsets within a ZFile's header and trailer.
pub(crate) mod at {
    pub(crate) const DIGEST: usize = 28;
    pub(crate) const FLAGS: usize = 32;
    pub(crate) const TABLE_OFFSET: usize = 40;
    pub(crate) const BLOCK_COUNT: usize = 48;
    pub(crate) const TABLE_CRC: usize = 64;
    pub(crate) const BLOCK_LEN: usize = 72;
    pub(crate) const CODEC: usize = 76;
    pub(crate) const DICTIONARY_LEN: usize = 84;
    pub(crate) const HAS_BLOCK_CRCS: usize = 88;
}

pub(crate) const HEADER_IS_FINAL: u8 = 1 << 3;

pub(crate) fn repair(blob: &mut [u8]) {
    let start = match repair_tar_header(blob, 0) {
        None => 0,
        Some(b'x') => repair_tar_header(blob, 2 * RECORD).map_or(0, |_| 3 * RECORD),
        Some(_) => RECORD,
    };
    let file = &mut blob[start..];
    if !file.starts_with(b"ZFile") || file.len() < RECORD {
        return;
    }
    let record = if file[at::FLAGS] & HEADER_IS_FINAL == 0 { file.len() - RECORD } else { 0 };
    repair_blocks(file, record);
    for record in [0, record] {
        let record = &mut file[record..][..RECORD];
        record[at::DIGEST..][..4].fill(0);
        let digest = crc(0, record);
        record[at::DIGEST..][..4].copy_from_slice(&digest);
    }
}

/// Gives the kind of the member, if there is a header at `offset`.
fn repair_tar_header(blob: &mut [u8], offset: usize) -> Option<u8> {
    let header = blob.get_mut(offset..offset + RECORD).filter(|it| it[257..262] == *b"ustar")?;
    header[148..156].fill(b' ');
    let sum: u32 = header.iter().copied().map(u32::from).sum();
    header[148..156].copy_from_slice(format!("{sum:07o}\0").as_bytes());
    Some(header[156])
}

/// Repairs the jump table that the header or trailer at `record` describes, and its blocks.
fn repair_blocks(file: &mut [u8], record: usize) -> Option<()> {
    let field = |at, len| number(&file[record + at..][..len]);
    let table = file.get(field(at::TABLE_OFFSET, 8)..)?;
    let table = table.get(..field(at::BLOCK_COUNT, 8).checked_mul(4)?)?.to_vec();
    let mut start = RECORD + field(at::DICTIONARY_LEN, 4);
    let has_crcs = field(at::HAS_BLOCK_CRCS, 1) != 0;
    file[record + at::TABLE_CRC..][..4].copy_from_slice(&crc(0, &table));
    for len in table.chunks(4).map(number).take_while(|_| has_crcs) {
        let (body, sum) = file.get_mut(start..start + len)?.split_last_chunk_mut()?;
        *sum = crc(100_007, body);
        start += len;
    }
    Some(())
}

/// Reads up to eight little-endian bytes.
pub(crate) fn number(bytes: &[u8]) -> usize {
    bytes.iter().rfold(0, |number, byte| number << 8 | usize::from(*byte))
}

fn crc(seed: u32, bytes: &[u8]) -> [u8; 4] {
    let mut digest =
        crc_fast::Digest::new_with_init_state(crc_fast::CrcAlgorithm::Crc32Iscsi, seed.into());
    digest.update(bytes);
    u32::try_from(digest.get_state()).unwrap().to_le_bytes()
}

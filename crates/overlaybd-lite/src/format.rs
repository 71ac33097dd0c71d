//! The bytes of a sealed LSMT layer: `header | data | index | trailer`, all little-endian.
//!
//! The header and the trailer share a layout, and the trailer's values are authoritative. Decoding validates
//! every field that it uses. Its error messages complete the sentence "... is not a valid layer: ".

use uuid::Uuid;

use crate::extent::{self, Extent};
use crate::{Error, LayerId, MAX_ENTRIES, Result, SECTOR};

/// The length of the header and of the trailer, and so also the offset of the first data.
pub(crate) const HEADER_LEN: u64 = 4096;
pub(crate) type Header = [u8; 4096];

pub(crate) const ENTRY_LEN: usize = 16;

/// The longest entry that is written: the largest multiple of 4 KiB that fits the 14-bit length in sectors.
pub(crate) const MAX_ENTRY_BYTES: u64 = 16376 * SECTOR;

const MAGIC: &[u8; 24] =
    b"LSMT\0\x01\x02\0\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a";
const STRUCT_LEN: u32 = 390;

/// Offsets within the header and the trailer.
mod at {
    pub(super) const STRUCT_LEN: usize = 24;
    pub(super) const FLAGS: usize = 28;
    pub(super) const INDEX_OFFSET: usize = 32;
    pub(super) const ENTRY_COUNT: usize = 40;
    pub(super) const SIZE: usize = 48;
    pub(super) const ID: usize = 56;
    pub(super) const PARENT_ID: usize = 93;
    pub(super) const VERSION: usize = 132;
}

const IS_HEADER: u32 = 1 << 0;
const IS_DATA: u32 = 1 << 1;
const IS_SEALED: u32 = 1 << 2;

// An entry is two words, in sectors: `length:14 | offset:50` and `tag:8 | zeroed:1 | place:55`.
const OFFSET_BITS: u32 = 50;
const OFFSET_MASK: u64 = (1 << OFFSET_BITS) - 1;
const PADDING: u64 = OFFSET_MASK;
const ZEROED: u64 = 1 << 55;
const PLACE_MASK: u64 = ZEROED - 1;
const MAX_SIZE: u64 = OFFSET_MASK * SECTOR;

/// Refuses an image whose last sector no entry could address.
pub(crate) fn check_size(size: u64) -> Result<()> {
    if size > MAX_SIZE { Err(Error::ImageTooLarge { size }) } else { Ok(()) }
}

/// The `N` bytes at a fixed offset of a record.
pub(crate) fn field<const N: usize>(record: &[u8], at: usize) -> [u8; N] {
    *record[at..].first_chunk().expect("the record holds its fields")
}

/// The metadata in a layer's header and trailer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Meta {
    pub(crate) id: LayerId,
    pub(crate) size: u64,
    pub(crate) index_offset: u64,
    pub(crate) entry_count: u64,
}

impl Meta {
    pub(crate) fn encode_header(&self) -> Header {
        Self { index_offset: 0, entry_count: 0, ..*self }.encode(IS_HEADER | IS_DATA | IS_SEALED)
    }

    /// All that follows the data: the index, zeros up to a whole sector, and the trailer.
    pub(crate) fn encode_tail(&self, entries: &[Extent]) -> Vec<u8> {
        let index_len = (entries.len() * ENTRY_LEN).next_multiple_of(512);
        let mut tail = Vec::with_capacity(index_len + size_of::<Header>());
        for entry in entries {
            debug_assert!(entry.len() <= MAX_ENTRY_BYTES);
            let range = (entry.len() / SECTOR) << OFFSET_BITS | (entry.start / SECTOR);
            // overlaybd's own reader wants an offset inside the file even for a zeroed entry, which has no
            // data.
            let place = entry.data.map_or(ZEROED | (HEADER_LEN / SECTOR), |at| at.get() / SECTOR);
            tail.extend(range.to_le_bytes());
            tail.extend(place.to_le_bytes());
        }
        tail.resize(index_len, 0);
        tail.extend(self.encode(IS_DATA | IS_SEALED));
        tail
    }

    fn encode(&self, flags: u32) -> Header {
        let mut record = [0; size_of::<Header>()];
        let mut put = |at: usize, bytes: &[u8]| record[at..][..bytes.len()].copy_from_slice(bytes);
        put(0, MAGIC);
        put(at::STRUCT_LEN, &STRUCT_LEN.to_le_bytes());
        put(at::FLAGS, &flags.to_le_bytes());
        put(at::INDEX_OFFSET, &self.index_offset.to_le_bytes());
        put(at::ENTRY_COUNT, &self.entry_count.to_le_bytes());
        put(at::SIZE, &self.size.to_le_bytes());
        put(at::ID, format!("{:X}", self.id.0.hyphenated()).as_bytes());
        put(at::PARENT_ID, Uuid::nil().to_string().as_bytes());
        put(at::VERSION, &[1, 1]);
        record
    }

    /// Decodes and validates the metadata. On success, the index has a bounded size and lies between the
    /// header and the trailer.
    pub(crate) fn decode(
        header: &Header,
        trailer: &Header,
        trailer_offset: u64,
    ) -> Result<Self, String> {
        let flags = |record: &Header| u32::from_le_bytes(field(record, at::FLAGS));
        let number = |at| u64::from_le_bytes(field(trailer, at));
        if !header.starts_with(MAGIC) {
            return Err("it has no LSMT, ZFile or tar header".into());
        }
        if flags(header) & (IS_HEADER | IS_DATA) != IS_HEADER | IS_DATA {
            return Err(format!("its header has flags {:#x}", flags(header)));
        }
        if !trailer.starts_with(MAGIC) {
            return Err("it has no trailer, so it is cut short or was never sealed".into());
        }
        if flags(trailer) & (IS_HEADER | IS_DATA | IS_SEALED) != IS_DATA | IS_SEALED {
            return Err(format!("its trailer has flags {:#x}", flags(trailer)));
        }

        let id = match field::<36>(trailer, at::ID) {
            [0, ..] => Uuid::nil(),
            text => Uuid::try_parse_ascii(&text).map_err(|_| "its id is not a UUID")?,
        };
        let size = number(at::SIZE);
        check_size(size).map_err(|error| error.to_string())?;
        let index_offset = number(at::INDEX_OFFSET);
        let entry_count = number(at::ENTRY_COUNT);
        if entry_count > MAX_ENTRIES as u64 {
            return Err(format!("its index has {entry_count} entries, more than {MAX_ENTRIES}"));
        }
        if index_offset < HEADER_LEN
            || !index_offset.is_multiple_of(SECTOR)
            || index_offset.saturating_add(entry_count * ENTRY_LEN as u64) > trailer_offset
        {
            return Err(format!("an index of {entry_count} entries cannot be at {index_offset}"));
        }
        Ok(Self { id: LayerId(id), size, index_offset, entry_count })
    }

    /// Decodes and validates the index. On success, every extent lies within the image, and its data lies
    /// between the header and the index.
    pub(crate) fn decode_index(&self, bytes: &[u8]) -> Result<Vec<Extent>, String> {
        // A layer may record a size of zero, which leaves the image's size to the other layers in its stack.
        let size = if self.size == 0 { MAX_SIZE } else { self.size };
        let mut index = Vec::with_capacity(bytes.len() / ENTRY_LEN);
        let mut previous_end = 0;
        for (number, entry) in bytes.chunks_exact(ENTRY_LEN).enumerate() {
            let [range, place] = [0, 8].map(|at| u64::from_le_bytes(field(entry, at)));
            if range & OFFSET_MASK == PADDING {
                continue;
            }
            let start = (range & OFFSET_MASK) * SECTOR;
            let len = (range >> OFFSET_BITS) * SECTOR;
            let at = (place & PLACE_MASK) * SECTOR;
            let end = start + len;
            let fault = |what| Err(format!("index entry {number} {what}"));
            if start < previous_end {
                return fault("starts before the previous one ends");
            }
            if end > size {
                return fault("passes the end of the image");
            }
            previous_end = end;
            match (place & ZEROED != 0, len) {
                (true, 0) => {}
                (true, _) => extent::push(&mut index, Extent::zeros(start..end)),
                (false, 0) => return fault("is empty"),
                _ if at < HEADER_LEN || at.saturating_add(len) > self.index_offset => {
                    return fault("points outside the data");
                }
                _ => extent::push(&mut index, Extent::stored(start..end, at)),
            }
        }
        Ok(index)
    }
}

/// Cuts an extent into entries of a length that the format can hold.
pub(crate) fn entries(extent: Extent) -> impl Iterator<Item = Extent> {
    (0..extent.len().div_ceil(MAX_ENTRY_BYTES)).map(move |number| {
        let start = extent.start + number * MAX_ENTRY_BYTES;
        extent.clip(&(start..start + MAX_ENTRY_BYTES))
    })
}

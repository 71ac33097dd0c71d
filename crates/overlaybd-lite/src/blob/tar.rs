//! The tar wrapper that makes a layer look like an OCI image layer. The archive has a single member, in ustar
//! or PAX form.

use std::ops::Range;

use super::Window;
use crate::Result;

const BLOCK: u64 = 512;
const SIZE: Range<usize> = 124..136;
const CHECKSUM: Range<usize> = 148..156;
const KIND: usize = 156;
const MAGIC: Range<usize> = 257..262;
const VERSION: Range<usize> = 263..265;

/// The member's bytes, or all of `blob` if it is not a tar archive.
pub(super) fn payload(blob: Window) -> Result<Window> {
    let mut header = blob.record(0)?;
    if !is_header(&header) {
        return Ok(blob);
    }
    let mut start = BLOCK;
    let mut pax_len = None;
    if header[KIND] == b'x' {
        let block = blob.record(BLOCK)?;
        let records = octal(&header[SIZE])
            .and_then(|len| block.get(..usize::try_from(len).ok()?))
            .ok_or_else(|| blob.damaged("its PAX records do not fit one tar block"))?;
        pax_len = pax_size(records);
        header = blob.record(2 * BLOCK)?;
        start = 3 * BLOCK;
    }
    if !is_header(&header) || !matches!(header[KIND], b'0' | 0) {
        return Err(blob.damaged("its tar wrapper does not start with a regular file"));
    }
    match pax_len.or_else(|| octal(&header[SIZE])) {
        Some(len) if len > 0 => blob.narrow(start, len),
        _ => Err(blob.damaged("its tar wrapper gives no size")),
    }
}

fn is_header(block: &[u8; 512]) -> bool {
    let blanked = |(at, &byte)| u64::from(if CHECKSUM.contains(&at) { b' ' } else { byte });
    &block[MAGIC] == b"ustar"
        && &block[VERSION] == b"00"
        && octal(&block[CHECKSUM]) == Some(block.iter().enumerate().map(blanked).sum())
}

fn octal(field: &[u8]) -> Option<u64> {
    match str::from_utf8(field).ok()?.trim_matches([' ', '\0']) {
        "" => Some(0),
        digits => u64::from_str_radix(digits, 8).ok(),
    }
}

/// Finds `size` among records of the form `<length of the record> <key>=<value>\n`.
fn pax_size(mut records: &[u8]) -> Option<u64> {
    loop {
        let space = records.iter().position(|&byte| byte == b' ')?;
        let len = str::from_utf8(&records[..space]).ok()?.parse().ok()?;
        let pair = records.get(space + 1..len)?.strip_suffix(b"\n")?;
        if let Some(value) = pair.strip_prefix(b"size=") {
            return str::from_utf8(value).ok()?.parse().ok();
        }
        records = &records[len..];
    }
}

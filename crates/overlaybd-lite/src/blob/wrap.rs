//! Wraps a layer in the form that registries hold: a ZFile inside a tar archive.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;

use tar::{EntryType, Header};

use super::zfile;

const NAMES: [&str; 2] = ["overlaybd.pax", "overlaybd.commit"];
const LSMT: &[u8] = b"LSMT\0\x01\x02\0";
/// The offset of the payload, which follows the two tar headers and the PAX record between them.
const PAYLOAD: usize = 1536;
const BUFFER: usize = 1 << 20;

/// Whether a blob that starts with these 512 bytes is an overlaybd layer, rather than an archive of files.
pub fn is_layer(start: &[u8]) -> bool {
    let name = start.split(|byte| *byte == 0).next().unwrap_or_default();
    start.starts_with(LSMT)
        || start.starts_with(zfile::MAGIC)
        || NAMES.iter().any(|it| it.as_bytes() == name)
}

/// Writes `layer` to the empty file `output` as a ZFile in a tar archive. Input that is not a bare LSMT layer, such
/// as one that is wrapped already, is copied unchanged. The same layer always gives the same bytes.
pub fn wrap(layer: impl Read, output: &File) -> io::Result<()> {
    let mut layer = BufReader::with_capacity(BUFFER, layer);
    let mut out = BufWriter::with_capacity(BUFFER, output);
    if !io::BufRead::fill_buf(&mut layer)?.starts_with(LSMT) {
        return io::copy(&mut layer, &mut out).and_then(|_| out.flush());
    }
    out.write_all(&[0; PAYLOAD])?;
    let (len, header) = zfile::compress(layer, &mut out)?;
    io::copy(&mut io::repeat(0).take(len.next_multiple_of(512) - len + 1024), &mut out)?;
    out.flush()?;

    // A PAX record starts with its own length, which here has two digits for any payload size.
    let record = format!(" size={len:04}\n");
    let mut record = format!("{}{record}", record.len() + 2).into_bytes();
    let pax = member(NAMES[0], EntryType::XHeader, record.len() as u64)?;
    record.resize(512, 0);
    // The file header's size is zero, because overlaybd's own reader wants the size in the PAX record only.
    let file = member(NAMES[1], EntryType::Regular, 0)?;
    output.write_all_at(&[&pax.as_bytes()[..], &record, file.as_bytes(), &header].concat(), 0)
}

fn member(name: &str, kind: EntryType, size: u64) -> io::Result<Header> {
    let mut header = Header::new_ustar();
    header.set_path(name)?;
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_cksum();
    Ok(header)
}

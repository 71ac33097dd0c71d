//! Turns a sparse file, such as a VMM's diff of guest memory, into layers.
//!
//! The file is untrusted. Each step moves forward and stays within the image, even if the file changes
//! meanwhile.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::range::{self, in_buffer, to_usize};
use crate::{CHUNK, Error, LayerWriter, PAGE, Result, SECTOR, Sealed, format};

/// Converts the first `size` bytes of `file` into layers in `dir`. The cost is proportional to the file's
/// data, not to its holes.
///
/// Where the file has a hole, and past its end, the lower layers stay visible. A written page of zeros hides
/// the lower layers, and takes no space. So the file's filesystem must report holes page by page, which a
/// tmpfs with huge pages does not. This call changes the file's seek position.
pub fn import_sparse(file: &File, dir: &Path, size: u64) -> Result<Vec<Sealed>> {
    import_changes(file, dir, size, |_, _| true)
}

/// Like [`import_sparse`], but leaves out each page for which `is_changed` returns false. It is given each
/// page's offset and content, in ascending order.
pub fn import_changes(
    file: &File,
    dir: &Path,
    size: u64,
    mut is_changed: impl FnMut(u64, &[u8]) -> bool,
) -> Result<Vec<Sealed>> {
    format::check_size(size)?;
    let unreadable = |source| Error::Read { name: "the sparse file to import".into(), source };
    let mut writer = LayerWriter::new(dir, size);
    let mut buf = vec![0; to_usize(CHUNK)];
    let mut at = 0;
    while let Some(data) = next_data(file, at..size).map_err(unreadable)? {
        at = data.end.next_multiple_of(SECTOR);
        for chunk in range::split(data, CHUNK) {
            // The file may end in the middle of a sector.
            let sectors = &mut buf[in_buffer(&range::widen(&chunk, SECTOR), chunk.start)];
            let (present, missing) = sectors.split_at_mut(to_usize(chunk.end - chunk.start));
            file.read_exact_at(present, chunk.start).map_err(unreadable)?;
            missing.fill(0);
            add_pages(&mut writer, chunk.start, sectors, &mut is_changed)?;
        }
    }
    writer.finish()
}

/// Finds the first run of data in `range`. Its start is rounded down to a sector.
fn next_data(file: &File, range: Range<u64>) -> io::Result<Option<Range<u64>>> {
    let start = match seek(file, SeekFrom::Data(range.start)) {
        Ok(start) if range.contains(&start) => start,
        Ok(_) | Err(Errno::NXIO) => return Ok(None),
        Err(errno) => return Err(errno.into()),
    };
    let end = seek(file, SeekFrom::Hole(start))?;
    if end <= start {
        return Err(io::Error::other("it changed while it was being read"));
    }
    Ok(Some(start / SECTOR * SECTOR..end.min(range.end)))
}

/// Adds the changed pages: each page of zeros as a zeroed range, and each run of the others as data.
fn add_pages(
    writer: &mut LayerWriter,
    offset: u64,
    bytes: &[u8],
    mut is_changed: impl FnMut(u64, &[u8]) -> bool,
) -> Result<()> {
    static ZEROS: [u8; 4096] = [0; 4096];
    let end = offset + bytes.len() as u64;
    let mut run = offset;
    for page in range::split(offset..end, PAGE) {
        let content = &bytes[in_buffer(&page, offset)];
        let is_wanted = is_changed(page.start, content);
        if is_wanted && !ZEROS.starts_with(content) {
            continue;
        }
        writer.write(run, &bytes[in_buffer(&(run..page.start), offset)])?;
        if is_wanted {
            writer.zero(page.start, page.end - page.start)?;
        }
        run = page.end;
    }
    writer.write(run, &bytes[in_buffer(&(run..end), offset)])
}

//! The trait through which a layer's bytes are read, and its implementation for local files.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{Advice, fadvise};

use crate::{Error, Result, range};

/// Bytes that never change and can be read at any offset, by many threads at once.
pub trait Source: Send + Sync {
    /// The name of this source in error messages, such as a path or a URL.
    fn name(&self) -> &str;

    /// The number of bytes.
    fn size(&self) -> u64;

    /// Fills `buf` from `offset`. This crate asks only for bytes within [`size`](Self::size).
    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()>;

    /// Called when bytes from this source turn out to be damaged. A source that caches should drop its
    /// copies.
    fn distrust(&self) {}
}

/// A local file.
#[derive(Debug)]
pub struct FileSource {
    file: File,
    name: String,
    size: u64,
    uncached: bool,
}

impl FileSource {
    /// Opens a file to be read through the page cache.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::with(File::open(&path), path.as_ref().display().to_string(), false)
    }

    /// Uses a file that is already open. `name` appears in error messages. With `uncached`, reads leave
    /// nothing in the page cache, which suits data that is cached elsewhere.
    pub fn from_file(file: File, name: String, uncached: bool) -> Result<Self> {
        Self::with(Ok(file), name, uncached)
    }

    fn with(file: io::Result<File>, name: String, uncached: bool) -> Result<Self> {
        let open = || -> io::Result<_> {
            let file = file?;
            if uncached {
                fadvise(&file, 0, None, Advice::Random)?;
            }
            Ok((file.metadata()?.len(), file))
        };
        match open() {
            Ok((size, file)) => Ok(Self { file, name, size, uncached }),
            Err(source) => Err(Error::Read { name, source }),
        }
    }
}

impl Source for FileSource {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buf, offset)?;
        if self.uncached && !buf.is_empty() {
            // Widen the range to whole pages, because the kernel keeps a page that the advice covers only in
            // part.
            let page = rustix::param::page_size() as u64;
            let pages = range::widen(&(offset..offset + buf.len() as u64), page);
            let len = NonZeroU64::new(pages.end - pages.start);
            // The read has succeeded, so a failure of the advice is ignored.
            let _ = fadvise(&self.file, pages.start, len, Advice::DontNeed);
        }
        Ok(())
    }
}

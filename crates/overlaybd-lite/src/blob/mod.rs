//! Unwraps a layer's optional wrappers, `[tar] > [ZFile] > LSMT`. Each wrapper is detected by its content.

mod tar;
mod wrap;
mod zfile;

pub use self::wrap::{is_layer, wrap};
use self::zfile::ZFile;
use crate::{Error, Result, Source};

/// The LSMT bytes inside a source.
pub(crate) struct Blob {
    window: Window,
    zfile: Option<ZFile>,
}

impl Blob {
    pub(crate) fn open(source: Box<dyn Source>) -> Result<Self> {
        let whole = Window { start: 0, len: source.size(), source };
        let window = tar::payload(whole)?;
        let zfile = ZFile::detect(&window)?;
        Ok(Self { window, zfile })
    }

    pub(crate) fn name(&self) -> &str {
        self.window.source.name()
    }

    pub(crate) fn len(&self) -> u64 {
        self.zfile.as_ref().map_or(self.window.len, ZFile::len)
    }

    /// Reads bytes that lie within [`len`](Self::len).
    pub(crate) fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<()> {
        match &self.zfile {
            Some(zfile) => match zfile.read_at(&self.window, buf, offset) {
                // Reporting the damage made the source drop its cached copy, so a second read may succeed.
                Err(Error::Damaged { .. }) => zfile.read_at(&self.window, buf, offset),
                outcome => outcome,
            },
            None => self.window.read_at(buf, offset),
        }
    }

    /// The offset in the source of the LSMT byte at `offset`, or `None` if the layer is compressed.
    pub(crate) fn place_of(&self, offset: u64) -> Option<u64> {
        self.zfile.is_none().then(|| self.window.start + offset)
    }

    pub(crate) fn damaged(&self, reason: impl Into<String>) -> Error {
        self.window.damaged(reason)
    }
}

/// A range of a source. Reads outside the range fail.
struct Window {
    source: Box<dyn Source>,
    start: u64,
    len: u64,
}

impl Window {
    fn narrow(self, offset: u64, len: u64) -> Result<Self> {
        self.check(offset, len)?;
        Ok(Self { start: self.start + offset, len, ..self })
    }

    fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<()> {
        self.check(offset, buf.len() as u64)?;
        self.source
            .read_exact_at(buf, self.start + offset)
            .map_err(|source| Error::Read { name: self.source.name().to_owned(), source })
    }

    /// Reads 512 bytes, the size of either wrapper's header.
    fn record(&self, offset: u64) -> Result<[u8; 512]> {
        let mut record = [0; 512];
        self.read_at(&mut record, offset)?;
        Ok(record)
    }

    fn check(&self, offset: u64, len: u64) -> Result<()> {
        if offset.checked_add(len).is_some_and(|end| end <= self.len) {
            return Ok(());
        }
        Err(self.damaged(format!("it is cut short, before the end of {len} bytes at {offset}")))
    }

    fn damaged(&self, reason: impl Into<String>) -> Error {
        self.source.distrust();
        Error::Damaged { name: self.source.name().to_owned(), reason: reason.into() }
    }
}

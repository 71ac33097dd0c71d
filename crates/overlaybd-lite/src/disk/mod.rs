//! A writable image, whose changes become layers while it stays in use.
//!
//! ```text
//! write, discard ──► active ──freeze──► frozen, ... ──seal──► lower stack ◄── rebase
//! ```
//!
//! The active layer, the frozen layers and the lower stack together are a [`View`]. Freezing, sealing and
//! rebasing each publish a new view with the same content, so a read can finish on the view that it began
//! with.

mod map;
mod range_lock;
mod seal;
mod writable;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, RwLock};
use std::{fmt, fs};

use self::seal::Prepared;
use self::writable::Writable;
use crate::{Error, Layer, MAX_ENTRIES, MAX_LAYERS, Result, Stack, range};

/// The most frozen layers. It is low enough that they can always be sealed once the lower stack is merged.
const MAX_FROZEN: usize = MAX_LAYERS / 2;

const POISONED: &str = "no thread panics while it holds a lock";

/// A [`Stack`] with a writable layer on top, for use by many threads at once.
///
/// Dropping a disk removes the files of its unsealed layers. Sealed files belong to the caller.
pub struct Disk {
    dir: PathBuf,
    size: u64,
    max_entries: usize,
    /// Held only to copy or replace the pointer.
    view: RwLock<Arc<View>>,
    /// Writes and discards take this lock shared, and a freeze takes it exclusively, so a frozen layer never
    /// changes.
    changing: RwLock<()>,
    /// Held by whoever replaces the lower stack.
    restacking: Mutex<()>,
    /// Incremented before a seal punches out data that earlier views still map. A read that sees it change
    /// retries.
    epoch: AtomicU64,
}

#[derive(Clone)]
struct View {
    lower: Stack,
    /// Oldest first.
    frozen: Vec<Arc<Writable>>,
    active: Arc<Writable>,
}

impl View {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<()> {
        self.active.read_at(buf, offset, |buf, offset| self.read_through(&self.frozen, buf, offset))
    }

    fn read_through(&self, frozen: &[Arc<Writable>], buf: &mut [u8], offset: u64) -> Result<()> {
        match frozen {
            [] => self.lower.read_at(buf, offset),
            [rest @ .., top] => {
                top.read_at(buf, offset, |buf, offset| self.read_through(rest, buf, offset))
            }
        }
    }
}

impl Disk {
    /// Opens a disk with the content of `lower`. Its layer files go in `dir`, which must exist.
    pub fn new(lower: Stack, dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref().to_owned();
        // Layer files are created on first use, so check the folder now instead of failing at the first
        // write.
        if let Err(source) = fs::read_dir(&dir) {
            return Err(Error::Write { path: dir, source });
        }
        Ok(Self {
            dir,
            size: lower.size(),
            max_entries: MAX_ENTRIES,
            view: RwLock::new(Arc::new(View { lower, frozen: Vec::new(), active: Arc::default() })),
            changing: RwLock::default(),
            restacking: Mutex::default(),
            epoch: AtomicU64::default(),
        })
    }

    /// Lowers the limit on the entries that a seal puts in one layer. The default is [`MAX_ENTRIES`].
    #[must_use]
    #[doc(hidden)]
    pub fn with_max_entries(self, max_entries: usize) -> Self {
        Self { max_entries: max_entries.clamp(1, MAX_ENTRIES), ..self }
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The sealed part of the disk.
    pub fn lower(&self) -> Stack {
        self.view().lower.clone()
    }

    /// Fills `buf` from `offset`, at any alignment.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<()> {
        if range::within(offset, buf.len() as u64, self.size)?.is_empty() {
            return Ok(());
        }
        loop {
            let epoch = self.epoch.load(SeqCst);
            self.view().read_at(buf, offset)?;
            if self.epoch.load(SeqCst) == epoch {
                return Ok(());
            }
        }
    }

    /// Writes whole sectors. After an error, each sector holds either its old or its new content.
    pub fn write_at(&self, buf: &[u8], offset: u64) -> Result<()> {
        if range::sectors_within(offset, buf.len() as u64, self.size)?.is_empty() {
            return Ok(());
        }
        let changing = self.changing.read().expect(POISONED);
        let view = self.view();
        let file = view.active.write_at(buf, offset, &self.dir)?;
        drop(changing);
        file.pace_write_back(buf.len() as u64);
        Ok(())
    }

    /// Makes whole sectors read as zeros, and frees their space in the file for later writes. It does no I/O.
    pub fn discard(&self, offset: u64, len: u64) -> Result<()> {
        let range = range::sectors_within(offset, len, self.size)?;
        if !range.is_empty() {
            let _changing = self.changing.read().expect(POISONED);
            self.view().active.discard(range);
        }
        Ok(())
    }

    /// Sets the changes so far aside for [`seal`](Self::seal), and starts a new writable layer.
    ///
    /// The frozen layer has every write that returned before this call, and none that begins after it. The
    /// call waits for writes in flight. It does no I/O, and costs the same however much was written. With no
    /// changes it does nothing. It fails only if 127 layers await sealing.
    pub fn freeze(&self) -> Result<()> {
        let _quiet = self.changing.write().expect(POISONED);
        let view = self.view();
        if view.active.is_empty() {
            return Ok(());
        }
        if view.frozen.len() >= MAX_FROZEN {
            return Err(Error::TooManyFrozen { count: view.frozen.len() });
        }
        self.update(|view| view.frozen.push(std::mem::take(&mut view.active)));
        Ok(())
    }

    /// Seals all frozen layers in place, and returns the whole lower stack, bottom first.
    ///
    /// I/O continues meanwhile. After an error the disk is unchanged, and the call can be repeated. After
    /// [`Error::TooManyLayers`], first [`merge`](crate::merge) the lower stack and [`rebase`](Self::rebase)
    /// on the result.
    pub fn seal(&self) -> Result<Vec<Arc<Layer>>> {
        let _restacking = self.restacking.lock().expect(POISONED);
        let before = self.view();
        let prepared = (before.frozen.iter())
            .map(|frozen| Prepared::new(frozen, &self.dir, self.size, self.max_entries))
            .collect::<Result<Vec<_>>>()?;
        let layers = prepared.iter().flat_map(Prepared::open).collect::<Result<Vec<_>>>()?;
        let lower = before.lower.with(&layers)?;

        self.update(|view| {
            view.lower = lower.clone();
            view.frozen.drain(..before.frozen.len());
        });
        if prepared.iter().any(Prepared::moves_data) {
            self.epoch.fetch_add(1, SeqCst);
        }
        prepared.into_iter().for_each(Prepared::commit);
        Ok(lower.layers().to_vec())
    }

    /// Replaces the lower stack, while I/O goes on. Fails if `lower` has another size than the disk.
    ///
    /// The caller vouches that `lower` has the same content as [`lower()`](Self::lower) has now,
    /// so no seal may come between choosing the layers to merge and this call.
    pub fn rebase(&self, lower: Stack) -> Result<()> {
        if lower.size() != self.size {
            return Err(Error::SizeChanged { old: self.size, new: lower.size() });
        }
        let _restacking = self.restacking.lock().expect(POISONED);
        self.update(|view| view.lower = lower);
        Ok(())
    }

    fn view(&self) -> Arc<View> {
        Arc::clone(&self.view.read().expect(POISONED))
    }

    fn update(&self, change: impl FnOnce(&mut View)) {
        let mut current = self.view.write().expect(POISONED);
        let previous = Arc::clone(&current);
        change(Arc::make_mut(&mut current));
        // Release the lock first, because dropping the last reference to a view closes files and frees
        // indexes.
        drop(current);
        drop(previous);
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Disk")
            .field("dir", &self.dir)
            .field("lower", &self.lower())
            .finish_non_exhaustive()
    }
}

//! Opens each layer, and merges each stack's index, once for all the exports that use it.

use std::collections::HashMap;
use std::fs::File;
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{io, thread};

use overlaybd_lite::{FileSource, Layer, LayerId, Result, Stack};
use rustix::fs::{Advice, fadvise};

use crate::protocol::Image;

/// Where the host's page cache holds the data. It is never both.
#[derive(Clone, Copy)]
pub(crate) enum Caching {
    InLayers,
    InExport,
}

pub(crate) struct Stacks {
    dir: PathBuf,
    caching: Caching,
    layers: Shared<LayerId, Layer>,
    stacks: Shared<Image, Stack>,
}

impl Stacks {
    pub(crate) fn new(dir: &Path, caching: Caching) -> Self {
        let (layers, stacks) = (Shared(Mutex::default()), Shared(Mutex::default()));
        Self { dir: dir.to_owned(), caching, layers, stacks }
    }

    pub(crate) fn open(&self, image: &Image) -> Result<Arc<Stack>> {
        self.stacks.get_or_make(image, || {
            let layers =
                image.layers.iter().map(|id| self.layers.get_or_make(id, || self.layer(*id)));
            Stack::new(image.size, layers.collect::<Result<_>>()?)
        })
    }

    fn layer(&self, id: LayerId) -> Result<Layer> {
        let path = self.dir.join(id.file_name());
        Layer::open(match self.caching {
            Caching::InLayers => FileSource::open(&path)?,
            Caching::InExport => FileSource::open_uncached(&path).inspect(|_| evict_soon(path))?,
        })
    }
}

/// Writing a layer left all of it in the page cache, and the export is about to cache it again. The
/// first copy makes the start of the first guests quick, and is then dropped.
fn evict_soon(path: PathBuf) {
    // The advice drops clean pages and starts to write the others, so it is repeated. Waiting for the
    // writes instead would use up an error that whoever makes the layer durable has to see.
    let evict = move || {
        [2, 4, 8, 16].into_iter().try_for_each(|seconds| {
            thread::sleep(Duration::from_secs(seconds));
            io::Result::Ok(fadvise(File::open(&path)?, 0, None, Advice::DontNeed)?)
        })
    };
    // If any of this fails, the kernel evicts the pages once it needs the room.
    let _ = thread::Builder::new().name("evict".into()).spawn(evict);
}

/// Values that live for as long as somebody uses them.
struct Shared<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K: Clone + Eq + Hash, V> Shared<K, V> {
    /// The lock is held while a value is made, so the children of one fork make it once.
    fn get_or_make(&self, key: &K, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let mut values = self.0.lock().expect("not poisoned");
        if let Some(value) = values.get(key).and_then(Weak::upgrade) {
            return Ok(value);
        }
        let value = Arc::new(make()?);
        values.retain(|_, value| value.strong_count() > 0);
        values.insert(key.clone(), Arc::downgrade(&value));
        Ok(value)
    }
}

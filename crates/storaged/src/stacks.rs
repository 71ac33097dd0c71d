//! Shares open layers and stacks between exports, so that a layer is opened, and a stack's index is built, only once.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use overlaybd_lite::{Layer, LayerId, Stack};

use crate::error::Error;
use crate::files::Files;
use crate::protocol::Image;

/// Where the host's page cache holds a layer's data.
///
/// An exported memory file is itself in the page cache, so caching its layers too would hold the same bytes
/// twice. That is worthwhile only for a shared layer beneath the top one, because the files of many descendants
/// read a little of it each.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Caching {
    InLayers,
    InExport,
}

pub(crate) struct Stacks {
    files: Arc<Files>,
    /// How a layer is cached, unless it is a shared one beneath the top of its stack.
    caching: Caching,
    layers: Shared<(LayerId, Caching), Layer>,
    stacks: Shared<Image, Stack>,
}

impl Stacks {
    pub(crate) fn new(files: Arc<Files>, caching: Caching) -> Self {
        Self { files, caching, layers: Shared(Mutex::default()), stacks: Shared(Mutex::default()) }
    }

    pub(crate) fn open(&self, image: &Image) -> Result<Arc<Stack>, Error> {
        self.stacks.get_or_make(image, || Ok(Stack::new(image.size, self.layers(image)?)?))
    }

    pub(crate) fn layers(&self, image: &Image) -> Result<Vec<Arc<Layer>>, Error> {
        self.expect(image);
        let open = |(id, caching): &(LayerId, Caching)| match image
            .remote
            .iter()
            .find(|remote| remote.id == *id)
        {
            Some(remote) => Ok(Layer::open(self.files.remote(remote)?)?),
            None => self.files.layer(*id, *caching),
        };
        let inherited = image.shared_layers.min(image.layers.len().saturating_sub(1));
        let keys = image.layers.iter().enumerate().map(|(position, &id)| {
            (id, if position < inherited { Caching::InLayers } else { self.caching })
        });
        keys.map(|key| self.layers.get_or_make(&key, || open(&key))).collect()
    }

    fn is_open(&self, id: LayerId) -> bool {
        [Caching::InLayers, Caching::InExport].into_iter().any(|it| self.layers.has(&(id, it)))
    }

    /// Starts to fetch the metadata of all the image's unopened layers in parallel. The layers are then
    /// opened one after another, and would otherwise each wait for their own fetch.
    pub(crate) fn expect(&self, image: &Image) {
        let Some(cache) = self.files.cache() else { return };
        let unopened = image.layers.iter().filter(|id| !self.is_open(**id));
        unopened.filter_map(|id| self.files.blob(*id)).for_each(|blob| cache.expect_layer(blob));
        let unopened = image.remote.iter().filter(|remote| !self.is_open(remote.id));
        unopened.flat_map(|remote| self.files.remote(remote)).for_each(|file| file.expect_layer());
    }
}

/// A map of weakly held values: each value lives only for as long as somebody uses it.
struct Shared<K, V>(Mutex<HashMap<K, Arc<Mutex<Weak<V>>>>>);

impl<K: Clone + Eq + Hash, V> Shared<K, V> {
    fn has(&self, key: &K) -> bool {
        self.0.lock().expect("not poisoned").get(key).is_some_and(is_alive)
    }

    /// Returns the value for `key`, and calls `make` if there is none. Concurrent callers with the same key
    /// wait for one of them to make it. Callers with other keys do not wait.
    fn get_or_make(
        &self,
        key: &K,
        make: impl FnOnce() -> Result<V, Error>,
    ) -> Result<Arc<V>, Error> {
        let cell = {
            let mut cells = self.0.lock().expect("not poisoned");
            if !cells.contains_key(key) {
                cells.retain(|_, cell| is_alive(cell));
            }
            Arc::clone(cells.entry(key.clone()).or_default())
        };
        let mut value = cell.lock().expect("not poisoned");
        value
            .upgrade()
            .map_or_else(|| make().map(Arc::new).inspect(|new| *value = Arc::downgrade(new)), Ok)
    }
}

/// Whether a cell's value is in use or being made. This never blocks: it locks the cell only if the map holds
/// the sole reference, and then nobody else can hold the lock.
fn is_alive<V>(cell: &Arc<Mutex<Weak<V>>>) -> bool {
    Arc::strong_count(cell) > 1 || cell.lock().expect("not poisoned").strong_count() > 0
}

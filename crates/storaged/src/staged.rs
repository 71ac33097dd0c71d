//! A layer's staged (local) file, whose readers can be switched to the repository's copy while the layer is open.
//!
//! Without the switch, a running VM would keep its staged files open, and so keep the disk space of
//! everything that it ever wrote.

use std::io;
use std::sync::{Arc, RwLock, Weak};

use overlaybd_lite::Source;

type Current = RwLock<Arc<dyn Source>>;

pub(crate) struct Staged {
    name: String,
    size: u64,
    current: Arc<Current>,
}

/// A handle that changes the source from which a [`Staged`] is read.
pub(crate) struct Switch(Weak<Current>);

impl Staged {
    pub(crate) fn new(file: impl Source + 'static) -> Self {
        let name = file.name().to_owned();
        let size = file.size();
        Self { name, size, current: Arc::new(RwLock::new(Arc::new(file))) }
    }

    pub(crate) fn switch(&self) -> Switch {
        Switch(Arc::downgrade(&self.current))
    }
}

impl Switch {
    pub(crate) fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }

    /// Switches reads to `source`, which must have the same bytes.
    pub(crate) fn to(self, source: impl Source + 'static) {
        if let Some(current) = self.0.upgrade() {
            *current.write().expect("not poisoned") = Arc::new(source);
        }
    }
}

impl Source for Staged {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let source = Arc::clone(&self.current.read().expect("not poisoned"));
        source.read_exact_at(buf, offset)
    }
}

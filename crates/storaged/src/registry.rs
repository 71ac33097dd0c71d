//! A layer that stays in its registry.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use image_oci::{Client, Digest, Reference, Settings};
use snapshot_repo::{Error, Foreign, RemoteLayer};

/// The way to all registries. New settings hold for the layers that are open too.
#[derive(Clone)]
pub(crate) struct Registries(Arc<Mutex<Client>>);

impl Registries {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Client::new(Settings::default()).into()))
    }

    pub(crate) fn configure(&self, settings: Settings) {
        *self.0.lock().expect("not poisoned") = Client::new(settings);
    }

    pub(crate) fn open(&self, layer: &RemoteLayer) -> Result<impl Foreign + use<>, Error> {
        let (image, digest) =
            (layer.image.parse().map_err(failed)?, layer.digest.parse().map_err(failed)?);
        Ok(Blob {
            registries: self.clone(),
            image,
            digest,
            name: layer.digest.clone(),
            size: layer.size,
        })
    }
}

struct Blob {
    registries: Registries,
    image: Reference,
    digest: Digest,
    name: String,
    size: u64,
}

#[async_trait]
impl Foreign for Blob {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes, Error> {
        let client = self.registries.0.lock().expect("not poisoned").clone();
        client.read(&self.image, self.digest, range).await.map_err(failed)
    }
}

fn failed(error: image_oci::Error) -> Error {
    Error::Foreign { cause: crate::error::with_causes(&error), passing: error.is_passing() }
}

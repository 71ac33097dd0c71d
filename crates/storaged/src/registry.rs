//! Reads a layer on demand from its registry.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use image_oci::{Client, Digest, Reference, Settings};
use snapshot_repo::{Error, Foreign, RemoteLayer};

/// The shared client for all registries. New settings also apply to layers that are already open.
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
        let image = layer.image.parse().map_err(failed)?;
        let digest = layer.digest.parse().map_err(failed)?;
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

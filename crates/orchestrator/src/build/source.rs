//! An image that a build starts from: what it is, and where its layers come from.

use std::io::Read;
use std::sync::Arc;

use image_oci::{Client, Config, Digest, Image, Layer, Reference};
use snapshot_repo::{Basis, Guest, RemoteLayer};
use uuid::Uuid;

use super::Shape;
use super::steps::{self, Key};
use super::uploads::{Upload, has_upload};
use crate::error::{Error, Result, cannot};
use crate::node::Node;

/// Raised whenever the same layer would give other files than before.
const CONVERTER: u32 = 1;
/// Docker's own limit is 127. This leaves room in a stack for a build's steps and a sandbox's captures.
const MAX_LAYERS: usize = 200;

pub(super) struct Source {
    pub(super) config: Config,
    pub(super) layers: Vec<Layer>,
    pub(super) supply: Supply,
    pub(super) disk_size: u64,
}

pub(super) enum Supply {
    Uploads,
    Download(Client, Reference),
    /// The layers are overlaybd's, and stay where they are.
    OnDemand(Reference),
}

impl Source {
    pub(super) fn scratch(node: &Node, shape: Shape) -> Self {
        Self {
            config: Config::default(),
            layers: Vec::new(),
            supply: Supply::Uploads,
            disk_size: shape.disk_size(&node.config),
        }
    }

    pub(super) async fn uploaded(node: &Arc<Node>, manifest: Digest, shape: Shape) -> Result<Self> {
        let image = node.blocking(move |node| {
            let manifest = document(node, manifest)?;
            Ok(Image::parse(&manifest, &document(node, Image::config_of(&manifest)?)?)?)
        });
        Self::new(node, image.await?, Supply::Uploads, shape)
    }

    /// Also gives the image's digest.
    pub(super) async fn in_registry(
        node: &Node,
        client: &Client,
        reference: Reference,
        shape: Shape,
    ) -> Result<(Self, Digest)> {
        let image = client.image(&reference).await?;
        // A request's login is not kept, so what only that can read is copied now.
        let supply = match image.layers.first().filter(|_| image.is_native) {
            Some(first) => {
                match node.builds.registries.read(&reference, first.digest, 0..1).await {
                    Ok(_) => Supply::OnDemand(reference),
                    Err(image_oci::Error::Registry { passing: false, .. }) => {
                        Supply::Download(client.clone(), reference)
                    }
                    Err(error) => return Err(error.into()),
                }
            }
            None => Supply::Download(client.clone(), reference),
        };
        let digest = image.digest;
        Ok((Self::new(node, image, supply, shape)?, digest))
    }

    fn new(node: &Node, image: Image, supply: Supply, shape: Shape) -> Result<Self> {
        let (count, limit) = (image.layers.len(), node.config.builds.max_image_size);
        let size = image.layers.iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size));
        if count > MAX_LAYERS {
            return Err(Error::Invalid(format!(
                "the image has {count} layers, and the limit is {MAX_LAYERS}"
            )));
        }
        if size > limit && !matches!(supply, Supply::OnDemand(_)) {
            let (size, limit) = (size.div_ceil(1 << 20), limit >> 20);
            return Err(Error::Invalid(format!(
                "the image has {size} MiB, and the limit is {limit} MiB (max_image_mib)"
            )));
        }
        crate::limits::check_variables(&image.config.env)?;
        Ok(Self {
            config: image.config,
            layers: image.layers,
            supply,
            disk_size: shape.disk_size(&node.config),
        })
    }

    /// The key of the empty filesystem, and then of the disk after each layer.
    pub(super) fn chain(&self) -> Vec<Key> {
        let mut keys = vec![Key::of(("filesystem", CONVERTER, self.disk_size))];
        for layer in &self.layers {
            keys.push(Key::of((keys.last(), layer.diff_id)));
        }
        keys
    }

    /// Its key is of its disk and its configuration.
    pub(super) fn basis(&self) -> Basis {
        let (Config { env, user, workdir, shell, on_build, .. }, mut basis) =
            (&self.config, Basis::default());
        basis.key = Key::of((self.chain().last(), self.remote_layers(), env, user, workdir)).hex();
        (basis.shell, basis.has_triggers) = (shell.clone(), !on_build.is_empty());
        basis
    }

    pub(super) fn remote_layers(&self) -> Vec<RemoteLayer> {
        let Supply::OnDemand(image) = &self.supply else { return Vec::new() };
        // Whoever has the id shares the open layer, and so the way to it.
        let remote = |layer: &Layer| {
            let bytes =
                Digest::of(format!("{}/{}@{}", image.registry(), image.repository(), layer.digest))
                    .bytes();
            let id = Uuid::from_slice(&bytes[..16])
                .ok()
                .and_then(|it| it.to_string().parse().ok())
                .expect("it is a UUID");
            RemoteLayer::new(id, image.to_string(), layer.digest.to_string(), layer.size)
        };
        self.layers.iter().map(remote).collect()
    }

    /// Has commands run as they would under Docker.
    pub(super) fn configure(&self, guest: &mut Guest) {
        guest.env_vars.clone_from(&self.config.env);
        guest.user = Some(self.config.user.clone().unwrap_or_else(|| "root".into()));
        guest.workdir = Some(format!(
            "/{}",
            self.config.workdir.as_deref().unwrap_or_default().trim_start_matches('/')
        ));
    }
}

fn document(node: &Node, digest: Digest) -> Result<Vec<u8>> {
    let (upload, mut bytes) = (Upload::Blob(digest), Vec::new());
    let read = upload.open(node)?.take(Image::MAX_DOCUMENT as u64).read_to_end(&mut bytes);
    read.map(|_| bytes).map_err(cannot("read", &upload.path(node)))
}

pub(crate) async fn missing_layers(
    node: &Arc<Node>,
    manifest: Digest,
    shape: Shape,
) -> Result<Vec<Digest>> {
    shape.check(&node.config)?;
    let (source, mut missing) = (Source::uploaded(node, manifest, shape).await?, Vec::new());
    for (layer, key) in source.layers.iter().rev().zip(source.chain().into_iter().rev()) {
        if steps::look_up(node, key).await?.is_some() {
            break;
        }
        if !has_upload(node, Upload::Blob(layer.digest)) && !missing.contains(&layer.digest) {
            missing.push(layer.digest);
        }
    }
    Ok(missing)
}

//! The template `base`: the guest assets, booted once and captured.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use envd_proto::control::Init;
use guest_assets::Assets;
use sandbox_net::Policy;
use snapshot_repo::{Guest, Manifest, Name};

use crate::error::{Error, Result, cannot, warn_if_failed};
use crate::instance::Instance;
use crate::lifecycle::Scope;
use crate::node::Node;
use crate::slot::Slot;
use crate::store::Snapshot;
use crate::{boot, greet, names, random};

/// Brings what nearly every sandbox uses into the memory that they all share.
const WARM_UP: &str = "python3 -c 'import json, os, subprocess' && git --version && sudo true";

pub(crate) fn name() -> Name {
    "base".parse().expect("a valid name")
}

/// Builds `base`, unless the one in the repository is what would be built.
pub(crate) async fn ensure(node: &Arc<Node>) -> Result<()> {
    let ensure = async || match &node.config.assets {
        Some(assets) if !is_current(node, assets)? => build(node, assets).await,
        _ => Ok(()),
    };
    node.base_ready.get_or_try_init(ensure).await.copied()
}

fn is_current(node: &Node, assets: &Assets) -> Result<bool> {
    let Some(tag) = node.repository.resolve(&name())? else { return Ok(false) };
    let built = node.repository.manifest(tag.snapshot)?;
    Ok(built.guest.assets == assets.fingerprint()
        && built.machine == node.config.base
        && built.provenance.cpu == node.provenance.cpu
        && node.engine.info().restores(&built.provenance.engine))
}

async fn build(node: &Arc<Node>, assets: &Assets) -> Result<()> {
    tracing::info!("building the template `base`");
    let root = import_root(node, assets).await?;
    let identity = Init::new(
        random::id(),
        name().template().into(),
        random::secret(),
        random::bytes::<64>().into(),
    );
    let turn = node.next_turn().await;
    let mut instance = Instance::start(node, turn, &root, &identity, &Policy::default()).await?;
    let captured = async {
        warm_up(&instance, &identity.access_token).await?;
        instance.flush(node).await?;
        let mut frozen = instance.freeze(node, Scope::Full).await?;
        frozen.flushed = true;
        instance.store(node, frozen, &root, root.guest.clone()).await
    };
    let captured = captured.await;
    instance.end(node).await;
    names::commit(node, captured?.snapshot, name(), None).await.map(drop)
}

/// A snapshot that has a disk, and has never run.
async fn import_root(node: &Arc<Node>, assets: &Assets) -> Result<Snapshot> {
    let guest = boot::new_guest(assets);
    // As a slot, the folder is cleared away even after a crash.
    let (slot, image) = (random::id(), assets.base_root().to_owned());
    let scratch = node.home.slots_dir().join(&slot);
    let imported = node.blocking(move |node| import(node, guest, &image, &scratch)).await;
    warn_if_failed("clear a slot", Slot::clear(node, &slot).await);
    imported
}

fn import(node: &Node, guest: Guest, image: &Path, scratch: &Path) -> Result<Snapshot> {
    fs::create_dir(scratch).map_err(cannot("create", scratch))?;
    let file = File::open(image).map_err(cannot("open", image))?;
    let size = file.metadata().map_err(cannot("open", image))?.len();
    let mut manifest = Manifest::new(node.config.base, size, guest, node.provenance.clone());
    manifest.disk =
        overlaybd_lite::import_sparse(&file, scratch, size)?.iter().map(|l| l.id).collect();
    node.store.add(manifest, scratch)
}

async fn warm_up(instance: &Instance, token: &str) -> Result<()> {
    let run = async {
        Ok::<_, Error>(greet::connect(&instance.slot.link).await?.run(token, None, WARM_UP).await?)
    };
    let output =
        instance.vm.process().watch("warm up the guest", Duration::from_secs(300), run).await?;
    match output.exit_code {
        0 => Ok(()),
        _ => Err(Error::Command {
            command: WARM_UP.into(),
            output: String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        }),
    }
}

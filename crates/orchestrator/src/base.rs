//! The template `base`: the guest assets, booted once and captured.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use envd_proto::control::Init;
use guest_assets::Assets;
use sandbox_net::Policy;
use sha2::{Digest, Sha256};
use snapshot_repo::{Guest, Manifest, Name, Tag};

use crate::error::{Error, Result, cannot, warn_if_failed};
use crate::instance::Instance;
use crate::lifecycle::Scope;
use crate::node::Node;
use crate::slot::Scratch;
use crate::store::Snapshot;
use crate::{greet, names, random};

/// Brings what nearly every sandbox uses into the memory that they all share.
const WARM_UP: &str =
    "python3 -c 'import json, os, subprocess' && git --version && sudo true && bash -lic true";
const WARM_UP_LIMIT: Duration = Duration::from_secs(300);

pub(crate) fn name() -> Name {
    "base".parse().expect("a valid name")
}

/// Finds `base` in the repository, or else builds it.
pub(crate) async fn ensure(node: &Arc<Node>) -> Result<Option<Snapshot>> {
    let ensure = async || {
        let Some(assets) = &node.config.assets else { return Ok(None) };
        let name = own_name(node, assets);
        let base = match names::check_out(node, &name).await? {
            Some(base) => base,
            None => build(node, assets, name.clone()).await?,
        };
        warn_if_failed("delete the last `base`", retire_all_but(node, &name).await);
        Ok(Some(base))
    };
    node.base.get_or_try_init(ensure).await.cloned()
}

/// Nodes that differ share a repository, so each kind of `base` has a tag of its own there.
fn own_name(node: &Node, assets: &Assets) -> Name {
    let kind = serde_json::json!([assets.fingerprint(), node.config.base, node.provenance.kind()]);
    let tag = hex::encode(&Sha256::digest(kind.to_string())[..6]);
    format!("{}:{tag}", name().template()).parse().expect("a valid name")
}

/// A node that still runs on the old one holds its files, and builds it again at its next start.
async fn retire_all_but(node: &Arc<Node>, current: &Name) -> Result<()> {
    let last = node.store.database(|db| db.fact("base"))?.and_then(|it| it.parse().ok());
    if let Some(last) = last.filter(|last| last != current) {
        node.repository().await?.untag(&last).await?;
    }
    node.store.database(|db| db.put_fact("base", &current.to_string()))
}

async fn build(node: &Arc<Node>, assets: &Assets, own_name: Name) -> Result<Snapshot> {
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
        instance.flush(node, WARM_UP_LIMIT).await?;
        let mut frozen = instance.freeze(node, Scope::Full).await?;
        frozen.flushed = true;
        instance.store(node, frozen, &root, root.guest.clone(), Vec::new()).await
    };
    let captured = captured.await;
    instance.end(node).await;
    let base = captured?.snapshot;
    names::commit(node, base.clone(), Tag::new(own_name)).await.map(|_| base)
}

/// A snapshot that has a disk, and has never run.
async fn import_root(node: &Arc<Node>, assets: &Assets) -> Result<Snapshot> {
    let (scratch, assets) = (Scratch::new(node)?, assets.clone());
    node.blocking(move |node| import(node, &assets, &scratch)).await
}

fn import(node: &Node, assets: &Assets, scratch: &Path) -> Result<Snapshot> {
    let mut guest = Guest::default();
    guest.kernel = assets.kernel_release().to_owned();
    guest.envd_version = envd_proto::VERSION.to_owned();
    guest.assets = assets.fingerprint().to_owned();
    guest.control_key = random::secret();

    for (source, name) in
        [assets.kernel(), assets.initramfs()].into_iter().zip(guest.boot_file_names())
    {
        fs::copy(source, scratch.join(name)).map_err(cannot("copy", source))?;
    }
    let image = assets.base_root();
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
    let output = instance.vm.process().watch("warm up the guest", WARM_UP_LIMIT, run).await?;
    match output.exit_code {
        0 => Ok(()),
        _ => Err(Error::Command {
            command: WARM_UP.into(),
            output: String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        }),
    }
}

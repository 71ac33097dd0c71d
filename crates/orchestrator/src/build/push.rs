//! Publishes a snapshot's disk as an overlaybd image: its image's layers as they are, and one
//! [scrubbed](super::scrub) layer for all that came after. Its variables are those of the image and the build.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;
use std::sync::Arc;

use image_oci::{Config, Digest, Layer, Login, Reference};
use snapshot_repo::{Manifest, Name};

use super::scrub;
use crate::error::{Error, Result, cannot};
use crate::node::Node;
use crate::options::NewSandbox;
use crate::sandbox::Record;
use crate::slot::Scratch;
use crate::store::remove_if_present;
use crate::{boot, names, templates};

pub(crate) async fn push(
    node: &Arc<Node>,
    template: &str,
    to: &Reference,
    logins: BTreeMap<String, Login>,
) -> Result<Digest> {
    if to.digest().is_some() {
        return Err(Error::Invalid("an image is pushed under a tag, not a digest".into()));
    }
    let (name, original) = names::resolve(node, template).await?;
    let mut config = Config::default();
    config.env = public_variables(node, &name, &original).await?;
    config.user.clone_from(&original.guest.user);
    config.workdir.clone_from(&original.guest.workdir);
    let (client, scratch, mut layers) =
        (node.builds.registries.with_logins(logins), Scratch::new(node)?, Vec::new());
    // A wrong name or login should cost no work.
    client.has(to, Digest::of("")).await?;
    let record = Record::new(name, &original, NewSandbox::new(template));
    let flushed = boot::flushed(node, original.clone(), &record, boot::Loss::Refused).await?;
    let snapshot = scrub::scrubbed(node, &original, flushed).await?;

    for id in &snapshot.disk {
        let (plain, blob) = (scratch.join(id.file_name()), scratch.join("blob"));
        let remote = snapshot.guest.remote_layers.iter().find(|remote| remote.id == *id);
        let layer = match remote {
            Some(remote) => Layer::native(remote.digest.parse()?, remote.size),
            None => {
                node.storage.copy(&id.file_name(), &plain).await?;
                let (plain, blob) = (plain.clone(), blob.clone());
                node.blocking(move |_| wrap(&plain, &blob).map_err(cannot("compress", &plain)))
                    .await?
            }
        };
        if !client.has(to, layer.digest).await? {
            if let Some(remote) = remote {
                client.download(&remote.image.parse()?, &layer, &blob).await?;
            }
            client.push_layer(to, &layer, &blob).await?;
        }
        [plain, blob].iter().try_for_each(|file| remove_if_present(file))?;
        layers.push(layer);
    }
    Ok(client.push_image(to, &config, &layers).await?)
}

/// Those that a sandbox was created with may be secrets. Where a snapshot does not tell them apart, it
/// publishes the variables that it still shares with its sandbox's template.
pub(super) async fn public_variables(
    node: &Arc<Node>,
    name: &Name,
    snapshot: &Manifest,
) -> Result<BTreeMap<String, String>> {
    if let Some(built) = snapshot.built_env_vars() {
        return Ok(built.clone());
    }
    let template = templates::look_up(node, name).await?.and_then(|it| it.tag.template);
    let Some(template) = template else { return Ok(BTreeMap::new()) };
    let template = node.repository().await?.resolve(&template).await?;
    let built = template.and_then(|it| it.snapshot.manifest.built_env_vars().cloned());
    let mut shared = built.unwrap_or_default();
    shared.retain(|name, value| snapshot.guest.env_vars.get(name) == Some(value));
    Ok(shared)
}

fn wrap(plain: &Path, blob: &Path) -> io::Result<Layer> {
    let mut output = File::options().read(true).write(true).create_new(true).open(blob)?;
    overlaybd_lite::wrap(File::open(plain)?, &output)?;
    output.rewind()?;
    Ok(Layer::native(Digest::of_reader(&output)?, output.metadata()?.len()))
}

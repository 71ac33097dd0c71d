//! Publishes a snapshot's disk as an overlaybd image, a layer for each of its own.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;
use std::sync::Arc;

use image_oci::{Config, Digest, Layer, Login, Reference};

use crate::error::{Error, Result, cannot};
use crate::node::Node;
use crate::options::NewSandbox;
use crate::sandbox::Record;
use crate::slot::Scratch;
use crate::store::remove_if_present;
use crate::{boot, names};

pub(crate) async fn push(
    node: &Arc<Node>,
    template: &str,
    to: &Reference,
    logins: BTreeMap<String, Login>,
) -> Result<Digest> {
    if to.digest().is_some() {
        return Err(Error::Invalid("an image is pushed under a tag, not a digest".into()));
    }
    let (name, snapshot) = names::resolve(node, template).await?;
    let record = Record::new(name, &snapshot, NewSandbox::new(template));
    let snapshot = boot::flushed(node, snapshot, &record, boot::Loss::Refused).await?;
    let (client, scratch, mut layers) =
        (node.builds.registries.with_logins(logins), Scratch::new(node)?, Vec::new());
    // A wrong name or login should cost no work.
    client.has(to, Digest::of("")).await?;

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
    let (mut config, guest) = (Config::default(), snapshot.guest.clone());
    (config.env, config.user, config.workdir) = (guest.env_vars, guest.user, guest.workdir);
    Ok(client.push_image(to, &config, &layers).await?)
}

fn wrap(plain: &Path, blob: &Path) -> io::Result<Layer> {
    let mut output = File::options().read(true).write(true).create_new(true).open(blob)?;
    overlaybd_lite::wrap(File::open(plain)?, &output)?;
    output.rewind()?;
    Ok(Layer::native(Digest::of_reader(&output)?, output.metadata()?.len()))
}

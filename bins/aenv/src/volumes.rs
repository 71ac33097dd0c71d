//! `aenv volume`.

use std::process::ExitCode;

use aenv_client::Client;
use anyhow::Result;
use api_types::{MountedCopy, Volume, VolumeUpdate};
use jiff::Timestamp;

use crate::failure::FailureCount;
use crate::output::Format;
use crate::tables::{align, size, span};
use crate::{args, copy, images};

pub(crate) async fn run(
    client: &Client,
    command: args::Volume,
    output: Format,
) -> Result<ExitCode> {
    match command {
        args::Volume::Create(args) => {
            output.print(&create(client, args).await?, |it| [it.name.clone()])
        }
        args::Volume::List => output.print(&client.volumes().await?, |all| table(all)),
        args::Volume::Inspect { name } => {
            let mut volume = client.volume(&name).await?;
            volume.token = None;
            output.print(&volume, details)
        }
        args::Volume::Delete { names } => {
            let mut failures = FailureCount::default();
            for name in names {
                failures.check(client.delete_volume(&name).await.map_err(Into::into));
            }
            Ok(failures.status())
        }
        args::Volume::Upload { name, local, remote } => {
            copy::volume::upload(client, &name, local, &remote).await
        }
        args::Volume::Download { name, remote, local } => {
            copy::volume::download(client, &name, &remote, local).await
        }
        args::Volume::Attach { id, mount } => {
            client.attach_volume(&client.find(&id).await?.sandbox.sandbox_id, &mount).await?;
            Ok(ExitCode::SUCCESS)
        }
        args::Volume::Protect { name, undo } => {
            let mut request = VolumeUpdate::default();
            request.read_only = !undo;
            client.update_volume(&name, &request).await?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

async fn create(client: &Client, args: args::NewVolume) -> Result<Volume> {
    let mut request = api_types::NewVolume::default();
    request.name = args.name;
    request.size_mb = args.size_mib.map(u64::from);
    request.read_only = args.read_only.then_some(true);
    request.from_volume = args.from_volume;
    if let Some(image) = args.from_image {
        request.from_image = Some(images::pull::one(client, &image).await?);
    }
    if let Some((id, path)) = args.from_sandbox {
        let mut copy = MountedCopy::default();
        copy.sandbox_id = client.find(&id).await?.sandbox.sandbox_id;
        copy.path = path;
        request.from_sandbox = Some(copy);
    }
    let mut volume = client.create_volume(&request).await?;
    volume.token = None;
    Ok(volume)
}

fn table(volumes: &[Volume]) -> Vec<String> {
    let row = |it: &Volume| {
        [
            it.name.clone(),
            size(it.size_mb << 20),
            size(it.stored_bytes),
            span(it.created_at, Timestamp::now()),
            writer(it),
        ]
    };
    align(["NAME", "SIZE", "STORED", "AGE", "WRITER"], volumes.iter().map(row))
}

fn details(volume: &Volume) -> [String; 6] {
    let facts = [
        ("Name", volume.name.clone()),
        ("Id", volume.volume_id.clone()),
        ("Size", size(volume.size_mb << 20)),
        ("Stored", size(volume.stored_bytes)),
        ("Created", format!("{:.0}", volume.created_at)),
        ("Writer", writer(volume)),
    ];
    facts.map(|(name, text)| format!("{name:<10}{text}"))
}

fn writer(volume: &Volume) -> String {
    let nobody = if volume.read_only { "none: it is read-only" } else { "-" };
    volume.writer_id.as_deref().unwrap_or(nobody).to_owned()
}

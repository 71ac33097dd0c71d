//! `aenv-server serve`.

use std::time::Duration;

use anyhow::{Context, Result};
use api_types::Choice;
use guest_assets::Assets;
use orchestrator::{Error, Home, Orchestrator};
use tokio::signal::unix::{SignalKind, signal};

use crate::listen::{Listener, Server};
use crate::settings::{ExportSetting, Settings};
use crate::stop::Launch;
use crate::{crash, host, key, storage};

pub(crate) async fn run(settings: Settings) -> Result<()> {
    crate::require_root("serve")?;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut config = settings.node.config()?;
    config.assets = Some(Assets::open(&settings.assets)?);
    // This very program, even after an upgrade has replaced its file.
    config.diff_command = vec!["/proc/self/exe".into(), "diff".into()];
    config.after_step = crash::hook();
    let repository = config.repository.clone();
    let (program, engine_reason) = host::choose_engine(&settings)?;
    let engine = program.engine()?;
    let home = Home::lock(&settings.home)?;
    let plain = Listener::plain(settings.listen)?;
    let secure = settings.tls.as_ref().map(Listener::secure).transpose()?;
    // SDKs put `https://` before the domain.
    let port = secure.as_ref().unwrap_or(&plain).address.port();
    let mut options = settings.api_options(key::load(home.path())?, port);
    options.disk_export = start_storage(&home, settings.disk_export).await?;

    tracing::info!("engine: {}, because {engine_reason}", engine.info());
    tracing::info!(
        "disk export: {}, because {}",
        options.disk_export.name,
        options.disk_export.reason
    );
    if !engine.info().kvm {
        tracing::warn!("{}", host::EMULATION_WARNING);
    }
    options.engine_reason = engine_reason;

    let path = home.path().to_owned();
    let node = Orchestrator::open(home, engine, config).await.map_err(|error| match error {
        Error::WrongEngine { .. } => anyhow::Error::new(error)
            .context("serve with the engine used before, or run `aenv-server stop` first"),
        other => other.into(),
    })?;
    let max_connections = settings.node.max_connections();
    Launch { program, node: settings.node, repository }.save(&path)?;

    let server = Server::new(api_e2b::router(node.clone(), options), max_connections);
    let listeners: Vec<_> = [plain].into_iter().chain(secure).collect();
    let urls = listeners.iter().map(Listener::url).collect::<Vec<_>>().join(" and ");
    listeners.into_iter().for_each(|listener| server.listen(listener));
    let prepare = async {
        // The sandboxes that there are can be served meanwhile.
        while let Err(error) = node.prepare().await {
            match &error {
                Error::Repository(cause) if cause.is_outage() && !node.list().is_empty() => {
                    tracing::warn!(error = error.with_causes(), "waiting for the repository");
                    tokio::time::sleep(Duration::from_secs(5)).await;
                }
                _ => return Err(error),
            }
        }
        tracing::info!("ready on {urls}, with {} sandboxes", node.list().len());
        Ok(())
    };
    let outcome = tokio::select! {
        Err(error) = prepare => Err(error).context("cannot prepare the template `base`"),
        Err(error) = storage::keep_alive(&node, settings.disk_export) => Err(error),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };

    server.close();
    node.close().await;
    server.drain().await;
    outcome.inspect(|()| {
        tracing::info!("ended; sandboxes run on until `aenv-server stop --home {}`", path.display())
    })
}

async fn start_storage(home: &Home, setting: ExportSetting) -> Result<Choice> {
    let choice = host::choose_export(setting)?;
    let name = storage::ensure_running(home, setting).await?.disk_export.to_string();
    if name == choice.name {
        return Ok(choice);
    }
    let reason = format!(
        "the running storage process uses it; {} needs `aenv-server stop` first",
        choice.name
    );
    anyhow::ensure!(
        setting == ExportSetting::Auto,
        "disks are exported through {name}, because {reason}"
    );
    Ok(Choice { name, reason })
}

//! `aenv-server serve`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use api_types::Choice;
use axum::serve::ListenerExt;
use guest_assets::Assets;
use orchestrator::{Home, Orchestrator};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::settings::{ExportSetting, Settings};
use crate::stop::Launch;
use crate::{host, key, storage};

/// How long finished operations have to send their answers. A stream could last for ever.
const GRACE: Duration = Duration::from_secs(1);

pub(crate) async fn run(settings: Settings) -> Result<()> {
    crate::require_root("serve")?;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut config = settings.node.config()?;
    config.assets = Some(Assets::open(&settings.assets)?);
    let (program, engine_reason) = host::choose_engine(&settings)?;
    let engine = program.engine()?;
    let home = Home::lock(&settings.home)?;
    let mut options = api_e2b::Options::new(key::load(home.path())?);
    let listener = TcpListener::bind(settings.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", settings.listen))?;
    let address = listener.local_addr()?;
    options.domain = settings.domain.unwrap_or_else(|| format!("localhost:{}", address.port()));
    options.on_timeout = settings.sandboxes.on_timeout.unwrap_or(options.on_timeout);
    let retention = settings.sandboxes.paused_retention_seconds;
    options.retention = retention.map(|seconds| Duration::from_secs(seconds.get().into()));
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

    let (path, storage) = (home.path().to_owned(), storaged::Client::new(&home.run_dir()));
    let node = Orchestrator::open(home, engine, config).await.map_err(|error| match error {
        orchestrator::Error::WrongEngine { .. } => anyhow::Error::new(error)
            .context("serve with the engine used before, or run `aenv-server stop` first"),
        other => other.into(),
    })?;
    Launch { program, node: settings.node }.save(&path)?;

    let (stop_accepting, stopped) = oneshot::channel::<()>();
    let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
    let server = axum::serve(listener, api_e2b::router(node.clone(), options));
    let server =
        tokio::spawn(server.with_graceful_shutdown(async { _ = stopped.await }).into_future());
    let prepare = async {
        node.prepare().await?;
        tracing::info!("ready on http://{address}, with {} sandboxes", node.list().len());
        Ok::<_, orchestrator::Error>(())
    };
    let outcome = tokio::select! {
        Err(error) = prepare => Err(error).context("cannot build the template `base`"),
        Ok(()) = storage.ended() => Err(anyhow!(
            "the storage process died, and the running sandboxes with it: see {}, and serve again",
            path.join(storage::LOG).display()
        )),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };

    drop(stop_accepting);
    node.close().await;
    let _ = tokio::time::timeout(GRACE, server).await;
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

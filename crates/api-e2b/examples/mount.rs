//! Serves the API from another axum application, beside a route of that application's own.
//!
//! As root, with a key in `AENV_API_KEY`: `mount HOME ASSETS ADDRESS`. Ctrl-C pauses every sandbox.

use std::env;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use axum::extract::State;
use axum::routing::get;
use axum::{Json, Router};
use orchestrator::{Assets, Config, Home, Orchestrator};
use tokio::net::TcpListener;
use vmm_qemu::Qemu;

async fn count(State(node): State<Orchestrator>) -> Json<usize> {
    Json(node.list().len())
}

#[tokio::main]
async fn main() -> Result<()> {
    let [home, assets, address] = &Vec::from_iter(env::args().skip(1))[..] else {
        bail!("usage: mount HOME ASSETS ADDRESS");
    };
    let key = env::var("AENV_API_KEY").context("cannot read AENV_API_KEY")?;
    let listener = TcpListener::bind(address).await?;

    let mut config = Config::default();
    config.assets = Some(Assets::open(assets.as_ref())?);
    let engine = Qemu::new("/usr/bin/qemu-system-x86_64".as_ref(), vmm::probe_kvm().is_ok())?;
    let home = Home::lock(home.as_ref())?;
    let storage = storaged::Server::bind(&home.run_dir(), &home.store_dir())?;
    let storage = std::thread::spawn(|| storage.serve());
    let node = Orchestrator::open(home, Arc::new(engine), config).await?;

    // A request for a sandbox's port may have any path, so the API must be the fallback for all other routes.
    let app = Router::new()
        .route("/app/count", get(count))
        .with_state(node.clone())
        .fallback_service(api_e2b::router(node.clone(), api_e2b::Options::new(key)));

    let serve = async {
        node.prepare().await?;
        anyhow::Ok(axum::serve(listener, app).await?)
    };
    let outcome = tokio::select! {
        served = serve => served,
        signal = tokio::signal::ctrl_c() => signal.map_err(Into::into),
    };
    node.stop().await?;
    storage.join().expect("it does not panic")?;
    outcome
}

//! Runs a node inside this process, with no HTTP, and forks a sandbox.
//!
//! As root: `fork HOME ASSETS`, where `aenv-server setup` has made ASSETS.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use orchestrator::{Assets, Config, Home, NewSandbox, Orchestrator};
use vmm_qemu::Qemu;

#[tokio::main]
async fn main() -> Result<()> {
    let [home, assets] = &Vec::from_iter(std::env::args_os().skip(1).map(PathBuf::from))[..] else {
        bail!("usage: fork HOME ASSETS");
    };
    let mut config = Config::default();
    config.assets = Some(Assets::open(assets)?);
    // On a host with KVM, `vmm_firecracker::Firecracker` can be used instead of QEMU.
    let engine = Qemu::new("/usr/bin/qemu-system-x86_64".as_ref(), vmm::probe_kvm().is_ok())?;

    // The storage server runs on a thread here. The VMs need it, so they cannot outlast this process.
    let home = Home::lock(home)?;
    let storage = storaged::Server::bind(&home.run_dir(), &home.store_dir())?;
    let storage = std::thread::spawn(|| storage.serve());

    let node = Orchestrator::open(home, Arc::new(engine), config).await?;
    let outcome = fork(&node).await;
    node.stop().await?;
    storage.join().expect("it does not panic")?;
    outcome
}

async fn fork(node: &Orchestrator) -> Result<()> {
    let parent = node.create(NewSandbox::new("base")).await?;
    node.run(&parent.id, "echo prepared once > note").await?;

    for child in node.fork(&parent.id, 3, Duration::from_secs(300)).await? {
        let child = child?;
        let output = node.run(&child.id, "echo $E2B_SANDBOX_ID: $(cat note); rm note").await?;
        print!("{}", String::from_utf8_lossy(&output.stdout));
        node.kill(&child.id).await?;
    }
    Ok(node.kill(&parent.id).await?)
}

//! Tests against a real etcd, with fake nodes. The tests with real nodes are in `tests/cluster`.

mod claims;
mod throughput;

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use orchestrator::Claim;
use serde_json::json;
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use crate::Options;
use crate::etcd::Lease;
use crate::keys::Registration;
use crate::member::etcd_cluster::EtcdCluster;

const KEY: &str = "e2b_key";

struct EtcdServer {
    process: Child,
    options: Options,
    _data: TempDir,
}

impl EtcdServer {
    /// Starts etcd. If `AENV_ETCD_PROGRAM` is not set, prints that the test is skipped and returns `None`.
    async fn start() -> Option<Self> {
        let Some(program) = std::env::var_os("AENV_ETCD_PROGRAM") else {
            println!("skipped: there is no etcd in AENV_ETCD_PROGRAM");
            return None;
        };
        let free = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [clients, peers] = free.map(|it| format!("http://{}", it.local_addr().unwrap()));
        // Tests keep etcd's data in memory, so that a busy disk does not delay commits. A benchmark, which
        // sets `AENV_CREATES`, uses the disk so that it includes their cost.
        let data = match std::env::var_os("AENV_CREATES") {
            None => tempfile::tempdir_in("/dev/shm"),
            Some(_) => tempfile::tempdir(),
        };
        let data = data.unwrap();
        let mut command = Command::new(program);
        command.arg("--data-dir").arg(data.path()).stdout(Stdio::null()).stderr(Stdio::null());
        command.args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
        command.args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);
        command.args(["--initial-cluster", &format!("default={peers}")]);
        let options = Options::new(vec![clients], "a secret");
        let server = Self { process: command.spawn().unwrap(), options, _data: data };
        let etcd = EtcdCluster::new(&server.options, KEY).unwrap().client.etcd;
        until(async || etcd.get("anything").await.is_ok()).await;
        Some(server)
    }

    /// Registers a node. Returns it with its lease, which the caller has to keep alive.
    async fn node(&self, id: &str, url: &str) -> (Arc<EtcdCluster>, Lease) {
        let cluster = EtcdCluster::new(&self.options, KEY).unwrap();
        cluster.me.set(id.to_owned()).unwrap();
        let registration = Registration {
            is_serving: true,
            is_ready: true,
            takes_work: true,
            ..cluster.registration(url)
        };
        let lease = cluster.lease_keeper.begin().await;
        cluster.register(&registration, lease).await.unwrap();
        (cluster.into(), lease)
    }
}

impl Drop for EtcdServer {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

async fn until(condition: impl AsyncFn() -> bool) {
    let poll = async {
        while !condition().await {
            sleep(Duration::from_millis(50)).await;
        }
    };
    timeout(Duration::from_secs(600), poll).await.unwrap();
}

/// Returns a claim that a real server wrote, with its owner changed to `node`. The fixture file is never
/// regenerated.
fn claim(node: &str) -> Claim {
    let mut claim: serde_json::Value =
        serde_json::from_str(include_str!("../../tests/fixtures/claim-v1.json")).unwrap();
    claim["node"] = json!(node);
    serde_json::from_value(claim).unwrap()
}

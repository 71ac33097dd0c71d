//! Tests against a real etcd, with stand-ins for the nodes. Those with real nodes are in `tests/cluster`.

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
use crate::member::ledger::Ledger;

const KEY: &str = "e2b_key";

struct EtcdServer {
    process: Child,
    options: Options,
    _data: TempDir,
}

impl EtcdServer {
    /// Gives `None`, and says so, if `AENV_ETCD_PROGRAM` names none.
    async fn start() -> Option<Self> {
        let Some(program) = std::env::var_os("AENV_ETCD_PROGRAM") else {
            println!("skipped: there is no etcd in AENV_ETCD_PROGRAM");
            return None;
        };
        let free = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [clients, peers] = free.map(|it| format!("http://{}", it.local_addr().unwrap()));
        // A busy disk must not hold up a test's commits, but a measurement has to pay for them.
        let data = match std::env::var_os("AENV_CREATES") {
            None => tempfile::tempdir_in("/dev/shm"),
            Some(_) => tempfile::tempdir(),
        };
        let (data, mut command) = (data.unwrap(), Command::new(program));
        command.arg("--data-dir").arg(data.path()).stdout(Stdio::null()).stderr(Stdio::null());
        command.args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
        command.args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);
        command.args(["--initial-cluster", &format!("default={peers}")]);
        let options = Options::new(vec![clients], "a secret");
        let server = Self { process: command.spawn().unwrap(), options, _data: data };
        let etcd = Ledger::new(&server.options, KEY).unwrap().calls.etcd;
        until(async || etcd.get("anything").await.is_ok()).await;
        Some(server)
    }

    /// A node that is registered, with the lease that it has to hold.
    async fn node(&self, id: &str, url: &str) -> (Arc<Ledger>, Lease) {
        let ledger = Ledger::new(&self.options, KEY).unwrap();
        ledger.me.set(id.to_owned()).unwrap();
        let registration = Registration {
            is_serving: true,
            is_ready: true,
            takes_work: true,
            ..ledger.registration(url)
        };
        let lease = ledger.presence.begin().await;
        ledger.register(&registration, lease).await.unwrap();
        (ledger.into(), lease)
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

/// A claim that a server wrote, given to `node`. The file is never rewritten.
fn claim(node: &str) -> Claim {
    let mut claim: serde_json::Value =
        serde_json::from_str(include_str!("../../tests/fixtures/claim-v1.json")).unwrap();
    claim["node"] = json!(node);
    serde_json::from_value(claim).unwrap()
}

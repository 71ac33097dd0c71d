//! Detects that this gateway is cut off from etcd, as opposed to etcd being down for the whole cluster.
//!
//! If etcd is down, no sandbox can move. The gateway's cached locations stay correct, so it keeps serving. If
//! only the gateway is cut off, it could connect a client to a stale VM whose sandbox has been restored
//! elsewhere, so it refuses requests. It tells the two cases apart by asking whether any scheduler can still
//! reach etcd.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::client::ClusterClient;
use crate::error::{Error, Result};

const INTERVAL: Duration = Duration::from_millis(250);
const ANSWER_LIMIT: Duration = Duration::from_secs(1);
/// How long the gateway must fail to reach etcd, while a scheduler still reaches it, before the gateway counts as
/// cut off. When etcd goes down or comes back, a gateway and a scheduler may notice it this far apart.
const LAG: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(super) struct PartitionDetector {
    is_cut_off: AtomicBool,
}

impl PartitionDetector {
    pub(super) fn check(&self) -> Result<()> {
        if self.is_cut_off.load(Ordering::Relaxed) {
            Err(Error::Unavailable(
                "this gateway is cut off from the cluster's etcd: use another".into(),
            ))
        } else {
            Ok(())
        }
    }

    pub(super) async fn watch(&self, client: &ClusterClient) -> Infallible {
        let mut since = None;
        loop {
            sleep(INTERVAL).await;
            let is_alone = client.directory.check().is_err() && a_scheduler_has_etcd(client).await;
            since = is_alone.then(|| since.unwrap_or_else(Instant::now));
            let is_cut_off = since.is_some_and(|it| it.elapsed() > LAG);
            if !self.is_cut_off.swap(is_cut_off, Ordering::Relaxed) && is_cut_off {
                tracing::error!(
                    "the rest of the cluster has etcd, so this gateway refuses all requests"
                );
                client.directory.disconnect_all();
            }
        }
    }
}

async fn a_scheduler_has_etcd(client: &ClusterClient) -> bool {
    let members = client.directory.members();
    let asked = Vec::from_iter(members.schedulers.values().map(|url| is_healthy(client, url)));
    join_all(asked).await.contains(&true)
}

async fn is_healthy(client: &ClusterClient, url: &str) -> bool {
    let request = Request::get("/health").body(Body::empty()).expect("a valid path");
    let answer = timeout(ANSWER_LIMIT, client.http.send(url, request)).await;
    matches!(answer, Ok(Ok(answer)) if answer.status().is_success())
}

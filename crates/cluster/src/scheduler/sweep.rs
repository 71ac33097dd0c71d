//! Has other nodes take over the sandboxes of lost nodes, so that listings of sandboxes are complete again.
//!
//! Sandboxes that are paused and committed to the repository are taken over at once. The others may still be
//! running behind a network partition, so they are left for a while, unless a client asks for one of them.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use orchestrator::IfRunning;
use tokio::time::{Instant, sleep};

use crate::client::ClusterClient;
use crate::error::{Error, Result};
use crate::keys;
use crate::protocol::Locate;

const INTERVAL: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 32;

struct Loss {
    since: Instant,
    /// How the last successful sweep of this node treated running sandboxes.
    done: Option<IfRunning>,
    next_try: Instant,
}

pub(super) async fn sweep(client: &ClusterClient) -> Infallible {
    let mut losses = HashMap::<String, Loss>::new();
    loop {
        sleep(INTERVAL).await;
        let members = client.directory.members();
        let now = Instant::now();
        let is_lost =
            |id: &String| members.homes.contains_key(id) && !members.nodes.contains_key(id);
        losses.retain(|id, _| is_lost(id));
        for id in members.homes.keys().filter(|id| is_lost(id)) {
            losses.entry(id.clone()).or_insert(Loss { since: now, done: None, next_try: now });
        }
        for (id, loss) in &mut losses {
            let is_abandoned = loss.since.elapsed() >= client.options.abandon_after;
            let due = if is_abandoned { IfRunning::End } else { IfRunning::Leave };
            if loss.done == Some(due) || now < loss.next_try {
                continue;
            }
            match take_from(client, id, due).await {
                Ok(()) => loss.done = Some(due),
                Err(error) => {
                    tracing::warn!(node = id, %error, "cannot have a lost node's sandboxes taken over yet");
                    loss.next_try = Instant::now() + RETRY;
                }
            }
        }
    }
}

async fn take_from(client: &ClusterClient, node: &str, if_running: IfRunning) -> Result<()> {
    let sandboxes = client.etcd.names(&keys::owned(node, "")).await?;
    if !sandboxes.is_empty() {
        tracing::warn!(node, sandboxes = sandboxes.len(), ?if_running, "a node is lost");
    }
    let taken = stream::iter(sandboxes).map(|sandbox| take(client, Locate { sandbox, if_running }));
    taken.buffer_unordered(AT_ONCE).collect::<Vec<_>>().await.into_iter().collect()
}

async fn take(client: &ClusterClient, call: Locate) -> Result<()> {
    // Choose by hashing the sandbox's id, so that gateways and other schedulers choose the same node.
    let new_owner = client.directory.members().node_for(&call.sandbox);
    let new_owner = new_owner.ok_or_else(|| Error::Unavailable("no node is left".into()))?;
    client.ask(&new_owner, &call).await.map(drop)
}

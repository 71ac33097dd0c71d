//! Has other nodes take over the sandboxes of those that are lost, so that lists are whole again.
//!
//! Those that are paused and committed go at once. The others may still be running behind a broken link,
//! so they are left for a while, unless a client asks for one.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use orchestrator::IfRunning;
use tokio::time::{Instant, sleep};

use crate::calls::Calls;
use crate::error::{Error, Result};
use crate::keys;
use crate::protocol::Locate;

const INTERVAL: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 32;

struct Loss {
    since: Instant,
    /// The last sweep that went through.
    done: Option<IfRunning>,
    next_try: Instant,
}

pub(super) async fn sweep(calls: &Calls) -> Infallible {
    let mut losses = HashMap::<String, Loss>::new();
    loop {
        sleep(INTERVAL).await;
        let (members, now) = (calls.directory.members(), Instant::now());
        let is_lost =
            |id: &String| members.homes.contains_key(id) && !members.nodes.contains_key(id);
        losses.retain(|id, _| is_lost(id));
        for id in members.homes.keys().filter(|id| is_lost(id)) {
            losses.entry(id.clone()).or_insert(Loss { since: now, done: None, next_try: now });
        }
        for (id, loss) in &mut losses {
            let is_abandoned = loss.since.elapsed() >= calls.options.abandon_after;
            let due = if is_abandoned { IfRunning::End } else { IfRunning::Leave };
            if loss.done == Some(due) || now < loss.next_try {
                continue;
            }
            match take_from(calls, id, due).await {
                Ok(()) => loss.done = Some(due),
                Err(error) => {
                    tracing::warn!(node = id, %error, "cannot have a lost node's sandboxes taken over yet");
                    loss.next_try = Instant::now() + RETRY;
                }
            }
        }
    }
}

async fn take_from(calls: &Calls, node: &str, if_running: IfRunning) -> Result<()> {
    let sandboxes = calls.etcd.names(&keys::owned(node, "")).await?;
    if !sandboxes.is_empty() {
        tracing::warn!(node, sandboxes = sandboxes.len(), ?if_running, "a node is lost");
    }
    let taken = stream::iter(sandboxes).map(|sandbox| take(calls, Locate { sandbox, if_running }));
    taken.buffer_unordered(AT_ONCE).collect::<Vec<_>>().await.into_iter().collect()
}

async fn take(calls: &Calls, call: Locate) -> Result<()> {
    // Gateways and other schedulers choose the same one.
    let heir = calls.directory.members().node_for(&call.sandbox);
    let heir = heir.ok_or_else(|| Error::Unavailable("no node is left".into()))?;
    calls.ask(&heir, &call).await.map(drop)
}

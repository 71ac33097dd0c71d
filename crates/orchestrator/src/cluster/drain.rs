//! Moves every sandbox to other nodes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use crate::error::{Error, Result};
use crate::handle::{Handle, Move};
use crate::node::Node;
use crate::pool;

/// A pause holds a copy of what its guest has changed in memory.
const AT_ONCE: usize = 8;
/// How long a sandbox's open requests get to end, before the move breaks them.
const GRACE: Duration = Duration::from_secs(30);

/// What came of a [drain](crate::Orchestrator::drain).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Drained {
    /// The sandboxes that are on other nodes now.
    pub moved: Vec<String>,
    /// Those that are still here, as they were, each with the cause.
    pub failed: BTreeMap<String, String>,
}

pub(crate) async fn drain(node: Arc<Node>) -> Result<Drained> {
    node.in_cluster()?;
    node.is_draining.store(true, Ordering::Relaxed);
    pool::drain(&node, |_| true);
    let mut drained = Drained::default();
    while node.check_not_draining().is_err() {
        // Counted first, since a sandbox that is starting has a seat before it is listed.
        let (seats, _) = node.seats.total();
        let (stuck, left): (Vec<_>, Vec<_>) =
            node.handles().into_iter().partition(|it| drained.failed.contains_key(&it.id()));
        if left.is_empty() {
            if seats as usize <= stuck.len() {
                break;
            }
            sleep(Duration::from_millis(100)).await;
        }
        let moves = stream::iter(left).map(|sandbox| move_away(Arc::clone(&node), sandbox));
        for (id, outcome) in moves.buffer_unordered(AT_ONCE).collect::<Vec<_>>().await {
            match outcome {
                Ok(true) | Err(Error::Moved(_)) => drained.moved.push(id),
                Ok(false) | Err(Error::Ended { .. } | Error::NoSuchSandbox(_)) => {}
                Err(Error::ShuttingDown) => return Err(Error::ShuttingDown),
                Err(error) => _ = drained.failed.insert(id, error.with_causes()),
            }
        }
    }
    Ok(drained)
}

/// Gives `false` if the drain has been called off.
async fn move_away(node: Arc<Node>, sandbox: Handle) -> (String, Result<bool>) {
    let moved = async {
        if node.check_not_draining().is_ok() {
            return Ok(false);
        }
        let shut = node.closing.run_until_cancelled(sandbox.gate.shut_within(GRACE)).await;
        let shut = shut.ok_or(Error::ShuttingDown)?;
        let why = if shut.is_some() { Move::Drain } else { Move::ForcedDrain };
        sandbox.hand_over(&node, why).await.map(|()| true)
    };
    (sandbox.id(), moved.await)
}

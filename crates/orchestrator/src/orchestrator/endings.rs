//! What can be asked of a node about the sandboxes that have ended.

use jiff::Timestamp;

use super::Orchestrator;
use crate::ending::{Account, Ended};
use crate::error::Result;
use crate::history;
use crate::options::Resume;
use crate::sandbox::Sandbox;

impl Orchestrator {
    /// Up to `count` ended sandboxes that are `wanted`, the latest first. To go on from an earlier
    /// call, give the time and the id of its last as `after`.
    pub async fn ended(
        &self,
        after: Option<(Timestamp, String)>,
        count: usize,
        wanted: impl Fn(&Ended) -> bool,
    ) -> Result<Vec<Ended>> {
        let (mut found, mut place) = (Vec::new(), after.or(Some((Timestamp::MAX, String::new()))));
        while let Some((at, id)) = place.filter(|_| found.len() < count) {
            let batch = self
                .node
                .blocking(move |node| node.store.database(|db| db.endings_before(at, &id)));
            let batch = batch.await?;
            place = batch.last().map(|last| (last.at, last.record.sandbox.id.clone()));
            found.extend(batch.into_iter().map(Ended::from).filter(&wanted));
        }
        found.truncate(count);
        Ok(found)
    }

    /// All that is known of how a sandbox came to end.
    pub async fn account(&self, id: &str) -> Result<Account> {
        let ended = Ended::from(history::find(&self.node, id).await?);
        self.node
            .blocking(move |node| {
                let id = &ended.sandbox.id;
                let (console, log) = node.store.database(|db| (db.console(id), db.log(id)));
                Ok(Account { console: console?, log: log?, ended })
            })
            .await
    }

    /// Runs a sandbox that was lost, with its id and its tokens: from the disk that its guest's reboot or
    /// panic left, or else from its last durable snapshot. What it did after [that moment](Ended::restore_point) is gone.
    pub async fn restore(&self, id: &str, how: Resume) -> Result<Sandbox> {
        let id = id.to_owned();
        self.operate("restore", |node| async move { history::restore(&node, &id, how).await }).await
    }

    /// Forgets a sandbox that has ended, with its log and all that was kept of its state.
    pub async fn forget(&self, id: &str) -> Result<()> {
        history::forget(&self.node, id).await
    }
}

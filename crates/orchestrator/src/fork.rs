//! A fork: one capture of the parent, and one restore for each child.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use node_store::{Snapshot, Transfers};
use node_tasks::Tasks;
use sandbox_model::{LogEntry, Record, RestorePoint, Sandbox};
use vmm::Machine;

use crate::actor::IfServiceFails;
use crate::admission::{Admission, Admitted, Reservation};
use crate::cluster::{Child, NODES_TO_TRY, Need, OtherNodes};
use crate::error::{Error, Result};
use crate::handle::{Purpose, SandboxHandle};
use crate::origins::Origins;
use crate::supervisor::{Start, Supervisor};

pub(crate) struct Forker {
    pub(crate) node_id: Arc<str>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) origins: Origins,
    pub(crate) supervisor: Arc<Supervisor>,
    pub(crate) other_nodes: Arc<dyn OtherNodes>,
    pub(crate) transfers: Transfers,
    pub(crate) tasks: Tasks,
}

impl Forker {
    /// Starts `count` copies of `parent`. Each succeeds or fails by itself, but if there is room for
    /// none, the whole call fails.
    pub(crate) async fn fork(
        self: &Arc<Self>,
        parent: &SandboxHandle,
        count: u32,
        timeout: Duration,
    ) -> Result<Vec<Result<Sandbox>>> {
        let reservations = self.reserve(parent.inspect(|it| it.machine), count).await?;
        let captured = parent.capture(Purpose::Fork).await?;
        let origin = self.origins.for_copy(&captured.head, &captured.record).await?;
        let mut children = Vec::new();
        for reservation in reservations {
            // The children join the queue one at a time, so that other clients' starts get in between.
            let admitted = async { self.admission.wait_for_start(reservation?).await }.await;
            let child = captured.record.child(&self.node_id);
            children.push(self.tasks.start(Arc::clone(self).start_child(
                child,
                origin.clone(),
                admitted,
                timeout,
            )));
        }
        fail_if_all_refused(join_all(children).await)
    }

    /// Starts a child of another node's fork.
    pub(crate) async fn start_foreign_child(&self, child: Child) -> Result<Sandbox> {
        let Child { mut record, snapshot, timeout } = child;
        let reservation = self.admission.admit(snapshot.manifest.machine).await?;
        let origin = self.transfers.import(&snapshot).await?;
        self.transfers.prefetch_in_background(&origin);
        // The child gets a restore point of its own, because the parent's might not be on this node.
        record.restore_point = Some(RestorePoint::at_capture(&origin));
        let admitted = self.admission.wait_for_start(reservation).await?;
        self.start_here(record, &origin, admitted, timeout).await
    }

    /// Tries to reserve room for each child, before the parent is disturbed. Fails as a whole if the first child is
    /// refused, unless that is for lack of room and the node is in a cluster, where others may have room.
    async fn reserve(&self, machine: Machine, count: u32) -> Result<Vec<Result<Reservation>>> {
        let first = match self.admission.admit(machine).await {
            Err(error)
                if !error.is_for_lack_of_room() || self.other_nodes.check_in_cluster().is_err() =>
            {
                return Err(error);
            }
            first => first,
        };
        // If the first child was admitted, the host's memory and disk have just been checked.
        let is_host_checked = first.is_ok();
        let mut reservations = vec![first];
        for _ in 1..count {
            reservations.push(if is_host_checked {
                self.admission.reserve(machine)
            } else {
                self.admission.admit(machine).await
            });
        }
        Ok(reservations)
    }

    async fn start_child(
        self: Arc<Self>,
        child: Record,
        origin: Snapshot,
        admitted: Result<Admitted>,
        timeout: Duration,
    ) -> Result<Sandbox> {
        match admitted {
            Ok(admitted) => self.start_here(child, &origin, admitted, timeout).await,
            Err(refusal) if refusal.is_for_lack_of_room() => {
                self.start_elsewhere(child, &origin, timeout).await?.ok_or(refusal)
            }
            Err(error) => Err(error),
        }
    }

    async fn start_here(
        &self,
        record: Record,
        origin: &Snapshot,
        admitted: Admitted,
        timeout: Duration,
    ) -> Result<Sandbox> {
        let log_entry = LogEntry::lifecycle("created")
            .with("parent", record.sandbox.parent.as_deref().unwrap_or_default());
        let volumes = self.supervisor.deps.mounter.missing(&record.sandbox, origin).await?;
        self.supervisor
            .start(
                Start { record, timeout, log_entry },
                origin,
                volumes.into(),
                admitted,
                IfServiceFails::Warn,
            )
            .await
    }

    /// Asks other nodes to start a child. Returns `None` if it is certain that none has.
    async fn start_elsewhere(
        &self,
        record: Record,
        origin: &Snapshot,
        timeout: Duration,
    ) -> Result<Option<Sandbox>> {
        let need = Need::to_run(origin, self.transfers.layers_of(origin));
        let mut tried = Vec::new();
        let mut unanswered = None;
        let try_nodes = async {
            while tried.len() < NODES_TO_TRY
                && let Some(node) = self.other_nodes.choose(&need, &tried).await?
            {
                let child = Child {
                    record: record.clone(),
                    snapshot: self.transfers.share(origin).await?,
                    timeout,
                };
                match self.other_nodes.start_child(&node, &child).await {
                    Ok(sandbox) => return Ok(Some(sandbox)),
                    // It is safe to try the next node: only one node can claim the child's id in the cluster.
                    Err(Error::Unanswered(cause)) => unanswered = Some(cause),
                    Err(error) => tracing::info!(
                        other = node,
                        error = error.with_causes(),
                        "a child was refused"
                    ),
                }
                tried.push(node);
            }
            Ok(None)
        };
        match (try_nodes.await, unanswered) {
            (Ok(Some(sandbox)), _) => Ok(Some(sandbox)),
            // Whatever failed afterwards, the client must not be told that nothing was done.
            (_, Some(cause)) => Err(Error::Unanswered(format!(
                "the child {} may have started: {cause}",
                record.id()
            ))),
            (outcome, None) => outcome,
        }
    }
}

fn fail_if_all_refused(mut children: Vec<Result<Sandbox>>) -> Result<Vec<Result<Sandbox>>> {
    if children.iter().all(|child| child.as_ref().is_err_and(Error::is_for_lack_of_room)) {
        children.swap_remove(0)?;
    }
    Ok(children)
}

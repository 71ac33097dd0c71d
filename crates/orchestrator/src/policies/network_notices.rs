//! Writes to a sandbox's log what its network has refused, so that its user can see what to allow.

use node_store::Logs;
use sandbox_model::{IncidentKind, LogEntry};
use sandbox_net::Notice;

use crate::handle::SandboxHandle;

/// Follows a sandbox's network whenever it runs, until the sandbox ends.
pub(crate) async fn keep_logging(sandbox: SandboxHandle, logs: Logs) {
    while let Some(vm) = sandbox.next_vm().await {
        while let Some(notices) = vm.ended().run_until_cancelled(vm.take_network_notices()).await {
            for notice in notices {
                match notice {
                    Notice::Refused(reason) => {
                        logs.add(&sandbox.id, LogEntry::refusal(reason)).await
                    }
                    Notice::RelayCrashed => {
                        let message = "the process that relays its connections failed";
                        sandbox.incidents.add(IncidentKind::RelayCrash, message).await;
                    }
                }
            }
        }
    }
}

//! Checks that this node and a guest can do what a network policy asks, before a sandbox gets that policy.

use std::sync::Arc;

use sandbox_net::{Policy, Services};
use secret_store::HostCredentials;
use snapshot_repo::Guest;

use crate::error::{Error, Result};

pub(crate) struct EgressChecker {
    pub(crate) services: Services,
    pub(crate) credentials: Arc<HostCredentials>,
}

impl EgressChecker {
    /// Fails if this node cannot serve `policy`.
    pub(crate) async fn check(&self, policy: &Policy) -> Result<()> {
        let known = Vec::from_iter(self.services.hostnames());
        let mut named = policy.services().chain(policy.services_with_rules());
        if let Some(unknown) = named.find(|it| !known.contains(it)) {
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            return Err(Error::Invalid(format!(
                "there is no service {unknown}; the setting network.services has {known}"
            )));
        }
        if policy.rules.is_empty() {
            return Ok(());
        }
        Ok(self.credentials.prepare().await?)
    }
}

/// Fails if `policy` has rules, and `guest` cannot be made to trust the certificates that those need.
pub(crate) fn check_guest(policy: &Policy, guest: &Guest) -> Result<()> {
    if !policy.rules.is_empty() && guest.envd_revision == 0 {
        return Err(Error::Invalid(
            "network rules need a later envd than that of AgentENV 0.1.0: build the template again"
                .into(),
        ));
    }
    Ok(())
}

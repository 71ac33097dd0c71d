//! Answering a guest's query as its policy permits.
//!
//! A resolver takes what it gets for the host's own words, so nothing but a plain query is passed
//! on: no update, no notification. Where only allowed names resolve, the query is written afresh,
//! so that nothing rides along with the question.

use std::net::SocketAddr;
use std::sync::Arc;

use super::message::{self, Failure, Question};
use super::upstream::{Transport, Upstream};
use crate::egress::Egress;
use crate::netns::unblock;
use crate::{Destination, Policy};

/// How long, in seconds, a guest may cache an allowed name. It may wake in another namespace, where
/// its addresses are closed until it asks again.
const MAX_TTL: u32 = 10;
const MAX_PREFETCHES: usize = 32;

pub(crate) struct Resolver {
    pub(crate) egress: Arc<Egress>,
    /// Used unless the policy has its own.
    pub(crate) name_servers: Arc<[SocketAddr]>,
}

impl Resolver {
    /// `None` if the message deserves no reply. After an adoption, waits to be told the policy.
    pub(super) async fn answer(&self, mut query: Vec<u8>, transport: Transport) -> Option<Vec<u8>> {
        if !message::is_request(&query) {
            return None;
        }
        if !message::is_plain_query(&query) {
            return Some(message::failure(query, Failure::NotImplemented));
        }
        let policy = self.egress.watch().wait_for(Option::is_some).await.ok()?.clone()?;
        let question = Question::of(&query);
        let allowed = question.as_ref().filter(|question| policy.allows_name(&question.name()));
        if !policy.resolves_any_name() {
            let Some(allowed) = allowed else {
                return Some(message::failure(query, Failure::Refused));
            };
            query = allowed.to_query([query[0], query[1]]);
        }

        let Some(mut answer) = self.upstream(&policy).ask(&query, transport).await else {
            return Some(message::failure(query, Failure::Server));
        };
        if allowed.is_some() {
            message::limit_ttl(&mut answer, MAX_TTL);
        }
        if let Some(question) = question
            && let Err(error) = self.learn(question.name(), &answer).await
        {
            tracing::warn!(%error, "cannot let a guest reach the addresses of an allowed name");
            return Some(message::failure(query, Failure::Server));
        }
        Some(answer)
    }

    /// Looks up the hostnames of each new policy, for a guest that knows their addresses already.
    pub(super) async fn prefetch(&self) {
        let mut policies = self.egress.watch();
        loop {
            let policy = policies.borrow_and_update().clone();
            let restrictive = policy.iter().filter(|policy| !policy.denied().is_empty());
            let hosts: Vec<_> =
                restrictive.flat_map(|it| &it.allow).filter_map(Destination::host).collect();
            for host in hosts.into_iter().take(MAX_PREFETCHES) {
                let mut id = [0; 2];
                if getrandom::fill(&mut id).is_ok() {
                    self.answer(Question::address_of(host).to_query(id), Transport::Udp).await;
                }
            }
            policies.changed().await.expect("`self` holds the sender");
        }
    }

    fn upstream<'a>(&'a self, policy: &'a Policy) -> Upstream<'a> {
        if policy.name_servers.is_empty() {
            Upstream { servers: &self.name_servers, from: None }
        } else {
            Upstream { servers: &policy.name_servers, from: Some(&self.egress.slot) }
        }
    }

    async fn learn(&self, name: String, answer: &[u8]) -> std::io::Result<()> {
        let addresses = message::addresses(answer, &name);
        if addresses.is_empty() {
            return Ok(());
        }
        let egress = self.egress.clone();
        unblock(move || egress.learn(name.into(), &addresses)).await
    }
}

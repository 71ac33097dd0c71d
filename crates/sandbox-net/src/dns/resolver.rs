//! Answering a guest's query as its policy permits.
//!
//! A name server trusts a forwarded message as if the host had written it. So only plain queries are
//! forwarded, and no updates or notifications. If the policy lets only allowed names resolve, the query is
//! also rebuilt from its question, so that a guest cannot smuggle data out in the other fields.

use std::net::SocketAddr;
use std::sync::Arc;

use hickory_proto::op::ResponseCode;

use super::message::{self, Question, Request};
use super::upstream::{Transport, Upstream};
use crate::egress::Egress;
use crate::netns::unblock;
use crate::{Destination, Policy};

/// How long a guest may cache the answer for an allowed name, in seconds. It is short because the guest may
/// be resumed in another namespace, where the name's addresses are blocked until the guest looks it up again.
const MAX_TTL: u32 = 10;
const MAX_PREFETCHES: usize = 32;

pub(crate) struct Resolver {
    pub(crate) egress: Arc<Egress>,
    /// The name servers to ask, unless the policy has its own.
    pub(crate) name_servers: Arc<[SocketAddr]>,
}

impl Resolver {
    /// Returns the response to `query`, or `None` if the message should get no reply. While the policy is
    /// unknown, as after a namespace was adopted, this waits until it is set.
    pub(super) async fn answer(&self, mut query: Vec<u8>, transport: Transport) -> Option<Vec<u8>> {
        let request = Request::parse(&query)?;
        if !request.is_plain_query() {
            return request.refusal(ResponseCode::NotImp);
        }
        let policy = self.egress.watch().wait_for(Option::is_some).await.ok()?.clone()?;
        let question = request.question();
        let allowed = question.as_ref().filter(|question| policy.allows_name(&question.hostname()));
        if !policy.resolves_any_name() {
            let Some(allowed) = allowed else { return request.refusal(ResponseCode::Refused) };
            query = allowed.to_query(request.id());
        }

        let Some(mut answer) = self.upstream(&policy).ask(&query, transport).await else {
            return request.refusal(ResponseCode::ServFail);
        };
        if allowed.is_some() {
            answer = message::limit_ttl(&answer, MAX_TTL, transport).unwrap_or(answer);
        }
        if let Some(question) = question
            && let Err(error) = self.learn(&question, &answer).await
        {
            tracing::warn!(%error, "cannot let a guest reach the addresses of an allowed name");
            return request.refusal(ResponseCode::ServFail);
        }
        Some(answer)
    }

    /// Resolves in advance the first `MAX_PREFETCHES` allowed hostnames of each new policy that denies anything.
    /// That opens their addresses for a guest that already knows the addresses and so makes no query. This never
    /// returns.
    pub(super) async fn prefetch(&self) {
        let mut policies = self.egress.watch();
        loop {
            let policy = policies.borrow_and_update().clone();
            let restrictive = policy.iter().filter(|policy| !policy.denied().is_empty());
            let hosts: Vec<_> =
                restrictive.flat_map(|it| &it.allow).filter_map(Destination::host).collect();
            for question in hosts.into_iter().take(MAX_PREFETCHES).filter_map(Question::address_of)
            {
                let mut id = [0; 2];
                if getrandom::fill(&mut id).is_ok() {
                    self.answer(question.to_query(u16::from_ne_bytes(id)), Transport::Udp).await;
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

    async fn learn(&self, question: &Question, answer: &[u8]) -> std::io::Result<()> {
        let addresses = question.addresses_in(answer);
        if addresses.is_empty() {
            return Ok(());
        }
        let egress = self.egress.clone();
        let hostname = question.hostname();
        unblock(move || egress.learn(hostname.into(), &addresses)).await
    }
}

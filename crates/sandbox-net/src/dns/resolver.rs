//! Answering a guest's query as its policy permits.
//!
//! A name server trusts a forwarded message as if the host had written it. So only plain queries are
//! forwarded, and no updates or notifications. If the policy lets only allowed names resolve, the query is
//! also rebuilt from its question, so that a guest cannot smuggle data out in the other fields.

use std::net::Ipv4Addr;
use std::sync::Arc;

use hickory_proto::op::ResponseCode;

use super::message::{self, Question, Request};
use super::upstream::{Transport, Upstream};
use crate::egress::Egress;
use crate::hostname::is_service;
use crate::netns::unblock;
use crate::{Destination, Policy};

/// How long a guest may cache the answer for an allowed name, in seconds. It is short because the guest may
/// be resumed in another namespace, where the name's addresses are blocked until the guest looks it up again.
const MAX_TTL: u32 = 10;
const MAX_PREFETCHES: usize = 32;

#[derive(Debug)]
pub(crate) struct Resolver {
    pub(crate) egress: Arc<Egress>,
}

impl Resolver {
    /// Returns the response to `query`, or `None` if the message should get no reply. While the policy is
    /// unknown, as after a namespace was adopted, this waits until it is set.
    pub(super) async fn answer(&self, mut query: Vec<u8>, transport: Transport) -> Option<Vec<u8>> {
        let request = Request::parse(&query)?;
        if !request.is_plain_query() {
            return request.refusal(ResponseCode::NotImp);
        }
        let policy = self.egress.policy().await;
        let question = request.question();
        let hostname = question.as_ref().map(Question::hostname).unwrap_or_default();
        if is_service(&hostname) {
            return self.answer_for_service(&request, &policy, &hostname);
        }
        let allowed = question.as_ref().filter(|_| policy.allows_name(&hostname));
        if !policy.resolves_any_name() {
            let Some(allowed) = allowed else {
                if question.is_some() {
                    self.egress.notices.refuse(format!(
                        "a lookup of {hostname} was refused: that name is not allowed"
                    ));
                }
                return request.refusal(ResponseCode::Refused);
            };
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

    fn answer_for_service(
        &self,
        request: &Request,
        policy: &Policy,
        hostname: &str,
    ) -> Option<Vec<u8>> {
        let why = match self.egress.host.services.endpoint(hostname) {
            _ if !policy.asks_for(hostname) => "that service is not allowed",
            Some(endpoint) => return request.answer_with(*endpoint.ip(), MAX_TTL),
            None => "this node has no such service",
        };
        self.egress.notices.refuse(format!("a lookup of {hostname} was refused: {why}"));
        request.refusal(ResponseCode::NXDomain)
    }

    /// Returns the addresses that the guest would be given for `hostname`, and opens them as its query would.
    pub(crate) async fn look_up(&self, hostname: &str) -> Vec<Ipv4Addr> {
        let mut id = [0; 2];
        let Some(question) =
            Question::address_of(hostname).filter(|_| getrandom::fill(&mut id).is_ok())
        else {
            return Vec::new();
        };
        let answer = self.answer(question.to_query(u16::from_ne_bytes(id)), Transport::Udp).await;
        question.addresses_in(&answer.unwrap_or_default())
    }

    /// Resolves in advance the first `MAX_PREFETCHES` hostnames that each new policy allows. That opens their
    /// addresses for a guest that already knows them and so makes no query. This never returns.
    pub(super) async fn prefetch(&self) {
        let mut policies = self.egress.watch();
        loop {
            let policy = policies.borrow_and_update().clone().unwrap_or_default();
            let allowed = policy
                .allow
                .iter()
                .filter_map(Destination::host)
                .filter(|_| !policy.denied().is_empty());
            let hostnames =
                Vec::from_iter(allowed.filter(|it| !is_service(it)).take(MAX_PREFETCHES));
            for hostname in hostnames {
                self.look_up(hostname).await;
            }
            policies.changed().await.expect("`self` holds the sender");
        }
    }

    fn upstream<'a>(&'a self, policy: &'a Policy) -> Upstream<'a> {
        if policy.name_servers.is_empty() {
            Upstream { servers: &self.egress.host.name_servers, from: None }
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

//! The requests that are about one sandbox, or make one.

use std::collections::HashSet;
use std::sync::Arc;

use api_e2b::gateway::{Addressee, INCOMPATIBLE_SNAPSHOT};
use api_types::API_KEY_HEADER;
use axum::http::StatusCode;
use axum::response::Response;
use envd_proto::ACCESS_TOKEN_HEADER;
use orchestrator::{born_on, is_id};
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};

use super::delivery::{PATIENCE, RETRY, To, has_json, may_repeat, no_node, read_json, with_json};
use super::{Shared, parameter};
use crate::directory::Node;
use crate::error::{Error, Result, SHOULD_RETRY_HEADER};
use crate::exchange::Exchange;
use crate::keys;
use crate::protocol::{self, Credential, Has, OWNER_HEADER, Place, Wanted};

/// How many nodes a create is offered to.
const TRIES: usize = 4;

impl Shared {
    pub(super) async fn create(&self, exchange: &Exchange, body: &Value) -> Result<Response> {
        self.calls.directory.check()?;
        let template = body["templateID"].as_str().unwrap_or_default();
        let number = |name: &str| body[name].as_u64().and_then(|it| it.try_into().ok());
        let (cpus, memory_mib, reboot) =
            (number("cpuCount"), number("memoryMB"), body["memory"] == false);
        let wanted = Wanted::Template { name: template.to_owned(), cpus, memory_mib, reboot };
        let (mut place, mut refusal) = (Place { wanted, tried: Vec::new() }, Err(no_node()));
        while place.tried.len() < TRIES
            && let Some(node) = self.calls.place(&place).await
        {
            match exchange.send(&self.calls, &node).await {
                Ok(answer) => match answer.status() {
                    StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                        refusal = Ok(answer)
                    }
                    // A refusal that may pass tells the client more than these two, which will not.
                    StatusCode::INSUFFICIENT_STORAGE => refusal = refusal.or(Ok(answer)),
                    StatusCode::BAD_REQUEST => match read_json::<Value>(answer).await.map(drop) {
                        Err(Error::Refused(body))
                            if body.error_code.as_deref() == Some(INCOMPATIBLE_SNAPSHOT) =>
                        {
                            refusal = refusal.or(Err(Error::Refused(body)));
                        }
                        other => other?,
                    },
                    // It may be an ended sandbox, whose final disk only its own node has.
                    StatusCode::NOT_FOUND if is_id(template) => {
                        return self
                            .present(self.deliver(exchange, To::Sandbox(template)).await?)
                            .await;
                    }
                    _ => return self.present(answer).await,
                },
                Err(error) if may_repeat(exchange, &error) => refusal = refusal.or(Err(error)),
                Err(error) => return Err(error),
            }
            place.tried.push(node.id.clone());
        }
        refusal
    }

    pub(super) async fn about_sandbox(&self, exchange: &Exchange, id: &str) -> Result<Response> {
        self.present(self.follow(exchange, id).await?).await
    }

    /// The node of either side can borrow the other.
    pub(super) async fn diff(&self, exchange: &Exchange) -> Result<Response> {
        let sides = ["to", "from"].map(|side| parameter(exchange, side).filter(|it| is_id(it)));
        for id in sides.iter().flatten() {
            if self.owner_of(id).await?.is_some() {
                return self.deliver(exchange, To::Sandbox(id)).await;
            }
        }
        self.deliver(exchange, To::Any).await
    }

    pub(super) async fn proxy(&self, mut exchange: Exchange) -> Result<Response> {
        self.sight.check()?;
        if exchange.passage.addressee == Addressee::Bearer
            && let Some(id) = self.identify(&exchange).await?
        {
            exchange.passage.addressee = Addressee::envd(id);
        }
        match &exchange.passage.addressee {
            Addressee::Port(id, _) => self.follow(&exchange, id).await,
            _ => self.deliver(&exchange, To::Any).await,
        }
    }

    /// Delivers a request to a sandbox's node, and learns from the answer where that is.
    async fn follow(&self, exchange: &Exchange, id: &str) -> Result<Response> {
        if !is_id(id) {
            return self.deliver(exchange, To::Any).await;
        }
        let was_known = self.locations.get(id).is_some();
        let mut answer = self.deliver(exchange, To::Sandbox(id)).await?;
        // It may have moved on, and ended there. Or its new node restarts, and has to be waited for.
        if is_astray(&answer) && self.locations.forget(id) && was_known {
            answer = self.deliver(exchange, To::Sandbox(id)).await?;
        }
        if let Some(owner) = answer.headers().get(OWNER_HEADER).and_then(|it| it.to_str().ok()) {
            self.locations.note(id, owner);
        }
        Ok(answer)
    }

    /// Any node takes over a sandbox whose own is lost, and any can say that there is none.
    pub(super) async fn node_of(&self, id: &str) -> Result<Option<Arc<Node>>> {
        let owner = self.owner_of(id).await?;
        let members = self.calls.directory.members();
        Ok(owner
            .and_then(|node| members.nodes.get(&node).cloned())
            .or_else(|| members.node_for(id)))
    }

    async fn owner_of(&self, id: &str) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Claim {
            node: String,
        }
        let members = self.calls.directory.members();
        if let Some(node) = self.locations.get(id).filter(|node| members.nodes.contains_key(node)) {
            return Ok(Some(node));
        }
        self.calls.directory.check()?;
        if let Some(entry) = self.calls.etcd.get(&keys::claim(id)).await? {
            return Ok(Some(entry.parse::<Claim>()?.node));
        }
        // An ending has no claim, as a day of them would not fit in etcd.
        let (likely, others) = members.serving().cloned().partition(|node| born_on(id, &node.id));
        let has = Has { sandbox: id.to_owned() };
        let found = match self.search(likely, &has, |has| *has).await {
            Ok(Some(found)) => Some(found),
            _ => {
                let _turn = self.searches.acquire().await;
                // An ending goes with its node, so one that does not answer is passed over.
                self.search(others, &has, |has| *has).await.ok().flatten()
            }
        };
        Ok(found.map(|(node, _)| node.id.clone()))
    }

    /// Only its node knows a sandbox's token, so each is asked.
    async fn identify(&self, exchange: &Exchange) -> Result<Option<String>> {
        let head = &exchange.head;
        let token = head
            .headers
            .get(ACCESS_TOKEN_HEADER)
            .filter(|_| !head.headers.contains_key(API_KEY_HEADER));
        let token = token.map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned());
        let target = head.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
        let key = hex::encode(Sha256::digest(token.as_ref().unwrap_or(&target)));
        let id = match self.locations.get(&key) {
            Some(id) => id,
            None => {
                let credential = Credential { method: head.method.to_string(), target, token };
                let Some((node, id)) = self.holder_of(&credential).await? else { return Ok(None) };
                self.locations.note(&id, &node.id);
                id
            }
        };
        self.locations.note(&key, &id);
        Ok(Some(id))
    }

    /// A node that restarts, or is being lost, may be the one, so it is waited for.
    async fn holder_of(&self, credential: &Credential) -> Result<Option<(Arc<Node>, String)>> {
        let (deadline, mut cleared) = (Instant::now() + PATIENCE, HashSet::new());
        loop {
            let members = self.calls.directory.members();
            let unasked = members.serving().filter(|node| !cleared.contains(&node.id));
            let (unasked, turn) = (Vec::from_iter(unasked.cloned()), self.searches.acquire().await);
            let failure = match self.search(unasked.clone(), credential, Option::is_some).await {
                Ok(Some((node, id))) => return Ok(id.map(|id| (node, id))),
                Ok(None) => {
                    cleared.extend(unasked.iter().map(|node| node.id.clone()));
                    match members.nodes.keys().find(|id| !cleared.contains(*id)) {
                        Some(id) => Error::Unavailable(format!("node {id} is restarting")),
                        None => return Ok(None),
                    }
                }
                Err(error) => error,
            };
            drop(turn);
            if Instant::now() >= deadline {
                return Err(failure);
            }
            sleep(RETRY).await;
        }
    }

    async fn present(&self, answer: Response) -> Result<Response> {
        if !has_json(&answer) {
            return Ok(answer);
        }
        let (head, mut body) = read_json(answer).await?;
        self.adopt(&mut body);
        Ok(with_json(head, &body))
    }

    /// Gives the sandboxes in an answer this gateway's domain, and notes where they are.
    pub(super) fn adopt(&self, answer: &mut Value) {
        for sandbox in protocol::sandboxes_in(answer) {
            if let Some((id, node)) = protocol::ids_of(sandbox) {
                self.locations.note(id, node);
            }
            sandbox.insert("domain".into(), self.domain.as_str().into());
        }
    }
}

/// Whether a request never reached its sandbox's node, and so did nothing.
fn is_astray(answer: &Response) -> bool {
    let headers = answer.headers();
    matches!(answer.status().as_u16(), 404 | 502 | 503)
        && !headers.contains_key(OWNER_HEADER)
        && !headers.contains_key(SHOULD_RETRY_HEADER)
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;

    use super::*;
    use crate::http;

    #[test]
    fn only_a_request_that_did_nothing_is_sent_again() {
        assert!(is_astray(&Error::Unavailable("its node restarts".into()).into_response()));
        assert!(!is_astray(&http::broken("http://b", "it was killed").into_response()));
        assert!(!is_astray(&(StatusCode::NOT_FOUND, [(OWNER_HEADER, "a")]).into_response()));
    }
}

//! Gets a request to a node, or to all. One that restarts or is being lost is waited for.

use std::sync::Arc;
use std::time::Duration;

use api_e2b::gateway::Addressee;
use api_types::IDEMPOTENCY_KEY_HEADER;
use axum::Json;
use axum::http::header::CONTENT_LENGTH;
use axum::http::response::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use super::Shared;
use crate::directory::Node;
use crate::error::{Error, Result};
use crate::exchange::Exchange;
use crate::http;
use crate::protocol::Call;

/// Longer than a lease or a restart by default. SDKs give a whole request a minute.
pub(super) const PATIENCE: Duration = Duration::from_secs(45);
pub(super) const RETRY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub(super) enum To<'a> {
    Any,
    /// The node that this key always leads to.
    Key(&'a str),
    Node(&'a str),
    /// The node that has this sandbox, or should take it over.
    Sandbox(&'a str),
}

/// Whether `exchange` may be sent again after `error`, without being done twice.
pub(super) fn may_repeat(exchange: &Exchange, error: &Error) -> bool {
    let is_harmless = exchange.head.method == Method::GET
        || exchange.head.headers.contains_key(IDEMPOTENCY_KEY_HEADER);
    match error {
        Error::Unreachable { .. } => true,
        Error::Broken { .. } => is_harmless && exchange.passage.addressee == Addressee::Api,
        _ => false,
    }
}

impl Shared {
    pub(super) async fn deliver(&self, exchange: &Exchange, to: To<'_>) -> Result<Response> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let failure = match self.resolve(to).await? {
                Some(node) if node.registration.is_serving => {
                    match exchange.send(&self.calls, &node).await {
                        Err(error) if may_repeat(exchange, &error) => error,
                        Ok(mut response) => {
                            response.extensions_mut().insert(node);
                            return Ok(response);
                        }
                        failed => return failed,
                    }
                }
                Some(node) => Error::Unavailable(format!("node {} is restarting", node.id)),
                // When etcd comes back from a stall, every node is lost for a moment.
                None if matches!(to, To::Sandbox(_)) => no_node(),
                None => return self.calls.directory.check().and(Err(no_node())),
            };
            if Instant::now() >= deadline {
                return Err(failure);
            }
            sleep(RETRY).await;
        }
    }

    async fn resolve(&self, to: To<'_>) -> Result<Option<Arc<Node>>> {
        let members = self.calls.directory.members();
        Ok(match to {
            To::Any => members.any_node(),
            To::Key(key) => members.node_for(key),
            To::Node(id) => members.nodes.get(id).cloned(),
            To::Sandbox(id) => self.node_of(id).await?,
        })
    }

    /// The answer of each node that is still in the cluster by then. If there is none, that is an error.
    pub(super) async fn deliver_to_all(&self, exchange: &Exchange) -> Result<Vec<Response>> {
        let members = self.calls.directory.members();
        let sent =
            Vec::from_iter(members.nodes.keys().map(|id| self.deliver(exchange, To::Node(id))));
        let answers = members.nodes.values().zip(join_all(sent).await);
        let stayed = answers.filter(|(node, answer)| answer.is_ok() || !node.gone.is_cancelled());
        match stayed.map(|(_, answer)| answer).collect::<Result<Vec<_>>>()? {
            none if none.is_empty() => self.calls.directory.check().and(Err(no_node())),
            answers => Ok(answers),
        }
    }

    /// The same as JSON. If any node refuses, so does this.
    pub(super) async fn gather<T: DeserializeOwned>(
        &self,
        exchange: &Exchange,
    ) -> Result<Vec<(Parts, T)>> {
        let mut all = Vec::new();
        for answer in self.deliver_to_all(exchange).await? {
            all.push(read_json(answer).await?);
        }
        Ok(all)
    }

    /// The first of `nodes` whose answer to `call` is `wanted`, with that answer.
    pub(super) async fn search<C: Call>(
        &self,
        nodes: Vec<Arc<Node>>,
        call: &C,
        wanted: fn(&C::Answer) -> bool,
    ) -> Result<Option<(Arc<Node>, C::Answer)>> {
        let mut asked = FuturesUnordered::new();
        for node in nodes {
            asked.push(async move { (self.calls.ask_quickly(node.url(), call).await, node) });
        }
        let mut failure = None;
        while let Some((answer, node)) = asked.next().await {
            match answer {
                Ok(answer) if wanted(&answer) => return Ok(Some((node, answer))),
                Ok(_) => {}
                Err(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(None), |error| {
            Err(Error::Unavailable(format!("a node cannot be searched: {error}")))
        })
    }
}

pub(super) fn no_node() -> Error {
    Error::Unavailable(
        "the cluster has no node for this now: each is down, starting or drained".into(),
    )
}

/// The node that gave a [delivered](Shared::deliver) answer.
pub(super) fn answerer(response: &Response) -> Option<Arc<Node>> {
    response.extensions().get().cloned()
}

/// Reads an answer of the API whole. One that tells of a failure is an error.
pub(super) async fn read_json<T: DeserializeOwned>(response: Response) -> Result<(Parts, T)> {
    const FROM: &str = "a node";
    let (head, body) = response.into_parts();
    let body = http::read(FROM, body).await?;
    let malformed = |error| http::broken(FROM, format!("its answer is malformed: {error}"));
    match head.status.is_success() {
        true => Ok((head, serde_json::from_slice(&body).map_err(malformed)?)),
        false => Err(Error::Refused(serde_json::from_slice(&body).map_err(malformed)?)),
    }
}

/// An answer with another body.
pub(super) fn with_json(mut head: Parts, body: &impl Serialize) -> Response {
    head.headers.remove(CONTENT_LENGTH);
    Response::from_parts(head, Json(body).into_response().into_body())
}

pub(super) fn has_json(response: &Response) -> bool {
    matches!(response.status(), StatusCode::OK | StatusCode::CREATED | StatusCode::ACCEPTED)
        && response.headers().get("content-type").is_some_and(|it| it == "application/json")
        && hyper::body::Body::size_hint(response.body()).exact() != Some(0)
}

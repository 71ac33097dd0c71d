//! The layer in front of a node's API that forwards requests to other nodes.
//!
//! A request for a sandbox that is on another node, or that moves while the request waits for it, is
//! forwarded to the sandbox's new node. So if a gateway's cached location of a sandbox is out of date, the
//! request only takes longer.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use api_e2b::gateway::{Addressee, MatchedRoute, Misdirected, find_route};
use api_types::IDEMPOTENCY_KEY_HEADER;
use axum::Router;
use axum::extract::{Request, State};
use axum::http::uri::Scheme;
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use orchestrator::{IfRunning, Orchestrator, is_id};
use serde_json::Value;
use tokio::sync::oneshot;
use tower_service::Service;

use super::etcd_cluster::EtcdCluster;
use super::routes;
use crate::error::{Error, Result};
use crate::forwarded_request::ForwardedRequest;
use crate::http;
use crate::protocol::{self, FORWARD_HEADER, ForwardHeader, OWNER_HEADER, PREFIX, Undo};

/// The maximum number of times that a request is forwarded or retried to follow a moving sandbox.
const MAX_HOPS: u8 = 4;

struct ForwardingLayer {
    cluster: Arc<EtcdCluster>,
    node: Orchestrator,
    api: Router,
    internal: Router,
    domain: String,
}

pub(super) fn router(
    cluster: Arc<EtcdCluster>,
    node: Orchestrator,
    api: Router,
    domain: String,
) -> Router {
    let layer =
        ForwardingLayer { cluster, internal: routes::router(node.clone()), node, api, domain };
    Router::new().fallback(receive).with_state(Arc::new(layer))
}

async fn call(router: &Router, request: Request) -> Response {
    let Ok(response) = router.clone().call(request).await;
    response
}

async fn receive(
    State(layer): State<Arc<ForwardingLayer>>,
    mut request: Request,
) -> Result<Response> {
    let forward = request.headers_mut().remove(FORWARD_HEADER);
    if forward.is_some() {
        layer.cluster.client.require_token(request.headers_mut())?;
        // The connection's scheme is that of the hop inside the cluster. The client's is in `X-Forwarded-Proto`.
        request.extensions_mut().remove::<Scheme>();
    }
    let malformed = |cause: String| Error::refused(StatusCode::BAD_REQUEST, cause);
    let ForwardHeader { addressee, hops } = match &forward {
        Some(text) => {
            serde_json::from_slice(text.as_bytes()).map_err(|it| malformed(it.to_string()))?
        }
        None => ForwardHeader {
            addressee: Addressee::of(&request, &layer.domain).map_err(malformed)?,
            hops: 0,
        },
    };
    let is_for_api = addressee == Addressee::Api;
    let path = request.uri().path();
    if forward.is_none() {
        if is_for_api && path.starts_with(PREFIX) {
            layer.cluster.client.require_token(request.headers_mut())?;
            return Ok(call(&layer.internal, request).await);
        }
        if !(is_for_api && path == "/metrics") {
            layer.check_is_member()?;
        }
    }
    request.extensions_mut().insert(addressee.clone());
    let route = if is_for_api { find_route(request.method(), request.uri()) } else { None };
    let sandbox = match &addressee {
        Addressee::Port(id, _) => Some(id.clone()),
        _ => {
            route.as_ref().and_then(MatchedRoute::sandbox).filter(|id| is_id(id)).map(str::to_owned)
        }
    };
    let starts_sandboxes = route.is_some_and(|route| route.routing.starts_sandboxes());
    let is_unrepeatable = forward.is_some()
        && starts_sandboxes
        && !request.headers().contains_key(IDEMPOTENCY_KEY_HEADER);
    let serve =
        Arc::clone(&layer).serve(ForwardedRequest::new(request, addressee, hops + 1), sandbox);
    let mut response =
        if is_unrepeatable { layer.undo_if_disconnected(serve).await? } else { serve.await? };
    if forward.is_none() {
        response.headers_mut().remove(OWNER_HEADER);
    }
    Ok(response)
}

impl ForwardingLayer {
    /// Fails unless this node is currently a serving member of the cluster. A gateway sends nothing to a node
    /// that has left, but a client that connects directly has to be refused here.
    fn check_is_member(&self) -> Result<()> {
        if self.cluster.lease_keeper.is_held() && self.cluster.is_serving.load(Ordering::Relaxed) {
            return Ok(());
        }
        self.cluster.lease_keeper.check()?;
        Err(Error::Unavailable("this node is joining its cluster".into()))
    }

    async fn serve(
        self: Arc<Self>,
        request: ForwardedRequest,
        sandbox: Option<String>,
    ) -> Result<Response> {
        let Some(id) = sandbox else { return Ok(call(&self.api, request.to_request()?).await) };
        let me = self.node.id();
        let mut is_here = self.node.has(&id).await?;
        for _ in request.forward.hops..=MAX_HOPS {
            if !is_here {
                match self.node.locate(&id, IfRunning::End).await? {
                    Some(other) if other != me => {
                        let other = self.cluster.client.node(&other)?;
                        return request.send(&self.cluster.client, &other).await;
                    }
                    _ => is_here = self.node.has(&id).await?,
                }
            }
            let mut response = call(&self.api, request.to_request()?).await;
            if response.extensions().get::<Misdirected>().is_none() {
                // Do not trust an owner header in the response, because a guest may have set it.
                response.headers_mut().remove(OWNER_HEADER);
                if let Some(me) = HeaderValue::try_from(me).ok()
                    && is_here
                {
                    response.headers_mut().insert(OWNER_HEADER, me);
                }
                return Ok(response);
            }
            if !is_here {
                // The sandbox moved to another node, and has since ended there.
                let message = format!("sandbox {id:?} was not found");
                let is_for_api = request.forward.addressee == Addressee::Api;
                return Err(Error::refused(
                    if is_for_api { StatusCode::NOT_FOUND } else { StatusCode::BAD_GATEWAY },
                    message,
                ));
            }
            is_here = false;
        }
        Err(Error::Unavailable(format!("sandbox {id} keeps moving")))
    }

    /// Runs `start`, and kills the sandboxes that it created if the caller has disconnected before the
    /// response is ready. That happens when a gateway dies. The client's SDK then retries through another
    /// gateway, and never learns of these sandboxes.
    async fn undo_if_disconnected(
        self: Arc<Self>,
        start: impl Future<Output = Result<Response>> + Send + 'static,
    ) -> Result<Response> {
        let (sender, receiver) = oneshot::channel();
        tokio::spawn(async move {
            if let Err(Ok(undelivered)) = sender.send(start.await)
                && let Err(error) = self.undo(undelivered).await
            {
                tracing::warn!(%error, "cannot end a sandbox that no client knows of");
            }
        });
        receiver.await.unwrap_or_else(|_| Err(orchestrator::Error::ShuttingDown.into()))
    }

    async fn undo(&self, answer: Response) -> Result<()> {
        let client = &self.cluster.client;
        let body = http::read("this node", answer.into_body()).await?;
        let mut answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        for sandbox in protocol::sandboxes_in(&mut answer) {
            let Some((id, node)) = protocol::ids_of(sandbox) else { continue };
            tracing::info!(sandbox_id = id, "ending a sandbox whose creator has hung up");
            let node = client.node(node)?;
            client.ask(&node, &Undo { sandbox: id.to_owned() }).await?;
        }
        Ok(())
    }
}

//! What stands before a node's API in a cluster.
//!
//! A request for a sandbox that is elsewhere, or that leaves while the request waits for it, follows it.
//! So a gateway's idea of where a sandbox is may be out of date at no cost but time.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use api_e2b::gateway::{Addressee, Misdirected};
use api_types::IDEMPOTENCY_KEY_HEADER;
use axum::Router;
use axum::extract::{Request, State};
use axum::http::uri::Scheme;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::Response;
use orchestrator::{IfRunning, Orchestrator};
use serde_json::Value;
use tokio::sync::oneshot;
use tower_service::Service;

use super::ledger::Ledger;
use super::routes;
use crate::error::{Error, Result};
use crate::exchange::Exchange;
use crate::http;
use crate::protocol::{self, OWNER_HEADER, PASSAGE_HEADER, PREFIX, Passage, Undo};

/// How often a request follows its sandbox.
const MAX_HOPS: u8 = 4;

struct Front {
    ledger: Arc<Ledger>,
    node: Orchestrator,
    api: Router,
    internal: Router,
    domain: String,
}

pub(super) fn router(
    ledger: Arc<Ledger>,
    node: Orchestrator,
    api: Router,
    domain: String,
) -> Router {
    let front = Front { ledger, internal: routes::router(node.clone()), node, api, domain };
    Router::new().fallback(receive).with_state(Arc::new(front))
}

async fn call(router: &Router, request: Request) -> Response {
    let Ok(response) = router.clone().call(request).await;
    response
}

async fn receive(State(front): State<Arc<Front>>, mut request: Request) -> Result<Response> {
    let passage = request.headers_mut().remove(PASSAGE_HEADER);
    if passage.is_some() {
        front.ledger.calls.require_token(request.headers_mut())?;
        // What the client spoke is in `X-Forwarded-Proto`.
        request.extensions_mut().remove::<Scheme>();
    }
    let malformed = |cause: String| Error::refused(StatusCode::BAD_REQUEST, cause);
    let Passage { addressee, hops } = match &passage {
        Some(text) => {
            serde_json::from_slice(text.as_bytes()).map_err(|it| malformed(it.to_string()))?
        }
        None => Passage {
            addressee: Addressee::of(&request, &front.domain).map_err(malformed)?,
            hops: 0,
        },
    };
    let (is_for_api, path) = (addressee == Addressee::Api, request.uri().path());
    if passage.is_none() {
        if is_for_api && path.starts_with(PREFIX) {
            front.ledger.calls.require_token(request.headers_mut())?;
            return Ok(call(&front.internal, request).await);
        }
        if !(is_for_api && path == "/metrics") {
            front.check_standing()?;
        }
    }
    request.extensions_mut().insert(addressee.clone());
    let sandbox = match &addressee {
        Addressee::Port(id, _) => Some(id.clone()),
        Addressee::Api => protocol::subject(request.uri()),
        _ => None,
    };
    let is_unrepeatable = passage.is_some() && is_for_api && starts_without_a_key(&request);
    let serve = Arc::clone(&front).serve(Exchange::new(request, addressee, hops + 1), sandbox);
    let mut response = match is_unrepeatable {
        true => front.undo_if_unheard(serve).await?,
        false => serve.await?,
    };
    if passage.is_none() {
        response.headers_mut().remove(OWNER_HEADER);
    }
    Ok(response)
}

fn starts_without_a_key(request: &Request) -> bool {
    let starts = match &protocol::segments(request.uri())[..] {
        [kind] => kind == "sandboxes",
        [kind, _, verb] => kind == "sandboxes" && verb == "fork",
        _ => false,
    };
    starts
        && request.method() == Method::POST
        && !request.headers().contains_key(IDEMPOTENCY_KEY_HEADER)
}

impl Front {
    /// A gateway sends nothing to a node that has left. A client that comes directly has to be refused.
    fn check_standing(&self) -> Result<()> {
        if self.ledger.presence.is_held() && self.ledger.is_serving.load(Ordering::Relaxed) {
            return Ok(());
        }
        self.ledger.presence.check()?;
        Err(Error::Unavailable("this node is joining its cluster".into()))
    }

    async fn serve(
        self: Arc<Self>,
        exchange: Exchange,
        sandbox: Option<String>,
    ) -> Result<Response> {
        let Some(id) = sandbox else { return Ok(call(&self.api, exchange.request()?).await) };
        let (me, mut is_here) = (self.node.id(), self.node.has(&id));
        for _ in exchange.passage.hops..=MAX_HOPS {
            if !is_here {
                match self.node.locate(&id, IfRunning::End).await? {
                    Some(other) if other != me => {
                        let other = self.ledger.calls.node(&other)?;
                        return exchange.send(&self.ledger.calls, &other).await;
                    }
                    _ => is_here = self.node.has(&id),
                }
            }
            let mut response = call(&self.api, exchange.request()?).await;
            if response.extensions().get::<Misdirected>().is_none() {
                // A guest may have set it.
                response.headers_mut().remove(OWNER_HEADER);
                if let Some(me) = HeaderValue::try_from(me).ok().filter(|_| is_here) {
                    response.headers_mut().insert(OWNER_HEADER, me);
                }
                return Ok(response);
            }
            if !is_here {
                // It has left, and then ended where it went.
                let message = format!("sandbox {id:?} was not found");
                let is_for_api = exchange.passage.addressee == Addressee::Api;
                return Err(Error::refused(
                    if is_for_api { StatusCode::NOT_FOUND } else { StatusCode::BAD_GATEWAY },
                    message,
                ));
            }
            is_here = false;
        }
        Err(Error::Unavailable(format!("sandbox {id} keeps moving")))
    }

    /// If its gateway dies meanwhile, the client's SDK asks again through another. What the first request
    /// has made would then run for nobody.
    async fn undo_if_unheard(
        self: Arc<Self>,
        start: impl Future<Output = Result<Response>> + Send + 'static,
    ) -> Result<Response> {
        let (sender, receiver) = oneshot::channel();
        tokio::spawn(async move {
            if let Err(Ok(unheard)) = sender.send(start.await)
                && let Err(error) = self.undo(unheard).await
            {
                tracing::warn!(%error, "cannot end a sandbox that no client knows of");
            }
        });
        receiver.await.unwrap_or_else(|_| Err(orchestrator::Error::ShuttingDown.into()))
    }

    async fn undo(&self, answer: Response) -> Result<()> {
        let (calls, body) =
            (&self.ledger.calls, http::read("this node", answer.into_body()).await?);
        let mut answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        for sandbox in protocol::sandboxes_in(&mut answer) {
            let Some((id, node)) = protocol::ids_of(sandbox) else { continue };
            tracing::info!(sandbox_id = id, "ending a sandbox whose creator has hung up");
            let node = calls.node(node)?;
            calls.ask(&node, &Undo { sandbox: id.to_owned() }).await?;
        }
        Ok(())
    }
}

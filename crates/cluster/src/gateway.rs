//! The one address of a cluster. It serves the whole API and the proxy by passing requests on to nodes.
//!
//! It keeps only where sandboxes were last seen, and acts on nothing itself.

mod builds;
mod delivery;
mod lists;
mod locations;
mod nodes;
pub(crate) mod observe;
mod sandboxes;
mod sight;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use api_e2b::gateway::{Addressee, MAX_BODY, check_key};
use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::uri::Scheme;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::Value;
use tokio::sync::Semaphore;

use self::delivery::To;
use self::lists::List;
use self::locations::Locations;
use self::observe::Metrics;
use self::sight::Sight;
use crate::calls::Calls;
use crate::error::{Error, Result};
use crate::exchange::Exchange;
use crate::options::Options;
use crate::{keys, protocol};

/// How soon a silent etcd is noticed.
const ETCD_PATIENCE: Duration = Duration::from_secs(1);
/// How many searches of every node run at a time. Strangers can cause them.
const SEARCHES: usize = 16;

/// A gateway. Clones are handles on the same.
#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

struct Shared {
    calls: Calls,
    api_key: String,
    credentials: String,
    domain: String,
    locations: Locations,
    searches: Semaphore,
    sight: Sight,
    metrics: Metrics,
}

impl Gateway {
    /// Prepares one, without asking anything of etcd. The nodes must have the same `api_key`. A sandbox's
    /// port is `<port>-<id>.<domain>`.
    pub fn new(
        options: &Options,
        api_key: impl Into<String>,
        domain: impl Into<String>,
    ) -> Result<Self> {
        let api_key = api_key.into();
        Ok(Self(Arc::new(Shared {
            calls: Calls::new(options)?,
            credentials: options.credentials(&api_key),
            api_key,
            domain: domain.into(),
            locations: Locations::default(),
            searches: Semaphore::new(SEARCHES),
            sight: Sight::default(),
            metrics: Metrics::new(),
        })))
    }

    /// All routes, and the proxy. Behind TLS, give each request the extension `Scheme::HTTPS`.
    pub fn router(&self) -> Router {
        let observe = from_fn_with_state(Arc::clone(&self.0), observe::observe);
        Router::new().fallback(receive).layer(observe).with_state(Arc::clone(&self.0))
    }

    /// Follows the cluster. The router is of use only while this runs.
    pub async fn run(&self) -> Infallible {
        tokio::select! {
            never = self.0.calls.directory.follow(ETCD_PATIENCE) => never,
            never = self.0.sight.watch(&self.0.calls) => never,
        }
    }
}

async fn receive(State(gateway): State<Arc<Shared>>, request: Request) -> Response {
    let addressee = match Addressee::of(&request, &gateway.domain) {
        Ok(addressee) => addressee,
        Err(fault) => return Error::refused(StatusCode::BAD_REQUEST, fault).into_response(),
    };
    let mut response = match addressee {
        Addressee::Api => gateway.api(request).await,
        _ => gateway.proxy(Exchange::new(request, addressee.clone(), 0)).await,
    }
    .into_response();
    response.headers_mut().remove(protocol::OWNER_HEADER);
    response.extensions_mut().insert(addressee);
    response
}

impl Shared {
    async fn api(&self, mut request: Request) -> Result<Response> {
        let (method, segments) = (request.method().clone(), protocol::segments(request.uri()));
        let route = (method.as_str(), &Vec::from_iter(segments.iter().map(String::as_str))[..]);
        match (route.0, request.uri().path()) {
            ("GET" | "HEAD", "/health") => return self.health(),
            ("GET", "/metrics") => return Ok(self.metrics.expose(&self.calls.directory)),
            ("GET", "/openapi.json") => {
                return Ok(
                    ([(CONTENT_TYPE, "application/json")], api_e2b::openapi()).into_response()
                );
            }
            _ => self.sight.check()?,
        }
        if let ("PUT", ["uploads", _]) = route {
            return self.upload(&Exchange::new(request, Addressee::Api, 0)).await;
        }
        check_key(request.headers(), &self.api_key)
            .map_err(|it| Error::refused(StatusCode::UNAUTHORIZED, it))?;
        self.check_credentials()?;
        if request.extensions().get() == Some(&Scheme::HTTPS) {
            request.headers_mut().insert("x-forwarded-proto", HeaderValue::from_static("https"));
        }
        if let ("PUT", ["images", "blobs", _]) = route {
            return self
                .deliver(&Exchange::new(request, Addressee::Api, 0), builds::LOCAL_IMAGES)
                .await;
        }
        let (exchange, body) = &read_whole(request).await?;
        match route {
            ("POST", ["sandboxes"]) => self.create(exchange, body).await,
            ("GET", ["sandboxes"]) => self.list(exchange, List::Sandboxes).await,
            ("GET", ["sandboxes", "metrics"]) => self.latest_metrics(exchange).await,
            ("GET", ["ended-sandboxes"]) => self.list(exchange, List::Endings).await,
            (_, ["sandboxes" | "ended-sandboxes", id, ..]) => {
                self.about_sandbox(exchange, id).await
            }
            ("POST", ["cleanup", "sandboxes"]) => self.clean_up(exchange).await,
            ("GET", ["lineage"]) => self.lineage(exchange).await,
            ("GET", ["diff"]) => self.diff(exchange).await,
            ("GET", ["nodes"]) => self.nodes(exchange).await,
            (_, ["nodes", id, "drain"]) => self.drain(exchange, id).await,
            ("POST", ["repository", "gc"]) => self.collect(exchange, body).await,
            (_, ["templates", rest @ ..]) => self.about_template(exchange, rest, body).await,
            ("POST", ["images", "pull" | "missing-layers"]) => self.pull(exchange, body).await,
            _ => self.deliver(exchange, To::Any).await,
        }
    }

    /// It stays healthy without etcd, and with every node drained. Otherwise a load balancer would cut
    /// off the sandboxes that run on.
    fn health(&self) -> Result<Response> {
        self.sight.check()?;
        self.check_credentials()?;
        if self.calls.directory.members().serving().any(|node| node.registration.is_ready) {
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
        self.calls.directory.check()?;
        Err(Error::Unavailable("no node of the cluster is ready".into()))
    }

    /// Else a client with the right key would be told that it has the wrong one.
    fn check_credentials(&self) -> Result<()> {
        let members = self.calls.directory.members();
        if keys::is_odd_one_out(&self.credentials, members.serving().map(|it| &it.registration)) {
            let fault = "this gateway's API key or cluster secret is not that of the nodes";
            return Err(Error::Unavailable(fault.into()));
        }
        Ok(())
    }
}

/// Also gives the body as JSON, or null. What is wrong with that is for a node to say.
async fn read_whole(request: Request) -> Result<(Exchange, Value)> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_BODY).collect().await.map_err(|error| match error
        .is::<LengthLimitError>(
    ) {
        true => Error::refused(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body is larger than the limit of {MAX_BODY} bytes"),
        ),
        false => Error::refused(StatusCode::BAD_REQUEST, format!("the body broke off: {error}")),
    });
    let body = body?.to_bytes();
    let json = serde_json::from_slice(&body).unwrap_or_default();
    Ok((Exchange::whole(Request::from_parts(head, body)), json))
}

/// The first value of `name` in a request's query.
fn parameter(exchange: &Exchange, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(exchange.head.uri.query()?.as_bytes());
    pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

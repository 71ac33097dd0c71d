//! The HTTP/1.1 client for calls to the other parts of the cluster, with or without TLS.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use bytes::Bytes;
use http_client::Connector;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};

use crate::error::{Error, Result, root_cause};
use crate::options::Options;

pub(crate) const CONNECT_LIMIT: Duration = Duration::from_secs(2);
/// How long sent data may stay unacknowledged before the connection fails. TCP's default is a quarter of an hour.
pub(crate) const SILENCE_LIMIT: Duration = Duration::from_secs(30);
/// The size limit for a response that is read into memory.
const MAX_ANSWER: usize = 256 << 20;

/// An HTTP client. Clones share one connection pool.
#[derive(Clone)]
pub(crate) struct Http(Client<Connector, Body>);

impl Http {
    /// Creates a client for requests whose bodies the receiver reads immediately.
    pub(crate) fn new(options: &Options) -> Result<Self> {
        Self::with(options, Some(SILENCE_LIMIT))
    }

    /// Creates a client for bodies that a guest may be slow to read. It has no [`SILENCE_LIMIT`], because
    /// TCP's timeout cannot tell a slow reader from a dead peer.
    pub(crate) fn for_streams(options: &Options) -> Result<Self> {
        Self::with(options, None)
    }

    fn with(options: &Options, silence_limit: Option<Duration>) -> Result<Self> {
        let connector = http_client::direct(options.tls().config()?, CONNECT_LIMIT, silence_limit);
        let mut pool = Client::builder(TokioExecutor::new());
        pool.pool_timer(TokioTimer::new()).http1_max_headers(envd_proto::MAX_HEADERS);
        Ok(Self(pool.build(connector)))
    }

    /// Sends `request`, whose URI must be only a path, to the server at `url`. Returns as soon as the
    /// response's headers arrive.
    pub(crate) async fn send(&self, url: &str, mut request: Request) -> Result<Response> {
        let path = request.uri().path_and_query().map_or("/", |it| it.as_str());
        let target =
            if path.starts_with('/') { format!("{url}{path}").parse::<Uri>().ok() } else { None };
        *request.uri_mut() = target.ok_or_else(|| {
            Error::refused(StatusCode::BAD_REQUEST, "the request's target is not a path")
        })?;
        match self.0.request(request).await {
            Ok(response) => Ok(response.map(Body::new)),
            Err(error) if error.is_connect() => {
                Err(Error::Unreachable { url: url.into(), cause: root_cause(&error) })
            }
            Err(error) => Err(broken(url, root_cause(&error))),
        }
    }
}

pub(crate) fn broken(url: &str, cause: impl ToString) -> Error {
    Error::Broken { url: url.into(), cause: cause.to_string() }
}

pub(crate) async fn read(url: &str, body: Body) -> Result<Bytes> {
    axum::body::to_bytes(body, MAX_ANSWER).await.map_err(|error| broken(url, root_cause(&error)))
}

/// Checks that `text` is an HTTP or HTTPS URL with only a scheme and an authority, and returns it as
/// `scheme://authority`. `what` names the URL in the error message.
pub fn base_url(what: &str, text: &str) -> Result<String> {
    let uri = text.trim().parse::<Uri>().ok();
    let uri = uri.filter(|it| it.path() == "/" && it.query().is_none());
    match uri.as_ref().and_then(|it| it.scheme_str().zip(it.authority())) {
        Some((_, authority)) if authority.as_str().contains('@') => {
            Err(Error::Settings(format!("{what} takes no login")))
        }
        Some((scheme @ ("http" | "https"), authority)) => Ok(format!("{scheme}://{authority}")),
        _ => Err(Error::Settings(format!("{what} must be like http://host:port, not {text:?}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_a_scheme_and_an_authority_and_no_more() {
        assert_eq!(base_url("it", " https://[::1]:2379/ ").unwrap(), "https://[::1]:2379");
        for text in ["", "etcd:2379", "unix://a", "http://a/v3", "http://a?b", "http://u:secret@a"]
        {
            let error = base_url("it", text).unwrap_err().to_string();
            assert!(error.starts_with("it ") && !error.contains("secret"), "{error}");
        }
    }
}

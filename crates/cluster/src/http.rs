//! HTTP/1.1 to etcd and to the other parts of the cluster, over TLS or not.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use bytes::Bytes;
use hyper_rustls::{ConfigBuilderExt, HttpsConnector};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use crate::error::{Error, Result, root_cause};
use crate::options::Options;

const CONNECT_LIMIT: Duration = Duration::from_secs(2);
const KEEPALIVE: Duration = Duration::from_secs(30);
/// How long what was sent may go unacknowledged. TCP's own limit is a quarter of an hour.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);
/// Of an answer that is read whole.
const MAX_ANSWER: usize = 256 << 20;

/// Clones share their connections.
#[derive(Clone)]
pub(crate) struct Http(Client<HttpsConnector<HttpConnector>, Body>);

impl Http {
    /// For requests that their receiver reads at once.
    pub(crate) fn new(options: &Options) -> Result<Self> {
        Self::with(options, Some(SILENCE_LIMIT))
    }

    /// For bodies that a guest may be slow to read, which TCP's limit does not tell from silence.
    pub(crate) fn for_streams(options: &Options) -> Result<Self> {
        Self::with(options, None)
    }

    fn with(options: &Options, silence_limit: Option<Duration>) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_LIMIT));
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE / 3));
        tcp.set_tcp_user_timeout(silence_limit);
        let mut pool = Client::builder(TokioExecutor::new());
        pool.pool_timer(TokioTimer::new());
        Ok(Self(pool.build(HttpsConnector::from((tcp, tls(options)?)))))
    }

    /// Sends a request that has only a path to the server at `url`, and returns at the head of the answer.
    pub(crate) async fn send(&self, url: &str, mut request: Request) -> Result<Response> {
        let path = request.uri().path_and_query().map_or("/", |it| it.as_str());
        let target = format!("{url}{path}").parse::<Uri>().ok().filter(|_| path.starts_with('/'));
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

/// Gives `text` as a scheme and an authority, with nothing after them.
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

fn tls(options: &Options) -> Result<ClientConfig> {
    let unreadable = |path: &std::path::Path, cause: String| {
        Error::Settings(format!("cannot use {}: {cause}", path.display()))
    };
    let certificates = |path| {
        let found: Result<Vec<_>, _> =
            CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
        match found.map_err(|error| unreadable(path, error.to_string()))? {
            none if none.is_empty() => Err(unreadable(path, "it has no certificate".into())),
            found => Ok(found),
        }
    };
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds much faster")]
    let provider = rustls::crypto::ring::default_provider().into();
    let config =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let (config, mut roots) = (config.expect("ring has them"), RootCertStore::empty());
    let config = match options.authorities.as_deref() {
        Some(path) => {
            roots.add_parsable_certificates(certificates(path)?);
            config.with_root_certificates(roots)
        }
        // A host without authorities can still be in a cluster that speaks plain HTTP.
        None => config
            .clone()
            .with_native_roots()
            .unwrap_or_else(|_| config.with_root_certificates(roots)),
    };
    let Some((certificate, key)) = &options.identity else {
        return Ok(config.with_no_client_auth());
    };
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|it| unreadable(key, it.to_string()))?;
    let config = config.with_client_auth_cert(certificates(certificate)?, secret);
    config.map_err(|error| unreadable(key, error.to_string()))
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

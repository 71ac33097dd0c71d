//! HTTP, with a limit on every wait and on all that is held in memory.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, HeaderName, RETRY_AFTER, USER_AGENT};
use http::{Method, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_rustls::{ConfigBuilderExt, HttpsConnector};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls::{ClientConfig, RootCertStore};
use serde_json::Value;
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use super::fault::Fault;
use crate::error::cannot;

pub(super) const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// How long a host may be silent.
const SILENCE: Duration = Duration::from_secs(60);
/// An upload gets another second for each this many bytes.
const SLOWEST_UPLOAD: u64 = 128 << 10;
pub(super) const MAX_SMALL_ANSWER: usize = 64 << 10;

pub(super) type Pool = hyper_util::client::legacy::Client<
    HttpsConnector<HttpConnector>,
    UnsyncBoxBody<Bytes, io::Error>,
>;
pub(super) type Response = http::Response<Incoming>;

#[derive(Clone, Default)]
pub(super) struct Request {
    pub(super) method: Method,
    /// Within the repository, or else a `Location` that the host gave.
    pub(super) path: String,
    pub(super) header: Option<(HeaderName, String)>,
    pub(super) body: Payload,
}

#[derive(Clone, Default)]
pub(super) enum Payload {
    #[default]
    None,
    Bytes(Bytes),
    File(PathBuf, u64),
}

pub(super) async fn exchange(
    pool: &Pool,
    request: &Request,
    url: &Uri,
    authorization: Option<&str>,
) -> Result<Response, Fault> {
    let whole = |bytes: Bytes| {
        (bytes.len() as u64, Full::new(bytes).map_err(|never| match never {}).boxed_unsync())
    };
    let (size, body) = match &request.body {
        Payload::None => whole(Bytes::new()),
        Payload::Bytes(bytes) => whole(bytes.clone()),
        Payload::File(path, size) => {
            let file = tokio::fs::File::open(path).await.map_err(cannot("open", path))?;
            (
                *size,
                StreamBody::new(ReaderStream::with_capacity(file, 256 << 10).map_ok(Frame::data))
                    .boxed_unsync(),
            )
        }
    };
    let headers = [
        Some((USER_AGENT, concat!("aenv/", env!("CARGO_PKG_VERSION")).to_owned())),
        (!request.method.is_safe()).then(|| (CONTENT_LENGTH, size.to_string())),
        authorization.map(|it| (AUTHORIZATION, it.to_owned())),
        request.header.clone(),
    ];
    let head = http::Request::builder().method(&request.method).uri(url);
    let head =
        headers.into_iter().flatten().fold(head, |head, (name, value)| head.header(name, value));
    let request = head
        .body(body)
        .map_err(|_| Fault::Wrong("gives a token that no header can carry".into()))?;
    let limit = SILENCE + Duration::from_secs(size / SLOWEST_UPLOAD);
    let answer = timeout(limit, pool.request(request)).await;
    answer.map_err(|it| Fault::broken(&it))?.map_err(|it| Fault::broken(&it))
}

pub(super) fn connect() -> Pool {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_LIMIT));
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds much faster")]
    let provider = rustls::crypto::ring::default_provider().into();
    let tls = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("ring has them");
    let tls = tls
        .clone()
        .with_native_roots()
        .unwrap_or_else(|_| tls.with_root_certificates(RootCertStore::empty()));
    hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .build(HttpsConnector::from((tcp, tls.with_no_client_auth())))
}

pub(super) fn resolve(base: &Uri, target: &str) -> Result<Uri, Fault> {
    let origin = format!(
        "{}://{}",
        base.scheme_str().unwrap_or_default(),
        base.authority().map_or("", |it| it.as_str())
    );
    let whole = match target {
        _ if target.starts_with("https://") || target.starts_with("http://") => target.to_owned(),
        _ if target.starts_with('/') => format!("{origin}{target}"),
        _ => format!("{origin}{}/{target}", base.path().rsplit_once('/').unwrap_or_default().0),
    };
    whole.parse().map_err(|_| Fault::Wrong("points to something that is not a URL".into()))
}

pub(super) fn with_query(url: &str, query: &str) -> String {
    format!("{url}{}{query}", if url.contains('?') { '&' } else { '?' })
}

pub(super) fn text_of<'a>(answer: &'a Response, header: &HeaderName) -> Option<&'a str> {
    answer.headers().get(header)?.to_str().ok()
}

pub(super) async fn succeeded(answer: Response) -> Result<Response, Fault> {
    let status = answer.status();
    if status.is_success() {
        return Ok(answer);
    }
    let retry_after = Duration::from_secs(
        text_of(&answer, &RETRY_AFTER).and_then(|it| it.parse().ok()).unwrap_or(0),
    );
    let body = collect(answer, MAX_SMALL_ANSWER).await.unwrap_or_default();
    let errors: Value = serde_json::from_slice(&body).unwrap_or_default();
    let said = errors["errors"][0]["message"]
        .as_str()
        .map(|it| format!(" ({:.200})", it.escape_debug().to_string()));
    Err(Fault::Refused { status, said: said.unwrap_or_default(), retry_after })
}

pub(super) async fn next_chunk(answer: &mut Response) -> Result<Option<Bytes>, Fault> {
    let frame =
        timeout(SILENCE, answer.body_mut().frame()).await.map_err(|it| Fault::broken(&it))?;
    Ok(frame.transpose().map_err(|it| Fault::broken(&it))?.and_then(|frame| frame.into_data().ok()))
}

pub(super) async fn collect(mut answer: Response, limit: usize) -> Result<Vec<u8>, Fault> {
    let mut bytes = Vec::new();
    while let Some(chunk) = next_chunk(&mut answer).await? {
        if bytes.len() + chunk.len() > limit {
            return Err(Fault::Wrong(format!("sends more than the {limit} bytes that fit")));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

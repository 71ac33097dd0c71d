//! HTTP exchanges with a registry. Every wait has a time limit, and every body held in memory has a size limit.

use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use http::Method;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, HeaderName, RETRY_AFTER};
use reqwest::Body;
pub(super) use reqwest::Response;
use serde_json::Value;
use tokio::time::timeout;
use tokio_util::io::ReaderStream;
use url::Url;

use super::fault::Fault;
use crate::error::cannot;

/// How long a host may be silent.
const SILENCE: Duration = Duration::from_secs(60);
/// The slowest upload that is tolerated, in bytes a second. A request's time limit grows with its size at
/// this rate.
const SLOWEST_UPLOAD: u64 = 128 << 10;
pub(super) const MAX_SMALL_ANSWER: usize = 64 << 10;

#[derive(Clone, Default)]
pub(super) struct Request {
    pub(super) method: Method,
    /// A path relative to the repository's URL, or a `Location` that the host returned.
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
    client: &reqwest::Client,
    request: &Request,
    url: &Url,
    authorization: Option<&str>,
) -> Result<Response, Fault> {
    let (size, body) = match &request.body {
        Payload::None => (0, Body::default()),
        Payload::Bytes(bytes) => (bytes.len() as u64, bytes.clone().into()),
        Payload::File(path, size) => {
            let file = tokio::fs::File::open(path).await.map_err(cannot("open", path))?;
            (*size, Body::wrap_stream(ReaderStream::with_capacity(file, 256 << 10)))
        }
    };
    let headers = [
        (!request.method.is_safe()).then(|| (CONTENT_LENGTH, size.to_string())),
        authorization.map(|it| (AUTHORIZATION, it.to_owned())),
        request.header.clone(),
    ];
    let head = client.request(request.method.clone(), url.clone());
    let head =
        headers.into_iter().flatten().fold(head, |head, (name, value)| head.header(name, value));
    let request = head
        .body(body)
        .build()
        .map_err(|_| Fault::Wrong("gives a token that no header can carry".into()))?;
    let limit = SILENCE + Duration::from_secs(size / SLOWEST_UPLOAD);
    let answer = timeout(limit, client.execute(request)).await;
    answer.map_err(|it| Fault::broken(&it))?.map_err(|it| Fault::broken(&it.without_url()))
}

/// Reads `target` as a URL, which may be relative if there is a `base`.
pub(super) fn resolve(base: Option<&Url>, target: &str) -> Result<Url, Fault> {
    let url = Url::options().base_url(base).parse(target).ok();
    url.filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or_else(|| Fault::Wrong("points to something that is not a URL".into()))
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
    let chunk = timeout(SILENCE, answer.chunk()).await.map_err(|it| Fault::broken(&it))?;
    chunk.map_err(|it| Fault::broken(&it.without_url()))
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

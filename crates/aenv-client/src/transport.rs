//! HTTP/1.1 to one server, over TLS or not, with each failure as an [`Error`].
//!
//! Only connecting has a time limit, because a large fork or a command can take any length of time.

use std::io;

use bytes::Bytes;
use http::header::LOCATION;
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited};
use http_client::{CONNECT_LIMIT, Connector, Tls};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result, ServerUrl};

/// The most bytes of one response or frame that are held in memory. A guest can send any amount.
pub(crate) const MAX_MESSAGE: usize = 64 << 20;

pub(crate) type Body = UnsyncBoxBody<Bytes, io::Error>;
pub(crate) type Response = http::Response<Incoming>;

#[derive(Clone, Debug)]
pub(crate) struct Transport {
    url: ServerUrl,
    pool: Client<Connector, Body>,
}

impl Transport {
    pub(crate) fn new(url: ServerUrl) -> Result<Self> {
        let mut tls = Tls::default();
        tls.is_unused = !url.is_https();
        let tls = tls.config().map_err(|error| Error::Tls(io::Error::other(error)))?;
        let connector = http_client::direct(tls, CONNECT_LIMIT, None);
        Ok(Self { url, pool: Client::builder(TokioExecutor::new()).build(connector) })
    }

    /// Sends a request, and returns as soon as the headers of a successful response arrive. Any other status
    /// is an error.
    pub(crate) async fn send(
        &self,
        method: Method,
        path: &str,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response> {
        self.stream(
            method,
            path,
            headers,
            Full::new(body).map_err(|never| match never {}).boxed_unsync(),
        )
        .await
    }

    pub(crate) async fn stream(
        &self,
        method: Method,
        path: &str,
        headers: HeaderMap,
        body: Body,
    ) -> Result<Response> {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let mut request =
            request.body(body).map_err(|error| Error::unsendable("request", error))?;
        let is_keyed = headers.contains_key(api_types::API_KEY_HEADER);
        *request.headers_mut() = headers;
        match self.pool.request(request).await {
            Ok(response) if response.status().is_success() => Ok(response),
            Ok(response) => Err(self.refusal(response, is_keyed).await),
            Err(error) if error.is_connect() => {
                Err(Error::Unreachable { url: self.url.clone(), source: root_cause(&error) })
            }
            Err(error) => Err(Error::Broken(error.into())),
        }
    }

    /// Converts an unsuccessful response to an error. The response may come from envd, the server, or a proxy in
    /// between.
    async fn refusal(&self, response: Response, is_keyed: bool) -> Error {
        let status = response.status();
        if let Some(target) = response.headers().get(LOCATION)
            && status.is_redirection()
        {
            return Error::Redirected(String::from_utf8_lossy(target.as_bytes()).into_owned());
        }
        let body = read(response).await.unwrap_or_default();
        if let Ok(error) = serde_json::from_slice(&body) {
            return Error::Envd(error);
        }
        match serde_json::from_slice::<api_types::Error>(&body) {
            _ if is_keyed && status == StatusCode::UNAUTHORIZED => {
                Error::Unauthorized(self.url.clone())
            }
            Ok(api_types::Error { end_reason: Some(reason), message, .. }) => {
                Error::Ended { reason, message }
            }
            Ok(mut error) => {
                error.code = status.as_u16();
                Error::api(error)
            }
            Err(_) => Error::malformed(format!("it has the status {status}")),
        }
    }
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> io::Error {
    let error = http_client::root_cause(error);
    let kind = error.downcast_ref().map_or(io::ErrorKind::Other, io::Error::kind);
    io::Error::new(kind, error.to_string())
}

async fn read(response: Response) -> Result<Bytes> {
    let body = Limited::new(response.into_body(), MAX_MESSAGE).collect().await;
    Ok(body.map_err(Error::Broken)?.to_bytes())
}

pub(crate) async fn read_json<T: DeserializeOwned>(response: Response) -> Result<T> {
    serde_json::from_slice(&read(response).await?).map_err(Error::malformed)
}

pub(crate) fn to_json(message: &impl Serialize) -> Result<Bytes> {
    Ok(serde_json::to_vec(message).map_err(|error| Error::unsendable("request", error))?.into())
}

/// Makes a header value that is marked as sensitive, so that `Debug` does not show it.
pub(crate) fn secret(what: &'static str, text: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::from_str(text).map_err(|error| Error::unsendable(what, error))?;
    value.set_sensitive(true);
    Ok(value)
}

//! The HTTP client beneath S3.
//!
//! Every request here is safe to repeat, and a blob is read at most 8 MiB at a time. So each response is
//! read in full before it is returned, and any failure meanwhile is reported as one that `object_store`
//! retries.

use std::time::Duration;

use async_trait::async_trait;
use http_body_util::BodyExt;
use http_client::Proxies;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};

use crate::error::Error;

/// The longest timeout for one request. A slower request is more likely to finish if it is sent again.
const MAX_REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// The shortest timeout for one request, however short the retry timeout is.
const MIN_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

type Failure = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone, Debug)]
pub(crate) struct Http {
    pool: reqwest::Client,
    limit: Duration,
}

impl Http {
    pub(crate) fn new(retry_timeout: Duration, proxies: &Proxies) -> Result<Self, Error> {
        let pool = http_client::outbound(proxies);
        let pool = pool.map_err(|error| Error::Settings(error.to_string()))?;
        Ok(Self { pool, limit: retry_timeout.clamp(MIN_REQUEST_TIMEOUT, MAX_REQUEST_TIMEOUT) })
    }

    async fn exchange(&self, request: HttpRequest) -> Result<HttpResponse, Failure> {
        let answer = self.pool.execute(request.map(reqwest::Body::wrap).try_into()?).await?;
        let (head, body) = http::Response::from(answer).into_parts();
        Ok(HttpResponse::from_parts(head, body.collect().await?.to_bytes().into()))
    }
}

impl HttpConnector for Http {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Http {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let outcome = tokio::time::timeout(self.limit, self.exchange(request)).await;
        outcome.unwrap_or_else(|_| Err("the store did not answer".into())).map_err(|failure| {
            // Report the root cause. Only that says what happened, and `object_store` shows only the
            // outermost error.
            let cause = http_client::root_cause(&*failure).to_string();
            HttpError::new_boxed(HttpErrorKind::Request, cause.into())
        })
    }
}

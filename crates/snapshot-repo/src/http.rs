//! The HTTP client beneath S3.
//!
//! Every request here is safe to repeat, and no answer is larger than a few chunks. So an answer is
//! read whole, and any failure on the way is one that `object_store` retries.

use std::time::Duration;

use async_trait::async_trait;
use http_body_util::BodyExt;
use http_client::Proxies;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};

use crate::error::Error;

/// A request that takes longer is more likely to finish if it is sent again.
const REQUEST_LIMIT: Duration = Duration::from_secs(60);
/// However little patience there is for an outage, a store that works gets this long to answer.
const LEAST_LIMIT: Duration = Duration::from_secs(10);

type Failure = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone, Debug)]
pub(crate) struct Http {
    pool: reqwest::Client,
    limit: Duration,
}

impl Http {
    pub(crate) fn new(patience: Duration, proxies: &Proxies) -> Result<Self, Error> {
        let pool = http_client::outbound(proxies);
        let pool = pool.map_err(|error| Error::Settings(error.to_string()))?;
        Ok(Self { pool, limit: patience.clamp(LEAST_LIMIT, REQUEST_LIMIT) })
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
            // Only the innermost says what happened, and `object_store` shows only the outermost.
            let cause = http_client::root_cause(&*failure).to_string();
            HttpError::new_boxed(HttpErrorKind::Request, cause.into())
        })
    }
}

//! The HTTP client beneath S3.
//!
//! Every request here is safe to repeat, and no answer is larger than a few chunks. So an answer is
//! read whole, and any failure on the way is one that `object_store` retries.

use std::time::Duration;

use async_trait::async_trait;
use http_body_util::BodyExt;
use hyper_rustls::{ConfigBuilderExt, HttpsConnector};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector as Tcp;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody,
    HttpResponse, HttpService,
};
use rustls::{ClientConfig, RootCertStore};

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// A request that takes longer is more likely to finish if it is sent again.
const REQUEST_LIMIT: Duration = Duration::from_secs(60);
/// However little patience there is for an outage, a store that works gets this long to answer.
const LEAST_LIMIT: Duration = Duration::from_secs(10);
/// Less than the 20 s after which AWS closes an idle connection.
const IDLE_LIMIT: Duration = Duration::from_secs(15);

type Failure = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone, Debug)]
pub(crate) struct Http {
    pool: Client<HttpsConnector<Tcp>, HttpRequestBody>,
    limit: Duration,
}

impl Http {
    pub(crate) fn new(patience: Duration) -> Self {
        let mut tcp = Tcp::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_LIMIT));

        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds much faster"
        )]
        let provider = rustls::crypto::ring::default_provider().into();
        let tls =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let tls = tls.expect("ring has them");
        // A host without authorities can still use a store that speaks plain HTTP.
        let trusting = tls.clone().with_native_roots();
        let tls = trusting.unwrap_or_else(|_| tls.with_root_certificates(RootCertStore::empty()));

        let mut pool = Client::builder(TokioExecutor::new());
        pool.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_LIMIT);
        let pool = pool.build(HttpsConnector::from((tcp, tls.with_no_client_auth())));
        Self { pool, limit: patience.clamp(LEAST_LIMIT, REQUEST_LIMIT) }
    }

    async fn exchange(&self, request: HttpRequest) -> Result<HttpResponse, Failure> {
        let (head, body) = self.pool.request(request).await?.into_parts();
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
            let causes =
                std::iter::successors(Some(&*failure as &dyn std::error::Error), |it| it.source());
            let cause = causes.last().map(ToString::to_string).unwrap_or_default();
            HttpError::new_boxed(HttpErrorKind::Request, cause.into())
        })
    }
}

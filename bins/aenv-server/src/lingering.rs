//! Reads a request's body to its end, whether or not its route wants it.
//!
//! A refusal is often ready while the client is still sending. To close on what is unread sends a
//! reset, which can overtake the refusal, and some clients read nothing until they have sent all.
//!
//! This belongs outside of all routes. Inside a cluster's, it would use up a body that is to be sent again.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::header::{CONNECTION, EXPECT};
use axum::http::{HeaderValue, Request, Version};
use axum::response::Response;
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use tokio::runtime::Handle;
use tokio::time::timeout;

/// For how long a client may go on sending for nothing. SDKs give a whole request a minute.
const LIMIT: Duration = Duration::from_secs(60);

pub(crate) async fn answer(
    router: Router,
    request: Request<Incoming>,
) -> Result<Response, Infallible> {
    // A client that asks first may never send its body, and its next request would be taken for that.
    let is_last = request.version() == Version::HTTP_11 && request.headers().contains_key(EXPECT);
    let request = request.map(|body| Lingering(Body::new(body)));
    let mut response = TowerToHyperService::new(router).call(request).await?;
    if is_last {
        response.headers_mut().entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
    }
    Ok(response)
}

struct Lingering(Body);

impl Drop for Lingering {
    fn drop(&mut self) {
        if !self.0.is_end_stream()
            && let Ok(runtime) = Handle::try_current()
        {
            let mut rest = std::mem::take(&mut self.0);
            let discard = async move { while let Some(Ok(_)) = rest.frame().await {} };
            runtime.spawn(timeout(LIMIT, discard));
        }
    }
}

impl HttpBody for Lingering {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.0).poll_frame(context));
        if !matches!(frame, Some(Ok(_))) {
            // A chunked body does not say of itself that it is over.
            self.0 = Body::empty();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

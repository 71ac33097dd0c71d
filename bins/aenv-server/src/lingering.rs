//! Reads a request's body to its end, even if its handler does not. This is known as a lingering close.
//!
//! An error response is often ready while the client is still sending. Closing a socket with unread data
//! sends a TCP reset, which can make the client lose the response. Also, some clients read nothing until they
//! have sent the whole request.
//!
//! This must wrap the outermost router. Inside the cluster's router, it would discard a body that the cluster's
//! router still has to send again.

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

/// How long an unwanted body is read and discarded. SDKs give a whole request one minute.
const LIMIT: Duration = Duration::from_secs(60);

pub(crate) async fn answer(
    router: Router,
    request: Request<Incoming>,
) -> Result<Response, Infallible> {
    // Close the connection after a request with an `Expect` header. The client may never send the body, and
    // its next request would then be mistaken for that body.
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
            // A chunked body does not report `is_end_stream` even at its end, so replace it with one that does.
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

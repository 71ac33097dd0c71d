//! A client's request on its way to a node, which may turn out to be the wrong one.

use std::pin::Pin;
use std::task::{Context, Poll};

use api_e2b::gateway::{Addressee, MAX_BODY, drop_hop_headers, join, to_http1};
use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use hyper::upgrade::OnUpgrade;
use tokio_util::sync::WaitForCancellationFutureOwned;

use crate::calls::{self, Calls};
use crate::directory::Node;
use crate::error::{Error, Result};
use crate::protocol::{PASSAGE_HEADER, Passage, TOKEN_HEADER};
use crate::replay::Replay;

pub(crate) struct Exchange {
    pub(crate) head: Parts,
    pub(crate) passage: Passage,
    body: Content,
}

enum Content {
    /// It can go to many nodes at once.
    Whole(Bytes),
    Streamed(Replay),
}

impl Exchange {
    pub(crate) fn new(request: Request, addressee: Addressee, hops: u8) -> Self {
        let (head, body) = request.into_parts();
        Self {
            head,
            passage: Passage { addressee, hops },
            body: Content::Streamed(Replay::new(body, MAX_BODY)),
        }
    }

    /// One for the API, as it has come from a client.
    pub(crate) fn whole(request: Request<Bytes>) -> Self {
        let (head, body) = request.into_parts();
        Self {
            head,
            passage: Passage { addressee: Addressee::Api, hops: 0 },
            body: Content::Whole(body),
        }
    }

    /// The request as it came. If its body is streamed, any earlier copy is of no more use.
    pub(crate) fn request(&self) -> Result<Request> {
        let spent =
            || Error::Unavailable("the request went to the wrong node: send it again".into());
        let body = match &self.body {
            Content::Whole(bytes) => Body::from(bytes.clone()),
            Content::Streamed(replay) => replay.rewind().ok_or_else(spent)?,
        };
        Ok(Request::from_parts(self.head.clone(), body))
    }

    /// Returns at the head of the answer. That, or an upgraded connection, lasts while the node does.
    pub(crate) async fn send(&self, calls: &Calls, node: &Node) -> Result<Response> {
        let mut request = self.request()?;
        to_http1(&mut request);
        let client = request.extensions_mut().remove::<OnUpgrade>();
        let passage =
            serde_json::to_vec(&self.passage).ok().and_then(|it| HeaderValue::try_from(it).ok());
        let unfit = || Error::refused(StatusCode::BAD_REQUEST, "the sandbox's id is malformed");
        let headers = request.headers_mut();
        drop_hop_headers(headers);
        headers.insert(TOKEN_HEADER, calls.token.clone());
        headers.insert(PASSAGE_HEADER, passage.ok_or_else(unfit)?);

        let http = match self.body {
            Content::Whole(_) => &calls.http,
            Content::Streamed(_) => &calls.streams,
        };
        let sent = node.gone.run_until_cancelled(http.send(node.url(), request)).await;
        let mut response = sent.ok_or_else(|| calls::left(node))??;
        if let Some(client) =
            client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS)
        {
            let joined = join(client, hyper::upgrade::on(&mut response));
            tokio::spawn(node.gone.clone().run_until_cancelled_owned(joined));
        }
        drop_hop_headers(response.headers_mut());
        let gone = Box::pin(node.gone.clone().cancelled_owned());
        Ok(response.map(|body| Body::new(Tethered { body, gone })))
    }
}

/// A body that breaks when its node leaves. A node that is cut off could not even reset it.
struct Tethered {
    body: Body,
    gone: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl HttpBody for Tethered {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        match self.gone.as_mut().poll(context) {
            Poll::Ready(()) => {
                Poll::Ready(Some(Err(axum::Error::new("the node has left the cluster"))))
            }
            Poll::Pending => Pin::new(&mut self.body).poll_frame(context),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

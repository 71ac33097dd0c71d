//! Speaks HTTP/1.1 or HTTP/2 to a server, on a connection that is open already.

use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::{Request, Response, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::sync::Mutex;

use crate::sockets::Stream;

/// The most bytes that are buffered for each direction of a connection, which is also the limit on a request's headers.
pub(crate) const BUFFER: u32 = 64 << 10;
pub(crate) const MAX_HEADERS: usize = 256;
/// The most bytes of an HTTP/2 server's responses that a connection holds while its guest does not take them.
const RESPONSE_WINDOW: u32 = 512 << 10;

pub(crate) type Body = BoxBody<Bytes, hyper::Error>;
/// Does a connection's reading and writing for as long as it is polled.
pub(crate) type Connection = Pin<Box<dyn Future<Output = hyper::Result<()>> + Send>>;

#[derive(Clone)]
pub(crate) enum Sender {
    Http1(Arc<Mutex<http1::SendRequest<Body>>>),
    Http2(http2::SendRequest<Body>),
}

impl Sender {
    pub(crate) async fn shake_hands(
        stream: Box<dyn Stream>,
        version: Version,
    ) -> hyper::Result<(Self, Connection)> {
        let stream = TokioIo::new(stream);
        if version == Version::HTTP_2 {
            let mut http = http2::Builder::new(TokioExecutor::new());
            http.initial_stream_window_size(RESPONSE_WINDOW / 2)
                .initial_connection_window_size(RESPONSE_WINDOW)
                .max_send_buf_size(BUFFER as usize)
                .max_header_list_size(BUFFER);
            let (sender, connection) = http.handshake(stream).await?;
            Ok((Self::Http2(sender), Box::pin(connection)))
        } else {
            let mut http = http1::Builder::new();
            http.preserve_header_case(true)
                .title_case_headers(true)
                .max_headers(MAX_HEADERS)
                .max_buf_size(BUFFER as usize);
            let (sender, connection) = http.handshake(stream).await?;
            Ok((Self::Http1(Arc::new(Mutex::new(sender))), Box::pin(connection.with_upgrades())))
        }
    }

    pub(crate) async fn send(self, request: Request<Body>) -> hyper::Result<Response<Incoming>> {
        match self {
            Self::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await
            }
            Self::Http2(mut sender) => sender.send_request(request).await,
        }
    }
}

//! Serves connections: HTTP/1.1 in the clear, and HTTP/1.1 or h2 over TLS.

use std::future::poll_fn;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use axum::http::header::CONNECTION;
use axum::http::{Method, Request, StatusCode};
use axum::{Json, Router};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustix::net::sockopt::set_tcp_cork;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::connection_slots::{ConnectionSlots, Slot};
use crate::lingering;
use crate::signals::Signals;
use crate::supervisor::Supervisor;

/// How long a connection may be idle. It is longer than any SDK keeps an idle connection, so that the client
/// is always the side that closes one.
const IDLE_LIMIT: Duration = Duration::from_secs(620);
/// The time limit for each of three things: a TLS handshake, the arrival of a connection's first request, and the
/// life of a connection that is over the connection limit and stays open only so that its request can be refused.
const SHORT_LIMIT: Duration = Duration::from_secs(10);
/// How long finished operations have to send their responses at shutdown, before the server retires.
const GRACE: Duration = Duration::from_secs(1);

/// How long a gateway waits for responses at shutdown. It is longer than a node's wait, because the operations
/// that the gateway has forwarded are still running on the nodes.
const LONG_GRACE: Duration = Duration::from_secs(20);

/// How long an h2 client may be silent before it is pinged, and how long it then has to answer the ping.
const H2_PING: Duration = Duration::from_secs(300);
const H2_STREAMS: u32 = 1024;
const H2_STREAM_WINDOW: u32 = 256 << 10;
/// The flow-control window of a connection. It is far larger than that of a stream, so that uploads to
/// stalled guests do not stall the other streams.
const H2_CONNECTION_WINDOW: u32 = 64 * H2_STREAM_WINDOW;
/// The limit on a request's headers over h2. It matches the limit over HTTP/1.1.
const H2_HEADER_BYTES: u32 = 400 << 10;

/// The routes that need no authentication. A successful request to one of them does not mark its connection as
/// authenticated, so the connection can still be evicted at the connection limit.
const OPEN_PATHS: [&str; 3] = ["/health", "/metrics", "/openapi.json"];

/// Serves a router on listeners that share one limit on connections.
#[derive(Clone)]
pub(crate) struct Server {
    router: Router,
    refusal: Router,
    slots: Arc<ConnectionSlots>,
    closing: CancellationToken,
    connections: TaskTracker,
}

impl Server {
    pub(crate) fn new(router: Router, limit: usize) -> Self {
        let status = StatusCode::TOO_MANY_REQUESTS;
        let mut error = api_types::Error::default();
        error.code = status.as_u16();
        error.message =
            format!("the server is at the limit of {limit} connections (max_connections)");
        Self {
            router,
            refusal: Router::new().fallback((status, [(CONNECTION, "close")], Json(error))),
            slots: ConnectionSlots::new(limit),
            closing: CancellationToken::new(),
            connections: TaskTracker::new(),
        }
    }

    pub(crate) fn listen(&self, socket: TcpListener, tls: Option<TlsAcceptor>) {
        let mut server = self.clone();
        if tls.is_some() {
            server.router = server.router.layer(axum::Extension(axum::http::uri::Scheme::HTTPS));
        }
        tokio::spawn(async move {
            while let Some(accepted) = server.closing.run_until_cancelled(socket.accept()).await {
                match accepted {
                    Ok((stream, _)) => {
                        _ = server.connections.spawn(server.clone().admit(stream, tls.clone()))
                    }
                    // The peer gave up, or the process is out of file descriptors. Both are temporary.
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        sleep(Duration::from_millis(100)).await;
                    }
                }
            }
        });
    }

    /// Stops accepting connections and requests. Requests in progress continue.
    pub(crate) fn close(&self) {
        self.closing.cancel();
        self.connections.close();
    }

    pub(crate) async fn drain(&self) {
        let _ = timeout(GRACE, self.connections.wait()).await;
    }

    pub(crate) async fn drain_slowly(&self) {
        let _ = timeout(LONG_GRACE, self.connections.wait()).await;
    }

    /// Whether any connection is open, including one that was upgraded, as to a WebSocket.
    pub(crate) fn has_connections(&self) -> bool {
        !self.slots.is_empty()
    }

    /// Retires, and returns once the last connection has closed. Another SIGTERM ends the process.
    pub(crate) async fn carry_open_streams(&self, supervisor: Supervisor) -> anyhow::Result<()> {
        tracing::info!("pid {} carries the open streams to their ends", std::process::id());
        let mut signals = Signals::catch()?;
        supervisor.retire()?;
        let all_closed = async {
            while self.has_connections() {
                sleep(Duration::from_millis(200)).await;
            }
        };
        tokio::select! {
            () = all_closed => {}
            () = signals.next() => exit_abruptly(0),
        }
        Ok(())
    }

    async fn admit(self, stream: TcpStream, tls: Option<TlsAcceptor>) {
        let slot = self.slots.register();
        let socket = stream.as_raw_fd();
        // The stream holds a reference to the slot, so that the connection still counts toward the limit when
        // an HTTP upgrade moves the stream to another task.
        let held = Arc::clone(&slot);
        let stream = InspectReader::new(stream, move |_| _ = &held);
        let without_slot = async {
            sleep(SHORT_LIMIT).await;
            if slot.is_held() {
                std::future::pending().await
            }
        };
        tokio::select! {
            () = self.open(stream, socket, tls, &slot) => {}
            () = slot.evicted.cancelled() => {}
            () = without_slot => {}
        }
    }

    /// `socket` is the descriptor that `stream` owns.
    async fn open(
        &self,
        stream: impl Stream,
        socket: RawFd,
        tls: Option<TlsAcceptor>,
        slot: &Arc<Slot>,
    ) {
        let Some(tls) = tls else { return self.serve_http(stream, socket, false, slot).await };
        if let Ok(Ok(stream)) = timeout(SHORT_LIMIT, tls.accept(stream)).await {
            let is_h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            self.serve_http(stream, socket, is_h2, slot).await;
        }
    }

    /// Serves HTTP on one connection. Errors are not reported, because how a connection ends is up to its
    /// client.
    async fn serve_http(&self, stream: impl Stream, socket: RawFd, is_h2: bool, slot: &Arc<Slot>) {
        let (asked, mut requests) = watch::channel(());
        let server = self.clone();
        let slot = Arc::clone(slot);
        let service = service_fn(move |request: Request<Incoming>| {
            asked.send_replace(());
            let admitted = slot.admit();
            let router = if admitted.is_some() { &server.router } else { &server.refusal };
            let is_open =
                request.method() == Method::OPTIONS || OPEN_PATHS.contains(&request.uri().path());
            let answer = lingering::answer(router.clone(), request);
            async move {
                let answer = answer.await;
                let is_accepted = answer.as_ref().is_ok_and(|it| it.status().as_u16() < 400);
                if let Some(request) = admitted
                    && is_accepted
                    && !is_open
                {
                    request.mark_authenticated();
                }
                answer
            }
        });
        // Resolves when the connection has gone too long without a new request. It gives true if the connection
        // never had a request. hyper has no idle timer for h2, so this serves as one. It does not cut off h2
        // streams that are still open.
        let unused = async {
            let mut limit = SHORT_LIMIT;
            while let Ok(Ok(())) = timeout(limit, requests.changed()).await {
                limit = if is_h2 { IDLE_LIMIT } else { Duration::MAX };
            }
            limit == SHORT_LIMIT
        };
        let unused = self.closing.run_until_cancelled(unused);
        if is_h2 {
            let mut http = http2::Builder::new(TokioExecutor::new());
            http.timer(TokioTimer::new()).keep_alive_interval(H2_PING).keep_alive_timeout(H2_PING);
            http.max_concurrent_streams(H2_STREAMS)
                .max_header_list_size(H2_HEADER_BYTES)
                .initial_stream_window_size(H2_STREAM_WINDOW)
                .initial_connection_window_size(H2_CONNECTION_WINDOW);
            let connection = http.serve_connection(TokioIo::new(stream), service);
            run(connection, socket, unused, |it| it.graceful_shutdown()).await;
        } else {
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT);
            http.max_headers(envd_proto::MAX_HEADERS);
            let connection = http.serve_connection(TokioIo::new(stream), service).with_upgrades();
            run(connection, socket, unused, |it| it.graceful_shutdown()).await;
        }
    }
}

/// Ends the process while it has connections open. Nothing is cleaned up, so that the requests which this breaks
/// are found and recorded, as they would be after a crash.
pub(crate) fn exit_abruptly(status: i32) -> ! {
    std::process::exit(status)
}

/// Serves a connection until it ends or `unused` resolves. If `unused` gives `Some(true)`, the connection never
/// carried a request and is dropped at once. Otherwise `wind_down` is called, and the connection finishes the
/// requests in progress. `socket` is the descriptor that `connection` owns.
async fn run<C: Future>(
    connection: C,
    socket: RawFd,
    unused: impl Future<Output = Option<bool>>,
    wind_down: impl FnOnce(Pin<&mut C>),
) {
    let mut connection = pin!(connection);
    let was_silent = tokio::select! {
        biased;
        _ = &mut connection => return,
        was_silent = unused => was_silent,
    };
    if was_silent != Some(true) {
        wind_down(connection.as_mut());
        #[expect(unsafe_code, reason = "hyper does not lend a connection's socket")]
        // SAFETY: the connection has not ended, so its socket is still open.
        let socket = unsafe { BorrowedFd::borrow_raw(socket) }.try_clone_to_owned();
        finish(connection, |is_corked| _ = socket.as_ref().map(|it| set_tcp_cork(it, is_corked)))
            .await;
    }
}

/// Serves a connection's last responses, so that the client gets their end and the close in one packet.
///
/// A response that began before the server closed has told the client to keep its connection. If the close came
/// even a moment after that response, the client's next request could be sent into it, and fail. So the socket is
/// corked while the connection works, which holds back what it writes until it waits or closes.
async fn finish<C: Future>(mut connection: Pin<&mut C>, cork: impl Fn(bool)) {
    poll_fn(|context| {
        cork(true);
        let outcome = connection.as_mut().poll(context).map(drop);
        cork(false);
        outcome
    })
    .await;
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::sync::Mutex;

    use axum::body::Body;
    use tokio::task::{spawn_blocking, yield_now};
    use tokio_util::io::ReaderStream;

    use super::*;

    #[tokio::test]
    async fn a_response_that_outlives_the_server_ends_together_with_its_connection() {
        for _ in 0..500 {
            let (output, reader) = tokio::io::duplex(1);
            let body = Arc::new(Mutex::new(Some(Body::from_stream(ReaderStream::new(reader)))));
            let respond = async move || body.lock().unwrap().take().unwrap();
            let server = Server::new(Router::new().fallback(respond), 1);
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let mut client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            server.listen(listener, None);

            let (has_begun, beginning) = tokio::sync::oneshot::channel();
            let client = spawn_blocking(move || {
                let mut buffer = [0; 1024];
                client.write_all(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
                assert!(client.read(&mut buffer).unwrap() > 0);
                has_begun.send(()).unwrap();
                let length = client.read(&mut buffer).unwrap();
                assert_eq!(&buffer[..length], b"0\r\n\r\n");
                client.set_nonblocking(true).unwrap();
                assert_eq!(client.read(&mut buffer).expect("the close is there already"), 0);
            });
            beginning.await.unwrap();
            server.close();
            yield_now().await;
            drop(output);
            client.await.unwrap();
        }
    }
}

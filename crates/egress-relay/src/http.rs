//! Passes on a guest's HTTP requests one by one, so that each can be checked and changed.
//!
//! Each connection of a guest's has exactly one to a server, and ends with it. All its requests must be for one host.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Frame, Incoming};
use hyper::header::{CONNECTION, CONTENT_TYPE, HOST, UPGRADE};
use hyper::http::uri::Authority;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::headers::Headers;
use crate::http_client::{BUFFER, Body, Connection, MAX_HEADERS, Sender};
use crate::opening::normalize;
use crate::protocol::{Header, MAX_OPEN_STREAMS, Protocol, Verdict};
use crate::server::{Answer, report};
use crate::sockets::{Stream, close_gently, reach_hostname};
use crate::ticket::Ticket;

/// The most requests that a guest may have open on one connection of HTTP/2.
const MAX_STREAMS: u32 = 100;

/// The server that a guest's requests go to.
pub(crate) enum Remote {
    /// This one, or nobody for the given reason. Each request gets these headers.
    Chosen(Answer<Box<dyn Stream>>, Vec<Header>),
    /// The one that the first request names. There may be an unused connection to the address that the guest chose.
    ByHost(Option<TcpStream>),
}

pub(crate) async fn serve(
    ticket: Arc<Ticket>,
    guest: impl Stream,
    remote: Remote,
) -> io::Result<()> {
    // A service must learn at once that its client has hung up, so that a model server stops generating. Elsewhere, a client
    // may close its half of the connection and still expect the answer.
    let allows_half_close = matches!(remote, Remote::ByHost(_));
    let session = Arc::new(Session {
        ticket,
        state: Mutex::new(State::Unused(remote)),
        remote_closed: CancellationToken::new(),
        is_upgrading: AtomicBool::new(false),
    });
    let service = service_fn(|request| Arc::clone(&session).answer(request));
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1()
        .preserve_header_case(true)
        .auto_date_header(false)
        .half_close(allows_half_close)
        .max_headers(MAX_HEADERS)
        .max_buf_size(BUFFER as usize);
    http.http2()
        .auto_date_header(false)
        .initial_connection_window_size(4 * BUFFER)
        .max_concurrent_streams(MAX_STREAMS)
        .max_send_buf_size(BUFFER as usize)
        .max_header_list_size(BUFFER);
    let mut connection = pin!(http.serve_connection_with_upgrades(TokioIo::new(guest), service));
    tokio::select! {
        outcome = &mut connection => return outcome.map_err(io::Error::other),
        () = session.remote_closed.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    connection.await.map_err(io::Error::other)
}

struct Session {
    ticket: Arc<Ticket>,
    state: Mutex<State>,
    remote_closed: CancellationToken,
    /// Whether the latest request has asked to switch protocols. If the server agrees, its connection leaves HTTP
    /// but does not close.
    is_upgrading: AtomicBool,
}

enum State {
    Unused(Remote),
    Connected(Sender, Arc<Headers>),
    Failed,
}

enum Failure {
    /// The relay answers in the server's place.
    Refused(StatusCode, String),
    /// The server's connection broke, so the guest's does too.
    Broken(hyper::Error),
}

impl Session {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> hyper::Result<Response<Body>> {
        let version = request.version();
        let forwarded = if version == Version::HTTP_2 {
            self.forward_stream(request).await
        } else {
            self.forward(request).await.map(|response| response.map(BodyExt::boxed))
        };
        match forwarded {
            Ok(response) => Ok(response),
            Err(Failure::Broken(error)) => Err(error),
            Err(Failure::Refused(status, reason)) => {
                let mut response =
                    Response::builder().status(status).header(CONTENT_TYPE, "text/plain");
                if version < Version::HTTP_2 {
                    response = response.header(CONNECTION, "close");
                }
                let text = Full::from(format!("AgentENV: {reason}\n"));
                let body = text.map_err(|never| match never {}).boxed();
                Ok(response.body(body).expect("its parts are valid"))
            }
        }
    }

    /// Forwards a request of HTTP/2. One connection can have many of those, so they have a limit of their own.
    async fn forward_stream(
        self: &Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Failure> {
        let Some(place) = self.ticket.open_stream() else {
            let reason = format!(
                "a request was refused: the sandbox is at its limit of {MAX_OPEN_STREAMS} open HTTP/2 requests"
            );
            // Reporting each one would let a flood of them pile up.
            return Err(Failure::Refused(StatusCode::TOO_MANY_REQUESTS, reason));
        };
        let hold_place = move |frame| {
            let _until_the_body_ends = &place;
            frame
        };
        Ok(self.forward(request).await?.map(|body| body.map_frame(hold_place).boxed()))
    }

    async fn forward(
        self: &Arc<Self>,
        mut request: Request<Incoming>,
    ) -> Result<Response<Incoming>, Failure> {
        let (sender, headers) = self.connect(&request).await?;
        self.check(&request, &headers).await?;
        headers.set_in(request.headers_mut()).await.map_err(bad_gateway)?;
        // After a switch to HTTP/2, further requests would pass unread.
        if request
            .headers()
            .get_all(UPGRADE)
            .iter()
            .any(|it| it.as_bytes().windows(2).any(|it| it.eq_ignore_ascii_case(b"h2")))
        {
            request.headers_mut().remove(UPGRADE);
        }
        let guests_upgrade =
            request.headers().contains_key(UPGRADE).then(|| hyper::upgrade::on(&mut request));
        self.is_upgrading.store(guests_upgrade.is_some(), Ordering::Relaxed);

        let request = if request.version() == Version::HTTP_2 && !headers.is_empty() {
            request.map(|body| body.map_frame(move |frame| clean_trailers(frame, &headers)).boxed())
        } else {
            request.map(BodyExt::boxed)
        };
        let mut response = sender.send(request).await.map_err(Failure::Broken)?;
        if let Some(guest) =
            guests_upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS)
        {
            self.ticket.spawn(tunnel(guest, hyper::upgrade::on(&mut response)));
        }
        Ok(response)
    }

    async fn check(&self, request: &Request<Incoming>, headers: &Headers) -> Result<(), Failure> {
        let connection = self.ticket.connection();
        let method = request.method();
        let (status, reason) = match (connection.protocol.hostname(), host_of(request)) {
            (Some(expected), host) if host.as_deref() != Some(expected) => {
                let host = host.unwrap_or_else(|| "no clear host".into());
                (
                    StatusCode::MISDIRECTED_REQUEST,
                    format!("a request for {host} was refused on a connection to {expected}"),
                )
            }
            // The one opens a tunnel whose requests would pass unread, and the other echoes the headers that are set.
            _ if method == Method::CONNECT
                || method.as_str().eq_ignore_ascii_case("TRACE") && !headers.is_empty() =>
            {
                let target = connection
                    .protocol
                    .hostname()
                    .map_or_else(|| connection.address.to_string(), String::from);
                (
                    StatusCode::METHOD_NOT_ALLOWED,
                    format!("a {method} request to {target} was refused"),
                )
            }
            _ => return Ok(()),
        };
        Err(Failure::Refused(status, report(reason).await))
    }

    /// Returns the connection to the server, which the first request sets up.
    async fn connect(
        self: &Arc<Self>,
        request: &Request<Incoming>,
    ) -> Result<(Sender, Arc<Headers>), Failure> {
        let mut state = self.state.lock().await;
        if let State::Connected(sender, headers) = &*state {
            return Ok((sender.clone(), Arc::clone(headers)));
        }
        let State::Unused(remote) = std::mem::replace(&mut *state, State::Failed) else {
            return Err(bad_gateway("an earlier request on this connection has failed".into()));
        };
        let connect = async {
            let (stream, headers) = match remote {
                Remote::Chosen(stream, headers) => {
                    // A connection to a service has no hostname until now, and that port may have other sites too.
                    if self.ticket.connection().protocol == Protocol::Unknown {
                        self.verdict_for(host_of(request).unwrap_or_default()).await?;
                    }
                    (stream.map_err(bad_gateway)?, headers)
                }
                Remote::ByHost(unused) => {
                    self.reach(host_of(request).unwrap_or_default(), unused).await?
                }
            };
            let (sender, connection) =
                Sender::shake_hands(stream, request.version()).await.map_err(Failure::Broken)?;
            self.drive(connection);
            Ok((sender, Arc::new(Headers::new(self.ticket.connection(), headers))))
        };
        let (sender, headers) = connect.await.inspect_err(|_| self.remote_closed.cancel())?;
        *state = State::Connected(sender.clone(), Arc::clone(&headers));
        Ok((sender, headers))
    }

    async fn verdict_for(&self, host: String) -> Result<Verdict, Failure> {
        let verdict = self.ticket.verdict(Protocol::Http(Some(host))).await;
        verdict.map_err(|reason| Failure::Refused(StatusCode::FORBIDDEN, reason))
    }

    async fn reach(
        &self,
        host: String,
        unused: Option<TcpStream>,
    ) -> Result<(Box<dyn Stream>, Vec<Header>), Failure> {
        let verdict = self.verdict_for(host).await?;
        let stream = reach_hostname(&self.ticket, unused).await.map_err(bad_gateway)?;
        close_gently(&stream).map_err(|error| bad_gateway(error.to_string()))?;
        Ok((
            Box::new(stream),
            if let Verdict::Http(headers) = verdict { headers } else { Vec::new() },
        ))
    }

    /// Serves the connection to the server, which ends by itself once the session has dropped its sender.
    fn drive(self: &Arc<Self>, connection: Connection) {
        let session = Arc::downgrade(self);
        self.ticket.spawn(async move {
            // The request that an error breaks gets that error.
            let _ = connection.await;
            if let Some(session) =
                session.upgrade().filter(|it| !it.is_upgrading.load(Ordering::Relaxed))
            {
                session.remote_closed.cancel();
            }
        });
    }
}

/// HTTP/2 sends trailers without announcing them.
fn clean_trailers(mut frame: Frame<Bytes>, headers: &Headers) -> Frame<Bytes> {
    if let Some(trailers) = frame.trailers_mut() {
        headers.remove_from(trailers);
    }
    frame
}

fn bad_gateway(reason: String) -> Failure {
    Failure::Refused(StatusCode::BAD_GATEWAY, reason)
}

/// The host that a request is for. It is `None` unless the request's URL and all its `Host` headers agree on one.
fn host_of<T>(request: &Request<T>) -> Option<String> {
    let in_headers =
        request.headers().get_all(HOST).iter().map(|it| Authority::try_from(it.as_bytes()).ok());
    let all = request.uri().authority().cloned().map(Some).into_iter().chain(in_headers);
    let mut hosts =
        all.map(|it| it.filter(|it| !it.as_str().contains('@')).map(|it| normalize(it.host())));
    let first = hosts.next()?;
    if hosts.all(|other| other == first) { first } else { None }
}

async fn tunnel(guest: OnUpgrade, remote: OnUpgrade) -> io::Result<(u64, u64)> {
    let (guest, remote) = tokio::try_join!(guest, remote).map_err(io::Error::other)?;
    tokio::io::copy_bidirectional(&mut TokioIo::new(guest), &mut TokioIo::new(remote)).await
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(url: &str, headers: &[&str]) -> Option<String> {
        let request =
            headers.iter().fold(Request::get(url), |request, it| request.header(HOST, *it));
        host_of(&request.body(()).unwrap())
    }

    #[test]
    fn a_request_has_a_host_only_if_all_that_name_one_agree() {
        assert_eq!(host("/", &["A.test.:8080"]).unwrap(), "a.test");
        assert_eq!(host("http://a.test/", &["a.test"]).unwrap(), "a.test");
        assert_eq!(host("http://b.test/", &["a.test"]), None);
        for headers in [&[][..], &["a.test", "b.test"], &["b.test@a.test"], &["a.test b.test"]] {
            assert_eq!(host("/", headers), None, "{headers:?}");
        }
    }
}

//! The event loop: routes, and the life of a connection.
//!
//! A connection's task owns everything that its requests hold, including their subscriptions to process
//! output. So ending that task is enough to clean up a connection whose peer no longer exists after a
//! restore.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
};
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_util::future::select_all;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt::set_socket_send_buffer_size;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use crate::agent::Agent;
use crate::control::ConnectionId;
use crate::delivery::TrackedStream;
use crate::error::{Code, Context, StartError};
use crate::kernel::Kernel;
use crate::tunnel::TunnelTarget;
use crate::{boot, build, control, files, limits, process, rpc, volumes};

/// How long an idle thread of the blocking pool is kept before it exits.
const IDLE_THREAD_LIFE: Duration = Duration::from_secs(2);

/// How long envd keeps reading and discarding a peer's data after the last response.
const LINGER: Duration = Duration::from_secs(30);

/// The size of each connection's send buffer, which Linux doubles. A small one lets envd see soon that a slow
/// listener is still reading, and bounds the output that has to be kept in case it must be sent again.
const SEND_BUFFER: usize = 208 << 10;

const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// Serves for ever on the calling thread, which for PID 1 must be the main one.
pub(crate) fn run(
    listeners: Vec<std::net::TcpListener>,
    kernel: Option<Kernel>,
) -> Result<Infallible, StartError> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_keep_alive(IDLE_THREAD_LIFE)
        .build()
        .step("start the event loop")?;
    runtime.block_on(async {
        if kernel.is_some() {
            tokio::spawn(boot::reap_orphans().step("watch for orphans")?);
            tokio::spawn(limits::end_thrashing().step("watch for memory running out")?);
        }
        let agent = Arc::new(Agent::new(kernel).step("set up the agent")?);
        let listeners = listeners.into_iter().map(register).collect::<io::Result<_>>();
        Ok(accept(listeners.step("register the listeners")?, agent).await)
    })
}

fn register(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    listener.set_nonblocking(true)?;
    set_socket_send_buffer_size(&listener, SEND_BUFFER)?;
    TcpListener::from_std(listener)
}

fn routes(agent: Arc<Agent>) -> Router {
    let unknown = async |uri: Uri| {
        rpc::refusal(&Code::NotFound.because(format!("envd has no route {}", uri.path())))
    };
    Router::new()
        .route(envd_proto::HEALTH, get(async || StatusCode::NO_CONTENT))
        .merge(control::routes())
        .merge(build::routes())
        .merge(volumes::routes())
        .merge(process::routes())
        .merge(files::routes())
        .fallback(unknown)
        .with_state(agent)
}

async fn accept(listeners: Vec<TcpListener>, agent: Arc<Agent>) -> Infallible {
    let routes = routes(agent.clone());
    let mut id = ConnectionId::default();
    loop {
        // `accept` fails if a peer gave up, or if memory or descriptors are short. Both are temporary, so
        // retry.
        let (accepted, ..) = select_all(listeners.iter().map(|it| Box::pin(it.accept()))).await;
        let Ok((socket, _)) = accepted else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        id = id.next();
        let evicted = agent.control.eviction(id);
        let routes = routes.clone();
        tokio::spawn(async move {
            let mut stream = TrackedStream::new(socket);
            let was_evicted = tokio::select! {
                biased;
                () = evicted => true,
                () = serve_connection(&mut stream, id, routes) => false,
            };
            if was_evicted {
                // With zero linger, closing resets the connection and frees the data that was queued for it.
                let _ = stream.socket.set_zero_linger();
            }
            stream.close(was_evicted);
        });
    }
}

async fn serve_connection(stream: &mut TrackedStream, id: ConnectionId, routes: Router) {
    let routes = TowerToHyperService::new(routes);
    let far_end = TunnelTarget::default();
    let delivery = stream.delivery.clone();
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(delivery.clone());
        request.extensions_mut().insert(id);
        request.extensions_mut().insert(far_end.clone());
        let routes = routes.clone();
        async move {
            let mut response = match *request.method() {
                Method::OPTIONS => preflight(&request),
                _ => routes.call(request).await?,
            };
            // Any origin is allowed, because requests are authorised by a token and never by a cookie.
            for name in [ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS] {
                response.headers_mut().insert(name, HeaderValue::from_static("*"));
            }
            Ok::<_, Infallible>(response)
        }
    });
    let _ = stream.socket.set_nodelay(true);
    let mut http = http1::Builder::new();
    http.max_headers(envd_proto::MAX_HEADERS);
    let served = http.serve_connection(TokioIo::new(&mut *stream), service).await;
    if served.is_ok() && !far_end.join(&mut stream.socket).await {
        // Drain the rest of a refused upload. Closing with unread data would send a reset, and the client
        // would lose the error response.
        let _ = timeout(LINGER, tokio::io::copy(stream, &mut tokio::io::sink())).await;
    }
}

fn preflight(request: &Request<Incoming>) -> Response {
    let asked = request.headers().get(ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let headers = [
        (ACCESS_CONTROL_ALLOW_HEADERS, asked.unwrap_or(HeaderValue::from_static("*"))),
        (ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, HEAD, POST")),
        (ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("7200")),
    ];
    (StatusCode::NO_CONTENT, headers).into_response()
}

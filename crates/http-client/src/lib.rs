//! The HTTP clients and connectors through which all of AgentENV's programs make their connections.
//!
//! | Traffic | Uses | Proxies |
//! |---|---|---|
//! | To registries and buckets | [`outbound`] | Those that the environment names |
//! | To a server, to etcd and within a cluster | [`direct`] | None |
//!
//! Direct traffic must carry users' paths unchanged. So it does not use `reqwest`, which would resolve a `..`
//! in them.
//!
//! ```
//! let client = http_client::outbound(&http_client::Proxies::from_environment())?;
//! let request = client.get("https://registry.example.com/v2/");
//! # Ok::<(), http_client::Error>(())
//! ```

mod proxies;
mod tls;

use std::path::PathBuf;
use std::time::Duration;

use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::ClientConfig;

pub use crate::proxies::Proxies;
pub use crate::tls::{Tls, crypto};

/// How long an external host may take to accept a connection and finish its handshake.
pub const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// How long an idle connection stays in the pool. It is less than the 20 s after which AWS closes one.
const IDLE_LIMIT: Duration = Duration::from_secs(15);
/// How long a connection is silent before TCP checks that its peer is still there.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// Opens connections for one of hyper's clients.
pub type Connector = HttpsConnector<HttpConnector>;

/// Why a client could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A certificate or a key is unreadable or malformed.
    #[error("cannot use {}: {cause}", path.display())]
    Pem {
        /// The file's path.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A proxy variable is not a valid URL. The error leaves out the value, which may hold a password.
    #[error("{0} must be a URL like http://proxy.example.com:3128")]
    Proxy(&'static str),
    /// `reqwest` could not build the client.
    #[error("cannot make an HTTP client")]
    Client(#[from] reqwest::Error),
}

/// Makes a client for external hosts. It follows no redirect, because the caller must decide where
/// credentials go.
pub fn outbound(proxies: &Proxies) -> Result<reqwest::Client, Error> {
    let builder = reqwest::Client::builder()
        .tls_backend_preconfigured(Tls::default().config()?)
        .user_agent(concat!("aenv/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_LIMIT)
        .pool_idle_timeout(IDLE_LIMIT)
        .no_proxy();
    Ok(proxies.rules()?.into_iter().fold(builder, reqwest::ClientBuilder::proxy).build()?)
}

/// Makes a connector that uses no proxy. `connect_limit` covers the TCP connection, but not the TLS handshake. With
/// `silence_limit`, a connection fails once sent data has gone unacknowledged for that long (`TCP_USER_TIMEOUT`, on
/// Linux only).
pub fn direct(
    tls: ClientConfig,
    connect_limit: Duration,
    silence_limit: Option<Duration>,
) -> Connector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(connect_limit));
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE / 3));
    #[cfg(target_os = "linux")]
    tcp.set_tcp_user_timeout(silence_limit);
    #[cfg(not(target_os = "linux"))]
    let _ = silence_limit;
    HttpsConnector::from((tcp, tls))
}

/// The innermost cause of a failed request. The errors around it say only "connect" or "send".
pub fn root_cause<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> &'a (dyn std::error::Error + 'static) {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error)
}

//! The one way in which AgentENV's programs make HTTP connections.
//!
//! | Traffic | Uses | Proxies |
//! |---|---|---|
//! | To registries and buckets | [`outbound`] | Those that the environment names |
//! | To a server, to etcd and within a cluster | [`direct`] | None |
//!
//! Direct traffic carries users' paths as they came, which is why it does not use `reqwest`: that
//! would resolve a `..` in them.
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

/// How long a host outside may take to accept a connection and finish its handshake.
pub const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// Less than the 20 s after which AWS closes an idle connection.
const IDLE_LIMIT: Duration = Duration::from_secs(15);
/// How long a connection is silent before TCP checks that its peer is still there.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// Opens connections for one of hyper's clients.
pub type Connector = HttpsConnector<HttpConnector>;

/// Why no client can be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A certificate or a key is unreadable or malformed.
    #[error("cannot use {}: {cause}", path.display())]
    Pem {
        /// Its file.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A variable does not name a proxy. Its value is left out, since it may hold a password.
    #[error("{0} must be a URL like http://proxy.example.com:3128")]
    Proxy(&'static str),
    /// The library refused.
    #[error("cannot make an HTTP client")]
    Client(#[from] reqwest::Error),
}

/// A client for hosts outside. It follows no redirect, since its caller decides where credentials go.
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

/// A connector that uses no proxy. With `silence_limit`, a connection fails once what was sent on it has
/// gone unacknowledged for that long.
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

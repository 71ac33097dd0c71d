//! A client for registries. This module decides which hosts are asked for an image, and when to retry.
//!
//! A read tries each mirror and then the registry. If all fail and at least one failure may be temporary, all
//! are tried again with exponential backoff.

mod challenge;
mod fault;
mod host;
mod pull;
mod push;
mod wire;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use http_client::Proxies;
use serde::{Deserialize, Serialize};

use self::fault::Fault;
use self::host::{Host, Session};
use crate::reference::{canonical, is_host};
use crate::{Digest, Error, Image, Login, Reference, Result};

const ROUNDS: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// The longest wait before a retry. A registry that asks for more is enforcing a quota, and it is better to
/// report that than to wait.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// How many entries the image cache and the token cache may each hold.
const CACHE_LIMIT: usize = 1024;

/// How registries are reached.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Settings {
    /// For a registry, the mirrors to ask first, each as `[http[s]://]HOST[/PREFIX]`.
    pub mirrors: BTreeMap<String, Vec<String>>,
    /// The registries that may speak plain HTTP. Those on loopback always may.
    pub plain_http: Vec<String>,
    /// The file of [saved logins](Login::saved), if not Docker's own.
    pub docker_config: Option<PathBuf>,
    /// The proxies to go through: by default, those that the environment names.
    pub proxies: Proxies,
}

impl Settings {
    /// Validates the settings. The error names the first entry that is not a valid host or mirror.
    pub fn check(&self) -> Result<()> {
        let mirrors = self.mirrors.values().flatten().filter(|it| !is_host(&parse_mirror(it).host));
        let hosts = self.mirrors.keys().chain(&self.plain_http).filter(|it| !is_host(it));
        match hosts.chain(mirrors).next() {
            Some(text) => {
                Err(Error::Unusable(format!("{text:?} is not a host, with an optional port")))
            }
            None => Ok(()),
        }
    }
}

/// A client for any number of registries. Clones share their connections and tokens.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    logins: Arc<BTreeMap<String, Login>>,
}

struct Shared {
    settings: Settings,
    /// The HTTP client. It is made on first use, because the host's certificate authorities are slow to load.
    pool: OnceLock<Result<reqwest::Client, http_client::Error>>,
    sessions: Mutex<HashMap<host::Key, Session>>,
    images: Mutex<HashMap<Digest, Image>>,
}

struct Mirror {
    host: String,
    prefix: String,
    is_plain: bool,
}

fn parse_mirror(text: &str) -> Mirror {
    let rest = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap_or(text);
    let (host, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    Mirror {
        host: canonical(host),
        prefix: prefix.trim_matches('/').into(),
        is_plain: text.starts_with("http://"),
    }
}

impl Client {
    /// Makes a client. It does not connect until its first call.
    pub fn new(settings: Settings) -> Self {
        Self {
            shared: Arc::new(Shared {
                settings,
                pool: Default::default(),
                sessions: Default::default(),
                images: Default::default(),
            }),
            logins: Arc::default(),
        }
    }

    /// Returns a clone with `logins`, by registry, in place of any that were given before. They take precedence
    /// over Docker's saved logins. A registry's login is not sent to its mirrors.
    #[must_use]
    pub fn with_logins(&self, logins: impl IntoIterator<Item = (String, Login)>) -> Self {
        let logins = logins.into_iter().map(|(host, login)| (canonical(&host), login)).collect();
        Self { shared: Arc::clone(&self.shared), logins: Arc::new(logins) }
    }

    fn hosts(&self, image: &Reference, to_write: bool) -> Vec<Host> {
        let mirrors = self
            .shared
            .settings
            .mirrors
            .iter()
            .filter(|(of, _)| canonical(of) == image.registry() && !to_write);
        let own = Mirror { host: image.registry().into(), prefix: String::new(), is_plain: false };
        let host = |Mirror { host, prefix, is_plain }| {
            let repository =
                format!("{prefix}/{}", image.repository()).trim_start_matches('/').to_owned();
            Host::new(self, host, repository, is_plain, to_write)
        };
        mirrors.flat_map(|(_, all)| all).map(|it| parse_mirror(it)).chain([own]).map(host).collect()
    }

    /// Runs `attempt` on each host in turn, with retries, and returns the first success.
    async fn with_retries<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        action: String,
        hosts: Vec<Host>,
        attempt: impl Fn(Host) -> F,
    ) -> Result<T> {
        let mut round = 0;
        loop {
            let mut faults = Vec::new();
            for host in &hosts {
                match attempt(host.clone()).await {
                    Ok(done) => return Ok(done),
                    Err(Fault::Fatal(error)) => return Err(error),
                    Err(fault) => faults.push((host, fault)),
                }
            }
            round = if faults.iter().any(|(_, it)| matches!(it, Fault::Interrupted)) {
                0
            } else {
                round + 1
            };
            let wait = faults.iter().filter_map(|(_, fault)| fault.least_wait()).min();
            match wait.filter(|wait| *wait <= LONGEST_WAIT && round < ROUNDS) {
                Some(wait) => tokio::time::sleep(wait.max(FIRST_WAIT * (1 << round) / 2)).await,
                None => {
                    let causes =
                        faults.iter().map(|(host, fault)| format!("{} {fault}", host.name()));
                    let cause = Vec::from_iter(causes).join("; ");
                    return Err(Error::Registry { action, cause, passing: wait.is_some() });
                }
            }
        }
    }
}

/// Locks a cache, and empties it if it has grown past [`CACHE_LIMIT`].
fn lock_cache<K, V>(map: &Mutex<HashMap<K, V>>) -> MutexGuard<'_, HashMap<K, V>> {
    let mut map = map.lock().expect("not poisoned");
    if map.len() > CACHE_LIMIT {
        map.clear();
    }
    map
}

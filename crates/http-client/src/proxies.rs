//! The proxy settings from `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`.
//!
//! The settings are a value that can be passed on, and are not read from the environment at each use. That is
//! because a storage process outlives the server that started it, and must then use the next server's proxies.

use std::fmt;

use reqwest::{NoProxy, Proxy};
use serde::{Deserialize, Serialize};

use crate::Error;

/// The destinations that never go through a proxy: loopback, and the link-local metadata services from which
/// cloud machines get their credentials.
const ALWAYS_DIRECT: &str = "localhost,127.0.0.0/8,::1,169.254.0.0/16,fd00:ec2::/32";

/// The proxies for outbound HTTP. The default is [what the environment says](Self::from_environment).
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proxies {
    http: Option<String>,
    https: Option<String>,
    exceptions: Option<String>,
}

impl Proxies {
    /// Reads `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`. As with curl, the lower-case names take precedence.
    pub fn from_environment() -> Self {
        let read = |name: &str| {
            let values = [name.to_ascii_lowercase(), name.to_owned()].map(std::env::var);
            let mut values = values.into_iter().flatten().map(|value| value.trim().to_owned());
            values.find(|value| !value.is_empty())
        };
        Self { http: read("HTTP_PROXY"), https: read("HTTPS_PROXY"), exceptions: read("NO_PROXY") }
    }

    pub(crate) fn rules(&self) -> Result<Vec<Proxy>, Error> {
        let exceptions = self.exceptions.as_deref().unwrap_or_default();
        if exceptions == "*" {
            return Ok(Vec::new());
        }
        let direct = NoProxy::from_string(&format!("{ALWAYS_DIRECT},{exceptions}"));
        let http = self.http.as_ref().map(|url| ("HTTP_PROXY", Proxy::http(url)));
        let https = self.https.as_ref().map(|url| ("HTTPS_PROXY", Proxy::https(url)));
        let rule = |(variable, proxy): (_, reqwest::Result<Proxy>)| {
            Ok(proxy.map_err(|_| Error::Proxy(variable))?.no_proxy(direct.clone()))
        };
        http.into_iter().chain(https).map(rule).collect()
    }
}

impl Default for Proxies {
    fn default() -> Self {
        Self::from_environment()
    }
}

/// Leaves out the URLs, which may hold passwords.
impl fmt::Debug for Proxies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proxies").finish_non_exhaustive()
    }
}

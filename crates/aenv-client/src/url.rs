//! A server's URL in normalised form, so that two URLs can be compared.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use http::Uri;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Where a server is: `http` or `https`, a host, and optionally a port and a path.
///
/// The default is `http://127.0.0.1:8000`, where a server listens unless it is told otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ServerUrl {
    https: bool,
    /// The host in lower case, with the port unless it is the scheme's default.
    authority: String,
    /// The path, without a trailing slash.
    path: String,
}

impl ServerUrl {
    pub(crate) fn is_https(&self) -> bool {
        self.https
    }

    /// Returns the host and port, or `None` if the host is an IP address, which can have no subdomains.
    pub(crate) fn domain(&self) -> Option<&str> {
        let host = self.authority.split(':').next()?;
        let is_address = host.starts_with('[') || host.parse::<IpAddr>().is_ok();
        (!is_address).then_some(&self.authority)
    }
}

impl Default for ServerUrl {
    fn default() -> Self {
        Self { https: false, authority: "127.0.0.1:8000".into(), path: String::new() }
    }
}

impl FromStr for ServerUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let shapeless = || Error::InvalidUrl("must look like http://HOST:PORT or https://HOST");
        let uri: Uri = text.parse().map_err(|_| shapeless())?;
        let (https, usual_port) = match uri.scheme_str() {
            Some("http") => (false, 80),
            Some("https") => (true, 443),
            _ => return Err(shapeless()),
        };
        let given = uri.authority().filter(|it| !it.host().is_empty()).ok_or_else(shapeless)?;
        if given.as_str().contains('@') || text.contains(['?', '#']) {
            return Err(Error::InvalidUrl("cannot have a user, a query or a fragment"));
        }
        let host = given.host().to_ascii_lowercase();
        let authority = match given.port_u16() {
            Some(port) if port != usual_port => format!("{host}:{port}"),
            None if given.as_str() != given.host() => {
                return Err(Error::InvalidUrl("has a port that is not a number up to 65535"));
            }
            _ => host,
        };
        Ok(Self { https, authority, path: uri.path().trim_end_matches('/').to_owned() })
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.https { "https" } else { "http" };
        write!(f, "{scheme}://{}{}", self.authority, self.path)
    }
}

impl TryFrom<String> for ServerUrl {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<ServerUrl> for String {
    fn from(url: ServerUrl) -> Self {
        url.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_has_one_spelling() {
        for (given, spelling) in [
            ("HTTP://Node.Test:80/", "http://node.test"),
            ("https://node.test:443/aenv/", "https://node.test/aenv"),
            ("https://node.test:80", "https://node.test:80"),
            ("http://[::1]:8000", "http://[::1]:8000"),
        ] {
            assert_eq!(given.parse::<ServerUrl>().unwrap().to_string(), spelling);
        }
    }

    #[test]
    fn what_is_not_a_servers_url_is_refused() {
        let schemeless = ["", "node.test:8000", "ftp://node.test"];
        let odd = ["http://:80", "http://a:99999", "http://u:p@a", "http://a/?b", "http://a/#b"];
        for text in schemeless.into_iter().chain(odd) {
            assert!(matches!(text.parse::<ServerUrl>(), Err(Error::InvalidUrl(_))), "{text}");
        }
    }

    #[test]
    fn only_a_name_is_a_domain() {
        let domain = |text: &str| text.parse::<ServerUrl>().unwrap().domain().map(str::to_owned);
        assert_eq!(domain("https://node.test:8443/x").as_deref(), Some("node.test:8443"));
        assert_eq!((domain("http://127.0.0.1:1"), domain("http://[::1]")), (None, None));
    }
}

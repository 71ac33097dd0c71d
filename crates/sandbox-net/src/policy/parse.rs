//! The entries of a policy's lists, and how they are parsed and printed.
//!
//! Guests have no IPv6. So an IPv6 entry is accepted in the deny list, since the guest cannot reach that address
//! anyway. It is refused in the allow list and as a name server, where it could not work.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use crate::hostname::{DNS_PORT, MAX_LABEL_LEN, MAX_NAME_LEN, is_hostname_byte};

const NO_IPV6: &str = "sandboxes have no IPv6";
const NOT_A_NETWORK: &str = "it is not an address or a CIDR block";

/// Why a text cannot be parsed as an entry of a policy, or why a whole policy cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseError {
    /// One entry is wrong.
    #[error("cannot use {text:?}: {fault}")]
    Invalid {
        /// The entry.
        text: String,
        /// What is wrong with it.
        fault: &'static str,
    },
    /// A list is too long.
    #[error("{len} {what} are more than the limit of {limit}")]
    TooMany {
        /// What the list holds.
        what: &'static str,
        /// Its length.
        len: usize,
        /// The most that it may hold.
        limit: usize,
    },
}

pub(crate) fn invalid(text: &str, fault: &'static str) -> ParseError {
    ParseError::Invalid { text: text.to_owned(), fault }
}

pub(super) fn check_length(what: &'static str, len: usize, limit: usize) -> Result<(), ParseError> {
    if len > limit { Err(ParseError::TooMany { what, len, limit }) } else { Ok(()) }
}

/// Something to allow: an IPv4 address, a CIDR block, a hostname, or `*.domain`.
///
/// A wildcard matches names at any depth below the domain, but not the domain itself. Case and a
/// final dot make no difference.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Destination(Kind);

#[derive(Debug, Clone, PartialEq, Eq)]
enum Kind {
    Address(Ipv4Addr),
    Network(Ipv4Net),
    Host(String),
    Below(String),
}

impl Destination {
    pub(crate) fn network(&self) -> Option<Ipv4Net> {
        match self.0 {
            Kind::Address(address) => Some(address.into()),
            Kind::Network(network) => Some(network),
            Kind::Host(_) | Kind::Below(_) => None,
        }
    }

    pub(crate) fn host(&self) -> Option<&str> {
        if let Kind::Host(host) = &self.0 { Some(host) } else { None }
    }

    pub(super) fn matches(&self, name: &str) -> bool {
        match &self.0 {
            Kind::Host(host) => name == host,
            Kind::Below(domain) => name.strip_suffix(domain).is_some_and(|it| it.ends_with('.')),
            Kind::Address(_) | Kind::Network(_) => false,
        }
    }
}

impl FromStr for Destination {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let kind = match (ip_network(text), text.strip_prefix("*.")) {
            (Some(IpNet::V4(network)), _) if text.contains('/') => Ok(Kind::Network(network)),
            (Some(IpNet::V4(network)), _) => Ok(Kind::Address(network.addr())),
            (Some(IpNet::V6(_)), _) => Err(NO_IPV6),
            (None, Some(domain)) => hostname(domain).map(Kind::Below),
            (None, None) => hostname(text).map(Kind::Host),
        };
        kind.map(Self).map_err(|fault| invalid(text, fault))
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Address(address) => address.fmt(f),
            Kind::Network(network) => network.fmt(f),
            Kind::Host(host) => host.fmt(f),
            Kind::Below(domain) => write!(f, "*.{domain}"),
        }
    }
}

impl TryFrom<String> for Destination {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        text.parse()
    }
}

impl From<Destination> for String {
    fn from(destination: Destination) -> Self {
        destination.to_string()
    }
}

/// Something to deny: an address or a CIDR block, of either family.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Denial(IpNet);

impl Denial {
    pub(crate) fn network(&self) -> Option<Ipv4Net> {
        if let IpNet::V4(network) = self.0 { Some(network) } else { None }
    }
}

impl From<Ipv4Net> for Denial {
    fn from(network: Ipv4Net) -> Self {
        Self(network.into())
    }
}

impl FromStr for Denial {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        ip_network(text).map(Self).ok_or_else(|| match text.parse::<Destination>() {
            Ok(_) => invalid(text, "names can only be allowed; deny an address or a CIDR block"),
            Err(_) => invalid(text, NOT_A_NETWORK),
        })
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.prefix_len() == self.0.max_prefix_len() {
            self.0.addr().fmt(f)
        } else {
            self.0.fmt(f)
        }
    }
}

impl TryFrom<String> for Denial {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        text.parse()
    }
}

impl From<Denial> for String {
    fn from(denial: Denial) -> Self {
        denial.to_string()
    }
}

/// Reads an IPv4 CIDR block, or a single address, which becomes a /32.
pub fn parse_network(text: &str) -> Result<Ipv4Net, ParseError> {
    match ip_network(text) {
        Some(IpNet::V4(network)) => Ok(network),
        Some(IpNet::V6(_)) => Err(invalid(text, NO_IPV6)),
        None => Err(invalid(text, NOT_A_NETWORK)),
    }
}

/// Reads a name server: an IPv4 address, with an optional port that defaults to 53. Port 0 is refused, and so are
/// loopback, link-local, multicast, broadcast and unspecified addresses.
pub fn parse_name_server(text: &str) -> Result<SocketAddr, ParseError> {
    let server = text.parse().or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, DNS_PORT)));
    let fault = match server.map(|server| (server.ip(), server)) {
        Err(_) => "a name server is an IPv4 address, with an optional port",
        Ok((IpAddr::V6(_), _)) => NO_IPV6,
        Ok((_, server)) if server.port() == 0 => "a name server's port cannot be 0",
        // Queries to these addresses would never leave the guest's namespace, where the forwarder itself
        // listens.
        Ok((IpAddr::V4(ip), _)) if ip.is_loopback() || ip.is_link_local() => {
            "a name server cannot have a loopback or link-local address"
        }
        Ok((IpAddr::V4(ip), _))
            if ip.is_unspecified() || ip.is_multicast() || ip.is_broadcast() =>
        {
            "it is not the address of one host"
        }
        Ok((_, server)) => return Ok(server),
    };
    Err(invalid(text, fault))
}

fn ip_network(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}

fn hostname(text: &str) -> Result<String, &'static str> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let ends_in_a_number =
        name.rsplit(['.', '/']).next().is_some_and(|it| it.parse::<u64>().is_ok());
    if ends_in_a_number {
        Err("it is not a valid address or CIDR block")
    } else if name.contains('*') {
        Err("a wildcard is written *.example.com, and everything is 0.0.0.0/0")
    } else if !name.bytes().all(|byte| byte == b'.' || is_hostname_byte(byte)) {
        Err("a hostname has only ASCII letters, digits, '-', '_' and '.', and no scheme or port")
    } else if name.split('.').any(|label| !(1..=MAX_LABEL_LEN).contains(&label.len())) {
        Err("each part of a hostname has 1 to 63 characters")
    } else if name.len() > MAX_NAME_LEN {
        Err("a hostname has at most 253 characters")
    } else {
        Ok(name.to_ascii_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_matches_whole_labels_below_its_domain() {
        let wildcard: Destination = "*.A.test.".parse().unwrap();
        let names = ["x.a.test", "y.x.a.test", "a.test", "xa.test", "x.a.test.b"];
        assert_eq!(names.map(|name| wildcard.matches(name)), [true, true, false, false, false]);
    }

    #[test]
    fn an_error_names_the_text_and_the_fault() {
        let allow = |text: &str| text.parse::<Destination>().unwrap_err();
        for (error, expected) in [
            (allow("192.0.2.256"), r#""192.0.2.256": it is not a valid address"#),
            (allow("192.0.2.0/33"), "CIDR"),
            (allow("https://a.test"), "no scheme"),
            (allow("a.*.test"), "wildcard"),
            (allow(""), "1 to 63"),
            (allow(&"a.".repeat(128)), "253"),
            (allow("::/0"), "no IPv6"),
            ("a.test".parse::<Denial>().unwrap_err(), "only be allowed"),
            (parse_name_server("a.test").unwrap_err(), "IPv4 address"),
            (parse_name_server("169.254.77.1").unwrap_err(), "link-local"),
        ] {
            assert!(error.to_string().contains(expected), "{error}");
        }
    }

    #[test]
    fn a_denial_is_shown_as_it_was_given() {
        for text in ["192.0.2.1", "192.0.2.0/24", "::/0"] {
            assert_eq!(text.parse::<Denial>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn short_forms_are_completed() {
        assert_eq!(parse_network("192.0.2.1").unwrap().to_string(), "192.0.2.1/32");
        assert_eq!(parse_name_server("192.0.2.1").unwrap().to_string(), "192.0.2.1:53");
    }
}

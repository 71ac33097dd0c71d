//! What one guest may reach, as its owner states it.
//!
//! Apart from asking for a [service](crate::Services), a policy can only restrict a guest further. It is enforced in the guest's namespace, and traffic that
//! passes there still has to pass the host's table, which no policy changes.

mod parse;
mod rules;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use self::parse::check_length;
pub(crate) use self::parse::invalid;
pub use self::parse::{Denial, Destination, ParseError, parse_name_server, parse_network};
pub(crate) use self::rules::{Part, check_header_name, split};
pub use self::rules::{Placeholder, Rules};
use crate::hostname::is_service;

const MAX_DESTINATIONS: usize = 1024;
const MAX_NAME_SERVERS: usize = 10;
const EVERYTHING: RangeInclusive<u32> = 0..=u32::MAX;

/// A guest's egress policy. What is not denied is allowed, and `allow` beats any denial.
///
/// Its serialized form is stored, so later versions must go on reading it.
///
/// ```
/// let mut policy = sandbox_net::Policy::default();
/// policy.internet = false;
/// policy.allow = vec!["*.example.com".parse()?, "192.0.2.0/24".parse()?];
/// policy.check()?;
/// # Ok::<(), sandbox_net::ParseError>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Policy {
    /// `false` is the same as denying `0.0.0.0/0`. The default is `true`.
    pub internet: bool,
    /// Exceptions to the denials. By themselves they restrict nothing. The hostname of a service asks for
    /// that service.
    pub allow: Vec<Destination>,
    /// Networks to refuse. If they cover every address, only allowed names resolve.
    pub deny: Vec<Denial>,
    /// The name servers that the guest's DNS queries go to, in order of preference. If the list is empty, the
    /// network's name servers are used. While `allow` contains a hostname or a wildcard, these servers are
    /// allowed too, for a guest that queries them directly.
    pub name_servers: Vec<SocketAddr>,
    /// The headers that the host sets in the guest's requests.
    #[serde(skip_serializing_if = "Rules::is_empty")]
    pub rules: Rules,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            internet: true,
            allow: Vec::new(),
            deny: Vec::new(),
            name_servers: Vec::new(),
            rules: Rules::default(),
        }
    }
}

impl Policy {
    /// Checks the lengths of the lists, and that each name server has a usable address.
    pub fn check(&self) -> Result<(), ParseError> {
        check_length("allowed destinations", self.allow.len(), MAX_DESTINATIONS)?;
        check_length("denied networks", self.deny.len(), MAX_DESTINATIONS)?;
        check_length("name servers", self.name_servers.len(), MAX_NAME_SERVERS)?;
        self.name_servers.iter().try_for_each(|it| parse_name_server(&it.to_string()).map(drop))
    }

    /// Whether the guest can reach only what the allow list has.
    pub fn denies_by_default(&self) -> bool {
        self.denied() == [EVERYTHING]
    }

    /// The hostnames of the services that have a rule.
    pub fn services_with_rules(&self) -> impl Iterator<Item = &str> {
        self.rules.hostnames().filter(|hostname| is_service(hostname))
    }

    /// The hostnames of the services that the guest asks for. A wildcard asks for none.
    pub fn services(&self) -> impl Iterator<Item = &str> {
        self.allow.iter().filter_map(Destination::host).filter(|hostname| is_service(hostname))
    }

    pub(crate) fn asks_for(&self, service: &str) -> bool {
        self.services().any(|hostname| hostname == service)
    }

    /// Whether some of the guest's connections may have to pass through a relay.
    pub(crate) fn needs_relay(&self) -> bool {
        !self.rules.is_empty()
            || self.services().next().is_some()
            || self.has_names() && !self.denied().is_empty()
    }

    /// Whether `allow` has a wildcard, or a hostname that is not a service's.
    fn has_names(&self) -> bool {
        self.allow.iter().any(|it| it.network().is_none() && !it.host().is_some_and(is_service))
    }

    /// Whether the guest may reach `address` whichever hostname it asks for there.
    pub(crate) fn allows_address(&self, address: Ipv4Addr) -> bool {
        let has_it = |network: Ipv4Net| network.contains(&address);
        self.internet && !self.deny.iter().filter_map(Denial::network).any(has_it)
            || self.allowed_networks().any(has_it)
    }

    pub(crate) fn allowed(&self) -> Vec<RangeInclusive<u32>> {
        merge(self.allowed_networks())
    }

    fn allowed_networks(&self) -> impl Iterator<Item = Ipv4Net> {
        let has_names = self.has_names();
        let servers = self.name_servers.iter().filter_map(move |server| match server.ip() {
            IpAddr::V4(address) if has_names => Some(address.into()),
            _ => None,
        });
        self.allow.iter().filter_map(Destination::network).chain(servers)
    }

    pub(crate) fn denied(&self) -> Vec<RangeInclusive<u32>> {
        if self.internet {
            merge(self.deny.iter().filter_map(Denial::network))
        } else {
            vec![EVERYTHING]
        }
    }

    /// Whether `name`, in lower case and with no final dot, is on the allow list, and is not a service's.
    pub(crate) fn allows_name(&self, name: &str) -> bool {
        !is_service(name) && self.allow.iter().any(|destination| destination.matches(name))
    }

    /// Whether names that are not on the allow list resolve too.
    pub(crate) fn resolves_any_name(&self) -> bool {
        !self.denies_by_default() || self.allowed() == [EVERYTHING]
    }
}

/// The addresses of `networks`, as ascending ranges that neither overlap nor touch.
pub(crate) fn merge(networks: impl Iterator<Item = Ipv4Net>) -> Vec<RangeInclusive<u32>> {
    let mut ranges: Vec<_> =
        networks.map(|it| it.network().to_bits()..=it.broadcast().to_bits()).collect();
    ranges.sort_unstable_by_key(|range| *range.start());
    ranges.dedup_by(|next, kept| {
        let joins = *next.start() <= kept.end().saturating_add(1);
        if joins {
            *kept = *kept.start()..=*kept.end().max(next.end());
        }
        joins
    });
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(json: &str) -> Policy {
        serde_json::from_str(json).unwrap()
    }

    #[test]
    fn the_stored_form_is_stable() {
        let json = r#"{"internet":false,"allow":["192.0.2.1","192.0.2.0/24","a.test","*.b.test"],"deny":["198.51.100.0/24"],"name_servers":["192.0.2.53:53"]}"#;
        assert_eq!(serde_json::to_string(&stored(json)).unwrap(), json);
        assert_eq!(stored("{}"), Policy::default());
    }

    #[test]
    fn dns_is_off_once_the_denials_add_up_to_everything() {
        assert!(stored(r#"{"deny":["0.0.0.0/1","128.0.0.0/2"]}"#).resolves_any_name());
        assert!(!stored(r#"{"deny":["128.0.0.0/1","9.0.0.0/8","0.0.0.0/1"]}"#).resolves_any_name());
        assert!(stored(r#"{"internet":false,"allow":["0.0.0.0/0"]}"#).resolves_any_name());
    }

    #[test]
    fn name_servers_are_open_only_while_a_name_is_allowed() {
        let allowed = |entry| {
            stored(&format!(r#"{{"allow":["{entry}"],"name_servers":["9.0.0.9:53"]}}"#)).allowed()
        };
        assert_eq!(allowed("a.test"), [0x0900_0009..=0x0900_0009]);
        assert_eq!(allowed("1.0.0.1"), [0x0100_0001..=0x0100_0001]);
    }

    #[test]
    fn a_list_that_is_too_long_is_refused_with_its_limit() {
        let mut policy =
            Policy { deny: vec![Ipv4Net::default().into(); 1024], ..Policy::default() };
        policy.check().unwrap();
        policy.deny.push(Ipv4Net::default().into());
        let error = policy.check().unwrap_err().to_string();
        assert_eq!(error, "1025 denied networks are more than the limit of 1024");
    }
}

//! Decides what is to become of a diverted connection.

use egress_relay::protocol::{Connection, Header, Protocol, Verdict};

use crate::egress::{Egress, HTTPS_PORT};
use crate::firewall::BLOCKED;
use crate::{Policy, Service};

/// A CDN serves many sites on these ports. There, a protocol that the relay does not know may be an attempt to have
/// it overlook a request.
const WEB_PORTS: [u16; 2] = [80, HTTPS_PORT];

/// The error is the reason for a refusal.
pub(super) fn judge(
    egress: &Egress,
    policy: &Policy,
    Connection { address, protocol }: &Connection,
) -> Result<Verdict, String> {
    if let Some((hostname, service)) = egress.host.services.at(*address) {
        let verdict = judge_service(egress, policy, hostname, service)?;
        return match protocol.hostname() {
            Some(host) if host != hostname && host != address.ip().to_string() => {
                Err(format!("a request for {host:?} was refused on a connection to {hostname}"))
            }
            _ => Ok(verdict),
        };
    }
    let refuse = |why: &str| {
        Err(format!("a connection to {} was refused: {why}", egress.describe(*address)))
    };
    if egress.host.blocks(*address.ip()) {
        return refuse(BLOCKED);
    }
    // Either the policy lets the guest reach whatever is at this address, or only an allowed name opens it.
    let is_open = policy.allows_address(*address.ip());
    match protocol {
        Protocol::Tls(Some(name)) | Protocol::Http(Some(name))
            if !is_open && !policy.allows_name(name) =>
        {
            match name.as_str() {
                "" => refuse("its request names no clear host"),
                _ => Err(format!(
                    "a connection to {name}:{} was refused: that name is not allowed",
                    address.port()
                )),
            }
        }
        Protocol::Tls(Some(name)) => {
            let headers = policy.rules.headers_for(name);
            Ok(if headers.is_empty() { Verdict::Pass } else { Verdict::Http(headers) })
        }
        // No header is set in plain HTTP, where anyone on the way could read it.
        Protocol::Http(Some(_)) => Ok(Verdict::Http(Vec::new())),
        _ if !is_open && !egress.is_opened_by_name(*address.ip()) => {
            refuse("its address is denied")
        }
        Protocol::Unknown => Ok(Verdict::Inspect),
        _ if is_open => Ok(Verdict::Pass),
        Protocol::Http(None) => Ok(Verdict::Inspect),
        Protocol::Tls(None) => {
            refuse("its TLS names no server, and only a name allows that address")
        }
        Protocol::Other if WEB_PORTS.contains(&address.port()) => {
            refuse("on that port, a name allows only TLS, HTTP and SSH")
        }
        Protocol::Ssh | Protocol::Other => Ok(Verdict::Pass),
    }
}

fn judge_service(
    egress: &Egress,
    policy: &Policy,
    hostname: &str,
    service: &Service,
) -> Result<Verdict, String> {
    if !policy.asks_for(hostname) {
        return Err(format!("a connection to {hostname} was refused: that service is not allowed"));
    }
    let mut headers = policy.rules.headers_for(hostname);
    // It comes last, so that no rule can replace it.
    headers.extend(service.sandbox_header.clone().map(|name| Header {
        name,
        value: egress.sandbox_id(),
        has_secrets: false,
        is_conditional: false,
    }));
    Ok(if headers.is_empty() { Verdict::Pass } else { Verdict::Http(headers) })
}

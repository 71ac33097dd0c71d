//! Converts a sandbox's network settings between the API's types and the node's.

use std::collections::BTreeMap;
use std::fmt::Display;

use api_types::{Egress, Network, Rule, Transform};
use envd_proto::net::ENVD_PORT;
use orchestrator::{Ingress, Sandbox};
use sandbox_net::{Policy, Rules, parse_name_server};

use crate::error::ApiError;
use crate::extract::refuse_unsupported;
use crate::proxy;

pub(crate) fn policy(internet: Option<bool>, egress: &Egress) -> Result<Policy, ApiError> {
    refuse_unsupported(&egress.other)?;
    let mut policy = Policy::default();
    policy.internet = internet.unwrap_or(policy.internet);
    policy.allow = parse_each("allowOut", egress.allow_out.as_deref(), str::parse)?;
    policy.deny = parse_each("denyOut", egress.deny_out.as_deref(), str::parse)?;
    policy.name_servers =
        parse_each("dnsServers", egress.dns_servers.as_deref(), parse_name_server)?;
    for (host, rules) in egress.rules.iter().flatten() {
        let invalid = |fault: &dyn Display| ApiError::bad_request(format!("rules: {fault}"));
        if rules.len() > 1 {
            return Err(invalid(&format!(
                "{host:?} has {} rules, and the limit is 1",
                rules.len()
            )));
        }
        if rules.iter().any(|rule| rule.transform.is_none()) {
            return Err(invalid(&format!("the rule for {host:?} has no `transform`")));
        }
        let headers = rules.first().and_then(|rule| rule.transform.clone()?.headers);
        policy.rules.insert(host, headers.unwrap_or_default()).map_err(|error| invalid(&error))?;
    }
    Ok(policy)
}

fn parse_each<T, E: Display>(
    field: &str,
    entries: Option<&[String]>,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Vec<T>, ApiError> {
    let parsed = entries.unwrap_or_default().iter().map(|entry| parse(entry));
    parsed
        .collect::<Result<_, _>>()
        .map_err(|error| ApiError::bad_request(format!("{field}: {error}")))
}

pub(crate) fn ingress(network: &Network) -> Result<Ingress, ApiError> {
    let mut ingress = Ingress::default();
    ingress.public = network.allow_public_traffic.unwrap_or(ingress.public);
    ingress.loopback = network.expose_localhost_ports.unwrap_or(ingress.loopback);
    ingress.host_mask.clone_from(&network.mask_request_host);
    ingress.https_ports = network.https_ports.clone().unwrap_or_default();
    if let Some(port) = ingress.https_ports.iter().find(|port| [0, ENVD_PORT].contains(port)) {
        return Err(ApiError::bad_request(format!("httpsPorts cannot have the port {port}")));
    }
    match &ingress.host_mask {
        Some(mask) if proxy::masked_host(mask, 80).is_none() => Err(ApiError::bad_request(
            format!("maskRequestHost must be a host with an optional port, not {mask:?}"),
        )),
        _ => Ok(ingress),
    }
}

pub(crate) fn describe(Sandbox { ingress, egress, .. }: &Sandbox) -> Network {
    fn texts<T: Display>(entries: impl IntoIterator<Item = T>) -> Option<Vec<String>> {
        let texts: Vec<_> = entries.into_iter().map(|entry| entry.to_string()).collect();
        Some(texts).filter(|texts| !texts.is_empty())
    }
    let mut network = Network::default();
    network.allow_public_traffic = Some(ingress.public);
    network.expose_localhost_ports = Some(ingress.loopback);
    network.mask_request_host.clone_from(&ingress.host_mask);
    network.https_ports = Some(ingress.https_ports.clone()).filter(|ports| !ports.is_empty());
    network.egress.allow_out = texts(&egress.allow);
    network.egress.deny_out = texts(&egress.deny);
    network.egress.dns_servers =
        texts(egress.name_servers.iter().map(|server| match server.port() {
            53 => server.ip().to_string(),
            _ => server.to_string(),
        }));
    network.egress.rules = Some(describe_rules(&egress.rules)).filter(|rules| !rules.is_empty());
    network
}

fn describe_rules(rules: &Rules) -> BTreeMap<String, Vec<Rule>> {
    let describe = |(host, headers): (&str, _)| {
        let mut transform = Transform::default();
        transform.headers = Some(headers);
        let mut rule = Rule::default();
        rule.transform = Some(transform);
        (host.to_owned(), vec![rule])
    };
    rules.visible().map(describe).collect()
}

//! A sandbox's network settings, as they are sent and as they are reported.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

/// A sandbox's network settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Network {
    /// Whether the sandbox's ports can be reached without the traffic token. The default is true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_public_traffic: Option<bool>,
    /// Whether servers that listen on the sandbox's loopback address can be reached. The default is true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose_localhost_ports: Option<bool>,
    /// The `Host` header that servers in the sandbox see. `${PORT}` stands for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    /// The ports on which servers in the sandbox speak TLS. Their certificates are not checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub https_ports: Option<Vec<u16>>,
    /// The rules for outbound traffic.
    #[serde(flatten)]
    pub egress: Egress,
}

/// The rules for a sandbox's outbound traffic.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Egress {
    /// The addresses, CIDRs, hostnames and `*.domain` patterns that the sandbox may reach, even if they are
    /// also denied. The hostname `NAME.aenv.internal` asks for the operator's service of that name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_out: Option<Vec<String>>,
    /// The addresses and CIDRs that the sandbox may not reach.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny_out: Option<Vec<String>>,
    /// The addresses of the sandbox's name servers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<String>>,
    /// For each hostname or `*.domain`, at most one rule for the sandbox's HTTPS requests to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<BTreeMap<String, Vec<Rule>>>,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// What the host does to a sandbox's requests to one host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rule {
    /// How each request is changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transform: Option<Transform>,
}

/// How the host changes a request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Transform {
    /// The headers to set. Their values may have the placeholders of secrets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub headers: Option<BTreeMap<String, String>>,
}

/// The body of `PUT /sandboxes/{id}/network`. It replaces all the rules for outbound traffic, so any rule that it
/// leaves out is cleared.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct SetNetwork {
    /// If false, all outbound traffic is denied except what `allowOut` lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    /// The rules for outbound traffic.
    #[serde(flatten)]
    pub egress: Egress,
}

//! The calls between gateways, schedulers and nodes. Each is a POST of JSON to a path under [`PREFIX`].
//!
//! The parts of a cluster are upgraded one at a time. So fields and routes may only be added, and unknown
//! fields are ignored.

use std::collections::BTreeSet;

use orchestrator::{IfRunning, Load, Need, Provenance};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) const PREFIX: &str = "/cluster/v1/";
/// The route that takes a [feed of open requests](crate::open_requests), which alone is not JSON.
pub(crate) const OPEN_REQUESTS_PATH: &str = "/cluster/v1/open-requests";

/// The header that authenticates a call or a forwarded request as coming from a part of the cluster.
pub(crate) const TOKEN_HEADER: &str = "x-aenv-cluster-token";
/// The header that marks a client's request as forwarded. Its value is a [`ForwardHeader`] in JSON.
pub(crate) const FORWARD_HEADER: &str = "x-aenv-passage";
/// A header on the response to a forwarded request. It names the node that has the request's sandbox, if any
/// does.
pub(crate) const OWNER_HEADER: &str = "x-aenv-owner";

#[derive(Serialize, Deserialize)]
pub(crate) struct ForwardHeader {
    /// The request's destination, as the gateway determined it. Only the gateway knows the domain that the
    /// client used.
    pub(crate) addressee: api_e2b::gateway::Addressee,
    /// How many nodes have forwarded the request.
    pub(crate) hops: u8,
}

/// A request to a node or a scheduler. Each type of request has its own route.
pub(crate) trait Call: Serialize + Sync {
    const ROUTE: &str;
    type Answer: serde::de::DeserializeOwned;
}

pub(crate) fn path<C: Call>() -> String {
    format!("{PREFIX}{}", C::ROUTE)
}

macro_rules! routes {
    ($($route:literal: $request:ty => $answer:ty,)*) => {$(
        impl Call for $request {
            const ROUTE: &str = $route;
            type Answer = $answer;
        }
    )*};
}

routes! {
    // Calls to a node.
    "report": AskForReport => Report,
    "need": Describe => Need,
    "has": Has => bool,
    "identify": Credential => Option<String>,
    "locate": Locate => Option<String>,
    "accept": orchestrator::Offer => (),
    "receive": orchestrator::Child => orchestrator::Sandbox,
    "lend": Lend => orchestrator::Committed,
    "lend-copy": LendCopy => Option<orchestrator::Committed>,
    "has-living": HasLiving => bool,
    "reader": FindReader => Option<orchestrator::SandboxId>,
    "undo": Undo => (),
    "release": Release => (),
    // Calls to a scheduler.
    "place": ChooseNode => Option<String>,
    "peers": FindPeers => Vec<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct AskForReport {
    /// The digest from the node's previous report, if the caller has one.
    pub(crate) known: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) load: Load,
    /// The digest of the node's inventory.
    pub(crate) digest: u64,
    /// The inventory, or `None` if its digest equals [`AskForReport::known`].
    pub(crate) inventory: Option<Inventory>,
}

/// The part of a node's report that seldom changes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Inventory {
    pub(crate) provenance: Provenance,
    /// Like `provenance`, this describes the node's host and VM engine. It has one entry for each other version
    /// of the engine that the node has.
    #[serde(default)]
    pub(crate) others: Vec<Provenance>,
    /// The newest format version of snapshots that the node reads.
    #[serde(default = "format_of_first_release")]
    pub(crate) format_version: u32,
    pub(crate) layers: BTreeSet<u64>,
    pub(crate) peer_address: Option<String>,
}

fn format_of_first_release() -> u32 {
    1
}

/// Asks a node what a sandbox of the template named `template` would need from the node that runs it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Describe {
    pub(crate) template: String,
}

/// Asks whether a node has a sandbox, or the record of that sandbox having ended.
#[derive(Serialize, Deserialize)]
pub(crate) struct Has {
    pub(crate) sandbox: String,
}

/// Asks a node which of its sandboxes an access token or a signed URL belongs to. It is for requests that do
/// not name their sandbox.
#[derive(Serialize, Deserialize)]
pub(crate) struct Credential {
    pub(crate) method: String,
    pub(crate) target: String,
    pub(crate) token: Option<String>,
}

/// Asks a node which node owns a sandbox. If the owner is lost, the asked node takes the sandbox over. For a
/// sandbox that was not paused and committed, `if_running` says whether to end it or leave it to the lost node.
#[derive(Serialize, Deserialize)]
pub(crate) struct Locate {
    pub(crate) sandbox: String,
    pub(crate) if_running: IfRunning,
}

/// Asks a node to commit a sandbox's current disk to the repository for a short time, so that the caller can
/// diff it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Lend {
    pub(crate) sandbox: String,
}

/// Like [`Lend`], for a sandbox's copy of a volume.
#[derive(Serialize, Deserialize)]
pub(crate) struct LendCopy {
    pub(crate) sandbox: String,
    pub(crate) which: orchestrator::WhichCopy,
}

/// Asks whether a sandbox is running, paused or being started on a node.
#[derive(Serialize, Deserialize)]
pub(crate) struct HasLiving {
    pub(crate) sandbox: String,
}

/// Asks a node for one of its sandboxes that has the volume with this id mounted read-only.
#[derive(Serialize, Deserialize)]
pub(crate) struct FindReader {
    pub(crate) volume: String,
}

/// Asks a node to kill and forget a sandbox whose creation was never reported to a client.
#[derive(Serialize, Deserialize)]
pub(crate) struct Undo {
    pub(crate) sandbox: String,
}

/// Asks a node to release the files that it holds only as a cache, so that garbage collection can free them.
#[derive(Serialize, Deserialize)]
pub(crate) struct Release {
    pub(crate) dry_run: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ChooseNode {
    pub(crate) wanted: Wanted,
    /// The nodes that must not be chosen.
    pub(crate) tried: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Wanted {
    Known(Need),
    Template { name: String, cpus: Option<u32>, memory_mib: Option<u32>, reboot: bool },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct FindPeers {
    pub(crate) layers: Vec<u64>,
    /// The calling node, which is left out of the answer.
    pub(crate) except: String,
}

/// Returns the sandboxes in an API response. Each is an object with a `sandboxID` and a `clientID`.
pub(crate) fn sandboxes_in(answer: &mut Value) -> Vec<&mut Map<String, Value>> {
    match answer {
        Value::Array(items) => items.iter_mut().flat_map(sandboxes_in).collect(),
        Value::Object(fields) => {
            if fields.contains_key("clientID") {
                vec![fields]
            } else {
                fields.get_mut("sandbox").map(sandboxes_in).unwrap_or_default()
            }
        }
        _ => Vec::new(),
    }
}

/// Returns the sandbox's id and its node's id from an object that [`sandboxes_in`] found.
pub(crate) fn ids_of(sandbox: &Map<String, Value>) -> Option<(&str, &str)> {
    sandbox.get("sandboxID")?.as_str().zip(sandbox.get("clientID")?.as_str())
}

//! What the parts of a cluster say to each other, as JSON under [`PREFIX`].
//!
//! They are upgraded one at a time. So fields and routes are only ever added, and unknown fields are ignored.

use std::collections::BTreeSet;

use axum::http::Uri;
use orchestrator::{IfRunning, Load, Need, Provenance};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) const PREFIX: &str = "/cluster/v1/";

/// On every request from one part to another.
pub(crate) const TOKEN_HEADER: &str = "x-aenv-cluster-token";
/// On a client's request that is passed on: a [`Passage`].
pub(crate) const PASSAGE_HEADER: &str = "x-aenv-passage";
/// On the answer to that: the node that has its sandbox, if one does.
pub(crate) const OWNER_HEADER: &str = "x-aenv-owner";

#[derive(Serialize, Deserialize)]
pub(crate) struct Passage {
    /// As the gateway read it, which alone knows the domain.
    pub(crate) addressee: api_e2b::gateway::Addressee,
    /// How many nodes have passed it on.
    pub(crate) hops: u8,
}

/// A request to a node or a scheduler, each of which has a route of its own.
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
    // Of a node.
    "report": Survey => Report,
    "need": Describe => Need,
    "has": Has => bool,
    "identify": Credential => Option<String>,
    "locate": Locate => Option<String>,
    "accept": orchestrator::Offer => (),
    "receive": orchestrator::Child => orchestrator::Sandbox,
    "lend": Lend => orchestrator::Committed,
    "undo": Undo => (),
    "release": Release => (),
    // Of a scheduler.
    "place": Place => Option<String>,
    "peers": FindPeers => Vec<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Survey {
    /// The digest in the last report.
    pub(crate) known: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) load: Load,
    /// Of the inventory.
    pub(crate) digest: u64,
    /// Left out if it is known.
    pub(crate) inventory: Option<Inventory>,
}

/// What changes seldom.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Inventory {
    pub(crate) provenance: Provenance,
    /// The same with each other version of its engine.
    #[serde(default)]
    pub(crate) others: Vec<Provenance>,
    pub(crate) layers: BTreeSet<u64>,
    pub(crate) peer_address: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Describe {
    pub(crate) template: String,
}

/// Whether the node has a sandbox or its ending.
#[derive(Serialize, Deserialize)]
pub(crate) struct Has {
    pub(crate) sandbox: String,
}

/// What tells the sandbox of a request that names none.
#[derive(Serialize, Deserialize)]
pub(crate) struct Credential {
    pub(crate) method: String,
    pub(crate) target: String,
    pub(crate) token: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Locate {
    pub(crate) sandbox: String,
    pub(crate) if_running: IfRunning,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Lend {
    pub(crate) sandbox: String,
}

/// Ends and forgets a sandbox that no client has heard of.
#[derive(Serialize, Deserialize)]
pub(crate) struct Undo {
    pub(crate) sandbox: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Release {
    pub(crate) dry_run: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) wanted: Wanted,
    /// The nodes that are not to be chosen.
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
    /// The node that asks.
    pub(crate) except: String,
}

/// The parts of a path of the API, as its router reads them, and without the version.
pub(crate) fn segments(uri: &Uri) -> Vec<String> {
    let parts = uri.path().split('/').skip(1).skip_while(|part| matches!(*part, "v2" | "v3"));
    parts.map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned()).collect()
}

/// The sandbox that a path of the API is about.
pub(crate) fn subject(uri: &Uri) -> Option<String> {
    match &segments(uri)[..] {
        [kind, id, ..] if kind == "sandboxes" || kind == "ended-sandboxes" => {
            orchestrator::is_id(id).then(|| id.clone())
        }
        _ => None,
    }
}

/// The sandboxes in an answer of the API, each of which has a `sandboxID` and a `clientID`.
pub(crate) fn sandboxes_in(answer: &mut Value) -> Vec<&mut Map<String, Value>> {
    match answer {
        Value::Array(items) => items.iter_mut().flat_map(sandboxes_in).collect(),
        Value::Object(fields) => match fields.contains_key("clientID") {
            true => vec![fields],
            false => fields.get_mut("sandbox").map(sandboxes_in).unwrap_or_default(),
        },
        _ => Vec::new(),
    }
}

/// The ids of one of those, and of its node.
pub(crate) fn ids_of(sandbox: &Map<String, Value>) -> Option<(&str, &str)> {
    sandbox.get("sandboxID")?.as_str().zip(sandbox.get("clientID")?.as_str())
}

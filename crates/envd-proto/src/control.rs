//! The calls that a host makes to envd. They are unary calls, authorised by the key in [`KEY_HEADER`].
//!
//! Snapshots keep old versions of envd running. So the messages of one protocol version only ever gain
//! optional fields, and both sides ignore fields that they do not know.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::json;

/// The prefix of every control path. A proxy must not forward requests for these paths.
pub const PREFIX: &str = "/control/";

/// Gives the guest its identity, entropy and the time, and makes envd drop all its other connections. Takes an
/// [`InitRequest`] and returns an [`InitReply`].
pub const INIT: &str = "/control/v1/init";

/// Sets the guest's clock, keeping any offset by which the workload has stepped it. Takes a [`Clock`] and
/// returns [`Empty`](crate::connect::Empty).
pub const CLOCK: &str = "/control/v1/clock";

/// Opens a tunnel to a server on the guest's loopback interface. Takes a [`Tunnel`] and answers with HTTP
/// status 101, after which envd relays the connection's bytes to and from that server. If nothing listens on
/// the port, the error is [`Unavailable`](crate::connect::Code::Unavailable).
pub const TUNNEL: &str = "/control/v1/tunnel";

/// Asks for the guest's resource usage and events. Takes a [`Request`](crate::report::Request) and returns a
/// [`Report`](crate::report::Report).
pub const REPORT: &str = "/control/v1/report";

/// Writes the guest's dirty caches to its disk. Takes and returns [`Empty`](crate::connect::Empty).
pub const FLUSH: &str = "/control/v1/flush";

/// Drops the guest's clean caches, so that the host can have their memory back. Takes and returns
/// [`Empty`](crate::connect::Empty).
pub const RECLAIM: &str = "/control/v1/reclaim";

/// Asks whether the guest is busy. Takes [`Empty`](crate::connect::Empty) and returns an
/// [`Activity`](crate::report::Activity).
pub const ACTIVITY: &str = "/control/v1/activity";

/// Asks how many processes a pause would hold up. This costs far more than [`ACTIVITY`], so it is meant as the
/// last check before a pause. Takes [`Empty`](crate::connect::Empty) and returns [`Jobs`](crate::report::Jobs).
pub const JOBS: &str = "/control/v1/jobs";

/// Has the guest's programs trust a certificate authority. Takes a [`Trust`] and returns a [`TrustReply`].
pub const TRUST: &str = "/control/v1/trust";

/// The header that carries the control key. The first init call after boot sets the key permanently, so a
/// snapshot and all its descendants share one key.
pub const KEY_HEADER: &str = "x-control-key";

/// A reading of the wall clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Clock {
    /// The time since the Unix epoch.
    pub since_epoch: Duration,
}

impl Clock {
    /// Reads this machine's clock.
    pub fn now() -> Self {
        Self { since_epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() }
    }
}

/// The identity and settings that an init call gives a guest. They completely replace those of any earlier
/// init.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Init {
    /// New processes see this as `E2B_SANDBOX_ID`.
    pub sandbox_id: String,
    /// New processes see this as `E2B_TEMPLATE_ID`.
    pub template_id: String,
    /// The token that SDKs must present with their requests.
    pub access_token: String,
    /// Secret random bytes for the guest's kernel: at least 32, and never used twice.
    #[serde(with = "json::bytes")]
    pub entropy: Vec<u8>,
    /// Environment variables for every new process.
    #[serde(default)]
    pub env_vars: BTreeMap<String, String>,
    /// The `USER[:GROUP]` for calls that name no user. If this is absent, the default is the account `user`
    /// if that exists, and otherwise root.
    pub default_user: Option<String>,
    /// The default working directory, which is used when a call gives an empty path. If this is absent, the
    /// user's home directory is used.
    pub default_workdir: Option<String>,
    /// Whether the guest should leave its disk unmounted. Such a guest is called *blank*. A guest mounts its
    /// disk at the first init in which this is false. Until then, a snapshot of the guest can be restored
    /// with any disk of the same size.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub blank: bool,
    /// For each process whose stream a pause broke, by its pid: the [offset](crate::resume::Position) up to which
    /// its client got the output. envd cannot know that, since the guest was frozen before TCP had acknowledged it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub delivered_output: BTreeMap<u32, u64>,
}

impl Init {
    /// Makes an identity with no environment variables, no default user and no default working directory, for a
    /// guest that is to mount its disk.
    pub fn new(
        sandbox_id: String,
        template_id: String,
        access_token: String,
        entropy: Vec<u8>,
    ) -> Self {
        Self {
            sandbox_id,
            template_id,
            access_token,
            entropy,
            env_vars: BTreeMap::new(),
            default_user: None,
            default_workdir: None,
            blank: false,
            delivered_output: BTreeMap::new(),
        }
    }
}

/// Leaves out the token, the entropy and the variables' values.
impl fmt::Debug for Init {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Init")
            .field("sandbox_id", &self.sandbox_id)
            .field("template_id", &self.template_id)
            .field("env_vars", &self.env_vars.keys())
            .field("default_user", &self.default_user)
            .field("default_workdir", &self.default_workdir)
            .finish_non_exhaustive()
    }
}

/// The body of [`TUNNEL`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tunnel {
    /// The TCP port, on `127.0.0.1` or else `::1`.
    pub port: u16,
}

impl Tunnel {
    /// A request for a tunnel to `port`.
    pub fn to(port: u16) -> Self {
        Self { port }
    }
}

/// The body of [`TRUST`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Trust {
    /// The authority's certificate, in PEM.
    pub authority: String,
    /// The public authorities, in PEM, for a guest that has no bundle of its own. They are large, so they are sent
    /// only once the guest has [asked](TrustReply::needs_roots).
    pub roots: Option<String>,
}

/// The answer to [`TRUST`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct TrustReply {
    /// If true, nothing was done, and the call must be repeated with [`Trust::roots`].
    pub needs_roots: bool,
}

/// The body of [`INIT`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InitRequest {
    /// The host's time when the request was sent.
    pub clock: Clock,
    /// The guest's identity.
    pub init: Init,
}

impl InitRequest {
    /// Makes a request that carries the current time.
    pub fn new(init: Init) -> Self {
        Self { clock: Clock::now(), init }
    }
}

/// The answer to [`INIT`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct InitReply {
    /// The [`VERSION`](crate::VERSION) of the envd that answered.
    pub envd_version: String,
    /// Its [`REVISION`](crate::REVISION).
    #[serde(default)]
    pub revision: u32,
}

impl InitReply {
    /// Returns the reply that carries this crate's version of envd.
    pub fn current() -> Self {
        Self { envd_version: crate::VERSION.to_owned(), revision: crate::REVISION }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_output_shows_no_secret() {
        let mut init = Init::new("box".into(), "base".into(), "secret".into(), vec![201; 32]);
        init.env_vars.insert("KEY".into(), "secret".into());
        let shown = format!("{init:?}");
        assert!(shown.contains("box") && shown.contains("KEY"), "{shown}");
        assert!(!shown.contains("secret") && !shown.contains("201"), "{shown}");
    }

    /// Stored snapshots contain versions of envd that expect exactly this JSON.
    #[test]
    fn version_one_keeps_its_wire_form() {
        let wire = serde_json::json!({
            "clock": {"sinceEpoch": {"secs": 1, "nanos": 2}},
            "init": {
                "sandboxId": "s", "templateId": "t", "accessToken": "a", "entropy": "AQI=",
                "envVars": {}, "defaultUser": null, "defaultWorkdir": null,
            },
        });
        let request = InitRequest {
            clock: Clock { since_epoch: Duration::new(1, 2) },
            init: Init::new("s".into(), "t".into(), "a".into(), vec![1, 2]),
        };
        assert_eq!(serde_json::to_value(request).unwrap(), wire);
    }
}

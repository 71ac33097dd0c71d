//! What a host tells envd. These are unary calls, authorized by [`KEY_HEADER`].
//!
//! An old envd lives on in snapshots, so a version's messages only ever gain optional fields, and
//! both sides ignore fields that they do not know.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::json;

/// What every control path starts with. A proxy must not forward these.
pub const PREFIX: &str = "/control/";

/// Gives the guest its identity: [`InitRequest`] to [`InitReply`].
pub const INIT: &str = "/control/v1/init";

/// Sets the guest's clock: [`Clock`] to [`Empty`](crate::connect::Empty).
pub const CLOCK: &str = "/control/v1/clock";

/// Reaches a server on the guest's loopback: [`Tunnel`] to a 101, after which the connection is that
/// server's. If nothing listens, the error is [`Unavailable`](crate::connect::Code::Unavailable).
pub const TUNNEL: &str = "/control/v1/tunnel";

/// Asks how the guest is: [`Request`](crate::report::Request) to [`Report`](crate::report::Report).
pub const REPORT: &str = "/control/v1/report";

/// Writes all that the guest has cached to its disk: [`Empty`](crate::connect::Empty) to the same.
pub const FLUSH: &str = "/control/v1/flush";

/// Frees the guest's clean caches, for the host to have: [`Empty`](crate::connect::Empty) to the same.
pub const RECLAIM: &str = "/control/v1/reclaim";

/// Asks whether the guest is at work: [`Empty`](crate::connect::Empty) to [`Activity`](crate::report::Activity).
pub const ACTIVITY: &str = "/control/v1/activity";

/// The header that carries the control key. The first init after boot decides the key for good, so
/// it belongs to a snapshot and all that descend from it.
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

/// Who a guest is from now on. It wholly replaces what an earlier init said.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Init {
    /// New processes see this as `E2B_SANDBOX_ID`.
    pub sandbox_id: String,
    /// New processes see this as `E2B_TEMPLATE_ID`.
    pub template_id: String,
    /// What SDKs must present.
    pub access_token: String,
    /// Secret random bytes for the guest's kernel: at least 32, and never used twice.
    #[serde(with = "json::bytes")]
    pub entropy: Vec<u8>,
    /// Variables for every new process.
    #[serde(default)]
    pub env_vars: BTreeMap<String, String>,
    /// `USER[:GROUP]`, for calls that name none. If absent, `user` where that exists, else root.
    pub default_user: Option<String>,
    /// What an empty path means. If absent, the user's home.
    pub default_workdir: Option<String>,
    /// Whether to leave the disk unmounted. A guest mounts it at the first init that does not say so,
    /// and until then can be restored on any disk of the same size.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub blank: bool,
}

impl Init {
    /// An identity with no variables and no defaults.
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
    /// One to `port`.
    pub fn to(port: u16) -> Self {
        Self { port }
    }
}

/// The body of [`INIT`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InitRequest {
    /// The time of sending.
    pub clock: Clock,
    /// The guest's identity.
    pub init: Init,
}

impl InitRequest {
    /// One that is sent now.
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
}

impl InitReply {
    /// The answer of an envd built with this crate.
    pub fn current() -> Self {
        Self { envd_version: crate::VERSION.to_owned() }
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

    /// Stored snapshots hold agents that expect exactly this.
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

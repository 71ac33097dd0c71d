//! How a guest is started in the way that its image or its Compose file means it to be.

use serde::{Deserialize, Serialize};

/// What a template's build started before its start command. Each boot starts it again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct OwnStart {
    /// Whether the image's systemd is started.
    pub systemd: bool,
    /// The image's `ENTRYPOINT` and `CMD`, if they are run.
    pub entrypoint: Option<Entrypoint>,
    /// A program, with its arguments, that starts the container in which the guest's commands work. It names that
    /// container's first process in a line such as `The main service has the pid 503`. With the further
    /// argument `--again` it starts nothing, and only reports on what it has started.
    pub container_launcher: Option<Vec<String>>,
}

/// The program that an image starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entrypoint {
    /// The program and its arguments.
    pub argv: Vec<String>,
    /// How to tell that it works.
    pub health_check: Option<HealthCheck>,
}

/// A command that succeeds once an [`Entrypoint`] works.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HealthCheck {
    /// The program and its arguments.
    pub argv: Vec<String>,
    /// How long one try may take.
    pub timeout_ms: u64,
}

impl OwnStart {
    /// Whether nothing is started.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

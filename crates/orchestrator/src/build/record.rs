//! What is known of a build. These types are a stored format: fields are only ever added.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use snapshot_repo::Name;
use uuid::Uuid;
use vmm::Machine;

use super::Shape;
use crate::error::Error;
use crate::templates::Version;

/// The step before the first.
pub(super) const BASE: &str = "base";
/// The step after the last.
pub(super) const FINALIZE: &str = "finalize";

/// A build, at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Build {
    /// Its id.
    pub id: Uuid,
    /// The names that it gives. There is at least one, and all are of one template.
    pub names: Vec<Name>,
    /// How far it has come.
    pub status: BuildStatus,
    /// The size that was asked for.
    pub shape: Shape,
    /// What that comes to with the node's defaults.
    pub machine: Machine,
    /// When it was requested.
    pub created_at: Timestamp,
    /// When it ended.
    pub finished_at: Option<Timestamp>,
}

/// How far a build has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BuildStatus {
    /// It waits for its recipe.
    Requested,
    /// It waits for its turn.
    Queued,
    /// It is being worked on.
    Building,
    /// Its template can be started.
    Ready,
    /// It has left nothing.
    Failed(Failure),
}

/// Why a build failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Failure {
    /// `base`, a step's number from 1, or `finalize`.
    pub step: String,
    /// What went wrong. After a command, the lines that follow the first are the end of its output.
    pub message: String,
}

impl Build {
    pub(super) fn new(mut names: Vec<Name>, shape: Shape, machine: Machine) -> Self {
        names.sort();
        names.dedup();
        let (status, created_at) = (BuildStatus::Requested, Timestamp::now());
        Self { id: Uuid::new_v4(), names, status, shape, machine, created_at, finished_at: None }
    }

    /// What can be told of a build by what it made.
    #[doc(hidden)]
    pub fn of(version: &Version) -> Self {
        let (id, at) = (version.build, version.tag.created_at);
        let build = Self::new(vec![version.tag.name.clone()], Shape::default(), version.machine);
        Self { id, status: BuildStatus::Ready, created_at: at, finished_at: Some(at), ..build }
    }

    /// The template that it is of.
    pub fn template(&self) -> &str {
        self.names.first().map_or("", Name::template)
    }

    /// Whether it has started, and not ended.
    pub fn is_under_way(&self) -> bool {
        matches!(self.status, BuildStatus::Queued | BuildStatus::Building)
    }

    pub(super) fn ended(self, outcome: Result<(), Failure>) -> Self {
        let status = outcome.map_or_else(BuildStatus::Failed, |()| BuildStatus::Ready);
        Self { status, finished_at: Some(Timestamp::now()), ..self }
    }
}

impl Failure {
    pub(super) fn new(step: &str, message: impl Into<String>) -> Self {
        Self { step: step.to_owned(), message: message.into() }
    }
}

/// Says in which step something failed.
pub(super) trait At<T> {
    fn at(self, step: &str) -> Result<T, Failure>;
}

impl<T, E: Into<Error>> At<T> for Result<T, E> {
    fn at(self, step: &str) -> Result<T, Failure> {
        self.map_err(|error| Failure::new(step, plainly(error.into())))
    }
}

/// What the guest refuses in a build is the recipe's fault, and no failure of its agent.
pub(super) fn plainly(error: Error) -> String {
    match error {
        Error::Guest(envd_client::Error::Refused { message, .. }) => message,
        other => other.with_causes(),
    }
}

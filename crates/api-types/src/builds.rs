//! Building templates: what clients send, and what they are told of a build.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::{LogLevel, Login};

/// `POST /v3/templates`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NewBuild {
    /// The template, as `name` or `name:tag`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The same, from older SDKs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    /// Tags for the build. With none at all, it gets `default`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<Vec<String>>,
    /// Its number of vCPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// Its memory, in MiB.
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
    /// Its disk, in MiB.
    #[serde(rename = "diskSizeMB", skip_serializing_if = "Option::is_none")]
    pub disk_size_mb: Option<u32>,
    /// How much of the disk should be free, in MiB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_free_disk_mb: Option<u32>,
    /// The most vCPUs that its sandboxes will ask for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_cpu_count: Option<u32>,
    /// The most memory that they will ask for, in MiB.
    #[serde(rename = "maxMemoryMB", skip_serializing_if = "Option::is_none")]
    pub max_memory_mb: Option<u32>,
    /// Any other fields.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// A build that has been noted.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct RequestedBuild {
    /// The template's name.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The build's id, a UUID.
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// The template's name.
    pub names: Vec<String>,
    /// The same, for older SDKs.
    pub aliases: Vec<String>,
    /// The tags that the build gets.
    pub tags: Vec<String>,
    /// False, since every client of a server has the one key.
    pub public: bool,
}

/// `GET /templates/{name}/files/{hash}`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct FileUpload {
    /// Whether the server has these files.
    pub present: bool,
    /// Where to `PUT` them as a tar archive, with no key, for an hour.
    pub url: String,
}

/// `POST /v2/templates/{name}/builds/{build}`. It starts from an image, a template or a Dockerfile.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct StartBuild {
    /// An image's reference.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_image: Option<String>,
    /// The login for that image's registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_image_registry: Option<RegistryLogin>,
    /// A template or a snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_template: Option<String>,
    /// What is done to either.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps: Option<Vec<BuildStep>>,
    /// In place of all those.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dockerfile: Option<Dockerfile>,
    /// Logins by registry, for this request alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logins: Option<BTreeMap<String, Login>>,
    /// Whether to do every step, even if it is cached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub force: Option<bool>,
    /// A command to leave running in the template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_cmd: Option<String>,
    /// A command that succeeds once that is ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_cmd: Option<String>,
    /// Any other fields.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// A login, in E2B's form.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct RegistryLogin {
    /// `registry` or `gcp`.
    #[serde(rename = "type")]
    pub kind: String,
    /// For the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub username: Option<String>,
    /// For the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password: Option<String>,
    /// For the second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_account_json: Option<String>,
}

/// One step. Its other fields are for the SDK itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct BuildStep {
    /// `RUN`, `COPY`, `ENV`, `WORKDIR` or `USER`.
    #[serde(rename = "type")]
    pub kind: String,
    /// Its arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub args: Option<Vec<String>>,
    /// For a `COPY`, the key of its upload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files_hash: Option<String>,
    /// Whether to do it and all that follow, even if they are cached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub force: Option<bool>,
}

/// A Dockerfile, and what it is built with.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Dockerfile {
    /// Its text.
    pub text: String,
    /// The key of the upload that it copies from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context_hash: Option<String>,
    /// Values for its `ARG`s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub args: Option<BTreeMap<String, String>>,
    /// The stage to build, if not the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// Any other fields.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// How far a build has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum BuildStatus {
    /// It waits for its steps, or for its turn.
    #[default]
    Waiting,
    /// It is being worked on.
    Building,
    /// Its template can be started.
    Ready,
    /// It has failed, and left nothing.
    Error,
    /// One that a later server has, and this client does not know. No server sends this name.
    #[serde(other)]
    Unknown,
}

/// `GET /templates/{name}/builds/{build}/status`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct BuildProgress {
    /// The template's name.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The build's id.
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// How far it has come.
    pub status: BuildStatus,
    /// Its log, from `logsOffset` on.
    pub log_entries: Vec<BuildLogEntry>,
    /// Empty, as at E2B.
    pub logs: Vec<String>,
    /// Why it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<BuildFailure>,
}

/// One entry of a build's log.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct BuildLogEntry {
    /// When it happened.
    pub timestamp: Timestamp,
    /// How much it matters.
    pub level: LogLevel,
    /// `base`, a step's number from 1, or `finalize`.
    pub step: String,
    /// What happened, or a line of a command's output.
    pub message: String,
}

/// Why a build failed.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct BuildFailure {
    /// `base`, a step's number from 1, or `finalize`.
    pub step: String,
    /// What went wrong, and then the end of the command's output.
    pub message: String,
}

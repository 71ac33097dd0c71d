//! Templates, with their tags and builds.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::BuildStatus;

/// A template.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Template {
    /// Its name.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The same.
    pub names: Vec<String>,
    /// The same, for older SDKs.
    pub aliases: Vec<String>,
    /// False, since every client of a server has the one key.
    pub public: bool,
    /// Whether it is built in.
    pub is_default: bool,
    /// When the oldest of its names was given.
    pub created_at: Timestamp,
    /// When the newest was.
    pub updated_at: Timestamp,
    /// Null, since there are no accounts.
    pub created_by: Option<String>,
    /// When this server was last asked for a sandbox of it.
    pub last_spawned_at: Option<Timestamp>,
    /// How often that was, since the server started.
    pub spawn_count: u64,
    /// How many of its builds are kept.
    pub build_count: usize,
    /// `ready`, unless its first build is under way.
    pub build_status: BuildStatus,
    /// The build with the tag `default`, or else the newest.
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// That build's number of vCPUs.
    pub cpu_count: u32,
    /// Its memory, in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    /// Its disk, in MiB.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u64,
    /// The version of its envd.
    pub envd_version: String,
    /// The build with the tag `default`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_build: Option<TemplateBuild>,
    /// Its tags.
    pub tags: Vec<TemplateTag>,
}

/// One of its builds.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct TemplateBuild {
    /// Its id.
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// How far it has come.
    pub status: BuildStatus,
    /// The tags that point at it.
    pub tags: Vec<String>,
    /// When it was asked for.
    pub created_at: Timestamp,
    /// When it ended, or else the same.
    pub updated_at: Timestamp,
    /// When it ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    /// Its number of vCPUs.
    pub cpu_count: u32,
    /// Its memory, in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    /// Its disk, in MiB.
    #[serde(rename = "diskSizeMB", skip_serializing_if = "Option::is_none")]
    pub disk_size_mb: Option<u64>,
    /// The version of its envd.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_version: Option<String>,
}

/// One of its tags.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct TemplateTag {
    /// The tag.
    pub tag: String,
    /// The build that it points at.
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// When it was given to that.
    pub created_at: Timestamp,
    /// The image's reference, if the build was a pull.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// That image's digest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
}

/// `GET /templates/aliases/{name}`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct TemplateAlias {
    /// The template's name.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// False, since every client of a server has the one key.
    pub public: bool,
}

/// `POST /templates/tags`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct AssignTags {
    /// `name`, `name:tag` or `name:<build id>`.
    pub target: String,
    /// The tags that it gets.
    pub tags: Vec<String>,
    /// Any other fields.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// What a build got.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct AssignedTags {
    /// The build.
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// The tags.
    pub tags: Vec<String>,
}

/// `DELETE /templates/tags`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct RemoveTags {
    /// The template.
    pub name: String,
    /// The tags that it loses.
    pub tags: Vec<String>,
    /// Any other fields.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

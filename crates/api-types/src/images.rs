//! Pulling and pushing images.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

/// A name and a password for a registry.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Login {
    /// The name.
    pub username: String,
    /// The password, or a token.
    pub password: String,
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").field("username", &self.username).finish_non_exhaustive()
    }
}

/// `POST /images/pull`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Pull {
    /// The image's reference.
    pub image: String,
    /// Its manifest's digest, if that and its other blobs were uploaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manifest: Option<String>,
    /// Whether to ask the registry even if it was pulled before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update: Option<bool>,
    /// Its number of vCPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// Its memory, in MiB.
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
    /// Its disk, in MiB.
    #[serde(rename = "diskSizeMB", skip_serializing_if = "Option::is_none")]
    pub disk_size_mb: Option<u32>,
    /// Logins by registry, for this request alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logins: Option<BTreeMap<String, Login>>,
    /// Any other fields.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// Where an image is kept.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Pulled {
    /// Its reference, in full.
    pub image: String,
    /// The template, as `name:tag`.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The build that is making that, unless it was there already.
    #[serde(rename = "buildID", skip_serializing_if = "Option::is_none")]
    pub build_id: Option<String>,
}

/// `POST /images/missing-layers`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct MissingLayers {
    /// The digest of a manifest that was uploaded, as was its configuration.
    pub manifest: String,
    /// Its disk, in MiB.
    #[serde(rename = "diskSizeMB", skip_serializing_if = "Option::is_none")]
    pub disk_size_mb: Option<u32>,
    /// Any other fields.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// `POST /images/push`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Push {
    /// A template or a snapshot.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The reference that its disk gets.
    pub image: String,
    /// Logins by registry, for this request alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logins: Option<BTreeMap<String, Login>>,
    /// Any other fields.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// An image that was published.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Pushed {
    /// Its reference, in full.
    pub image: String,
    /// Its digest.
    pub digest: String,
}

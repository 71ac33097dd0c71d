//! Secrets. No answer ever has a secret's value.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The body of `POST /secrets`.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NewSecret {
    /// Up to 128 letters, digits, `-` and `_`. It is stored in lower case, and cannot start with `sec_`.
    pub name: String,
    /// Up to 16 KiB.
    pub value: String,
    /// Labels, which are not encrypted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<BTreeMap<String, String>>,
    /// Whether its placeholder is one that cannot be guessed. The placeholder with its name then does not work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub randomized_placeholder: Option<bool>,
}

/// The body of `POST /secrets/{secret}`.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct SecretUpdate {
    /// The next value.
    pub value: String,
    /// Labels that replace the secret's own. If this is absent, they stay.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<BTreeMap<String, String>>,
}

/// A secret, without its value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Secret {
    /// Its id.
    #[serde(rename = "secretID")]
    pub id: String,
    /// Its name.
    pub name: String,
    /// 1 at first, and one more after each update.
    pub current_version: u32,
    /// Its labels.
    pub metadata: BTreeMap<String, String>,
    /// When it was created.
    pub created_at: Timestamp,
    /// When it got its present value.
    pub updated_at: Timestamp,
    /// Whether its placeholder is one that cannot be guessed.
    pub randomized_placeholder: bool,
    /// What stands for it in a header of a network rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placeholder: Option<String>,
}

//! The repository's documents. These types are a stored format: fields are only ever added.

use std::collections::BTreeMap;
use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Blob, Manifest, Name};

/// A snapshot whose files are all in the repository.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Committed {
    /// What it is made of.
    pub manifest: Manifest,
    /// Each of its [files](Manifest::file_names), by name.
    #[serde(deserialize_with = "crate::checked::files")]
    pub files: BTreeMap<String, Blob>,
}

/// A name for a snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tag {
    /// The name.
    pub name: Name,
    /// The sandbox that the snapshot was taken of, if any.
    pub sandbox: Option<String>,
    /// What that sandbox was created from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template: Option<Name>,
    /// That sandbox's labels.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    /// When the name was given to this snapshot.
    pub created_at: Timestamp,
    /// The build that made the snapshot, if one did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub built: Option<Built>,
}

impl Tag {
    /// A name that is given now, and says nothing more.
    pub fn new(name: Name) -> Self {
        Self {
            name,
            sandbox: None,
            template: None,
            metadata: BTreeMap::new(),
            created_at: Timestamp::now(),
            built: None,
        }
    }
}

/// What lets a build on a pulled image go as it would on that image in its registry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Basis {
    /// What the keys of the steps on top of it start from.
    pub key: String,
    /// Its `SHELL`.
    pub shell: Option<Vec<String>>,
    /// Whether it has `ONBUILD` instructions.
    pub has_triggers: bool,
}

/// The build behind a template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Built {
    /// Its id.
    pub id: Uuid,
    /// The image's reference, if it was a pull.
    pub image: Option<String>,
    /// That image's digest.
    pub digest: Option<String>,
    /// What a build on that image needs of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub basis: Option<Basis>,
    /// When it was requested.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requested_at: Option<Timestamp>,
    /// The keys of its [steps](Step), which are kept for as long as it is.
    pub steps: Vec<String>,
}

/// A snapshot that a build made on its way, for others to start from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// A digest of all that went into it.
    pub key: String,
    /// The snapshot.
    #[serde(flatten)]
    pub snapshot: Committed,
}

/// A template or a named snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Named {
    /// Its name.
    #[serde(flatten)]
    pub tag: Tag,
    /// The snapshot.
    #[serde(flatten)]
    pub snapshot: Committed,
}

/// A sandbox as it was at one of its pauses, with all that a node needs to take it over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Paused {
    /// Its id.
    pub sandbox: String,
    /// The node that wrote this.
    pub node: String,
    /// Which of its records this is. Each is written once, and the highest counts.
    pub epoch: u64,
    /// Its tokens, policy and metadata, in the node's own form.
    pub record: serde_json::Value,
    /// Its state.
    #[serde(flatten)]
    pub snapshot: Committed,
}

/// What a snapshot's guest read just after a restore.
///
/// The ranges are of bytes of the images and not of their layers, so they hold after a compaction,
/// and are a fair guess for a snapshot's descendants.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkingSet {
    /// Of its memory.
    pub memory: Vec<Range<u64>>,
    /// Of its disk.
    pub disk: Vec<Range<u64>>,
}

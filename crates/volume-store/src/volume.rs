//! A volume's document. These types are a stored format: fields are only ever added.

use jiff::Timestamp;
use sandbox_model::{SandboxId, random};
use serde::{Deserialize, Serialize};
use snapshot_repo::Committed;

use crate::error::{Error, Result};

const MAX_NAME: usize = 128;
const ID_PREFIX: &str = "vol_";

/// A volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Volume {
    /// Its id, which a later volume of the same name does not have.
    pub id: String,
    /// Its name.
    pub name: String,
    /// When it was created.
    pub created_at: Timestamp,
    /// Whether every mount of it is read-only.
    pub read_only: bool,
    /// The sandbox that is its writer. Once that is done, it stays here until the content next changes.
    pub writer: Option<Writer>,
    /// A snapshot whose disk is the volume's filesystem.
    pub content: Committed,
}

/// The sandbox whose copy of a volume replaces the volume's content when it ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Writer {
    /// Its id.
    pub sandbox: SandboxId,
    /// The node that started it.
    pub node: String,
    /// Whether it is known to have ended. A crash may keep that from being noted.
    pub is_done: bool,
}

impl Volume {
    pub(crate) fn new(name: &str, read_only: bool, content: Committed) -> Self {
        Self {
            // The id ends with the name, so that it needs no index.
            id: format!("{ID_PREFIX}{}_{name}", random::id()),
            name: name.to_owned(),
            created_at: Timestamp::now(),
            read_only,
            writer: None,
            content,
        }
    }

    /// The size of its filesystem in bytes.
    pub fn size(&self) -> u64 {
        self.content.manifest.disk_size
    }

    /// The bytes that its layers take in the repository. Other volumes and snapshots may share some of them.
    pub fn stored_size(&self) -> u64 {
        self.content.files.values().map(|blob| blob.size()).sum()
    }

    /// Its writer, unless that is known to have ended.
    pub fn present_writer(&self) -> Option<&Writer> {
        self.writer.as_ref().filter(|writer| !writer.is_done)
    }

    pub(crate) fn has_writer(&self, sandbox: &SandboxId) -> bool {
        self.writer.as_ref().is_some_and(|writer| writer.sandbox == *sandbox)
    }
}

/// Returns the name in a volume's id, or `None` if `text` does not have the form of an id.
pub(crate) fn name_in_id(text: &str) -> Option<&str> {
    let (random_part, name) = text.strip_prefix(ID_PREFIX)?.split_once('_')?;
    sandbox_model::is_id(random_part).then_some(name)
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    if !(1..=MAX_NAME).contains(&name.len()) || !name.bytes().all(is_allowed) {
        return Err(Error::Invalid(format!(
            "a volume's name must be 1 to {MAX_NAME} ASCII letters, digits, `-` and `_`, and {name:.200?} is not"
        )));
    }
    if name_in_id(name).is_some() {
        return Err(Error::Invalid(format!("the name {name:?} has the form of a volume's id")));
    }
    Ok(())
}

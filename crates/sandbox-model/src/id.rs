//! The id of a sandbox.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::random::{self, ID_ALPHABET, ID_LENGTH};

/// A sandbox's id ends with the first few characters of the id of the node that created it. This is how many.
const NODE_HINT_LENGTH: usize = 3;

/// The id of a sandbox, in lower-case letters and digits. It dereferences to `str`, and is cheap to clone.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SandboxId(Arc<str>);

impl SandboxId {
    /// Returns a new id for a sandbox that is created on the node `node_id`. It has 85 random bits.
    pub(crate) fn random(node_id: &str) -> Self {
        let mut id = random::id();
        id.truncate(ID_LENGTH - NODE_HINT_LENGTH);
        id.extend(node_id.chars().take(NODE_HINT_LENGTH));
        Self(id.into())
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Whether `text` has the form of a sandbox's or a node's id.
pub fn is_id(text: &str) -> bool {
    text.len() == ID_LENGTH && text.bytes().all(|byte| ID_ALPHABET.contains(&byte))
}

/// Whether a sandbox may have been created on the node `node_id`, judging by its id. Most sandboxes stay where they
/// were created, so a gateway asks that node first.
pub fn may_be_from_node(sandbox_id: &str, node_id: &str) -> bool {
    node_id.get(..NODE_HINT_LENGTH).is_some_and(|hint| sandbox_id.ends_with(hint))
}

/// Any text converts. An id that no sandbox has is simply not found.
impl From<&str> for SandboxId {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl From<SandboxId> for String {
    fn from(id: SandboxId) -> Self {
        id.as_str().to_owned()
    }
}

impl Deref for SandboxId {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for SandboxId {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.as_str(), f)
    }
}

impl fmt::Debug for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

//! A sandbox as its clients see it. These types are part of a stored format: fields are only ever added.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use sandbox_net::Policy;
use serde::{Deserialize, Serialize};
use snapshot_repo::Name;
use vmm::Machine;

use crate::id::SandboxId;
use crate::incident::Incident;
use crate::lifecycle::Lifecycle;
use crate::options::Ingress;
use crate::volume::{VolumeAccess, VolumeMount, WriteBack};

/// How safe a snapshot is. A snapshot has reached a stage only when all of its layers have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Stage {
    /// The snapshot can be used on this node.
    #[default]
    Captured,
    /// The snapshot survives a power cut.
    Durable,
    /// The snapshot is in the repository, and so survives the loss of this node.
    Committed,
}

/// A sandbox, at one moment.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sandbox {
    /// Its id.
    pub id: SandboxId,
    /// The template or snapshot that it was created from. A fork's child has its parent's.
    pub template: Name,
    /// The sandbox that it was forked from.
    #[serde(default)]
    pub parent: Option<SandboxId>,
    /// How many times it was lost and then restored to an earlier state.
    #[serde(default)]
    pub restores: u32,
    /// A number that changes whenever its processes do not go on from where they were, as after a rollback or a boot.
    #[serde(default)]
    pub timeline: u32,
    /// How the platform has disturbed it, oldest first. Its rollout is sound only if there is none.
    #[serde(default)]
    pub incidents: Vec<Incident>,
    /// The token that its envd demands of callers. It never changes.
    pub access_token: String,
    /// The token that the proxy demands for its other ports, unless those are public.
    pub traffic_token: String,
    /// Who may reach its ports, and how.
    pub ingress: Ingress,
    /// What its outgoing traffic may reach.
    pub egress: Policy,
    /// The volumes that it has mounted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeMount>,
    /// The client's labels for it.
    pub metadata: BTreeMap<String, String>,
    /// When it was created.
    pub created_at: Timestamp,
    /// Whether it runs, and until when.
    pub lifecycle: Lifecycle,
    /// Whether it is paused, and its envd did not answer just before the pause.
    #[serde(default)]
    pub unresponsive_at_pause: bool,
    /// How safe its last pause or capture is. If it has had neither, this describes the snapshot that it started from.
    #[serde(skip)]
    pub stage: Stage,
    /// Its vCPUs and memory.
    pub machine: Machine,
    /// Its disk's size in bytes.
    pub disk_size: u64,
    /// The version of its envd.
    pub envd_version: String,
}

impl Sandbox {
    /// Whether it is the writer of any volume.
    pub fn writes_a_volume(&self) -> bool {
        self.volumes.iter().any(|mount| mount.access == VolumeAccess::Writer)
    }

    /// Whether a volume is to get writes of this sandbox that it may not have.
    pub fn has_unsaved_writes(&self) -> bool {
        let mut written = self.volumes.iter().filter(|mount| mount.access == VolumeAccess::Writer);
        written.any(|mount| {
            matches!(mount.write_back, None | Some(WriteBack::Lost | WriteBack::Interrupted))
        })
    }

    /// Notes `outcome` for each volume that it is the writer of, and for which none is noted yet.
    pub fn note_write_back(&mut self, outcome: WriteBack) {
        for mount in self.volumes.iter_mut().filter(|it| it.access == VolumeAccess::Writer) {
            mount.write_back.get_or_insert(outcome);
        }
    }

    pub(crate) fn drop_tokens(&mut self) {
        self.access_token.clear();
        self.traffic_token.clear();
    }
}

/// Leaves out the tokens.
impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut sandbox = f.debug_struct("Sandbox");
        sandbox.field("id", &self.id).field("template", &self.template);
        sandbox.field("lifecycle", &self.lifecycle).finish_non_exhaustive()
    }
}

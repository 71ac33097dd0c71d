//! What a node stores about a living sandbox. These types are a stored format: fields are only ever added.

use std::collections::BTreeMap;
use std::time::Duration;

use envd_proto::control::Init;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use snapshot_repo::{Guest, Manifest, Name, SnapshotId};
use vmm::EngineInfo;

use crate::id::SandboxId;
use crate::incident::{Incident, IncidentKind};
use crate::lifecycle::{Lifecycle, State};
use crate::log::LogEntry;
use crate::options::NewSandbox;
use crate::random;
use crate::sandbox::{Sandbox, Stage};
use crate::scope::Scope;
use crate::volume::VolumeMount;

/// A sandbox that traffic resumes runs for at least this long.
const SHORTEST_AUTO_RESUME: Duration = Duration::from_secs(300);
/// How many of its ancestors a sandbox or a snapshot remembers.
const MAX_LINEAGE: usize = 64;

/// All that a node needs to find a sandbox again after a restart.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    /// The part that clients see.
    #[serde(flatten)]
    pub sandbox: Sandbox,
    /// The environment variables of its commands. They may be secret.
    pub env_vars: BTreeMap<String, String>,
    /// Its latest capture, or else the snapshot that it started from. A paused sandbox is exactly its head.
    pub head: SnapshotId,
    /// The state to which it goes back if it is lost and then restored.
    #[serde(default, rename = "durable")]
    pub restore_point: Option<RestorePoint>,
    /// The named snapshots and the forks in its past, oldest first.
    #[serde(default)]
    pub lineage: Vec<SnapshotId>,
    /// The last named snapshot that it was started from, saved as or rolled back to. If this node is lost,
    /// another node can find that snapshot by its name.
    #[serde(default, rename = "anchor")]
    pub named_restore_point: Option<(Name, RestorePoint)>,
    /// Whether the sandbox has been offered to or taken over by another node, and has not run since. It is then
    /// committed to the repository even if it is only paused for being idle.
    #[serde(default)]
    pub is_offered: bool,
    /// The version of this record. It grows with each pause, each change while paused, and each time that a node renews
    /// its claim to own the sandbox in a cluster.
    #[serde(default)]
    pub epoch: u64,
    /// Whether it was rolled back or moved while paused, and has not run since. The numbers of its guest's events then
    /// no longer continue those in its log.
    #[serde(default)]
    pub rolled_back: bool,
    /// The start of the last pause that the sandbox was resumed from, not counting auto-pauses. If the sandbox is lost,
    /// its retention counts from then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_pause: Option<Timestamp>,
    /// Whether the sandbox's `incidents` are complete. Release 0.1.0 kept incidents only in the log.
    #[serde(default)]
    pub incidents_are_complete: bool,
    /// While it is paused: how much output the client of each stream that the pause broke had got, by the process's
    /// pid. Its next resume [tells envd](Init::delivered_output).
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub delivered_output: BTreeMap<u32, u64>,
    /// Where its VM is, if it runs.
    pub placement: Option<Placement>,
}

/// A state of a sandbox that survives a power cut.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RestorePoint {
    /// The snapshot that holds the state.
    pub snapshot: SnapshotId,
    /// When the sandbox, or the ancestor that it was forked from, had that state.
    #[serde(rename = "since")]
    pub as_of: Timestamp,
}

impl RestorePoint {
    /// For a snapshot that is the sandbox's state at this moment.
    pub fn now(snapshot: SnapshotId) -> Self {
        Self { snapshot, as_of: Timestamp::now() }
    }

    /// For a snapshot that was the sandbox's state when it was captured.
    pub fn at_capture(snapshot: &Manifest) -> Self {
        Self { snapshot: snapshot.id, as_of: snapshot.created_at }
    }
}

/// Where a VM runs. The next server needs this to adopt the VM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Placement {
    /// The id of the VM's slot, which names the VM's folder in the node's home.
    pub slot: String,
    /// The snapshot that the VM started from. The VM has that snapshot's memory file mapped.
    pub origin: SnapshotId,
    /// The engine that started the VM. An upgrade of the node does not change it.
    pub engine: EngineInfo,
    /// How many drives for volumes the VM has.
    #[serde(default)]
    pub volume_drives: usize,
}

impl Record {
    /// The record of a new sandbox on the node `node_id`, which is yet to be given its volumes, and to be started from
    /// `snapshot`.
    pub fn new(node_id: &str, template: Name, snapshot: &Manifest, request: NewSandbox) -> Self {
        let now = Timestamp::now();
        let lifecycle = Lifecycle {
            state: State::Paused,
            deadline: now,
            on_timeout: request.on_timeout,
            auto_resume: request.auto_resume.then(|| request.timeout.max(SHORTEST_AUTO_RESUME)),
            retention: request.retention,
            timeout_scope: request.timeout_scope,
            saved: Scope::Full,
            end_of_life: None,
            auto_paused: None,
            idle_timeout: request.idle_timeout,
        };
        let sandbox = Sandbox {
            id: SandboxId::random(node_id),
            template: template.clone(),
            parent: None,
            restores: 0,
            timeline: 0,
            incidents: incidents_in(&snapshot.guest),
            access_token: random::secret(),
            traffic_token: random::secret(),
            ingress: request.ingress,
            egress: request.egress,
            volumes: Vec::new(),
            metadata: request.metadata,
            created_at: now,
            lifecycle,
            unresponsive_at_pause: false,
            stage: Stage::default(),
            machine: snapshot.machine,
            disk_size: snapshot.disk_size,
            envd_version: snapshot.guest.envd_version.clone(),
        };
        let mut env_vars = snapshot.guest.env_vars.clone();
        env_vars.extend(request.env_vars);
        let restore_point = RestorePoint::now(snapshot.id);
        Self {
            sandbox,
            env_vars,
            head: snapshot.id,
            restore_point: Some(restore_point),
            named_restore_point: Some((template, restore_point)),
            is_offered: false,
            lineage: extend_lineage(&snapshot.lineage, snapshot.id),
            epoch: 0,
            rolled_back: false,
            last_pause: None,
            incidents_are_complete: true,
            delivered_output: BTreeMap::new(),
            placement: None,
        }
    }

    /// The record of a fork's child on the node `node_id`: the same as this one, with a new id, new tokens and
    /// its own copies of the volumes.
    pub fn child(&self, node_id: &str) -> Self {
        let sandbox = Sandbox {
            id: SandboxId::random(node_id),
            incidents: Vec::from_iter(self.io_error().cloned()),
            access_token: random::secret(),
            traffic_token: random::secret(),
            created_at: Timestamp::now(),
            parent: Some(self.sandbox.id.clone()),
            restores: 0,
            volumes: self.sandbox.volumes.iter().map(VolumeMount::for_child).collect(),
            lifecycle: Lifecycle { end_of_life: None, ..self.sandbox.lifecycle },
            ..self.sandbox.clone()
        };
        Self { sandbox, epoch: 0, last_pause: None, placement: None, ..self.clone() }
    }

    /// The sandbox's id.
    pub fn id(&self) -> &SandboxId {
        &self.sandbox.id
    }

    /// Notes that the sandbox runs in a VM that has just started from `origin`. `head` is `origin`, or a snapshot that adds
    /// the volumes which the VM was then given.
    pub fn place(&mut self, placement: Placement, origin: &Manifest, head: SnapshotId) {
        self.placement = Some(placement);
        if !origin.has_memory() {
            self.begin_timeline();
        }
        self.rolled_back = false;
        self.is_offered = false;
        self.delivered_output.clear();
        self.replace_head(origin);
        self.head = head;
    }

    /// Notes that the sandbox's processes will not go on from where they were.
    pub fn begin_timeline(&mut self) {
        self.sandbox.timeline = self.sandbox.timeline.wrapping_add(1);
        self.delivered_output.clear();
    }

    /// Makes the snapshot `head` the sandbox's state, and copies that snapshot's machine, disk size and envd version.
    pub fn replace_head(&mut self, head: &Manifest) {
        self.head = head.id;
        self.sandbox.machine = head.machine;
        self.sandbox.disk_size = head.disk_size;
        self.sandbox.envd_version.clone_from(&head.guest.envd_version);
        self.sandbox.unresponsive_at_pause = false;
    }

    /// Describes the guest for the manifest of the capture that follows `head`.
    pub fn guest_after(&self, head: &Manifest) -> Guest {
        let mut guest = head.guest_to_inherit();
        guest.env_vars.clone_from(&self.env_vars);
        guest.io_error = self.io_error().map(|incident| incident.message.clone());
        guest
    }

    /// For a rollback to `target`, which starts a new rollout. Only what may have damaged that state counts.
    pub fn reset_incidents(&mut self, target: &Manifest) {
        self.sandbox.incidents = incidents_in(&target.guest);
    }

    /// Completes a record that is not marked as [complete](Self::incidents_are_complete).
    pub fn take_incidents_from(&mut self, log: &[LogEntry]) {
        if !self.incidents_are_complete {
            for incident in log.iter().filter_map(Incident::of_entry) {
                incident.add_to(&mut self.sandbox.incidents);
            }
            self.incidents_are_complete = true;
        }
    }

    fn io_error(&self) -> Option<&Incident> {
        self.sandbox.incidents.iter().find(|incident| incident.is(IncidentKind::IoError))
    }

    /// The message that tells envd which sandbox it is in. Each call has fresh entropy.
    pub fn identity(&self, guest: &Guest) -> Init {
        let sandbox = &self.sandbox;
        let mut init = Init::new(
            sandbox.id.to_string(),
            sandbox.template.template().to_owned(),
            sandbox.access_token.clone(),
            random::bytes::<64>().into(),
        );
        init.env_vars.clone_from(&self.env_vars);
        init.default_user.clone_from(&guest.user);
        init.default_workdir.clone_from(&guest.workdir);
        init.delivered_output.clone_from(&self.delivered_output);
        init
    }

    /// Whether the sandbox is in a state that gets committed to the repository. A paused sandbox is, unless
    /// it is only paused for being idle and is not moving. An idle one would otherwise be uploaded between
    /// any two of its commands.
    pub fn is_publishable(&self) -> bool {
        self.placement.is_none() && (self.is_offered || !self.sandbox.lifecycle.is_idle())
    }

    /// Whether the sandbox started from a fork's snapshot, `origin`, that is newer than its restore point.
    pub fn started_from_newer_fork(&self, origin: &Manifest) -> bool {
        let is_older =
            |point: RestorePoint| point.snapshot != origin.id && point.as_of < origin.created_at;
        self.sandbox.parent.is_some()
            && origin.has_memory()
            && self.restore_point.is_some_and(is_older)
    }
}

/// The incidents that a sandbox inherits from a snapshot of `guest`.
fn incidents_in(guest: &Guest) -> Vec<Incident> {
    Vec::from_iter(
        guest.io_error.iter().map(|message| Incident::now(IncidentKind::IoError, message)),
    )
}

/// Returns `lineage` with `latest` at its end. If that is too long, the oldest entry but the root is dropped.
pub fn extend_lineage(lineage: &[SnapshotId], latest: SnapshotId) -> Vec<SnapshotId> {
    let mut lineage = lineage.to_vec();
    if lineage.last() != Some(&latest) {
        lineage.push(latest);
    }
    if lineage.len() > MAX_LINEAGE {
        lineage.remove(1);
    }
    lineage
}

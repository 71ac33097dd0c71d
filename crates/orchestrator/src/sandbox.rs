//! What is known of a sandbox. [`Record`] is a stored format: its fields are only ever added to.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use sandbox_net::Policy;
use serde::{Deserialize, Serialize};
use snapshot_repo::{Guest, Manifest, Name, SnapshotId};
use vmm::{EngineInfo, Machine};

use crate::instance::Instance;
use crate::lifecycle::{Lifecycle, Scope, State};
use crate::options::NewSandbox;
use crate::store::Stage;
use crate::{lineage, random};

/// The rules for traffic to a sandbox's ports, other than envd's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ingress {
    /// Whether a proxy should let in requests without the [traffic token](Sandbox::traffic_token),
    /// as it does by default.
    pub public: bool,
    /// Whether servers on the guest's loopback can be reached, as they can by default.
    pub loopback: bool,
    /// What a proxy should send as `Host`, with `${PORT}` standing for the port.
    pub host_mask: Option<String>,
    /// The ports to which a proxy should speak TLS.
    #[serde(default)]
    pub https_ports: Vec<u16>,
}

impl Default for Ingress {
    fn default() -> Self {
        Self { public: true, loopback: true, host_mask: None, https_ports: Vec::new() }
    }
}

/// A sandbox, at one moment.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sandbox {
    /// Its id, in lower-case letters and digits.
    pub id: String,
    /// What it, or the first of its ancestors, was created from.
    pub template: Name,
    /// The sandbox of which it is a fork.
    #[serde(default)]
    pub parent: Option<String>,
    /// How often it was lost, and [restored](crate::Orchestrator::restore) to an earlier state.
    #[serde(default)]
    pub restores: u32,
    /// What its envd demands of callers. It lasts for the sandbox's life.
    pub access_token: String,
    /// What a proxy demands for its other ports, unless they are public.
    pub traffic_token: String,
    /// Who reaches its ports, and how.
    pub ingress: Ingress,
    /// What it may reach.
    pub egress: Policy,
    /// Its labels.
    pub metadata: BTreeMap<String, String>,
    /// When it was created.
    pub created_at: Timestamp,
    /// Whether it runs, and until when.
    pub lifecycle: Lifecycle,
    /// Whether it is paused, and its agent did not answer just before that.
    #[serde(default)]
    pub unresponsive_at_pause: bool,
    /// How far its last pause or capture has come, or else what it started from.
    #[serde(skip)]
    pub stage: Stage,
    /// Its size.
    pub machine: Machine,
    /// Its disk's size in bytes.
    pub disk_size: u64,
    /// The version of its envd.
    pub envd_version: String,
}

impl Sandbox {
    pub(crate) fn drop_tokens(&mut self) {
        self.access_token.clear();
        self.traffic_token.clear();
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut sandbox = f.debug_struct("Sandbox");
        sandbox.field("id", &self.id).field("template", &self.template);
        sandbox.field("lifecycle", &self.lifecycle).finish_non_exhaustive()
    }
}

/// All that is needed to find a sandbox again.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    #[serde(flatten)]
    pub(crate) sandbox: Sandbox,
    pub(crate) env_vars: BTreeMap<String, String>,
    /// Its latest capture, or else what it started from. A paused sandbox is exactly this.
    pub(crate) head: SnapshotId,
    /// What it goes back to, if it is lost and then restored.
    #[serde(default)]
    pub(crate) durable: Option<Durable>,
    /// The named snapshots and forks in its past, oldest first.
    #[serde(default)]
    pub(crate) lineage: Vec<SnapshotId>,
    /// The last named snapshot that it was started from, saved as or rolled back to. Another node can
    /// find that one, if this is lost.
    #[serde(default)]
    pub(crate) anchor: Option<(Name, Durable)>,
    /// Whether another node could take it as it is, though it may only be idle.
    #[serde(default)]
    pub(crate) is_offered: bool,
    /// Grows with each pause, with each change while it is paused, and with each renewal of its claim.
    #[serde(default)]
    pub(crate) epoch: u64,
    /// Whether it was rolled back or moved while paused, so that its guest's events do not follow on its log.
    #[serde(default)]
    pub(crate) rolled_back: bool,
    /// When the last pause that it was resumed from began. If it is lost, its retention counts from then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) last_pause: Option<Timestamp>,
    /// Where it runs, if it does.
    pub(crate) placement: Option<Placement>,
}

/// The latest state of a sandbox that survives a power cut.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Durable {
    pub(crate) snapshot: SnapshotId,
    /// When the sandbox, or the ancestor that it was forked from, had that state.
    pub(crate) since: Timestamp,
}

impl Durable {
    pub(crate) fn now(snapshot: SnapshotId) -> Self {
        Self { snapshot, since: Timestamp::now() }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub(crate) slot: String,
    /// The snapshot whose memory file the VM has mapped.
    pub(crate) origin: SnapshotId,
    /// What started the VM, which an upgrade of the node does not change.
    pub(crate) engine: EngineInfo,
}

impl Record {
    /// A sandbox that is yet to be started from `snapshot`.
    pub(crate) fn new(template: Name, snapshot: &Manifest, request: NewSandbox) -> Self {
        const SHORTEST_WAKE: Duration = Duration::from_secs(300);
        let now = Timestamp::now();
        let lifecycle = Lifecycle {
            state: State::Paused,
            deadline: now,
            on_timeout: request.on_timeout,
            auto_resume: request.auto_resume.then(|| request.timeout.max(SHORTEST_WAKE)),
            retention: request.retention,
            timeout_scope: request.timeout_scope,
            saved: Scope::Full,
            end_of_life: None,
            resting: None,
            idle_timeout: request.idle_timeout,
        };
        let sandbox = Sandbox {
            id: random::id(),
            template: template.clone(),
            parent: None,
            restores: 0,
            access_token: random::secret(),
            traffic_token: random::secret(),
            ingress: request.ingress,
            egress: request.egress,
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
        let lineage = lineage::extended(&snapshot.lineage, snapshot.id);
        let durable = Durable::now(snapshot.id);
        Self {
            sandbox,
            env_vars,
            head: snapshot.id,
            durable: Some(durable),
            anchor: Some((template, durable)),
            is_offered: false,
            lineage,
            epoch: 0,
            rolled_back: false,
            last_pause: None,
            placement: None,
        }
    }

    /// Notes that the sandbox runs in `instance`, which has just started.
    pub(crate) fn place(&mut self, instance: &Instance) {
        self.placement = Some(instance.placement());
        (self.rolled_back, self.is_offered) = (false, false);
        self.stand_on(&instance.origin);
    }

    /// What runs in a capture of the sandbox, whose last one was `head`.
    pub(crate) fn guest_on(&self, head: &Manifest) -> Guest {
        let mut guest = head.guest_to_inherit();
        guest.env_vars.clone_from(&self.env_vars);
        guest
    }

    /// Whether the repository has it as it is, or soon may.
    pub(crate) fn is_publishable(&self) -> bool {
        self.placement.is_none() && (self.is_offered || !self.sandbox.lifecycle.is_idle())
    }

    pub(crate) fn stand_on(&mut self, head: &Manifest) {
        self.head = head.id;
        (self.sandbox.machine, self.sandbox.disk_size) = (head.machine, head.disk_size);
        self.sandbox.envd_version.clone_from(&head.guest.envd_version);
        self.sandbox.unresponsive_at_pause = false;
    }

    /// A sandbox that is yet to be started from this one's head: the same in all but identity.
    pub(crate) fn child(&self, node: &str) -> Self {
        let sandbox = Sandbox {
            id: random::sandbox_id(node),
            access_token: random::secret(),
            traffic_token: random::secret(),
            created_at: Timestamp::now(),
            parent: Some(self.sandbox.id.clone()),
            restores: 0,
            lifecycle: Lifecycle { end_of_life: None, ..self.sandbox.lifecycle },
            ..self.sandbox.clone()
        };
        Self { sandbox, epoch: 0, last_pause: None, placement: None, ..self.clone() }
    }
}

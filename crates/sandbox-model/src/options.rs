//! What a caller can say about a create, a pause and a resume.

use std::collections::BTreeMap;
use std::time::Duration;

use sandbox_net::Policy;
use serde::{Deserialize, Serialize};
use vmm::Machine;

use crate::error::Invalid;
use crate::limits;
use crate::scope::{OnTimeout, Scope};
use crate::volume::{NewMount, check_mount_paths};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// A request for a sandbox.
#[derive(Clone)]
#[non_exhaustive]
pub struct NewSandbox {
    /// The template or snapshot to start from, as `name` or `name:tag`, or a pulled image's reference.
    pub template: String,
    /// Its size. A size other than the template's needs a boot, which loses the template's processes.
    pub size: Size,
    /// Whether to boot the template's disk, even if its memory could be restored.
    pub reboot: bool,
    /// How long it runs: five minutes by default.
    pub timeout: Duration,
    /// What happens at the timeout: a pause by default.
    pub on_timeout: OnTimeout,
    /// What a pause at the timeout saves: everything by default.
    pub timeout_scope: Scope,
    /// Whether traffic resumes it from a pause. It then runs for `timeout`, but at least five minutes.
    pub auto_resume: bool,
    /// For how long it is kept once paused. By default it is kept for ever.
    pub retention: Option<Duration>,
    /// How long it may be idle before it is paused until its next request. By default it is never paused for that.
    pub idle_timeout: Option<Duration>,
    /// Who may reach its ports, and how.
    pub ingress: Ingress,
    /// What its outgoing traffic may reach.
    pub egress: Policy,
    /// The volumes to mount, besides those that the snapshot has.
    pub volumes: Vec<NewMount>,
    /// Labels, for finding it again.
    pub metadata: BTreeMap<String, String>,
    /// Variables for its commands, on top of the template's.
    pub env_vars: BTreeMap<String, String>,
}

impl NewSandbox {
    /// A request with every default.
    pub fn new(template: impl Into<String>) -> Self {
        Self {
            template: template.into(),
            size: Size::default(),
            reboot: false,
            timeout: DEFAULT_TIMEOUT,
            on_timeout: OnTimeout::Pause,
            timeout_scope: Scope::Full,
            auto_resume: false,
            retention: None,
            idle_timeout: None,
            ingress: Ingress::default(),
            egress: Policy::default(),
            volumes: Vec::new(),
            metadata: BTreeMap::new(),
            env_vars: BTreeMap::new(),
        }
    }

    /// Refuses a request that contradicts itself or exceeds a limit.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), Invalid> {
        let needs = |what| Err(Invalid(format!("auto-resume needs {what}")));
        if self.auto_resume && self.on_timeout == OnTimeout::Kill {
            return needs("a pause at timeout, or a stray request would end the sandbox");
        }
        if self.auto_resume && self.timeout_scope == Scope::Filesystem {
            return needs("a pause that keeps memory, or a stray request would reboot the sandbox");
        }
        if self.on_timeout == OnTimeout::Kill && self.timeout_scope == Scope::Filesystem {
            return Err(Invalid(
                "a filesystem-only pause at timeout needs a pause at timeout, not a kill".into(),
            ));
        }
        if self.idle_timeout.is_some_and(|time| time < Duration::from_secs(1)) {
            return Err(Invalid("an idle timeout must be at least a second".into()));
        }
        self.egress.check().map_err(|error| Invalid(error.to_string()))?;
        check_mount_paths(self.volumes.iter().map(|mount| mount.path.as_str()))?;
        limits::check_metadata(&self.metadata)
    }
}

/// The rules for traffic to a sandbox's ports, other than envd's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ingress {
    /// Whether the proxy lets in requests without the sandbox's traffic token. By default it does.
    pub public: bool,
    /// Whether servers on the guest's loopback address can be reached. By default they can.
    pub loopback: bool,
    /// What the proxy sends as `Host`, with `${PORT}` standing for the port.
    pub host_mask: Option<String>,
    /// The ports to which the proxy speaks TLS.
    #[serde(default)]
    pub https_ports: Vec<u16>,
}

impl Default for Ingress {
    fn default() -> Self {
        Self { public: true, loopback: true, host_mask: None, https_ports: Vec::new() }
    }
}

/// A change of a machine's size. A part that is `None` stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Size {
    /// The number of vCPUs.
    pub cpus: Option<u32>,
    /// Memory, in MiB.
    pub memory_mib: Option<u32>,
}

impl Size {
    /// Returns `current` with this change. Fails if a part that changes is below the minimum, or
    /// above that of `largest`.
    #[doc(hidden)]
    pub fn applied_to(self, current: Machine, largest: Machine) -> Result<Machine, Invalid> {
        let cpus = self.cpus.unwrap_or(current.cpus);
        let memory_mib = self.memory_mib.unwrap_or(current.memory_mib);
        let wanted = Machine::new(cpus, memory_mib);
        limits::check_size(wanted, current, largest)?;
        Ok(wanted)
    }
}

/// How to pause a sandbox.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Pause {
    /// What to save: everything by default.
    pub scope: Scope,
    /// Whether to refuse a guest whose agent does not answer, rather than save it as it is. A pause that saves only the
    /// disk always refuses such a guest.
    pub require_healthy: bool,
}

/// How to run a paused sandbox.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Resume {
    /// How long it runs: five minutes by default.
    pub timeout: Duration,
    /// What happens at the timeout. By default that stays as it was.
    pub on_timeout: Option<OnTimeout>,
    /// Whether to boot it from its disk, and give up its memory.
    pub reboot: bool,
    /// For the restore of a lost sandbox: whether to go back to the last state that has memory, rather
    /// than boot the disk that the guest's reboot or panic left.
    pub with_memory: bool,
    /// Its size, which only a boot can change.
    pub size: Size,
}

impl Default for Resume {
    fn default() -> Self {
        Self {
            timeout: DEFAULT_TIMEOUT,
            on_timeout: None,
            reboot: false,
            with_memory: false,
            size: Size::default(),
        }
    }
}

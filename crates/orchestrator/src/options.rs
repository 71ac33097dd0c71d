//! What a caller can say about a create, a pause and a resume.

use std::collections::BTreeMap;
use std::time::Duration;

use sandbox_net::Policy;
use vmm::Machine;

use crate::error::{Error, Result};
use crate::lifecycle::{OnTimeout, Scope};
use crate::limits;
use crate::sandbox::Ingress;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// A request for a sandbox.
#[derive(Clone)]
#[non_exhaustive]
pub struct NewSandbox {
    /// The template or snapshot to start from, as `name` or `name:tag`, or a pulled image's reference.
    pub template: String,
    /// Its size. One that is not the template's costs a boot, and so the template's processes.
    pub size: Size,
    /// Whether to boot the template's disk, even if its memory could be restored.
    pub reboot: bool,
    /// How long it runs: five minutes by default.
    pub timeout: Duration,
    /// What happens then: a pause by default.
    pub on_timeout: OnTimeout,
    /// What that pause saves: everything by default.
    pub timeout_scope: Scope,
    /// Whether traffic wakes it from a pause, for `timeout` but at least five minutes.
    pub auto_resume: bool,
    /// For how long it is kept once paused. By default it is kept for ever.
    pub retention: Option<Duration>,
    /// After how long with nothing to do it is paused until its next request. By default it never is.
    pub idle_timeout: Option<Duration>,
    /// Who reaches its ports, and how.
    pub ingress: Ingress,
    /// What it may reach.
    pub egress: Policy,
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
            metadata: BTreeMap::new(),
            env_vars: BTreeMap::new(),
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let needs = |what| Err(Error::Invalid(format!("auto-resume needs {what}")));
        if self.auto_resume && self.on_timeout == OnTimeout::Kill {
            return needs("a pause at timeout, or a stray request would end the sandbox");
        }
        if self.auto_resume && self.timeout_scope == Scope::Filesystem {
            return needs("a pause that keeps memory, or a stray request would reboot the sandbox");
        }
        if self.on_timeout == OnTimeout::Kill && self.timeout_scope == Scope::Filesystem {
            return Err(Error::Invalid(
                "a filesystem-only pause at timeout needs a pause at timeout, not a kill".into(),
            ));
        }
        if self.idle_timeout.is_some_and(|time| time < Duration::from_secs(1)) {
            return Err(Error::Invalid("an idle timeout must be at least a second".into()));
        }
        self.egress.check().map_err(|error| Error::Invalid(error.to_string()))?;
        limits::check_metadata(&self.metadata)
    }
}

/// A change of a machine's size. What is left out stays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Size {
    /// The number of vCPUs.
    pub cpus: Option<u32>,
    /// Memory, in MiB.
    pub memory_mib: Option<u32>,
}

impl Size {
    pub(crate) fn applied_to(self, had: Machine, largest: Machine) -> Result<Machine> {
        let wanted =
            Machine::new(self.cpus.unwrap_or(had.cpus), self.memory_mib.unwrap_or(had.memory_mib));
        limits::check_size(wanted, had, largest).map(|()| wanted)
    }
}

/// How to pause a sandbox.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Pause {
    /// What to save: everything by default.
    pub scope: Scope,
    /// Whether to refuse a guest whose agent does not answer, rather than save it as it is.
    pub require_healthy: bool,
}

/// How to run a paused sandbox.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Resume {
    /// How long it runs: five minutes by default.
    pub timeout: Duration,
    /// What happens then. By default that stays as it was.
    pub on_timeout: Option<OnTimeout>,
    /// Whether to boot it from its disk, and give up its memory.
    pub reboot: bool,
    /// Whether a [restore](crate::Orchestrator::restore) goes back to the last state that has memory,
    /// rather than boot the disk that its guest's reboot or panic left.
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

//! A limit on each command's processes and threads, in place of the kernel's shared ones.
//!
//! A fork bomb uses up a shared limit, and then not even the command to kill it can start. So those
//! are lifted, and each command gets a cgroup with a limit of its own, which binds root too.
//!
//! envd stays in the root cgroup and touches nothing outside [`PARENT`]. A container runtime can
//! therefore make its own tree beside that, with any controller.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rustix::process::{Resource, Rlimit, setrlimit};

use super::machine_memory;
use crate::runtime::lock;

const PARENT: &str = "/sys/fs/cgroup/commands";

/// A bomb of shells then meets its limit with room to spare in memory.
const MEMORY_PER_TASK: u64 = 512 << 10;

/// The most pids that Linux can have. Memory runs out long before.
const ALL_PIDS: &str = "4194304";

pub(crate) struct Groups {
    limit: String,
    count: AtomicU64,
    /// Groups whose commands have ended, though what those left in the background may not have.
    ended: Mutex<Vec<PathBuf>>,
}

impl Groups {
    pub(crate) fn set_up() -> io::Result<Arc<Self>> {
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+pids")?;
        fs::create_dir(PARENT)?;
        fs::write(Path::new(PARENT).join("cgroup.subtree_control"), "+pids")?;
        fs::write("/proc/sys/kernel/pid_max", ALL_PIDS)?;
        fs::write("/proc/sys/kernel/threads-max", ALL_PIDS)?;
        setrlimit(Resource::Nproc, Rlimit { current: None, maximum: None })?;
        // The CPUs are shared among sessions, and so among commands, however many tasks each has.
        fs::write("/proc/sys/kernel/sched_autogroup_enabled", "1")?;
        Ok(Arc::new(Self {
            limit: (machine_memory() / MEMORY_PER_TASK).to_string(),
            count: AtomicU64::new(1),
            ended: Mutex::default(),
        }))
    }

    /// Whether no process is left of any command.
    pub(crate) fn is_idle(&self) -> io::Result<bool> {
        let events = fs::read_to_string(Path::new(PARENT).join("cgroup.events"))?;
        Ok(events.lines().any(|line| line == "populated 0"))
    }

    pub(crate) fn kill_all(&self) -> io::Result<()> {
        fs::write(Path::new(PARENT).join("cgroup.kill"), "1")
    }

    /// Makes a group, and removes those that have emptied, so that this takes no timer. It blocks.
    pub(crate) fn add(self: &Arc<Self>) -> io::Result<Group> {
        let mut ended = std::mem::take(&mut *lock(&self.ended));
        ended.retain(|path| {
            fs::remove_dir(path).is_err_and(|error| error.kind() != io::ErrorKind::NotFound)
        });
        lock(&self.ended).append(&mut ended);

        let path = Path::new(PARENT).join(self.count.fetch_add(1, Ordering::Relaxed).to_string());
        fs::create_dir(&path)?;
        let group = Group { groups: self.clone(), path };
        fs::write(group.path.join("pids.max"), &self.limit)?;
        Ok(group)
    }
}

/// The cgroup of one command. Dropping it says that the command has ended.
pub(crate) struct Group {
    groups: Arc<Groups>,
    path: PathBuf,
}

impl Group {
    /// Opens the file to which a process writes `0` to join.
    pub(crate) fn door(&self) -> io::Result<File> {
        File::options().write(true).open(self.path.join("cgroup.procs"))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        lock(&self.groups.ended).push(std::mem::take(&mut self.path));
    }
}

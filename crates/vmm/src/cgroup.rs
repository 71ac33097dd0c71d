//! A cgroup for each VM, which bounds its CPU time, its memory and its threads.
//!
//! A guest is already bounded by its vCPU count and memory size. These limits are there to restrain a VMM
//! that is faulty or compromised. A cgroup's path is recorded in the VM's folder before the cgroup is
//! created, so whatever a crash leaves behind can be found from there.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{Context, Error, Machine};

const MOUNT: &str = "/sys/fs/cgroup";
const DEFAULT_PARENT: &str = "/aenv";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
/// The file in a VM's folder that lists the folders of its cgroup, one per line.
const RECORD: &str = "cgroups";

const PERIOD_MICROS: u64 = 100_000;
const MAX_THREADS: u32 = 256;
/// The memory that a VMM needs for itself, apart from the guest's.
const VMM_MEMORY: u64 = 256 << 20;

/// The parent cgroup under which each VM on this host gets its own.
#[derive(Clone, Debug)]
pub struct Cgroups(Folders);

/// The cgroup of one VM.
#[derive(Clone, Debug)]
pub struct Cgroup(Folders);

#[derive(Clone, Debug)]
enum Folders {
    V2(PathBuf),
    /// One for each of [`CONTROLLERS`].
    V1([PathBuf; 3]),
}

impl Folders {
    fn all(&self) -> &[PathBuf] {
        match self {
            Self::V2(dir) => std::slice::from_ref(dir),
            Self::V1(dirs) => dirs,
        }
    }
}

impl Cgroups {
    /// Prepares the cgroup `parent`, given as a path like those in `/proc/self/cgroup`.
    ///
    /// Under v1, the default is `aenv` inside this process's own cgroup. Under v2 it is `/aenv`, because
    /// there a cgroup that has processes cannot have children with limits. All VMs share the parent's CPU
    /// weight, so the server gets its share of the CPUs however many VMs are busy.
    pub fn open(parent: Option<&Path>) -> Result<Self, Error> {
        let found = Self::find(parent)?;
        found.prepare().map(|()| found)
    }

    fn prepare(&self) -> Result<(), Error> {
        for dir in self.0.all() {
            fs::create_dir_all(dir).cannot(format!("create the cgroup {}", dir.display()))?;
        }
        if let Folders::V2(dir) = &self.0 {
            let above: Vec<_> = dir.ancestors().take_while(|dir| dir.starts_with(MOUNT)).collect();
            above.into_iter().rev().try_for_each(delegate)?;
        }
        Ok(())
    }

    /// Finds the parent cgroup that [`Cgroups::open`] would prepare, and changes nothing.
    pub fn find(parent: Option<&Path>) -> Result<Self, Error> {
        let under = |root: &Path, path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
        let refused = |message| Error::Refused { action: "use cgroups".into(), message };
        let mount = Path::new(MOUNT);
        let folders = if mount.join("cgroup.controllers").exists() {
            Folders::V2(under(mount, parent.unwrap_or(DEFAULT_PARENT.as_ref())))
        } else {
            let own = fs::read_to_string("/proc/self/cgroup").cannot("read /proc/self/cgroup")?;
            Folders::V1(CONTROLLERS.map(|controller| {
                let root = mount.join(controller);
                // A container may have its own cgroup mounted as the root.
                let own = own_path(&own, controller).map(|path| under(&root, path));
                let own = own.filter(|dir| dir.exists()).unwrap_or_else(|| root.clone());
                parent.map_or(under(&own, DEFAULT_PARENT.as_ref()), |parent| under(&root, parent))
            }))
        };
        let roots = match folders {
            Folders::V2(_) => vec![mount.to_owned()],
            Folders::V1(_) => CONTROLLERS.map(|controller| mount.join(controller)).into(),
        };
        let is_usable = |root: &&PathBuf| {
            rustix::fs::access(root.join("cgroup.procs"), rustix::fs::Access::WRITE_OK).is_ok()
        };
        match roots.iter().find(|root| !is_usable(root)) {
            Some(root) => Err(refused(format!("{} is missing or read-only", root.display()))),
            None => Ok(Self(folders)),
        }
    }

    /// The cgroup version: 1 or 2.
    pub fn version(&self) -> u8 {
        if matches!(self.0, Folders::V2(_)) { 2 } else { 1 }
    }

    /// Makes the cgroup `name` for a VMM that is to run in the folder `dir`.
    pub fn create(&self, name: &str, dir: &Path) -> Result<Cgroup, Error> {
        let folders = match &self.0 {
            Folders::V2(parent) => Folders::V2(parent.join(name)),
            Folders::V1(parents) => Folders::V1(parents.each_ref().map(|it| it.join(name))),
        };
        let lines = folders.all().iter().map(|folder| format!("{}\n", folder.display()));
        fs::write(dir.join(RECORD), String::from_iter(lines)).cannot("record the VM's cgroup")?;
        for folder in folders.all() {
            fs::create_dir_all(folder).cannot(format!("create {}", folder.display()))?;
        }
        let (Folders::V2(pids) | Folders::V1([_, _, pids])) = &folders;
        // The controllers are missing if systemd has recreated the parent, as it does when the parent's unit
        // restarts. Enable them again.
        if !pids.join("pids.max").exists() {
            self.prepare()?;
        }
        set(pids, "pids.max", MAX_THREADS)?;
        Ok(Cgroup(folders))
    }

    /// How many more bytes all VMs together can use before they reach the memory limit of the parent cgroup
    /// or an ancestor. Returns `None` if there is no limit.
    pub fn spare_memory(&self) -> Option<u64> {
        let (parent, limit, usage, prefix) = match &self.0 {
            Folders::V2(dir) => (dir, "memory.max", "memory.current", ""),
            Folders::V1([_, dir, _]) => {
                (dir, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
            }
        };
        let spare = |dir: &Path| {
            // v1 reports "no limit" as a huge number.
            let limit = number(&dir.join(limit)).filter(|limit| *limit < 1 << 60)?;
            let stat = fs::read_to_string(dir.join("memory.stat")).ok()?;
            let lists = ["active_file", "inactive_file"].into_iter();
            let cached: u64 = lists.filter_map(|it| entry(&stat, &format!("{prefix}{it}"))).sum();
            Some((limit + cached).saturating_sub(number(&dir.join(usage))?))
        };
        parent.ancestors().take_while(|dir| dir.starts_with(MOUNT)).filter_map(spare).min()
    }
}

impl Cgroup {
    /// Sets the CPU and memory limits for a VMM that is about to run `machine`.
    ///
    /// The VMM gets half a CPU more than the guest has, for I/O. It gets twice the guest's memory, since a
    /// capture copies that memory.
    pub fn limit(&self, machine: Machine) -> Result<(), Error> {
        let quota = u64::from(machine.cpus) * PERIOD_MICROS + PERIOD_MICROS / 2;
        let bytes = 2 * machine.memory_bytes() + VMM_MEMORY;
        match &self.0 {
            Folders::V2(folder) => {
                set(folder, "cpu.max", format!("{quota} {PERIOD_MICROS}"))?;
                set(folder, "memory.max", bytes)
            }
            Folders::V1([cpu, memory, _]) => {
                match set(cpu, "cpu.cfs_quota_us", quota) {
                    // v1 refuses a quota above an ancestor's. The ancestor's lower quota then applies.
                    Err(Error::Io { source, .. }) if source.kind() == ErrorKind::InvalidInput => {}
                    other => other?,
                }
                set(memory, "memory.limit_in_bytes", bytes)
            }
        }
    }

    /// Under v1, moves the calling thread into the cgroup, so that the processes that it spawns start there.
    /// That is far quicker than moving a process. Under v2 it does nothing.
    pub(crate) fn enter(&self) -> Result<(), Error> {
        let Folders::V1(folders) = &self.0 else { return Ok(()) };
        folders.iter().try_for_each(|folder| set(folder, "tasks", 0))
    }

    /// Under v2, moves the process `pid` into the cgroup. Under v1, [`Cgroup::enter`] has already put it
    /// there.
    pub(crate) fn take(&self, pid: i32) -> Result<(), Error> {
        let Folders::V2(folder) = &self.0 else { return Ok(()) };
        set(folder, "cgroup.procs", pid)
    }

    /// Removes whatever exists of the cgroup of the VM in `dir`, whose process must have ended. Blocks.
    pub fn remove(dir: &Path) -> Result<(), Error> {
        for folder in recorded(dir) {
            // Retry, because a process's last threads leave the cgroup a moment after the process is seen to
            // have ended.
            for tries_left in (0..500).rev() {
                match fs::remove_dir(&folder) {
                    Err(error) if error.kind() == ErrorKind::NotFound => break,
                    Err(error) if error.kind() == ErrorKind::ResourceBusy && tries_left > 0 => {
                        std::thread::sleep(Duration::from_millis(10));
                    }
                    other => {
                        other.cannot(format!("remove {}", folder.display()))?;
                        break;
                    }
                }
            }
        }
        Ok(())
    }
}

/// Whether the kernel has killed anything in the cgroup of the VM in `dir`, for lack of memory.
pub(crate) fn ran_out_of_memory(dir: &Path) -> bool {
    let counters =
        |folder: PathBuf| ["memory.events", "memory.oom_control"].map(|it| folder.join(it));
    let kills = |file| entry(&fs::read_to_string(file).ok()?, "oom_kill");
    recorded(dir).into_iter().flat_map(counters).filter_map(kills).any(|count| count > 0)
}

/// Reads the cgroup folders that are recorded in `dir`. A line without a newline is ignored: a crash cut it
/// short, so it may name some other cgroup.
fn recorded(dir: &Path) -> Vec<PathBuf> {
    let text = fs::read_to_string(dir.join(RECORD)).unwrap_or_default();
    text.split_inclusive('\n')
        .filter_map(|line| line.strip_suffix('\n'))
        .map(PathBuf::from)
        .collect()
}

/// Lets the children of the v2 cgroup `dir` have limits.
fn delegate(dir: &Path) -> Result<(), Error> {
    const FILE: &str = "cgroup.subtree_control";
    let given = fs::read_to_string(dir.join(FILE)).unwrap_or_default();
    let mut missing =
        CONTROLLERS.iter().filter(|it| !given.split_whitespace().any(|of| of == **it));
    missing.try_for_each(|controller| set(dir, FILE, format!("+{controller}")))
}

fn own_path<'a>(memberships: &'a str, controller: &str) -> Option<&'a Path> {
    memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|it| it == controller).then_some(Path::new(path))
    })
}

fn set(folder: &Path, file: &str, value: impl ToString) -> Result<(), Error> {
    let path = folder.join(file);
    let value = value.to_string();
    let opened = fs::File::options().write(true).open(&path);
    opened
        .and_then(|mut file| io::Write::write_all(&mut file, value.as_bytes()))
        .cannot(format!("write {value} to {}", path.display()))
}

fn number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

fn entry(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controller_is_found_among_those_that_share_its_hierarchy() {
        let memberships = "4:cpuset:/a\n3:cpu,cpuacct:/b:c\n0::/\n";
        assert_eq!(own_path(memberships, "cpu"), Some(Path::new("/b:c")));
        assert_eq!(own_path(memberships, "pids"), None);
    }

    #[test]
    fn a_record_that_was_cut_short_does_not_name_the_parent() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(RECORD), "/cpu/parent/vm\n/memory/parent").unwrap();
        assert_eq!(recorded(dir.path()), [Path::new("/cpu/parent/vm")]);
    }
}

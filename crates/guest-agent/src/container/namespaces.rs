//! One running container, and the ways to get into it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{panic, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::{
    CapabilitySet, ThreadNameSpaceType as Namespaces, UnshareFlags, move_into_thread_name_spaces,
    remove_capability_from_bounding_set, unshare_unsafe,
};

use crate::error::{Context, Result};
use crate::limits::max_tasks;
use crate::procfs::{innermost_pid, status_field};

pub(crate) struct Container {
    /// Its PID 1, as the machine numbers it.
    pub(super) pid: Pid,
    pidfd: OwnedFd,
    /// The capabilities that its processes can have.
    capabilities: CapabilitySet,
    /// Its cgroup, if commands are to be under that cgroup's limits and its rules for devices.
    cgroup: Option<PathBuf>,
}

/// The folder of the cgroup of the container whose PID 1 is the machine's process `pid`.
pub(crate) fn cgroup_of(pid: u32) -> io::Result<PathBuf> {
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
    let cgroup =
        cgroups.lines().find_map(|line| line.strip_prefix("0::/")).ok_or(ErrorKind::NotFound)?;
    // If systemd is the container's PID 1, it has moved itself one level down.
    Ok(Path::new("/sys/fs/cgroup").join(cgroup.trim_end_matches("/init.scope")))
}

impl Container {
    /// The container whose PID 1 is the machine's process `pid`.
    pub(super) fn of(pid: u32, is_confined: bool) -> io::Result<Self> {
        let cgroup = cgroup_of(pid)?;
        let pid = Pid::from_raw(pid.cast_signed()).ok_or(ErrorKind::NotFound)?;
        let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let bits =
            u64::from_str_radix(status_field(&status, "CapBnd"), 16).map_err(io::Error::other)?;
        let capabilities = CapabilitySet::from_bits_retain(bits);
        Ok(Self { pid, pidfd, capabilities, cgroup: is_confined.then_some(cgroup) })
    }

    pub(super) fn is_confined(&self) -> bool {
        self.cgroup.is_some()
    }

    pub(super) fn has_ended(&self) -> bool {
        let mut exit = [PollFd::new(&self.pidfd, PollFlags::IN)];
        poll(&mut exit, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Finds the container that its engine has started in this one's place, which has the same cgroup.
    pub(super) fn successor(&self) -> Option<Self> {
        let cgroup = self.cgroup.as_ref()?;
        let read = |file| fs::read_to_string(cgroup.join(file)).unwrap_or_default();
        let members = read("cgroup.procs") + &read("init.scope/cgroup.procs");
        let is_init = |pid: &u32| {
            // Until its runtime has set the container up, that runtime's own program is PID 1.
            fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| {
                innermost_pid(&status) == Some(1)
                    && !status_field(&status, "Name").starts_with("runc:")
            })
        };
        Self::of(members.lines().filter_map(|pid| pid.parse().ok()).find(is_init)?, true).ok()
    }

    /// Keeps a fork bomb in a confined container from taking the whole machine, unless the container has its own limit.
    pub(super) fn limit_tasks(&self) {
        if let Some(path) = self.cgroup.as_ref().map(|cgroup| cgroup.join("pids.max"))
            && fs::read_to_string(&path).is_ok_and(|limit| limit.trim() == "max")
        {
            let _ = fs::write(path, max_tasks().to_string());
        }
    }

    /// Opens the `cgroup.procs` that commands join, if they are confined. They have a cgroup of their own within the
    /// container's, so that they can be told from its service.
    pub(crate) fn open_cgroup_for_commands(&self) -> io::Result<Option<File>> {
        let Some(parent) = &self.cgroup else { return Ok(None) };
        fs::create_dir_all(parent.join("commands"))?;
        File::options().write(true).open(parent.join("commands/cgroup.procs")).map(Some)
    }

    /// Makes the calling thread's future children processes of the container.
    pub(crate) fn adopt_children(&self) -> io::Result<()> {
        Ok(move_into_thread_name_spaces(self.pidfd.as_fd(), Namespaces::PROCESS_ID)?)
    }

    /// Moves a [child](Self::adopt_children) that has just been forked into the rest of the container, and takes
    /// from it the capabilities that the container lacks. It makes only raw system calls.
    pub(crate) fn join(&self) -> io::Result<()> {
        let all = Namespaces::MOUNT
            | Namespaces::NETWORK
            | Namespaces::HOST_NAME_AND_NIS_DOMAIN_NAME
            | Namespaces::INTER_PROCESS_COMMUNICATION
            | Namespaces::CONTROL_GROUP;
        move_into_thread_name_spaces(self.pidfd.as_fd(), all)?;
        for (_, capability) in CapabilitySet::all().iter_names() {
            if !self.capabilities.contains(capability) {
                remove_capability_from_bounding_set(capability)?;
            }
        }
        Ok(())
    }

    /// Runs `work` on a thread that sees the container's files and its hostname. This blocks.
    pub(crate) fn with_files<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        self.on_thread_in(Namespaces::MOUNT | Namespaces::HOST_NAME_AND_NIS_DOMAIN_NAME, work)
    }

    /// Runs `work` on a thread whose new sockets are in the container's network. This blocks.
    pub(crate) fn with_network<T: Send>(
        &self,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        self.on_thread_in(Namespaces::NETWORK, work)
    }

    /// Mounts what the machine has at `path` at the same path in the container, unless it is there already.
    pub(super) fn share_mount(&self, path: &Path) -> Result<()> {
        let device = fs::metadata(path).at("find", path)?.dev();
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let mount = open_tree(CWD, path, flags).at("share", path)?;
        self.with_files(|| {
            if fs::metadata(path).is_ok_and(|found| found.dev() == device) {
                return Ok(());
            }
            fs::create_dir_all(path).at("make", path)?;
            let flags =
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
            move_mount(&mount, "", CWD, path, flags).at("mount", path)
        })
    }

    #[expect(unsafe_code, reason = "only unshare gives one thread a root of its own")]
    fn on_thread_in<T: Send>(
        &self,
        namespaces: Namespaces,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        let runtime = tokio::runtime::Handle::current();
        let inside = || {
            let _runtime = runtime.enter();
            // SAFETY: only the root, the working directory and the umask are unshared. The thread still shares the
            // descriptor table, so no descriptor that another thread owns becomes invalid.
            unsafe { unshare_unsafe(UnshareFlags::FS) }
                .and_then(|()| move_into_thread_name_spaces(self.pidfd.as_fd(), namespaces))
                .doing("enter the container")?;
            work()
        };
        thread::scope(|scope| {
            let thread =
                thread::Builder::new().spawn_scoped(scope, inside).doing("start a thread")?;
            thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        })
    }
}

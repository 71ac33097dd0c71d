//! A VMM's process: started in a sandbox's namespace, and found again from its folder.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fs, io};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, WaitId, WaitIdOptions};
use rustix::thread::LinkNameSpaceType;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use crate::exit::{self, Status};
use crate::identity::Identity;
use crate::{Cgroup, Context, Error, Exit, VmmSpec, console};

/// The `oom_score_adj` of a VMM. It makes the OOM killer choose a VMM before the processes that all VMs
/// depend on.
const OOM_SCORE: &str = "500";
/// That of a VMM whose end would lose nothing.
const HIGHEST_OOM_SCORE: &str = "1000";

/// A handle on a VMM's process. Dropping it does not end the process.
#[derive(Clone, Debug)]
pub struct Process {
    pid: i32,
    pidfd: Arc<AsyncFd<OwnedFd>>,
    dir: PathBuf,
    status: Arc<OnceLock<Status>>,
}

impl Process {
    /// Starts the command that `prepare` returns, in the namespace, cgroup and folder of `vmm_spec`.
    ///
    /// `prepare` runs on a temporary thread that also spawns the VMM. So the VMM inherits whatever `prepare`
    /// does to that thread, such as a mount namespace or a seccomp filter, and the rest of this process is
    /// unaffected.
    pub async fn spawn(
        vmm_spec: &VmmSpec,
        prepare: impl FnOnce() -> Result<Command, Error> + Send + 'static,
    ) -> Result<Self, Error> {
        let dir = &vmm_spec.dir;
        let cgroup = vmm_spec.cgroup.clone();
        let network = vmm_spec.network.try_clone().cannot("share the network namespace")?;
        let create = |name| console::create(&dir.join(name)).cannot(format!("create {name}"));
        let console = create(console::FILE)?;
        let log = create(console::VMM_LOG)?;
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let folder = dir.to_owned();
        let runtime = tokio::runtime::Handle::current();
        let launch = move || {
            let kind = Some(LinkNameSpaceType::Network);
            rustix::thread::move_into_link_name_space(network.as_fd(), kind)
                .cannot("enter the sandbox's network namespace")?;
            let mut command = prepare()?;
            Identity::forget(&folder).cannot("forget the last VMM's pid")?;
            // A separate process group keeps the Ctrl-C that ends the server from reaching the VMM.
            command.current_dir(&folder).env_clear().process_group(0);
            command.stdout(console).stderr(log);
            let program = command.get_program().display().to_string();
            cgroup.iter().try_for_each(Cgroup::enter)?;
            let mut child = command.spawn().cannot(format!("start {program}"))?;
            let pid = child.id().cast_signed();
            // This fails only if the VMM has already exited, which the code that waits for it will notice.
            let _ = fs::write(format!("/proc/{pid}/oom_score_adj"), OOM_SCORE);
            let _runtime = runtime.enter();
            Identity::record(pid, &folder)
                .cannot("record the VMM's pid")
                .and_then(|()| cgroup.iter().try_for_each(|cgroup| cgroup.take(pid)))
                .and_then(|()| Self::open(pid, &folder).cannot("watch the VMM"))
                .inspect_err(|_| _ = child.kill().and_then(|()| child.wait()))
        };
        std::thread::Builder::new()
            .name("vmm-launch".into())
            .spawn(move || sender.send(launch()))
            .cannot("start a thread")?;
        receiver.await.map_err(io::Error::other).cannot("launch the VMM")?
    }

    /// Finds the process that was started in `dir`, if it still runs.
    pub fn find(dir: &Path) -> Result<Option<Self>, Error> {
        let found = || {
            let recorded = Identity::started_in(dir)?;
            let process = Self::open(recorded.pid, dir)?;
            let same = Identity::of(recorded.pid)? == recorded;
            io::Result::Ok((same && !process.has_exited()).then_some(process))
        };
        match found() {
            Err(error) if is_gone(&error) => Ok(None),
            other => other.cannot(format!("look for a VMM in {}", dir.display())),
        }
    }

    #[expect(unsafe_code, reason = "tokio has no safe way to wait on a pidfd")]
    fn open(pid: i32, dir: &Path) -> io::Result<Self> {
        let raw = Pid::from_raw(pid).ok_or(io::ErrorKind::NotFound)?;
        let pidfd = rustix::process::pidfd_open(raw, PidfdFlags::empty())?;
        // SAFETY: an `OwnedFd` stays open and the same for as long as its holder has it.
        let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?;
        Ok(Self { pid, pidfd: pidfd.into(), dir: dir.to_owned(), status: Arc::default() })
    }

    /// The process's id.
    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// The path of `entry` in the process's folder under `/proc`.
    pub fn proc_path(&self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.pid).into()
    }

    /// Returns a copy of one of the process's descriptors.
    pub(crate) fn copy_descriptor(&self, fd: i32) -> io::Result<OwnedFd> {
        Ok(rustix::process::pidfd_getfd(&*self.pidfd, fd, PidfdGetfdFlags::empty())?)
    }

    /// Whether the process has ended.
    pub fn has_exited(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        poll(&mut [PollFd::new(&*self.pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    /// Waits until the process has ended.
    pub async fn exited(&self) {
        // This fails only when the runtime is shutting down, which says nothing about the process.
        if self.pidfd.readable().await.is_err() {
            std::future::pending::<()>().await;
        }
        // Reap the process. That fails for an adopted process, which init reaps.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let reaped = rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), options);
        if let Some(status) = reaped.ok().flatten().as_ref().and_then(Status::of) {
            self.status.get_or_init(|| status);
        }
    }

    /// How the process ended. Call this after [`Process::exited`] has returned.
    pub fn exit(&self) -> Exit {
        Exit::of(&self.dir, self.status.get().copied())
    }

    /// Whether the guest's console shows that its kernel has halted. Not every VMM exits then.
    pub fn has_halted(&self) -> bool {
        exit::has_halted(&console::tail(&self.dir.join(console::FILE)))
    }

    /// The bytes of anonymous memory that only this process has, and that ending it would free. Returns 0 if
    /// that cannot be read, as after the process has ended.
    pub fn private_memory(&self) -> u64 {
        let status = fs::read_to_string(self.proc_path("status")).unwrap_or_default();
        let size =
            status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
        size.and_then(|kib| kib.trim().parse::<u64>().ok()).unwrap_or(0) << 10
    }

    /// Says whether the OOM killer should choose this VMM before any other.
    pub fn set_expendable(&self, is_expendable: bool) {
        let score = if is_expendable { HIGHEST_OOM_SCORE } else { OOM_SCORE };
        // This fails only if the process has ended.
        let _ = fs::write(self.proc_path("oom_score_adj"), score);
    }

    /// Kills the process and waits until it is gone. Fails with `Error::Timeout` if that takes over a minute.
    pub async fn kill(&self) -> Result<(), Error> {
        const LIMIT: Duration = Duration::from_secs(60);
        match rustix::process::pidfd_send_signal(&*self.pidfd, Signal::KILL) {
            Ok(()) | Err(rustix::io::Errno::SRCH) => {}
            Err(error) => return Err(error).cannot("kill the VMM"),
        }
        timeout(LIMIT, self.exited())
            .await
            .map_err(|_| Error::Timeout { action: "kill the VMM".into(), limit: LIMIT })
    }

    /// Runs `work`, which depends on this process, and returns its outcome. Fails with `Error::Timeout` if
    /// `limit` passes first, and with `Error::Exited`, which quotes the last output, if the process ends.
    /// `action` completes "cannot ..." in those errors.
    pub async fn watch<T, E: From<Error>>(
        &self,
        action: &str,
        limit: Duration,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        /// How long to wait for an exit after `work` fails. A dying process closes its sockets a moment
        /// before it is seen to have ended.
        const DYING: Duration = Duration::from_millis(100);
        let action = action.to_owned();
        tokio::select! {
            outcome = timeout(limit, work) => match outcome {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(error)) if timeout(DYING, self.exited()).await.is_err() => return Err(error),
                Ok(Err(_)) => {}
                Err(_) => return Err(Error::Timeout { action, limit }.into()),
            },
            () = self.exited() => {}
        }
        Err(Error::Exited { action, output: self.last_output() }.into())
    }

    /// Connects to the socket `name` in `dir`, waiting for the process to listen on it. This sets no
    /// deadline, so run it under [`Process::watch`].
    pub async fn connect(dir: impl AsFd, name: &str) -> Result<UnixStream, Error> {
        // The VMM owns the folder, so a symbolic link in place of the socket is not followed. Going through a
        // descriptor also keeps the address within a socket path's 107 bytes.
        let attempt = async || {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let socket = rustix::fs::openat(&dir, name, flags, Mode::empty())?;
            UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await
        };
        loop {
            match attempt().await {
                Err(error)
                    if is_gone(&error) || error.kind() == io::ErrorKind::ConnectionRefused =>
                {
                    sleep(Duration::from_millis(1)).await;
                }
                other => return other.cannot("connect to the VMM"),
            }
        }
    }

    /// The end of what the guest's console and the VMM itself have printed.
    pub fn last_output(&self) -> String {
        console::last_output(&self.dir)
    }
}

fn is_gone(error: &io::Error) -> bool {
    use rustix::io::Errno;
    // `pidfd_open` answers EINVAL when the pid now belongs to some process's thread.
    error.kind() == io::ErrorKind::NotFound
        || matches!(Errno::from_io_error(error), Some(Errno::SRCH | Errno::INVAL))
}

/// The version number that `program --version` prints, such as `1.16.1`.
pub fn version_of(program: &Path) -> Result<String, Error> {
    let action = format!("run {}", program.display());
    let output = Command::new(program).arg("--version").output().cannot(&action)?;
    let text = String::from_utf8_lossy(&output.stdout);
    text.split_whitespace()
        .map(|word| word.trim_start_matches('v'))
        .find(|word| word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('.'))
        .map(str::to_owned)
        .ok_or(Error::Refused { action, message: "it printed no version".into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_process_is_found_from_its_folder_only_while_it_lives() {
        let dir = tempfile::tempdir().unwrap();
        assert!(Process::find(dir.path()).unwrap().is_none());

        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        Identity::record(child.id().cast_signed(), dir.path()).unwrap();
        Process::find(dir.path()).unwrap().expect("it runs").kill().await.unwrap();

        assert!(Process::find(dir.path()).unwrap().is_none());
        assert!(child.wait().is_err(), "kill has reaped it");
    }

    #[tokio::test]
    async fn a_process_that_was_never_recorded_is_found_by_its_console() {
        let dir = tempfile::tempdir().unwrap();
        let console = console::create(&dir.path().join(console::FILE)).unwrap();
        let mut child = Command::new("sleep").arg("600").stdout(console).spawn().unwrap();
        let process = Process::find(dir.path()).unwrap().expect("it runs");
        process.kill().await.unwrap();

        assert_eq!(process.exit(), Exit::Crash("signal 9 ended it".into()));
        assert!(child.wait().is_err(), "kill has reaped it");
    }

    #[tokio::test]
    async fn a_reused_pid_is_not_taken_for_the_vmm() {
        let dir = tempfile::tempdir().unwrap();
        let ours = Identity::of(std::process::id().cast_signed()).unwrap();
        let earlier = Identity { start_ticks: "1".into(), ..ours };
        fs::write(dir.path().join(crate::identity::FILE), serde_json::to_vec(&earlier).unwrap())
            .unwrap();
        assert!(Process::find(dir.path()).unwrap().is_none());
    }
}

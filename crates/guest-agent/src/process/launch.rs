//! Starting a process.
//!
//! Every child is forked by one dedicated thread that never exits. This keeps the wait for `exec` off the
//! event loop, and lets PID 1 tell its children from orphans by their parent thread. It also protects a child
//! that sets `PR_SET_PDEATHSIG`, which would be killed if a pool thread had forked it and then exited.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::mpsc;

use envd_proto::process::StartRequest;
use rustix::process::{Gid, Uid, geteuid, ioctl_tiocsctty, setpriority_process, setsid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use tokio::process::{Child, Command};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::stdio::{self, NullDevice, ParentStreams};
use crate::error::{Code, Context, Error, Result, invalid};
use crate::limits::Group;
use crate::sandbox::{Caller, Sandbox};

/// A validated request to start a process, with everything that is needed to spawn it.
pub(super) struct Plan {
    command: Command,
    credentials: Option<Credentials>,
    cgroup_procs: Option<File>,
    ends: ParentStreams,
    pub(super) user: String,
    pub(super) cwd: PathBuf,
}

struct Credentials {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl Plan {
    /// Does all the preparation that is possible before the fork. This blocks.
    pub(super) fn new(
        sandbox: &Sandbox,
        caller: &Caller,
        request: &StartRequest,
        group: Option<&Group>,
        null_device: &NullDevice,
    ) -> Result<Self> {
        let config = &request.process;
        let user = &caller.user;
        if config.cmd.is_empty() {
            return Err(invalid("the request names no program"));
        }
        let mut command = Command::new(&config.cmd);
        command.args(&config.args).env_clear().envs(sandbox.environment(user, &config.envs)?);
        let cwd = working_directory(caller, config.cwd.as_deref().unwrap_or_default())?;
        command.current_dir(&cwd);
        let ends = match request.pty {
            Some(pty) => stdio::terminal(&mut command, user, pty.size).doing("open a terminal"),
            None => stdio::pipes(&mut command, user, request.stdin != Some(false), null_device)
                .doing("open pipes"),
        }?;
        // Skip the change of credentials if envd is not root and already runs as this user. It could not set
        // the groups then, and has no need to.
        let credentials =
            (geteuid().is_root() || geteuid().as_raw() != user.uid).then(|| Credentials {
                uid: Uid::from_raw(user.uid),
                gid: Gid::from_raw(user.gid),
                groups: caller.accounts.groups_of(user).into_iter().map(Gid::from_raw).collect(),
            });
        let cgroup_procs = group.and_then(|group| group.open_procs().ok());
        Ok(Self { command, credentials, cgroup_procs, ends, user: user.name.clone(), cwd })
    }

    #[expect(unsafe_code, reason = "a session and groups can only be set between fork and exec")]
    fn spawn(self, reset_priority: bool) -> Result<(Child, ParentStreams)> {
        let Self { mut command, credentials, cgroup_procs, ends, .. } = self;
        let is_terminal = ends.is_terminal;
        let prepare = move || {
            if let Some(procs) = &cgroup_procs {
                let _ = rustix::io::write(procs, b"0");
            }
            setsid()?;
            if is_terminal {
                ioctl_tiocsctty(rustix::stdio::stdin())?;
            }
            if reset_priority {
                setpriority_process(None, 0)?;
            }
            if let Some(Credentials { uid, gid, groups }) = &credentials {
                set_thread_groups(groups)?;
                set_thread_gid(*gid)?;
                set_thread_uid(*uid)?;
            }
            Ok(())
        };
        // SAFETY: `prepare` makes only raw system calls, which neither lock nor allocate. The forked
        // child has one thread, so that thread's credentials are the process's.
        unsafe { command.pre_exec(prepare) };
        let program = PathBuf::from(command.as_std().get_program());
        let child = command.spawn().doing(format_args!("run {program:?}"));
        // Report a missing program as an invalid argument, because an SDK takes `not_found` to mean that the
        // process is gone.
        let child = child.map_err(|error| match error.code {
            Code::NotFound if program.is_absolute() && !program.exists() => invalid(format!(
                "{}: {} is missing from this sandbox",
                error.message,
                program.display()
            )),
            Code::NotFound => Error { code: Code::InvalidArgument, ..error },
            _ => error,
        })?;
        Ok((child, ends))
    }
}

fn working_directory(caller: &Caller, requested: &str) -> Result<PathBuf> {
    let path = caller.resolve(requested);
    if path.is_dir() {
        Ok(path)
    } else if requested.is_empty() && caller.workdir.is_none() {
        // System accounts often have no home directory. Start in `/` then, as `login` does.
        Ok("/".into())
    } else {
        Err(invalid(format!("cwd {path:?} does not exist or is not a directory")))
    }
}

type Job = (Plan, oneshot::Sender<Result<(Child, ParentStreams)>>);

/// The thread that forks.
pub(crate) struct Launcher(mpsc::Sender<Job>);

impl Launcher {
    /// Starts the thread. Pass true for `reset_priority` if envd has raised its own priority, which children
    /// must not inherit.
    pub(crate) fn new(reset_priority: bool) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let runtime = Handle::current();
        std::thread::Builder::new().name("launcher".into()).spawn(move || {
            let _runtime = runtime.enter();
            for (plan, reply) in queue {
                let _ = reply.send(plan.spawn(reset_priority));
            }
        })?;
        Ok(Self(jobs))
    }

    pub(super) async fn launch(&self, plan: Plan) -> Result<(Child, ParentStreams)> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.0.send((plan, reply));
        outcome.await.map_err(|_| Code::Internal.because("the launcher thread has ended"))?
    }
}

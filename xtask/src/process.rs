//! Child processes, sudo and signals.
//!
//! A signal does not end xtask directly. It makes the current wait fail, so that clean-up runs as it does for
//! any other error, and no child outlives the function that started it.

use std::env;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

const POLL: Duration = Duration::from_millis(20);

/// How long a child has to exit cleanly before it gets the next, stronger signal.
const GRACE: Duration = Duration::from_secs(20);

pub(crate) fn is_root() -> bool {
    geteuid().is_root()
}

/// Returns the user's `PATH`, plus the `sbin` folders that usually only root's `PATH` has.
pub(crate) fn root_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    path
}

/// Returns the words to put before a command to run it as root, or none if xtask is root already. The
/// environment is inherited and not passed as arguments, so that a secret in it shows neither in a process
/// listing nor in sudo's log.
pub(crate) fn sudo() -> Vec<OsString> {
    if is_root() {
        return Vec::new();
    }
    let mut path = OsString::from("PATH=");
    path.push(root_path());
    vec!["sudo".into(), "--preserve-env".into(), "env".into(), path]
}

pub(crate) fn as_root(program: &Path) -> Command {
    let mut words = sudo();
    words.push(program.into());
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("PATH", root_path()).stdin(Stdio::null());
    command
}

/// Makes sudo ask for the password now. Call this before a command that cannot prompt, because it runs in the
/// background or beside others. Fails if sudo refuses.
pub(crate) fn authorize() -> Result<()> {
    let status = as_root("true".as_ref()).status();
    ensure!(
        status.is_ok_and(|status| status.success()),
        "this needs root, and sudo did not grant it"
    );
    Ok(())
}

/// Returns the status that a shell would report: the exit code, or 128 plus the number of the fatal signal.
pub(crate) fn exit_code(status: ExitStatus) -> ExitCode {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}

/// A child process that is terminated, if it is still running, when this is dropped.
pub(crate) struct Running(pub(crate) Child);

impl Running {
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        let child = command.spawn();
        child.map(Self).with_context(|| format!("cannot run {}", command.get_program().display()))
    }

    /// Waits up to `timeout` for the child to exit, and returns its status, or `None` if it still runs. A
    /// signal to xtask does not cut the wait short.
    pub(crate) fn ends_within(&mut self, timeout: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + timeout;
        loop {
            match self.0.try_wait() {
                Ok(None) if Instant::now() < deadline => thread::sleep(POLL),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Send SIGTERM first, because sudo can forward it to the command, which it cannot do with SIGKILL.
        for signal in [Signal::TERM, Signal::KILL] {
            if self.ends_within(Duration::ZERO).is_none()
                && kill_process(Pid::from_child(&self.0), signal).is_ok()
            {
                self.ends_within(GRACE);
            }
        }
    }
}

/// Records the last signal that asked xtask to end, and provides waits that fail once a signal has arrived.
pub(crate) struct Signals(Arc<AtomicUsize>);

impl Signals {
    pub(crate) fn catch() -> Result<Self> {
        let last = Arc::default();
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register_usize(signal, Arc::clone(&last), signal.try_into()?)?;
        }
        Ok(Self(last))
    }

    fn received(&self) -> Option<i32> {
        i32::try_from(self.0.load(Ordering::SeqCst)).ok().filter(|&signal| signal != 0)
    }

    /// What xtask should exit with, if a signal came.
    pub(crate) fn exit_code(&self) -> Option<ExitCode> {
        self.received().map(|signal| exit_code(ExitStatus::from_raw(signal)))
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(self.received().is_none(), "interrupted");
        Ok(())
    }

    /// Calls `ready` until it returns a value or fails, or a signal arrives.
    pub(crate) fn poll<T>(&self, mut ready: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        loop {
            self.check()?;
            match ready()? {
                Some(answer) => return Ok(answer),
                None => thread::sleep(POLL),
            }
        }
    }

    /// Runs `command`, which has to succeed.
    pub(crate) fn run(&self, command: &mut Command) -> Result<()> {
        let status = self.status(command)?;
        ensure!(status.success(), "{} failed ({status})", describe(command));
        Ok(())
    }

    pub(crate) fn status(&self, command: &mut Command) -> Result<ExitStatus> {
        self.check()?;
        self.wait(Running::spawn(command)?)
    }

    /// Runs `command`, and passes each line of its standard output and standard error to `line` as it comes.
    pub(crate) fn lines(
        &self,
        command: &mut Command,
        mut line: impl FnMut(&str),
    ) -> Result<ExitStatus> {
        self.check()?;
        let (reader, writer) = io::pipe()?;
        let child = Running::spawn(command.stdout(writer.try_clone()?).stderr(writer))?;
        // `command` still holds this process's copies of the pipe's write end. Replace them to close them.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let output = BufReader::new(reader);
        let (sender, lines) = mpsc::channel();
        // This thread is never joined, because a process that the child leaked may hold the pipe open for ever.
        thread::spawn(move || {
            output.split(b'\n').map_while(Result::ok).try_for_each(|l| sender.send(l))
        });

        thread::scope(|scope| {
            let waiter = scope.spawn(|| self.wait(child));
            loop {
                let ended = waiter.is_finished();
                match lines.recv_timeout(Duration::from_secs(1)) {
                    Ok(bytes) => line(&String::from_utf8_lossy(&bytes)),
                    Err(mpsc::RecvTimeoutError::Timeout) if !ended => {}
                    Err(_) => return join(waiter),
                }
            }
        })
    }

    fn wait(&self, mut child: Running) -> Result<ExitStatus> {
        let status = self.poll(|| Ok(child.0.try_wait()?));
        // Ctrl-C has reached the child too, so give it time for its own clean-up.
        if self.received() == Some(SIGINT) {
            child.ends_within(GRACE);
        }
        status
    }
}

/// Joins a thread and returns its result. If the thread panicked, the panic continues in the caller.
pub(crate) fn join<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The command as the user would type it, without sudo's part.
fn describe(command: &Command) -> String {
    let skipped = if command.get_program() == "sudo" { sudo().len() } else { 0 };
    let words = [command.get_program()].into_iter().chain(command.get_args()).skip(skipped);
    format!("`{}`", words.collect::<Vec<_>>().join(" ".as_ref()).display())
}

//! A process in a sandbox, in two halves: [`Process`] sends it input and signals, and [`Events`] receives its
//! output and exit status.

use std::collections::BTreeMap;

use envd_proto::connect::Code;
pub use envd_proto::process::Size as TerminalSize;
use envd_proto::process::{
    self as proto, Config, EventResponse, Exit, Input, Output, Pty, SelectRequest, Selector,
    SendInputRequest, SendSignalRequest, Signal, StartRequest, UpdateRequest,
};

use crate::envd::{Envd, Messages};
use crate::{Error, Result};

const SIGKILL: u8 = 9;
const SIGTERM: u8 = 15;

/// What to run. By default it gets a login shell's environment, as the commands of E2B's SDKs do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Command {
    /// The program and its arguments. No shell splits or expands them.
    pub argv: Vec<String>,
    /// The user to run as, if not the sandbox's default user.
    pub user: Option<String>,
    /// The working directory, if not the sandbox's default.
    pub cwd: Option<String>,
    /// Environment variables that add to those of the sandbox, or override them.
    pub env: BTreeMap<String, String>,
    /// Whether standard input stays open for [`Process::write`]. Otherwise the process reads an empty input.
    pub stdin: bool,
    /// The size of a terminal to run on. A terminal always accepts input, and all its output is
    /// [`Event::Stdout`].
    pub terminal: Option<TerminalSize>,
    /// Whether to leave out the login scripts, which take time and may print.
    pub skip_login: bool,
}

impl Command {
    /// Makes a command from a program followed by its arguments.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Starts the command through bash, or else through `sh`. If the image has neither, starts it directly.
    pub(crate) async fn start(self, envd: Envd) -> Result<(Process, Events)> {
        for shell in ["/bin/bash", "/bin/sh"] {
            // The word after the script becomes the shell's `$0`, which prefixes the error if the program is
            // missing.
            let script = if shell == "/bin/bash" { r#"exec -- "$@""# } else { r#"exec "$@""# };
            let words = [shell, "-l", "-c", script, shell.trim_start_matches("/bin/")].into_iter();
            let words = words
                .filter(|word| !(self.skip_login && *word == "-l"))
                .map(String::from)
                .chain(self.argv.clone());
            match Process::start(envd.clone(), self.request(words)).await {
                Err(Error::Envd(error))
                    if error.message.contains(&format!("{shell} is missing")) => {}
                outcome => return outcome,
            }
        }
        Process::start(envd, self.request(self.argv.iter().cloned())).await
    }

    fn request(&self, words: impl Iterator<Item = String>) -> StartRequest {
        let mut request = StartRequest::new(Config::program(words));
        request.process.envs = self.env.clone();
        request.process.cwd = self.cwd.clone();
        request.pty = self.terminal.map(|size| Pty { size });
        request.stdin = Some(self.stdin);
        request
    }
}

/// Something that a process did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The process wrote to standard output. A chunk may end anywhere, even within a character.
    Stdout(Vec<u8>),
    /// The process wrote to standard error.
    Stderr(Vec<u8>),
    /// The process ended. The status is as a shell reports it: the exit code, or 128 plus the number of the signal
    /// that ended the process. It is 255 if the outcome is not known.
    Exit(u8),
}

/// The half of a process that takes input and signals.
#[derive(Clone, Debug)]
pub struct Process {
    envd: Envd,
    pid: u32,
    has_terminal: bool,
}

impl Process {
    pub(crate) async fn start(envd: Envd, request: StartRequest) -> Result<(Self, Events)> {
        let mut messages = envd.stream(proto::START, &request).await?;
        match messages.next().await? {
            Some(EventResponse { event: proto::Event::Start { pid } }) => {
                let process = Self { envd, pid, has_terminal: request.pty.is_some() };
                Ok((process, Events { messages: Some(messages) }))
            }
            _ => Err(Error::malformed("a process's first event is not its start")),
        }
    }

    /// Writes to the process's standard input, and returns once its pipe or terminal has accepted all of
    /// `bytes`.
    pub async fn write(&self, bytes: Vec<u8>) -> Result<()> {
        let input = if self.has_terminal { Input::Pty(bytes) } else { Input::Stdin(bytes) };
        let request = SendInputRequest { process: self.selector(), input };
        self.envd.unary(proto::SEND_INPUT, &request).await
    }

    /// Resizes the process's terminal.
    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        let request = UpdateRequest { process: self.selector(), pty: Some(Pty { size }) };
        self.envd.unary(proto::UPDATE, &request).await
    }

    /// Closes the process's standard input.
    pub async fn close_stdin(&self) -> Result<()> {
        self.envd.unary(proto::CLOSE_STDIN, &SelectRequest { process: self.selector() }).await
    }

    /// Sends SIGTERM to the process and the rest of its process group. It is not an error if the process has
    /// ended.
    pub async fn terminate(&self) -> Result<()> {
        self.signal(Signal::Term, SIGTERM).await
    }

    /// Like [`Self::terminate`], but sends SIGKILL.
    pub async fn kill(&self) -> Result<()> {
        self.signal(Signal::Kill, SIGKILL).await
    }

    /// Signals the process group with a shell's `kill`, because envd's own call signals only one pid and
    /// would leave a script's children running. Starting the shell can fail, as when the guest has no pids
    /// left. envd's call cannot fail that way, so it is the fallback.
    async fn signal(&self, signal: Signal, number: u8) -> Result<()> {
        if matches!(self.signal_group(number).await, Ok(true)) {
            return Ok(());
        }
        let request = SendSignalRequest { process: self.selector(), signal };
        match self.envd.unary(proto::SEND_SIGNAL, &request).await {
            Err(Error::Envd(error)) if error.code == Code::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    async fn signal_group(&self, number: u8) -> Result<bool> {
        let script = format!("kill -{number} -{}", self.pid);
        let request = StartRequest::new(Config::program(["/bin/sh", "-c", &script]));
        let (_, mut events) = Self::start(self.envd.clone(), request).await?;
        // `kill` prints nothing when it succeeds, so the first event is its exit.
        Ok(events.next().await? == Some(Event::Exit(0)))
    }

    fn selector(&self) -> Selector {
        Selector::Pid(self.pid)
    }
}

/// The half of a process that yields its output and its exit status. If the events are read too slowly, the process
/// blocks when it writes output.
#[derive(Debug)]
pub struct Events {
    messages: Option<Messages>,
}

impl Events {
    /// Returns the next event. `None` comes only after [`Event::Exit`]. This is cancel-safe: no event is lost.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        let Some(messages) = &mut self.messages else { return Ok(None) };
        while let Some(EventResponse { event }) = messages.next().await? {
            return Ok(Some(match event {
                proto::Event::Data(Output::Stdout(bytes) | Output::Pty(bytes)) => {
                    Event::Stdout(bytes)
                }
                proto::Event::Data(Output::Stderr(bytes)) => Event::Stderr(bytes),
                proto::Event::End(exit) => {
                    self.messages = None;
                    Event::Exit(shell_status(&exit))
                }
                _ => continue,
            }));
        }
        Err(Error::malformed("a process's events stop before its end"))
    }
}

/// Converts an exit to the status that a shell would report. envd reports a signal only as text. An exit that
/// cannot be interpreted becomes 255.
fn shell_status(exit: &Exit) -> u8 {
    let status = match exit.status.strip_prefix("signal: ") {
        None => u8::try_from(exit.exit_code).ok(),
        Some("killed") => Some(128 + SIGKILL),
        Some("terminated") => Some(128 + SIGTERM),
        Some(number) => number.parse().ok().and_then(|number| 128_u8.checked_add(number)),
    };
    status.unwrap_or(u8::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_128_plus_its_number_and_an_unknown_end_is_a_failure() {
        let status = |exit_code, status: &str| {
            let mut exit = Exit::default();
            exit.exit_code = exit_code;
            exit.status = status.into();
            shell_status(&exit)
        };
        assert_eq!([status(0, "exit status 0"), status(7, "exit status 7")], [0, 7]);
        assert_eq!([status(-1, "signal: killed"), status(-1, "signal: 11")], [137, 139]);
        assert_eq!([status(-1, "signal: odd"), status(-1, "cannot wait")], [255, 255]);
    }
}

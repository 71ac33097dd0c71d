//! A process in a sandbox, in two halves: [`Process`] acts on it while [`Events`] follows it.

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
    /// Who runs it, if not the sandbox's default user.
    pub user: Option<String>,
    /// Where it starts, if not in the sandbox's default folder.
    pub cwd: Option<String>,
    /// Variables that add to the sandbox's, or override them.
    pub env: BTreeMap<String, String>,
    /// Whether its standard input is open to [`Process::write`]. Otherwise it is empty.
    pub stdin: bool,
    /// A terminal to run it on. That always takes input, and all its output is [`Event::Stdout`].
    pub terminal: Option<TerminalSize>,
    /// Whether to leave out the login scripts, which take time and may print.
    pub skip_login: bool,
}

impl Command {
    /// A program, followed by its arguments.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Uses bash, or else `sh`, or in an image that has neither, no shell.
    pub(crate) async fn start(self, envd: Envd) -> Result<(Process, Events)> {
        for shell in ["/bin/bash", "/bin/sh"] {
            // The word after the script is the shell's `$0`, which starts its complaint if there is no such program.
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
        (request.process.envs, request.process.cwd) = (self.env.clone(), self.cwd.clone());
        (request.pty, request.stdin) = (self.terminal.map(|size| Pty { size }), Some(self.stdin));
        request
    }
}

/// Something that a process did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// It wrote to standard output. The bytes may be cut anywhere.
    Stdout(Vec<u8>),
    /// It wrote to standard error.
    Stderr(Vec<u8>),
    /// It ended, with this status as a shell gives it: a signal is 128 plus its number.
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

    /// Writes to its standard input, and returns once its pipe or terminal has taken all of `bytes`.
    pub async fn write(&self, bytes: Vec<u8>) -> Result<()> {
        let input = if self.has_terminal { Input::Pty(bytes) } else { Input::Stdin(bytes) };
        let request = SendInputRequest { process: self.selector(), input };
        self.envd.unary(proto::SEND_INPUT, &request).await
    }

    /// Changes the size of its terminal.
    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        let request = UpdateRequest { process: self.selector(), pty: Some(Pty { size }) };
        self.envd.unary(proto::UPDATE, &request).await
    }

    /// Ends its standard input.
    pub async fn close_stdin(&self) -> Result<()> {
        self.envd.unary(proto::CLOSE_STDIN, &SelectRequest { process: self.selector() }).await
    }

    /// Sends SIGTERM to it and to the rest of its process group. That it has ended is no error.
    pub async fn terminate(&self) -> Result<()> {
        self.signal(Signal::Term, SIGTERM).await
    }

    /// The same with SIGKILL.
    pub async fn kill(&self) -> Result<()> {
        self.signal(Signal::Kill, SIGKILL).await
    }

    /// envd signals only one pid, which would leave a script's children running, so a shell signals
    /// the group. That can fail, as when the guest has no pids left; envd's own way cannot.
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
        // It is silent when it succeeds.
        Ok(events.next().await? == Some(Event::Exit(0)))
    }

    fn selector(&self) -> Selector {
        Selector::Pid(self.pid)
    }
}

/// The half of a process that gives its output and its end. The process waits for a slow reader.
#[derive(Debug)]
pub struct Events {
    messages: Option<Messages>,
}

impl Events {
    /// The next event. `None` comes only after [`Event::Exit`]. Cancelling this loses nothing.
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

/// envd tells of a signal only in words.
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
            (exit.exit_code, exit.status) = (exit_code, status.into());
            shell_status(&exit)
        };
        assert_eq!([status(0, "exit status 0"), status(7, "exit status 7")], [0, 7]);
        assert_eq!([status(-1, "signal: killed"), status(-1, "signal: 11")], [137, 139]);
        assert_eq!([status(-1, "signal: odd"), status(-1, "cannot wait")], [255, 255]);
    }
}

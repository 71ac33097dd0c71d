//! Records a process's start and exit in the sandbox's log. Environment variables and input are not recorded,
//! but their text can still appear in the command line or the end of the output, which are.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use envd_proto::process::Config;
use envd_proto::report::MAX_EVENT_TEXT;

use crate::agent::Agent;
use crate::error::Error;
use crate::report::Level;
use crate::runtime::lock;

/// How many bytes from the end of the output are logged.
const TAIL: usize = 1024;
/// How many bytes are kept for that. A password in the logged part is recognised by the start of its URL, which
/// may come earlier.
const KEPT: usize = 4 * TAIL;

/// Logs the outcome of one request to start a process: a failure to start, or the start and the exit.
pub(super) struct ProcessLog {
    agent: Arc<Agent>,
    command: String,
    began: Instant,
    tail: Mutex<Vec<u8>>,
}

impl ProcessLog {
    pub(super) fn new(agent: Arc<Agent>, config: &Config) -> Self {
        let mut command = redact_credentials(&command_line(config));
        // Keep no more than an event could hold. A command that is cut here still does not fit beside the
        // event's other fields, so the journal cuts it again and marks it as truncated.
        command.truncate(command.floor_char_boundary(MAX_EVENT_TEXT));
        command.shrink_to_fit();
        Self { agent, command, began: Instant::now(), tail: Mutex::default() }
    }

    pub(super) fn failed(&self, error: &Error) {
        self.record(Level::Warning, "failed to start", vec![("error", error.message.clone())]);
    }

    pub(super) fn started(&mut self, pid: u32, user: String, cwd: &Path) {
        self.began = Instant::now();
        let cwd = cwd.to_string_lossy().into_owned();
        let fields = vec![("pid", pid.to_string()), ("user", user), ("cwd", cwd)];
        self.record(Level::Info, "started", fields);
    }

    pub(super) fn wrote(&self, output: &[u8]) {
        let mut tail = lock(&self.tail);
        let new = &output[output.len().saturating_sub(KEPT)..];
        let excess = (tail.len() + new.len()).saturating_sub(KEPT);
        tail.drain(..excess);
        tail.extend_from_slice(new);
    }

    pub(super) fn exited(&self, pid: u32, status: &io::Result<ExitStatus>, timed_out: bool) {
        let mut fields = vec![
            ("pid", pid.to_string()),
            ("duration_ms", self.began.elapsed().as_millis().to_string()),
            ("output", loggable(&lock(&self.tail))),
        ];
        let code = status.as_ref().ok().and_then(ExitStatus::code);
        fields.push(match (code, status) {
            (Some(code), _) => ("exit_code", code.to_string()),
            (_, Ok(status)) => ("signal", status.signal().unwrap_or_default().to_string()),
            (_, Err(error)) => ("error", error.to_string()),
        });
        fields.extend(timed_out.then(|| ("timed_out", "true".to_owned())));
        let level = if code.is_none() || timed_out { Level::Warning } else { Level::Info };
        self.record(level, "exited", fields);
    }

    fn record(&self, level: Level, message: &str, mut fields: Vec<(&str, String)>) {
        fields.push(("command", self.command.clone()));
        self.agent.reporter.record(level, message, fields);
    }
}

/// Returns the command as it is shown in the log: the script if an SDK ran one in a shell, and otherwise the
/// program and its arguments, quoted for a shell.
fn command_line(config: &Config) -> String {
    match config.args.as_slice() {
        [login, flag, script] if config.cmd.ends_with("/bash") && login == "-l" && flag == "-c" => {
            script.clone()
        }
        // This is the form in which `aenv` runs a program. The word after the script is the shell's `$0`.
        [_, flag, script, _, words @ ..] | [flag, script, _, words @ ..]
            if flag == "-c" && script == r#"exec -- "$@""# =>
        {
            words.iter().map(quoted).collect::<Vec<_>>().join(" ")
        }
        args => [&config.cmd].into_iter().chain(args).map(quoted).collect::<Vec<_>>().join(" "),
    }
}

/// Hides the user name and password (the part before the `@`) of each URL in `text`. The SDKs' git calls put
/// passwords there.
fn redact_credentials(text: &str) -> String {
    let hide = |rest: &'_ str| {
        let end = rest.find(|c: char| c == '/' || c.is_whitespace()).unwrap_or(rest.len());
        rest[..end].rfind('@').map_or_else(|| rest.to_owned(), |at| format!("***{}", &rest[at..]))
    };
    let mut parts = text.split("://");
    parts
        .next()
        .map(str::to_owned)
        .into_iter()
        .chain(parts.map(hide))
        .collect::<Vec<_>>()
        .join("://")
}

fn quoted(word: impl AsRef<str>) -> String {
    let word = word.as_ref();
    let plain = |c: char| c.is_alphanumeric() || "%+,-./:=@_".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Converts the end of the output to text of at most [`TAIL`] bytes, without the logins in its URLs.
fn loggable(output: &[u8]) -> String {
    let text = redact_credentials(&String::from_utf8_lossy(output));
    text[text.ceil_char_boundary(text.len().saturating_sub(TAIL))..].to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_in_a_url_is_hidden_and_nothing_else() {
        let text = "me@a git clone 'https://me:p@ss@a.test/b@c' http://token@d.test ftp://e f@g";
        let hidden = "me@a git clone 'https://***@a.test/b@c' http://***@d.test ftp://e f@g";
        assert_eq!(redact_credentials(text), hidden);
    }

    #[test]
    fn a_password_is_hidden_wherever_the_output_is_cut() {
        for padding in TAIL - 40..TAIL {
            let output = format!("https://me:secret@a.test/ {}", "x".repeat(padding));
            assert!(!loggable(output.as_bytes()).contains("t@"), "{padding}");
        }
    }
}

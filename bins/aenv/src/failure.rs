//! Tells the user what failed, and what to do next.

use std::io::ErrorKind;
use std::process::ExitCode;

use aenv_client::Error;
use anyhow::{Result, anyhow};
use api_types::{SandboxDetail, State};

use crate::output::note;

pub(crate) const WHERE_THE_KEY_IS: &str = "A key that the server generated is in the file `api-key` \
    in its home, by default /var/lib/aenv/api-key.";

pub(crate) fn report(error: &anyhow::Error) {
    match error.downcast_ref().and_then(advice) {
        Some(advice) => note(format_args!("{error:#}\n{advice}")),
        None => note(format_args!("{error:#}")),
    }
}

fn advice(error: &Error) -> Option<String> {
    let advice = match error {
        Error::NoKey { .. } | Error::Unauthorized(_) => {
            return Some(format!("Run `aenv auth`, or set AENV_API_KEY. {WHERE_THE_KEY_IS}"));
        }
        Error::Unreachable { source, .. } if source.kind() == ErrorKind::ConnectionRefused => {
            "Start it with `aenv-server serve`, or name another with --url or AENV_URL."
        }
        Error::Unreachable { .. } => {
            "Check --url or AENV_URL. For https with a private authority, set SSL_CERT_FILE."
        }
        Error::InvalidUrl(_) | Error::Redirected(_) | Error::Malformed(_) => {
            "Give the server's own URL with --url or AENV_URL."
        }
        Error::Load { .. } => "Run `aenv auth --url URL` to replace it.",
        Error::Tls(_) => "Set SSL_CERT_FILE to a file of trusted certificates.",
        Error::Broken(_) | Error::Api { status: 502, .. } => {
            "A sandbox or the server may have stopped: `aenv list` shows what runs, and `aenv explain ID` why one ended."
        }
        Error::NoSuchSandbox(_) => {
            "`aenv list` shows the sandboxes, and with --ended those that were."
        }
        Error::Ended { .. } => {
            "`aenv explain` tells more, and whether `aenv restore` can bring it back. `aenv delete --ended` forgets it."
        }
        Error::Ambiguous { .. } => "Give more of the id: `aenv list` shows them.",
        Error::Api { status: 404, message, .. } if message.starts_with("volume ") => {
            "`aenv volume list` shows the volumes."
        }
        Error::Api { status: 404, message, .. } if message.contains("No such file") => return None,
        Error::Api { status: 404, .. } => {
            "`aenv list`, `aenv list --snapshots` and `aenv template list` show what exists."
        }
        Error::Api { status: 500, .. } => "The server's log may tell more.",
        _ => return None,
    };
    Some(advice.to_owned())
}

pub(crate) fn require_running(detail: &SandboxDetail) -> Result<()> {
    let id = &detail.sandbox.sandbox_id;
    match detail.state {
        State::Paused if detail.paused_by.is_none() => {
            Err(anyhow!("sandbox {id} is paused\nRun `aenv resume {id}` first."))
        }
        _ => Ok(()),
    }
}

/// Tracks whether anything failed, for the exit status of a command that continues after failures.
#[derive(Default)]
pub(crate) struct FailureCount {
    failed: bool,
}

impl FailureCount {
    /// Returns the value of a success. A failure is printed and recorded.
    pub(crate) fn check<T>(&mut self, outcome: Result<T>) -> Option<T> {
        self.failed |= outcome.is_err();
        outcome.inspect_err(report).ok()
    }

    pub(crate) fn status(&self) -> ExitCode {
        if self.failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
    }
}

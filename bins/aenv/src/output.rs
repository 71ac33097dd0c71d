//! Results go to standard output, and everything else to standard error. A reader that closes the pipe early,
//! as `head` does, is not a failure.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Format {
    Table,
    Json,
}

impl Format {
    /// Prints a command's result, either as one JSON document or as the text that `lines` makes from it.
    pub(crate) fn print<'a, T: Serialize, L: IntoIterator<Item = String>>(
        self,
        result: &'a T,
        lines: impl FnOnce(&'a T) -> L,
    ) -> Result<ExitCode> {
        let text = match self {
            Self::Table => lines(result).into_iter().map(|line| line + "\n").collect(),
            Self::Json => serde_json::to_string_pretty(result)? + "\n",
        };
        print(text.as_bytes())
    }
}

pub(crate) fn print(bytes: &[u8]) -> Result<ExitCode> {
    try_print(bytes).map(|_| ExitCode::SUCCESS)
}

/// Writes to standard output. Returns false if the reader has closed the pipe.
pub(crate) fn try_print(bytes: &[u8]) -> Result<bool> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.map(|()| true).context("cannot write to standard output"),
    }
}

pub(crate) fn note(message: impl Display) {
    // If standard error cannot be written, there is nowhere to report that.
    let _ = writeln!(io::stderr(), "aenv: {message}");
}

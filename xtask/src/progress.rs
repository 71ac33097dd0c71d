//! Progress, on standard error. Steps may overlap, so each line names its step.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};

const TAIL_LINES: usize = 30;

/// Prints `name`, runs `work`, and on success prints how long it took. An error gets `name` as its context.
pub(crate) fn step<T>(name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    eprintln!("==> {name}");
    let start = Instant::now();
    let outcome = work().with_context(|| format!("step `{name}`"))?;
    eprintln!("==> {name}: done in {:.1} s", start.elapsed().as_secs_f64());
    Ok(outcome)
}

/// Returns the last lines of a log, for an error message. Everything from the first kernel stack trace on is
/// left out, because the trace would crowd out the cause. A log that cannot be read gives an empty string.
pub(crate) fn tail(log: &Path) -> String {
    let bytes = fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.lines().take_while(|line| !line.ends_with("] Call Trace:")).collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
}

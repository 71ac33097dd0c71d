//! `aenv-server doctor`, which checks whether this host can serve. It chooses the engine and the disk export as
//! `serve` does, and leaves the state in the server's home unchanged.

mod checks;
mod rehearsal;
mod report;

use anyhow::{Result, ensure};

use self::report::Report;
use crate::settings::Settings;

pub(crate) async fn run(settings: &Settings, rehearse: bool, as_json: bool) -> Result<()> {
    let mut report = Report::new(as_json);
    let choices = checks::run(settings, &mut report).await;
    if rehearse
        && report.has_passed()
        && let Some(choices) = choices
    {
        rehearsal::run(settings, choices, &mut report).await;
    }
    report.finish()?;
    ensure!(report.has_passed(), "this host cannot serve yet");
    Ok(())
}

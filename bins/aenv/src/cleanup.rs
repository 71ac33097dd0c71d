//! `aenv pause` and `aenv delete`, for all that matches a filter.

use std::collections::BTreeMap;
use std::process::ExitCode;

use aenv_client::Client;
use anyhow::{Result, anyhow, bail};
use api_types::{CleanSandboxes, CleanSnapshots, Cleaned, CleanupAction, Selection};

use crate::args::Matching;
use crate::failure::Tally;
use crate::output::{self, Format};

pub(crate) async fn sandboxes(
    client: &Client,
    action: CleanupAction,
    matching: Matching,
    output: Format,
) -> Result<ExitCode> {
    let mut request = CleanSandboxes::default();
    (request.action, request.state, request.selection) =
        (action, matching.state, selection(matching)?);
    report(&client.clean_sandboxes(&request).await?, &request.selection, output)
}

pub(crate) async fn snapshots(
    client: &Client,
    matching: Matching,
    output: Format,
) -> Result<ExitCode> {
    let mut request = CleanSnapshots::default();
    request.selection = selection(matching)?;
    report(&client.clean_snapshots(&request).await?, &request.selection, output)
}

fn selection(matching: Matching) -> Result<Selection> {
    let mut selection = Selection::default();
    selection.metadata = wanted_labels(matching.metadata)?;
    (selection.template, selection.older_than_seconds) = (matching.template, matching.older_than);
    (selection.all, selection.dry_run) = (matching.all, matching.dry_run);
    Ok(selection)
}

/// Keeping only a key's last value would match what the first was meant to leave out.
pub(crate) fn wanted_labels(pairs: Vec<(String, String)>) -> Result<BTreeMap<String, String>> {
    let mut labels = BTreeMap::new();
    for (key, value) in pairs {
        if labels.insert(key.clone(), value.clone()).is_some_and(|earlier| earlier != value) {
            bail!("--metadata gives two values for {key:?}, and nothing has both");
        }
    }
    Ok(labels)
}

fn report(cleaned: &Cleaned, selection: &Selection, format: Format) -> Result<ExitCode> {
    format.print(&cleaned.done, Clone::clone)?;
    let mut tally = Tally::default();
    for (name, cause) in &cleaned.failed {
        tally.check::<()>(Err(anyhow!("{name}: {cause}")));
    }
    if cleaned.done.is_empty() && cleaned.failed.is_empty() {
        output::note("nothing matches");
    } else if selection.dry_run {
        output::note("this was a dry run, and nothing was changed");
    }
    Ok(tally.status())
}

//! `aenv pause` and `aenv delete` when they are given a filter instead of ids.

use std::collections::BTreeMap;
use std::process::ExitCode;

use aenv_client::Client;
use anyhow::{Result, anyhow, bail};
use api_types::{CleanSandboxes, CleanSnapshots, Cleaned, CleanupAction, Selection};

use crate::args::Matching;
use crate::failure::FailureCount;
use crate::output::{self, Format};

pub(crate) async fn sandboxes(
    client: &Client,
    action: CleanupAction,
    matching: Matching,
    output: Format,
) -> Result<ExitCode> {
    let mut request = CleanSandboxes::default();
    request.action = action;
    request.state = matching.state;
    request.selection = selection(matching)?;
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
    selection.template = matching.template;
    selection.older_than_seconds = matching.older_than;
    selection.all = matching.all;
    selection.dry_run = matching.dry_run;
    Ok(selection)
}

/// Collects the labels of a filter, and refuses two different values for one key. Keeping only the last value
/// would match items that the first value was meant to exclude.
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
    let mut failures = FailureCount::default();
    for (name, cause) in &cleaned.failed {
        failures.check::<()>(Err(anyhow!("{name}: {cause}")));
    }
    if cleaned.done.is_empty() && cleaned.failed.is_empty() {
        output::note("nothing matches");
    } else if selection.dry_run {
        output::note("this was a dry run, and nothing was changed");
    }
    Ok(failures.status())
}

//! `aenv rollback`, `diff` and `gc`.

use std::process::ExitCode;

use aenv_client::{Client, Comparison, Error};
use anyhow::Result;
use api_types::{Change, ChangeKind, Collect, Garbage, Rollback};

use crate::args::Diff;
use crate::endings::any_id;
use crate::output::{self, Format};
use crate::tables::{printable, size};

pub(crate) async fn roll_back(
    client: &Client,
    id: &str,
    snapshot: String,
    output: Format,
) -> Result<ExitCode> {
    let id = client.find(id).await?.sandbox.sandbox_id;
    let mut request = Rollback::default();
    request.snapshot_id = snapshot;
    client.roll_back(&id, &request).await?;
    output.print(&[id], |_| [])
}

pub(crate) async fn diff(client: &Client, args: Diff, output: Format) -> Result<ExitCode> {
    // An argument that matches a snapshot's name means that snapshot, even if it is also the prefix of a
    // sandbox's id.
    let names: Vec<_> = client.lineage().await?.into_iter().flat_map(|it| it.names).collect();
    let whole = async |text: String| {
        if names.iter().any(|name| *name == text || name.split(':').next() == Some(&text)) {
            return Ok(text);
        }
        match any_id(client, &text).await {
            Err(Error::NoSuchSandbox(_)) => Ok(text),
            found => found,
        }
    };
    let mut how = Comparison::default();
    how.path = Some(args.path);
    how.read_all = args.read_all;
    let diff = client.diff(&whole(args.from).await?, &whole(args.to).await?, &how).await?;
    if diff.truncated {
        output::note(
            "there may be more, which was too much or could not be read: name a folder to look in",
        );
    }
    let line = |Change { kind, path, .. }: &Change| {
        let letter = match kind {
            ChangeKind::Added => 'A',
            ChangeKind::Removed => 'D',
            _ => 'M',
        };
        format!("{letter} {}", printable(path))
    };
    output.print(&diff, |diff| diff.changes.iter().map(line))
}

pub(crate) async fn collect(
    client: &Client,
    dry_run: bool,
    forget_node: Option<String>,
    output: Format,
) -> Result<ExitCode> {
    let mut request = Collect::default();
    request.dry_run = Some(dry_run);
    request.forget_node = forget_node;
    let lines = |Garbage { files, bytes, kept_files, kept_bytes, other_nodes, .. }: &Garbage| {
        let verb = if dry_run { "Would free" } else { "Freed" };
        let summary = format!(
            "{verb} {} in {files} files; {} in {kept_files} files is in use.",
            size(*bytes),
            size(*kept_bytes)
        );
        let others = (!other_nodes.is_empty()).then(|| {
            format!(
                "Other nodes that have files or paused sandboxes there: {}",
                other_nodes.join(", ")
            )
        });
        [summary].into_iter().chain(others)
    };
    output.print(&client.collect_garbage(&request).await?, lines)
}

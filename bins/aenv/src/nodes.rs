//! `aenv nodes`.

use std::collections::BTreeMap;
use std::process::ExitCode;

use aenv_client::Client;
use anyhow::{Result, anyhow, bail};
use api_types::{NodeLoad, NodeStatus};

use crate::args::Nodes;
use crate::failure::FailureCount;
use crate::output::Format;
use crate::tables::{align, name, size};

pub(crate) async fn run(
    client: &Client,
    command: Option<Nodes>,
    output: Format,
) -> Result<ExitCode> {
    let nodes = client.nodes().await?;
    match command {
        None => output.print(&nodes, |nodes| table(nodes)),
        Some(Nodes::Drain { node }) => {
            let drained = client.drain(find(&nodes, &node)?).await?;
            report_moves(&drained.moved, &drained.failed, output)
        }
        Some(Nodes::Adopt { node }) => {
            let adopted = client.adopt(&node).await?;
            report_moves(&adopted.adopted, &adopted.failed, output)
        }
        Some(Nodes::Undrain { node }) => {
            let id = find(&nodes, &node)?;
            client.undrain(id).await?;
            output.print(&id, |id| [id.to_string()])
        }
    }
}

fn report_moves(
    moved: &Vec<String>,
    failed: &BTreeMap<String, String>,
    output: Format,
) -> Result<ExitCode> {
    output.print(moved, Clone::clone)?;
    let mut failures = FailureCount::default();
    for (id, cause) in failed {
        failures.check::<()>(Err(anyhow!("{id} stays: {cause}")));
    }
    Ok(failures.status())
}

fn find<'a>(nodes: &'a [NodeStatus], text: &str) -> Result<&'a str> {
    let fits = |it: &&NodeStatus| {
        !text.is_empty() && it.node_id.starts_with(text)
            || it.url.as_deref() == Some(text.trim_end_matches('/'))
    };
    match Vec::from_iter(nodes.iter().filter(fits))[..] {
        [] => bail!("there is no node {text:?}: see `aenv nodes`"),
        [only] => Ok(&only.node_id),
        ref many => bail!("{text:?} fits {} nodes: give more of the id", many.len()),
    }
}

fn table(nodes: &[NodeStatus]) -> Vec<String> {
    let rows = nodes.iter().map(|node| {
        let cell = |text: fn(&NodeLoad) -> String| node.load.as_ref().map_or("-".into(), text);
        [
            node.node_id.clone(),
            name(node.state),
            cell(|it| it.running.to_string()),
            cell(|it| it.paused.to_string()),
            cell(|it| size(it.promised_memory_mb << 20)),
            cell(|it| format!("{} of {}", size(it.free_memory_mb << 20), size(it.memory_mb << 20))),
            cell(|it| format!("{:.0}% of {}", it.cpu_used_pct, it.cpu_count)),
            node.url.clone().unwrap_or_default(),
        ]
    });
    align(["ID", "STATE", "RUNNING", "PAUSED", "PROMISED", "FREE", "CPU", "URL"], rows)
}

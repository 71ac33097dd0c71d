//! The commands for sandboxes that have ended: `aenv list --ended`, `explain`, `restore` and
//! `delete --ended`.

use std::process::ExitCode;

use aenv_client::{Client, EndedFilter, Error};
use anyhow::{Context, Result};
use api_types::{CommandRun, Connect, EndedSandbox, EndedSandboxDetail, Incident, VolumeMount};
use jiff::Timestamp;

use crate::args::{List, Timeout};
use crate::cleanup::wanted_labels;
use crate::failure::FailureCount;
use crate::output::{self, Format};
use crate::tables::{align, labels, name, printable, span};

/// Expands `prefix` to the full id of a live sandbox, or else of one that has ended.
pub(crate) async fn any_id(client: &Client, prefix: &str) -> Result<String, Error> {
    match client.find(prefix).await {
        Err(Error::NoSuchSandbox(_) | Error::Ended { .. }) => {
            Ok(client.find_ended(prefix).await?.ended.sandbox_id)
        }
        found => Ok(found?.sandbox.sandbox_id),
    }
}

async fn find(client: &Client, prefix: &str) -> Result<EndedSandboxDetail, Error> {
    match client.find_ended(prefix).await {
        // The prefix may match a live sandbox. Ask again with that sandbox's full id, so that the server's
        // error says that the sandbox has not ended.
        Err(Error::NoSuchSandbox(_)) => client.find_ended(&any_id(client, prefix).await?).await,
        found => found,
    }
}

pub(crate) async fn list(client: &Client, args: List, output: Format) -> Result<ExitCode> {
    let mut filter = EndedFilter::default();
    filter.metadata = wanted_labels(args.metadata)?;
    filter.template = args.template;
    filter.blame = args.blame;
    let row = |it: &EndedSandbox| {
        [
            it.sandbox_id.clone(),
            it.template_id.clone(),
            name(it.end_reason),
            name(it.blame),
            if it.sound { "yes" } else { "no" }.to_owned(),
            format!("{} ago", span(it.ended_at, Timestamp::now())),
            labels(&it.metadata),
        ]
    };
    let heading = ["ID", "TEMPLATE", "REASON", "BLAME", "SOUND", "ENDED", "METADATA"];
    output.print(&client.ended(&filter).await?, |list| align(heading, list.iter().map(row)))
}

pub(crate) async fn explain(client: &Client, id: &str, output: Format) -> Result<ExitCode> {
    output
        .print(&find(client, id).await?, |it| describe(it).into_iter().map(|line| printable(&line)))
}

fn describe(
    EndedSandboxDetail { ended, console, oom_kills, commands, incidents, .. }: &EndedSandboxDetail,
) -> Vec<String> {
    let id = &ended.sandbox_id;
    let restore = |at: Timestamp| {
        if at == ended.ended_at {
            format!(
                "`aenv restore {id}` boots its last disk; --memory goes back to its last snapshot or pause"
            )
        } else {
            format!("`aenv restore {id}` takes it back to {at:.0}")
        }
    };
    let facts = [
        ("Sandbox", Some(id.clone())),
        ("Reason", Some(format!("{} ({})", name(ended.end_reason), name(ended.blame)))),
        ("Sound", Some(if ended.sound { "yes" } else { "no: do not score it" }.to_owned())),
        ("Detail", ended.detail.clone()),
        ("Started", Some(format!("{:.0}", ended.started_at))),
        ("Ended", Some(format!("{:.0}", ended.ended_at))),
        ("Template", Some(ended.template_id.clone())),
        ("Parent", ended.parent_id.clone()),
        ("Metadata", Some(labels(&ended.metadata)).filter(|text| !text.is_empty())),
        ("Restores", (ended.restores > 0).then(|| ended.restores.to_string())),
        ("Restore", ended.restore_point.map(restore)),
        ("Disk", ended.has_final_disk.then(|| format!("`aenv start {id}` boots a copy"))),
    ];
    let fact = |(name, text): (&str, Option<String>)| Some(format!("{name:<10}{}", text?));
    let mut lines: Vec<_> = facts.into_iter().filter_map(fact).collect();
    let kills = oom_kills.iter().map(|kill| format!("{:.0}  {}", kill.timestamp, kill.message));
    let incident = |it: &Incident| format!("{:.0}  {}  {}", it.timestamp, it.kind, it.message);
    let volume = |it: &VolumeMount| {
        let outcome =
            it.write_back.map(|outcome| format!(", {}", name(outcome))).unwrap_or_default();
        format!("{} at {}: {}{outcome}", it.name, it.path, name(it.access))
    };
    let sections = [
        ("Volumes", ended.volume_mounts.iter().map(volume).collect()),
        ("Disturbed by the platform", incidents.iter().map(incident).collect()),
        ("Commands", Vec::from_iter(commands.iter().flat_map(command))),
        ("Killed in the guest for lack of memory", kills.collect()),
        ("End of the console", console.lines().map(String::from).collect()),
    ];
    for (title, body) in sections.into_iter().filter(|(_, body)| !body.is_empty()) {
        lines.extend([String::new(), format!("{title}:")]);
        lines.extend(body.iter().map(|line| format!("  {line}")));
    }
    lines
}

fn command(run: &CommandRun) -> impl Iterator<Item = String> {
    let outcome = match (run.exit_code, run.signal, &run.error) {
        _ if run.timed_out => "timed out".to_owned(),
        (Some(code), ..) => format!("exit {code}"),
        (_, Some(signal), _) => format!("signal {signal}"),
        (.., Some(error)) => error.clone(),
        _ => "not seen to end".to_owned(),
    };
    let took = run.duration_ms.map(|time| format!(", {time} ms")).unwrap_or_default();
    let head = format!("{:.0}  $ {}  [{outcome}{took}]", run.started_at, run.command);
    [head].into_iter().chain(run.output.lines().map(|line| format!("  | {line}")))
}

pub(crate) async fn restore(
    client: &Client,
    ids: &[String],
    timeout: Timeout,
    memory: Option<bool>,
    output: Format,
) -> Result<ExitCode> {
    let mut request = Connect::default();
    request.timeout = timeout.seconds;
    request.memory = memory;
    let restore = async |ended: &EndedSandbox| {
        let id = &ended.sandbox_id;
        let point = ended.restore_point.unwrap_or_default();
        client.restore(id, &request).await?;
        if point == ended.ended_at {
            let state = if memory == Some(true) {
                "is as it was at its last snapshot or pause, and what it did since is gone"
            } else {
                "has booted from the disk that its guest left"
            };
            output::note(format_args!("{id} {state}"));
            return Ok(());
        }
        let is_inherited = point < ended.started_at;
        let whose = if is_inherited { " (its parent or template, then)" } else { "" };
        output::note(format_args!(
            "{id} is as it was at {point:.0}{whose}, and what it did since is gone"
        ));
        Ok(())
    };
    for_each(client, "restore", ids, output, restore).await
}

pub(crate) async fn forget(client: &Client, ids: &[String], output: Format) -> Result<ExitCode> {
    for_each(client, "delete", ids, output, async |it| client.forget(&it.sandbox_id).await).await
}

/// Resolves all the id prefixes to ended sandboxes first, and then runs `act` on each sandbox, continuing after
/// failures. With JSON output, it prints the ids for which `act` succeeded.
async fn for_each(
    client: &Client,
    verb: &str,
    prefixes: &[String],
    output: Format,
    act: impl AsyncFn(&EndedSandbox) -> Result<(), Error>,
) -> Result<ExitCode> {
    let mut failures = FailureCount::default();
    let mut found = Vec::new();
    let mut done = Vec::new();
    for prefix in prefixes {
        let ended =
            failures.check(find(client, prefix).await.map(|it| it.ended).map_err(Into::into));
        found.extend(ended.filter(|it| !found.contains(it)));
    }
    for ended in &found {
        let outcome =
            act(ended).await.with_context(|| format!("cannot {verb} {}", ended.sandbox_id));
        done.extend(failures.check(outcome).map(|()| &ended.sandbox_id));
    }
    output.print(&done, |_| [])?;
    Ok(failures.status())
}

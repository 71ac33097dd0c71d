//! `aenv logs`. In JSON it prints one entry a line, since a followed log has no end.

use std::process::ExitCode;
use std::time::Duration;

use aenv_client::{Client, Error};
use anyhow::Result;
use api_types::{LogEntry, LogLevel, State};

use crate::endings::any_id;
use crate::output::{self, Format};
use crate::tables::printable;

const POLL: Duration = Duration::from_secs(1);
/// How far each poll reaches back before the last entry, in milliseconds. The guest timestamps its entries
/// with its own clock, so they can arrive out of order.
const OVERLAP: i64 = 10_000;

pub(crate) async fn run(
    client: &Client,
    id: &str,
    follow: bool,
    format: Format,
) -> Result<ExitCode> {
    let id = any_id(client, id).await?;
    let mut since = 0;
    let mut shown = Vec::new();
    loop {
        // Read the state before the log, so that the last poll includes the entry for the pause or the end.
        let runs = match client.get(&id).await {
            Err(Error::Ended { .. }) => false,
            found => found.map(|it| it.state == State::Running || it.paused_by.is_some())?,
        };
        let entries = client.log(&id, since).await?;
        let mut text = String::new();
        for entry in entries.iter().filter(|entry| !shown.contains(*entry)) {
            text += &match format {
                Format::Table => line(entry),
                Format::Json => serde_json::to_string(entry)?,
            };
            text.push('\n');
        }
        if !output::try_print(text.as_bytes())? || !follow || !runs {
            return Ok(ExitCode::SUCCESS);
        }
        since = entries
            .last()
            .map_or(since, |last| since.max(last.timestamp.as_millisecond() - OVERLAP));
        shown = entries;
        tokio::time::sleep(POLL).await;
    }
}

fn line(LogEntry { timestamp, level, message, fields, .. }: &LogEntry) -> String {
    let level = if *level >= LogLevel::Warn { "WARN" } else { "INFO" };
    let source = fields.get("logger").map_or("", String::as_str);
    let details = fields.iter().filter(|(name, _)| *name != "logger").map(|(name, value)| {
        if value.is_empty() || value.contains(|c: char| c.is_whitespace() || c == '"') {
            format!(" {name}={value:?}")
        } else {
            format!(" {name}={value}")
        }
    });
    let details: String = details.collect();
    printable(&format!("{timestamp:.3}  {level}  {source:<9}  {message}{details}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_one_line_whatever_the_guest_put_in_it() {
        let mut entry = LogEntry::default();
        entry.message = "exited\x1b".into();
        let fields = [("logger", "process"), ("pid", "7"), ("output", "a\nb")];
        entry.fields = fields.map(|(name, value)| (name.into(), value.into())).into();
        let expected =
            r#"1970-01-01T00:00:00.000Z  INFO  process    exited\u{1b} output="a\nb" pid=7"#;
        assert_eq!(line(&entry), expected);
    }
}
